"""Whole runs of sparse models: making one from a dense run, resuming, post-training and planning."""

import json
import math
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from megak3 import DataConfig, Layout, LoraConfig, MemoryConfig, train
from megak3.cli.recipe_flags import parse
from megak3.cli.train import Options
from megak3.engine.display import describe
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.layers import IndexerConfig
from megak3.parallel import Mesh
from megak3.planner.calibration import dry_run
from megak3.planner.memory import standing
from megak3.planner.predict import Planner
from megak3.planner.rehearsal import shortened
from megak3.posttrain import DPO, Prompt, Task, dpo_training, draft_training, reinforcement
from megak3.recipes import k3_1_pro
from megak3.scaling.ladder import measure, shaped
from tests import micro_recipe
from tests.ranks import run_ranks
from tests.released import stored
from tests.released.test_stored import FIXTURES
from tests.runs import RECIPE_FILE, assert_same_run, metrics, stored_state
from tests.test_cli import refusal, run
from tests.test_dpo import TRIPLES, texts, write_pairs
from tests.test_plan import H100, SHORT_3B
from tests.test_rl import trainer_of

DENSE = replace(micro_recipe.recipe(), steps=2)
INDEXER = IndexerConfig(top_k=3, num_heads=2, head_dim=4)
SPARSE = replace(DENSE, model=replace(DENSE.model, indexer=INDEXER))
FLAGS = ["--model.indexer.top-k", 3, "--model.indexer.num-heads", 2, "--model.indexer.head-dim", 4]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    train(DENSE, folder / "dense")
    for source, out, flags in ("dense", "warm", [*FLAGS, "--indexer", "warm-up"]), ("warm", "sparse", []):
        run("train", RECIPE_FILE, "--init-from", folder / source, "--out", folder / out, "--steps", 2, *flags)
    return folder


def test_two_stages_make_a_dense_run_sparse(runs):
    dense, warm, sparse = (
        {name: x for name, x in stored_state(runs / out).items() if name.startswith("weight ")}
        for out in ("dense", "warm", "sparse")
    )
    assert all(warm[name].equal(x) for name, x in dense.items())
    assert len(new := warm.keys() - dense.keys()) == 5 and all(".indexer." in name for name in new)
    assert not any(sparse[name].equal(warm[name]) for name in warm if "self_attn" in name)
    for line in metrics(runs / "warm") + metrics(runs / "sparse"):
        assert line["indexer_loss"] > 0 and 0 < line["attention_kept"] < 1


def test_eval_gives_a_warm_ups_validation_loss(runs, capsys):
    capsys.readouterr()
    run("eval", runs / "warm", "--dtype", "float64", "--batches", 1, "--micro-batch", 4)
    expected = metrics(runs / "warm")[-1]["valid_loss"]
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, rel=1e-9)
    assert expected != pytest.approx(metrics(runs / "dense")[-1]["valid_loss"], rel=1e-6)


def test_a_run_resumes_under_another_layout(runs, tmp_path):
    recipe = replace(DENSE, init_from=runs / "warm")
    run_ranks(2, train, replace(recipe, layout=Layout(tp=2, zero=2), stop_at=1), tmp_path)
    train(recipe, tmp_path)
    assert_same_run(tmp_path, runs / "sparse", 1e-8)


