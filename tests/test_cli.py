"""The commands, as a user chains them."""

import json
import shlex

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megak3
from megak3.cli import main
from megak3.cli.recipe_flags import parse
from megak3.cli.train import Options
from tests.compare import GOLDEN
from tests.runs import RECIPE_FILE, ROOT, metrics

TEXT = "the quick brown fox jumps over the lazy dog\n"


def run(*arguments):
    main([str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        run(*arguments)
    assert stop.value.code == 1
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "fox.txt").write_text(TEXT * 20)
    run("prepare", folder / "fox.txt", "--tokenizer", "bytes", "--out", folder / "fox")
    data = ["--data.train", folder / "fox", "--data.valid", folder / "fox", "--data.micro-batch", 4]
    run("train", RECIPE_FILE, "--out", folder / "run", "--steps", 20, *data, "--log.tensorboard")
    return folder


def test_training_learns_and_logs(trained):
    lines = [json.loads(line) for line in (trained / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [*range(1, 21)]
    always = {"loss", "grad_norm", "lr", "tokens_per_s", "expert_imbalance", "max_attention_logit"}
    assert all(always <= line.keys() and ("valid_loss" in line) == (line["step"] % 2 == 0) for line in lines)
    assert lines[-1]["valid_loss"] < lines[1]["valid_loss"] - 1
    events = EventAccumulator(str(trained / "run/tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])


def test_eval_export_import_and_load_model_agree(trained, capsys):
    run("export", trained / "run", trained / "hf", "--dtype", "float64")
    run("import", trained / "hf", trained / "imported")
    tokens = torch.tensor([[*(TEXT * 20).encode(), 257]])
    expected = F.cross_entropy(
        megak3.load_model(trained / "run", dtype="float64")(tokens)[0, :-1], tokens[0, 1:]
    )
    for source in ("run", "hf", "imported"):
        capsys.readouterr()
        run("eval", trained / source, "--data", trained / "fox", "--dtype", "float64", "--device", "cpu")
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected.item(), rel=1e-10)
    assert (trained / "hf/tokenizer.json").exists()


@pytest.mark.parametrize("lora", [0, 2])
def test_train_takes_the_flags_that_plan_prints_for_a_stored_model(lora, trained, tmp_path, capsys):
    flags = "--init-from", trained / "run", "--lora.rank", lora, "--data.train", trained / "fox", "--steps", 1
    run("plan", RECIPE_FILE, "--gpus", 1, "--top", 0, "--json", "--out", tmp_path, *flags)
    (layout,) = json.loads(capsys.readouterr().out)["layouts"]
    run("train", RECIPE_FILE, *shlex.split(layout["flags"]))
    assert metrics(tmp_path)[0]["loss"] < metrics(trained / "run")[0]["loss"] - 1


def test_init_from_takes_the_weights_and_the_config(trained, tmp_path):
    data = ["--data.train", trained / "fox", "--data.valid", trained / "fox", "--data.seq-len", 16]
    same = ["--data.global-batch", 4, "--eval.batches", 1, "--dtype", "float64", "--device", "cpu"]
    still = ["--optimizer.lr", 0, "--optimizer.qk-clip", "inf", "--optimizer.bias-momentum", 1, "--steps", 1]
    run("train", "k3-tiny", "--out", tmp_path, "--init-from", trained / "run", *still, *data, *same)
    assert metrics(tmp_path)[0]["valid_loss"] == pytest.approx(
        metrics(trained / "run")[-1]["valid_loss"], rel=1e-10
    )


def test_a_recipe_changes_the_composition(tmp_path):
    sizes = [
        "--steps",
        1,
        "--data.seq-len",
        8,
        "--data.global-batch",
        4,
        "--eval.every",
        0,
        "--device",
        "cpu",
    ]
    run("train", ROOT / "recipes/custom_block.py", "--out", tmp_path, *sizes)
    with pytest.raises(megak3.errors.CheckpointError, match=r"unused: .*self_attn\.mix"):
        megak3.load_model(tmp_path)
    block = parse("train", Options, [str(ROOT / "recipes/custom_block.py")])[0].block
    assert megak3.load_model(tmp_path, block=block)(torch.tensor([[1, 2]])).isfinite().all()


def test_the_fixed_spellings():
    flags = """k3-tiny --out d --steps 9 --stop-at 3 --seed 7 --dtype float64
        --init-from p --layout.pp 2 --layout.vp 3 --layout.tp 4 --layout.cp 5 --layout.ep 6 --layout.zero 2
        --data.train a --data.valid b --data.seq-len 64 --data.global-batch 32 --data.micro-batch 2
        --checkpoint.every 11 --checkpoint.keep 12 --eval.every 13 --optimizer.lr 0.5 --optimizer.qk-clip 8
        --memory.offload-grads --memory.offload-optimizer"""
    recipe, options = parse("train", Options, flags.split())
    assert (options.out.name, recipe.init_from.name, recipe.dtype) == ("d", "p", "float64")
    assert (recipe.steps, recipe.stop_at, recipe.seed, recipe.eval.every) == (9, 3, 7, 13)
    assert recipe.layout == megak3.Layout(pp=2, vp=3, tp=4, cp=5, ep=6, zero=2)
    assert recipe.data == megak3.DataConfig(("a",), "b", 64, 32, 2)
    assert recipe.checkpoint == megak3.CheckpointConfig(11, 12)
    assert (recipe.optimizer.lr, recipe.optimizer.qk_clip) == (0.5, 8)
    assert recipe.memory == megak3.MemoryConfig(offload_grads=True, offload_optimizer=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["k3-huge"], "neither a .py file nor one of k3-tiny"),
        ([ROOT / "tests/compare.py"], "must define a function `recipe()`"),
        (["k3-tiny", "--steps", 0], "steps=0 must be at least 1"),
        (["k3-tiny", "--timeout", -1], "--timeout -1 must be from 1 to"),
        (["k3-tiny", "--timeout", "nan"], "--timeout nan must be"),
        (["k3-tiny", "--layout.tp", 2], "must divide the number of ranks, 1"),
        (["k3-tiny", "--layout.dispatch", "symmetric", "--device", "cpu"], "needs CUDA GPUs"),
        (["k3-tiny", "--data.train", "nowhere"], "nowhere"),
        (["k3-tiny", "--init-from", "nowhere"], "nowhere does not exist"),
        (["k3-tiny", "--init-from", GOLDEN / "text"], "vocab"),
        (["k3-tiny", "--init-from", GOLDEN / "text", "--model.num-layers", 2], "leave out the --model flags"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message, tmp_path, capsys):
    assert message in refusal(capsys, "train", *arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
