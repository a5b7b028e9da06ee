"""DPO: against plain autograd on an export's modelling code, across layouts, and from the command line."""

import math
import random
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import megak3
from megak3 import DataConfig, EvalConfig, Layout, LoraConfig, MemoryConfig
from megak3.cli.prepare import prepare
from megak3.data import Corpus
from megak3.data.chat_rows import ChatRows
from megak3.engine.curriculum import Stage
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.hf.config import config_to_hf
from megak3.parallel import Mesh
from megak3.posttrain import DPO, dpo_training
from megak3.posttrain.preferences import PairFeed
from tests import micro_recipe
from tests.equivalence import MICRO, difference_from_one_process
from tests.runs import RECIPE_FILE, ROOT, metrics, stored_state
from tests.test_chat_shapes import jsonl
from tests.test_cli import refusal, run

_CHANCE = random.Random(0)
TRIPLES = [
    ["".join(_CHANCE.choices(letters, k=_CHANCE.randint(1, 7))) for letters in ("abcdef", "ghi", "jkl")]
    for _ in range(9)
]
MODEL = replace(MICRO, vocab_size=288, num_layers=3, mla_layers=(1,), pad_token_id=None)
LORA = LoraConfig(rank=2, alpha=6)
OBJECTIVE = DPO(beta=0.3, sft_weight=0.2)


def write_pairs(prefix, rows, **options):
    prefix.with_suffix(".jsonl").write_text(jsonl(rows))
    prepare([prefix.with_suffix(".jsonl")], tokenizer="bytes", out=prefix, pairs=True, **options)
    return str(prefix)


def texts(triples):
    return [{"chosen": f"{start} {good}", "rejected": f"{start} {bad}"} for start, good, bad in triples]