@pytest.mark.parametrize(
    ("source", "resumed", "flags", "message"),
    [
        ("dense", None, FLAGS, "--indexer warm-up"),
        ("dense", None, ["--indexer", "warm-up"], "needs sparse attention"),
        ("dense", None, ["--indexer", "frozen"], "needs sparse attention"),
        (None, None, ["--indexer", "frozen"], "the recipe's model is dense"),
        (None, "dense", ["--indexer", "train"], "needs sparse attention"),
        ("warm", None, ["--indexer", "train", "--lora.rank", 2], "add --indexer frozen"),
        ("warm", None, [*FLAGS[:2], "--indexer", "warm-up"], "32 here, and 2 there; model.indexer.head_dim"),
        ("dense", None, [*FLAGS, "--model.indexer.mtp", "--indexer", "warm-up"], "add --model.mtp"),
        (None, None, [*FLAGS, "--model.indexer.mtp"], "add --model.mtp"),
        ("warm", None, [*FLAGS, "--model.indexer.top-k", 4], "top_k is 4"),
        ("warm", None, [*FLAGS, "--model.mtp", "--model.indexer.mtp"], "mtp is True"),
        ("warm", None, ["--model.indexer.top-k", 0], "no flag takes that away"),
        (None, "sparse", [], "Give that flag again"),
        (None, "dense", FLAGS, "it has dense attention"),
        ("warm", "sparse", [*FLAGS, "--model.indexer.top-k", 4], "top_k is 4"),
        ("warm", "sparse", ["--indexer", "frozen"], "indexer was train and is now frozen"),
        ("dense", "warm", FLAGS, "indexer was warm-up and is now train"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(source, resumed, flags, message, runs, tmp_path, capsys):
    out = shutil.copytree(runs / resumed, tmp_path / "out") if resumed else tmp_path / "out"
    start = ["--init-from", runs / source] if source else []
    assert message in refusal(capsys, "train", RECIPE_FILE, *start, "--out", out, *flags)


def test_the_second_stage_refuses_a_dense_model(runs, tmp_path, capsys):
    stage = f"{Path(__file__).parents[1]}/recipes/sparsify.py:sparse"
    assert "is dense" in refusal(capsys, "train", stage, "--init-from", runs / "dense", "--out", tmp_path)
    assert "is dense" in refusal(capsys, "plan", stage, "--gpus", 2048)


def test_a_plans_command_keeps_what_was_added_to_the_source(runs, capsys):
    start = [RECIPE_FILE, "--init-from", runs / "dense", "--indexer", "warm-up", *FLAGS, "--model.mtp"]
    capsys.readouterr()
    run("plan", *start, "--dtype", "float32", "--gpus", 1, "--top", 0, "--json")
    (entry,) = json.loads(capsys.readouterr().out)["layouts"]
    recipe, _ = parse("train", Options, [str(RECIPE_FILE), *shlex.split(entry["flags"])])
    assert recipe.model == replace(SPARSE.model, mtp=True)


@pytest.mark.parametrize("lora", [[], ["--lora.rank", 2]])
def test_stored_weights_take_on_the_wide_output(lora, runs, tmp_path, caplog):
    def train(out, step, *flags):
        start = "--init-from", runs / "dense", "--out", tmp_path / out, "--data.global-batch", 1, *lora
        run("train", RECIPE_FILE, *start, "--stop-at", step, *flags)
        return json.loads((tmp_path / out / "run.json").read_text())["settings"]["model"]["mla"][
            "wide_output"
        ]

    assert train("first", 1, "--model.mla.wide-output") and "do nothing" not in caplog.text
    assert not train("later", 1) and train("later", 2, "--model.mla.wide-output")
    assert "model.mla.wide_output was False" in caplog.text


def test_naming_the_default_mode_changes_no_setting(runs, tmp_path, caplog):
    out = shutil.copytree(runs / "sparse", tmp_path / "out")
    train(replace(DENSE, init_from=runs / "warm", indexer="train", steps=3), out)
    assert "Changed: steps" in caplog.text and "Changed: indexer" not in caplog.text


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (None, FLAGS, None),
        ("dense", [*FLAGS, "--indexer", "warm-up"], None),
        ("warm", ["--indexer", "frozen"], None),
        ("warm", ["--indexer", "warm-up"], "is sparse already"),
        ("warm", ["--lora.rank", 2, "--indexer-weight", 2], "indexer_weight does nothing"),
        ("warm", ["--indexer", "train", "--freeze", "*indexer*"], "freezes every indexer"),
        ("warm", ["--indexer-weight", 2, "--freeze", "*indexer*"], "indexer_weight does nothing"),
        (None, ["--indexer-weight", 2], "indexer_weight does nothing"),
        (None, [*FLAGS, "--model.indexer.top-k", 16], "attention is dense in this run"),
        (None, [*FLAGS, "--model.indexer.top-k", 1], "learn nothing"),
        (None, [*FLAGS, "--indexer", "frozen"], "keys at random"),
        (None, [*FLAGS, "--indexer", "warm-up"], "an untrained model"),
    ],
)
def test_a_setting_that_comes_to_nothing_is_named(source, flags, message, runs, tmp_path, caplog):
    start = ["--init-from", runs / source] if source else []
    run("train", RECIPE_FILE, *start, "--out", tmp_path, "--stop-at", 1, "--data.global-batch", 1, *flags)
    said = [
        x.getMessage() for x in caplog.records if x.levelname == "WARNING" and "indexer" in x.getMessage()
    ]
    assert [message in line for line in said] == [True] * bool(message)


def test_a_released_run_does_not_resume_as_a_sparse_one(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "released"))
    recipe = stored.recipes()["pretraining"]
    with pytest.raises(ConfigError, match="it has dense attention"):
        train(replace(recipe, model=replace(recipe.model, indexer=INDEXER)), stored.PRETRAINED)


def test_a_small_loss_can_be_read():
    line = describe({"loss": 2.5, "indexer_loss": 3.21e-6, "masked": 0})
    assert line == "loss 2.5000 | indexer loss 3.21e-06 | masked 0.0000"


def test_the_sampler_the_trainer_and_a_teacher_agree(runs):
    prompts = [Prompt("some text", domain="x"), Prompt("xy", domain="x")]
    task = Task(prompts, lambda *_: 0.0, samples=2, teachers={"x": runs / "sparse"})
    data = DataConfig(seq_len=20, global_batch=4, micro_batch=4)
    trainer = trainer_of(reinforcement(replace(DENSE, init_from=runs / "sparse", data=data), task))
    (batch,) = trainer.feed.train(1)
    log_probs = trainer.model.head.log_probs(trainer.model.hidden(batch), batch.targets)
    assert log_probs.count_nonzero() > 8 * INDEXER.top_k
    for name in ("old_log_prob", "teacher_log_prob"):
        torch.testing.assert_close(batch.extras[name], log_probs, rtol=0, atol=1e-10)
    assert trainer.step(2)["indexer_loss"] > 0