def rows_of(data):
    return ChatRows(Corpus(data.valid), seq_len=data.seq_len, vocab_size=288).rows


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Rows hold one to three pairs, and a validation ends with a row that holds none."""
    pairs = write_pairs(tmp_path_factory.mktemp("dpo") / "pairs", texts(TRIPLES))
    data = DataConfig((pairs,), pairs, seq_len=48, global_batch=4, micro_batch=1)
    assert rows_of(data) % 4
    base = replace(micro_recipe.recipe(), model=MODEL, data=data, eval=EvalConfig(2, 2), steps=2)
    return dpo_training(base, OBJECTIVE)


@pytest.mark.parametrize("lora", [LoraConfig(), LORA], ids=["precomputed", "lora"])
def test_the_second_steps_gradients_are_those_of_plain_autograd(recipe, lora):
    pytest.importorskip("transformers")
    from megak3.hf.modeling_megak3 import K3ForCausalLM, K3TextConfig

    def tensors(kind):
        return {piece.part.name: piece.data.clone() for piece in trainer.zero.pieces(kind)}

    def log_prob(weights, start, reply):
        ids = torch.tensor([[*f"{start} {reply}".encode(), 257]])
        logits = torch.func.functional_call(theirs, weights, (ids,), {"use_cache": False}).logits
        return -F.cross_entropy(logits[0, len(start) - 1 : -1], ids[0, len(start) :], reduction="sum")

    whole_epoch = replace(recipe.data, global_batch=rows_of(recipe.data))
    trainer = Trainer(replace(recipe, data=whole_epoch, lora=lora), Mesh())
    trainer.initialize()
    first = {name: x for name, x in tensors("weight").items() if ".lora_" not in name}
    assert trainer.step(1)["loss"].item() == pytest.approx(math.log(2), abs=1e-12)
    leaves = {name: x.requires_grad_() for name, x in tensors("weight").items()}
    found = trainer.step(2)

    theirs = K3ForCausalLM(K3TextConfig(**config_to_hf(MODEL), a_log_shape=[MODEL.kda.num_heads])).double()
    assert theirs.state_dict().keys() == first.keys()
    policy = {name: leaves[name] for name in first}
    for name in first:
        if (down := name.replace(".weight", ".lora_A.weight")) != name and down in leaves:
            policy[name] = first[name] + 3 * leaves[down.replace("lora_A", "lora_B")] @ leaves[down]
    ours, reference = (
        torch.stack([torch.stack([log_prob(weights, start, x) for x in both]) for start, *both in TRIPLES])
        for weights in (policy, first)
    )
    chosen, rejected = (0.3 * (ours - reference)).T
    expected = {
        "loss": torch.log1p(torch.exp(rejected - chosen)).mean(),
        "sft_loss": -ours[:, 0].sum() / sum(len(good) + 2 for _, good, _ in TRIPLES),
        "accuracy": (chosen > rejected).double().mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
    }
    assert (chosen - rejected).abs().max() > 0.1
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=1e-9, atol=1e-11)
    (expected["loss"] + 0.2 * expected["sft_loss"]).backward()
    grads = tensors("grad")
    assert len(grads) > 50
    for name, grad in grads.items():
        wanted = torch.zeros_like(grad) if leaves[name].grad is None else leaves[name].grad
        torch.testing.assert_close(grad, wanted, rtol=1e-8, atol=1e-11, msg=name)


@pytest.mark.parametrize(
    "changes",
    [
        {"layout": Layout(tp=2, cp=2, ep=2), "memory": MemoryConfig(recompute=("all",))},
        {"layout": Layout(pp=2, vp=2, ep=2, zero=2, overlap=True)},
        {"layout": Layout(pp=2, cp=2, ep=2, schedule="deferred"), "lora": LORA},
        {"layout": Layout(tp=2, ep=4, zero=2), "lora": LORA},
    ],
    ids=lambda changes: changes["layout"].flags(),
)
def test_layouts_equal_one_process(recipe, changes):
    recipe = replace(
        recipe, data=replace(recipe.data, micro_batch=1 + (changes["layout"].pp == 1)), **changes
    )
    error, name = difference_from_one_process(recipe, 4)
    assert error < 1e-8, name


def test_a_resumed_run_keeps_its_reference_and_refuses_pairs_that_it_never_scored(recipe, tmp_path):
    later = write_pairs(tmp_path / "later", texts(x[::-1] for x in TRIPLES[:3]))
    stage = Stage(2, seq_len=64, train=(later, *recipe.data.train))
    recipe = replace(recipe, model=replace(MODEL, mtp=True), steps=3, curriculum=(stage,))
    megak3.train(recipe, tmp_path / "whole")
    megak3.train(replace(recipe, stop_at=1), out := tmp_path / "parts")
    mtp = megak3.load_model(out).head.mtp.join
    other = replace(recipe.data, valid=write_pairs(tmp_path / "new", texts(TRIPLES[:2])))
    for changes, message in [
        ({"data": other}, "new, at seq_len=64, was not among"),
        ({"curriculum": (replace(stage, seq_len=80),)}, "seq_len=80, was not among"),
        ({"objective": DPO(beta=0.5, sft_weight=0.2)}, "beta was 0.3"),
    ]:
        with pytest.raises(ConfigError, match=message):
            megak3.train(replace(recipe, **changes), out)
    megak3.train(recipe, out)
    assert metrics(out) == metrics(tmp_path / "whole")
    torch.testing.assert_close(stored_state(out), stored_state(tmp_path / "whole"), rtol=0, atol=0)
    assert megak3.load_model(out).head.mtp.join.equal(mtp)


def test_dropout_gets_a_warning(recipe, caplog):
    model = recipe.build_model(Mesh())
    PairFeed(recipe, model)
    assert "Dropout" not in caplog.text
    model.units[1].add_module("dropout", torch.nn.Dropout(0.1))
    PairFeed(recipe, model)
    assert "Dropout acts on the policy" in caplog.text


def test_an_adapter_that_goes_on_is_its_own_reference(recipe, tmp_path):
    megak3.train(replace(recipe, steps=1), tmp_path / "base")
    for source, out in ("base", "first"), ("first", "second"):
        for stop in (1, 2):
            step = replace(recipe, lora=LORA, init_from=tmp_path / source, stop_at=stop)
            megak3.train(step, tmp_path / out)
        first, second = metrics(tmp_path / out)
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-12) and second["valid_loss"] < 0.68


def test_dpo_moves_held_out_preferences_from_the_command_line(tmp_path, capsys):
    """The preferred answers are in lower case. No prompt or answer of the validation is trained on."""
    chance = random.Random(1)
    words = ["".join(chance.choices("abcdefgh", k=6)) for _ in range(96)]
    rows = [{"prompt": x[:2], "chosen": x[2:], "rejected": x[2:].upper()} for x in words]
    pairs = write_pairs(tmp_path / "pairs", rows, valid_fraction=0.25)
    run("train", RECIPE_FILE, "--out", base := tmp_path / "base", "--steps", 1)
    data = ["--data.train", pairs, "--data.valid", f"{pairs}.valid", "--data.seq-len", 768]
    data += ["--data.global-batch", 2, "--data.micro-batch", 2, "--eval.batches", 3]
    command = ["train", ROOT / "recipes/stages.py:dpo", "--init-from", base, "--out", tmp_path / "run", *data]
    command += ["--no-qat", "--dtype", "float32", "--steps", 8, "--optimizer.lr", 0.02]
    run(*command, "--stop-at", 2)
    shutil.rmtree(base)
    run(*command)
    first, *_, last = metrics(tmp_path / "run")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert last["valid_accuracy"] > 0.85 and last["valid_loss"] < 0.5

    assert "must not be learned" in refusal(capsys, "train", RECIPE_FILE, "--out", base, *data)
    (tmp_path / "a.txt").write_text("text " * 400)
    run("prepare", tmp_path / "a.txt", "--tokenizer", "bytes", "--out", tmp_path / "text")
    dpo = ["train", ROOT / "recipes/stages.py:dpo", "--out", base, "--no-qat"]
    assert "text has none" in refusal(capsys, *dpo, "--data.train", tmp_path / "text")
    assert "needs --data.train" in refusal(capsys, *dpo)