@pytest.mark.parametrize("lora", [LoraConfig(), LoraConfig(rank=2)], ids=["whole", "lora"])
def test_dpo_leaves_an_idle_mtp_layer_out_of_the_means(lora, tmp_path):
    pairs = write_pairs(tmp_path / "pairs", texts(TRIPLES))
    found = []
    for mtp in (False, True):
        model = replace(DENSE.model, mtp=mtp, indexer=replace(INDEXER, mtp=mtp))
        data = DataConfig((pairs,), seq_len=48, global_batch=1)
        trainer = Trainer(dpo_training(replace(DENSE, model=model, data=data, lora=lora), DPO()), Mesh())
        trainer.initialize()
        found.append({name: x.item() for name, x in trainer.step(1).items() if name != "flops"})
    assert found[0] == pytest.approx(found[1], rel=1e-12) and found[0]["loss"] == pytest.approx(math.log(2))
    assert found[0]["attention_kept"] > 0 and ("indexer_loss" in found[0]) == (not lora.rank)


def test_a_draft_model_trains_on_a_sparse_one(runs):
    found = trainer_of(draft_training(replace(DENSE, init_from=runs / "sparse"), 2)).step(1)
    assert found["grad_norm"] > 0 and "indexer_loss" not in found


def test_a_sparse_mtp_layer_is_no_draft_model():
    model = replace(SPARSE.model, mtp=True, indexer=replace(INDEXER, mtp=True))
    with pytest.raises(ConfigError, match="export the model without --mtp"):
        draft_training(replace(SPARSE, model=model), 2).build_model(Mesh())


def test_qat_trains_the_indexer_too():
    model = replace(SPARSE.model, moe=replace(SPARSE.model.moe, expert_width=32, latent_size=32))
    (trainer := Trainer(replace(SPARSE, model=model, qat=True), Mesh())).initialize()
    trainer.step(1)
    assert all(x.data.any() for x in trainer.zero.pieces("grad") if ".indexer." in x.part.name)


def test_the_ladder_keeps_the_indexers_proportions():
    base = k3_1_pro()
    base = replace(base, model=replace(base.model, indexer=replace(base.model.indexer, layers=(3, 91))))
    assert shaped(base.model, 768).indexer == IndexerConfig(2048, 4, 128)
    assert shaped(base.model, 32).indexer == IndexerConfig(2048, 1, 32)
    few = replace(base, model=replace(base.model, moe=DENSE.model.moe))
    assert (
        measure(few, 32).parameters
        > measure(replace(few, model=replace(few.model, indexer=IndexerConfig())), 32).parameters
    )


def planned(**changes):
    model = replace(SHORT_3B.model, indexer=IndexerConfig(128, 8, 64, layers=(5,)))
    return replace(SHORT_3B, model=model, **changes)


@pytest.mark.parametrize("mode", ["train", "warm-up"])
def test_a_plan_agrees_with_tracing_the_last_ranks_whole_step(mode):
    recipe = shortened(planned(layout=Layout(cp=4), indexer=mode), 4, 3, 2)
    cluster = replace(H100, gpu=replace(H100.gpu, rates={**H100.gpu.rates, "host_launches": 1e12}))
    planner, whole = Planner(recipe, 4, cluster), dry_run(recipe, 4, 3, cluster)
    peak, seconds = planner.of_rank(3)
    held = standing(planner.setting(recipe.layout, recipe.memory)).peak[0]
    assert peak - held == pytest.approx(whole.peak, rel=0.05)
    assert seconds == pytest.approx(whole.compute, rel=0.02)


@pytest.mark.parametrize("width", [32, 24])
def test_a_plan_names_the_sizes_that_no_kernel_takes(width, caplog):
    flags = ["--model.indexer.top-k", 64, "--model.indexer.head-dim", width]
    run("plan", "k3-small", "--gpus", 1, "--top", 0, *flags)
    assert ["select_keys" in x for x in caplog.messages if "plain torch" in x] == [True] * (width == 24)


def test_the_order_of_the_sparse_layers_does_not_count():
    assert IndexerConfig(4, layers=(8, 3, 3)) == IndexerConfig(4, layers=(3, 8))


def test_offloading_takes_the_selection_off_the_gpu():
    planner = Planner(planned(memory=MemoryConfig(offload=("all",))), 1, H100)
    costs, data = planner.setting(Layout(), planner.recipe.memory).costs, planner.recipe.data
    assert costs.kept[11] < 0.1 * 4 * 128 * data.seq_len * data.micro_batch < costs.offloaded[11]


def test_a_layout_need_not_divide_the_heads_of_sparse_layers():
    sparse = replace(SHORT_3B, model=replace(SHORT_3B.model, indexer=IndexerConfig(128)))
    assert "mla.num_heads" in Planner(SHORT_3B, 32, H100).refusal(Layout(cp=32))
    assert Planner(sparse, 32, H100).refusal(Layout(cp=32)) is None
