"""Stored adapters: their base, PEFT's folder and the merge. transformers and peft are the reference."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from megak3 import EvalConfig, Layout, LoraConfig, load_model, train
from megak3.checkpoint import files
from megak3.data import load_tokenizer
from megak3.engine.load import load_share
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import export_adapter, export_hf, import_hf, open_weights
from megak3.hf.adapter_rounding import survival
from megak3.hf.weights import HFWeights
from megak3.kernels import mxfp4
from megak3.layers.lora import shared_name
from megak3.model import base_alone
from megak3.parallel import Mesh
from tests.equivalence import RECIPE, row
from tests.ranks import run_ranks
from tests.runs import assert_same_run, stored_state
from tests.test_cli import refusal, run
from tests.test_hf import EXPERT, PACKED, assert_same_bits, tensors_in, trained_run, variant
from tests.test_rl import trainer_of
from tests.test_transformers import IDS, greedy, loaded, native_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

SETTINGS = {
    "own": LoraConfig(rank=3, alpha=6, expert_rank=2),
    "shared": LoraConfig(rank=2, alpha=3, share_latent=True, optimizer="muon"),
}
TUNING = replace(
    RECIPE,
    data=replace(RECIPE.data, global_batch=2),
    eval=EvalConfig(every=0),
    init_from=PACKED,
    lora=SETTINGS["own"],
    steps=2,
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run and its PEFT folder for each of `SETTINGS`, and the base with modelling code."""
    folder = tmp_path_factory.mktemp("adapters")
    export_hf(PACKED, folder / "base", mxfp4=True)
    for name, lora in SETTINGS.items():
        train(replace(TUNING, lora=lora), folder / name)
        export_adapter(folder / name, folder / f"{name}-peft", dtype=torch.float64)
    return folder


def with_adapter(base, adapter, **options):
    return peft.PeftModel.from_pretrained(loaded(base, torch.float64), adapter, **options)


def logits(source, **options):
    return load_model(source, dtype="float64", **options)(IDS).detach()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", SETTINGS)
def test_gradients_equal_pefts(runs, name):
    trainer = trainer_of(replace(TUNING, lora=SETTINGS[name], init_from=runs / name))
    batch = row([23, 14], seed=0)
    loss = trainer.backprop([batch])["loss"]
    ours = {piece.part.name: piece.data for piece in trainer.zero.pieces("grad")}

    model = with_adapter(runs / "base", runs / f"{name}-peft", is_trainable=True)
    outputs = torch.cat([model(input_ids=text[None]).logits[0] for text in batch.tokens.split([23, 14])])
    (expected := F.cross_entropy(outputs, batch.targets)).backward()
    theirs = {}
    for key, factor in model.base_model.model.named_parameters():
        if factor.requires_grad:
            key = key.replace(".default", "")
            key = key if key in ours else shared_name(key)
            theirs[key] = theirs.get(key, 0) + factor.grad
    assert all(grad.any() for grad in theirs.values())
    assert_equal((loss, ours), (expected.detach(), theirs))


@pytest.mark.parametrize("name", SETTINGS)
def test_base_plus_adapter_equals_the_merge(runs, tmp_path, name):
    export_hf(runs / name, tmp_path, dtype=torch.float64)
    model, ours = with_adapter(runs / "base", runs / f"{name}-peft"), load_model(runs / name, dtype="float64")
    expected = model(input_ids=IDS).logits
    assert (expected - logits(PACKED)).abs().max() > 0.5
    merged = loaded(tmp_path, "auto")
    for actual in ours(IDS), logits(runs / f"{name}-peft"), logits(tmp_path), merged(IDS).logits:
        assert_equal(actual, expected)
    assert model.generate(input_ids=IDS, max_new_tokens=4)[:, -4:].tolist() == greedy(ours, IDS.tolist(), 4)
    assert_equal(merged.state_dict(), model.merge_and_unload().state_dict())
    with base_alone(ours):
        assert_equal(ours(IDS), logits(PACKED))
    assert_equal(ours(IDS), expected)


def test_an_adapter_from_peft_loads_and_trains_on(runs, tmp_path):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["v_proj", "w2"], init_lora_weights=False)
    model = peft.get_peft_model(loaded(runs / "base", torch.float64), settings)
    model.save_pretrained(tmp_path / "adapter")
    expected = model(input_ids=IDS).logits
    assert_equal(logits(tmp_path / "adapter"), expected)

    further = replace(TUNING, init_from=tmp_path / "adapter", optimizer=replace(TUNING.optimizer, lr=0))
    with pytest.raises(ConfigError, match=r"give --lora\.rank 2 --lora\.alpha 5"):
        train(further, tmp_path / "run")
    train(replace(further, lora=LoraConfig(rank=2, alpha=5), steps=1), tmp_path / "run")
    assert_equal(logits(tmp_path / "run"), expected)


def test_the_tokenizer_that_a_trainer_saved_beside_the_adapter_is_used(runs, tmp_path):
    adapter = shutil.copytree(runs / "own-peft", tmp_path / "adapter")
    shutil.rmtree(adapter / "tokenizer")  # PEFT writes none
    base = shutil.copytree(runs / "base", tmp_path / "base")
    for folder in adapter, base:
        load_tokenizer("bytes").save(folder)
        (folder / "chat_template.jinja").write_text(folder.name)
    (base / "LICENSE").write_text("terms")
    (adapter / "training_args.bin").write_text("state")
    assert open_weights(adapter, base=base).tokenizer_dir == adapter
    export_hf(adapter, tmp_path / "merged", base=base)
    assert (tmp_path / "merged/chat_template.jinja").read_text() == "adapter"
    names = {path.name for path in (tmp_path / "merged").iterdir()}
    assert "LICENSE" in names and not names & {"training_args.bin", "adapter_config.json"}


@pytest.mark.parametrize("tokenizer", [False, True])
@pytest.mark.parametrize("config", [False, True])
def test_a_generation_config_beside_the_adapter_is_used(runs, tmp_path, tokenizer, config, caplog):
    adapter = shutil.copytree(runs / "own-peft", tmp_path / "adapter")
    shutil.rmtree(adapter / "tokenizer")
    base = shutil.copytree(runs / "base", tmp_path / "base")
    for folder in [base, adapter][: 1 + tokenizer]:
        load_tokenizer("bytes").save(folder)
    (base / "generation_config.json").write_text('{"eos_token_id": 5, "temperature": 2}')
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7, "temperature": 0.5}')
    (adapter / "chat_template.jinja").write_text("own")
    if config:
        shutil.copy(base / "config.json", adapter)
    export_hf(adapter, tmp_path / "merged", base=base)
    merged = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert {5, 7} <= set(merged["eos_token_id"]) and merged["temperature"] == 0.5
    assert (tmp_path / "merged/tokenizer.json").exists()
    assert ("chat_template.jinja is not read" in caplog.text) != tokenizer


def test_a_named_template_alone_beside_the_adapter_is_named(runs, tmp_path, caplog):
    adapter = shutil.copytree(runs / "own-peft", tmp_path / "adapter")
    (adapter / "additional_chat_templates").mkdir()
    (adapter / "additional_chat_templates/tool_use.jinja").write_text("own")
    export_hf(adapter, tmp_path / "merged", base=runs / "base")
    assert "tool_use.jinja is not read" in caplog.text


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"use_rslora": True}, {}, "use_rslora"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"alpha_pattern": {"w1": 3}}, {}, "alpha_pattern"),
        ({}, {"base_model.model.model.layers.1.mlp.experts.lora_A.weight": torch.zeros(8, 4)}, "stacks all"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({}, {"base_model.model.lm_head.weight": torch.zeros(128, 48)}, "lm_head"),
    ],
)
def test_other_kinds_of_adapter_are_refused(runs, tmp_path, keys, tensors, message):
    shutil.copytree(runs / "own-peft", tmp_path, dirs_exist_ok=True)
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    save_file(load_file(runs / "own-peft" / weights.name) | tensors, weights)
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path, base=PACKED)


def test_a_checkpoint_holds_only_the_adapter_and_resumes_on_other_ranks(runs, tmp_path):
    assert all(".lora_" in name for name in stored_state(runs / "own"))
    train(replace(TUNING, stop_at=1), tmp_path)
    run_ranks(4, train, replace(TUNING, layout=Layout(tp=2, ep=2)), tmp_path)
    assert_same_run(tmp_path, runs / "own", 1e-8)


@pytest.mark.parametrize("imported", [False, True])
def test_experts_are_read_packed(tmp_path, monkeypatch, imported):
    if imported:
        import_hf(PACKED, tmp_path)
    else:
        monkeypatch.setattr(mxfp4, "decode", None)
    trainer = trainer_of(replace(TUNING, init_from=tmp_path if imported else PACKED))
    held = {x.part.name: x.data for x in trainer.zero.pieces("weight") if x.data.dtype == torch.uint8}
    assert_same_bits(held, {name: x for name, x in tensors_in(PACKED).items() if ".experts." in name})


def test_a_model_without_adapters_can_stay_packed_too():
    model = load_share(open_weights(PACKED), Mesh(), torch.float64, packed=True)
    assert {x.dtype for name, x in model.named_parameters() if ".experts." in name} == {torch.uint8}
    assert_equal(model(IDS), logits(PACKED))


def test_another_base_is_refused_and_a_moved_one_can_be_pointed_to(runs, tmp_path, capsys):
    first, moved, out = tmp_path / "first", tmp_path / "moved", tmp_path / "run"
    tuning = replace(TUNING, init_from=variant(first, PACKED))
    train(replace(tuning, stop_at=1), out)
    run("export", out, tmp_path / "adapter", "--adapter", "--dtype", "float32")
    expected = logits(out)
    first.rename(moved)
    for source in out, tmp_path / "adapter":
        assert "--base DIR" in refusal(capsys, "export", source, tmp_path / "merged")
    with pytest.raises(CheckpointError, match=r"--lora\.base DIR"):
        train(tuning, out)

    variant(first, PACKED, {f"{EXPERT}_scale": tensors_in(PACKED)[f"{EXPERT}_scale"] + 1})
    for attempt in lambda: train(tuning, out), lambda: load_model(tmp_path / "adapter"):
        with pytest.raises(CheckpointError, match="holds other weights"):
            attempt()
    other = variant(tmp_path / "other", PACKED, config={"routed_scaling_factor": 2.0})
    for source in out, tmp_path / "adapter":
        with pytest.raises(CheckpointError, match=r"differs in model\.moe\.scale"):
            load_model(source, base=other)

    assert torch.equal(logits(out, base=moved), expected)
    run("export", tmp_path / "adapter", tmp_path / "merged", "--base", moved, "--dtype", "float32")
    assert (logits(tmp_path / "merged") - expected).abs().max() < 1e-3
    train(replace(tuning, lora=replace(tuning.lora, base=moved)), out)
    assert_same_run(out, runs / "own")
    assert open_weights(out).base.path == moved


def test_a_run_and_its_base_can_move_together(runs, tmp_path):
    (old := tmp_path / "old").mkdir()
    train(replace(TUNING, init_from=variant(old / "base", PACKED), stop_at=1), old / "run")
    old.rename(tmp_path / "new")
    (old / "base").mkdir(parents=True)
    train(replace(TUNING, init_from=None), tmp_path / "new/run")
    assert_same_run(tmp_path / "new/run", runs / "own")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": LoraConfig()}, r"not --lora\.rank 0"),
        ({"lora": replace(TUNING.lora, alpha=7)}, r"trained with --lora\.rank 3 --lora\.alpha 6"),
        ({"lora": replace(TUNING.lora, optimizer="muon")}, r"lora\.optimizer"),
        ({"freeze": ("*.o_proj.weight",)}, "o_proj"),
    ],
)
def test_a_run_does_not_resume_with_other_adapters(runs, tmp_path, changes, message):
    shutil.copytree(runs / "own", tmp_path, dirs_exist_ok=True)
    with pytest.raises((ConfigError, CheckpointError), match=message):
        train(replace(TUNING, steps=3, **changes), tmp_path)


def test_going_on_from_an_adapter_drops_no_part_of_it(runs, tmp_path):
    for changes in {"freeze": ("*.experts.*",)}, {"lora": replace(TUNING.lora, targets=("attention",))}:
        with pytest.raises(ConfigError, match="merged `megak3 export`"):
            train(replace(TUNING, init_from=runs / "own", **changes), tmp_path)


def test_only_a_frozen_mtp_layer_loses_its_adapters_and_says_so(tmp_path, caplog):
    trained_run(tmp_path / "base", replace(RECIPE.model, num_layers=2, mla_layers=(1,), mtp=True))
    tuning = replace(TUNING, init_from=tmp_path / "base", steps=1)
    train(tuning, tmp_path / "first")
    further = replace(tuning, init_from=tmp_path / "first", optimizer=replace(tuning.optimizer, lr=0))
    train(replace(further, freeze=("model.layers.2.*",)), tmp_path / "second")
    assert "The MTP layer is frozen" in caplog.text
    first, second = (load_model(tmp_path / name)(IDS % 48) for name in ("first", "second"))
    assert torch.equal(first, second)


def test_a_full_run_starts_from_the_merge(runs):
    trainer = trainer_of(replace(TUNING, init_from=runs / "shared", lora=LoraConfig()))
    assert_equal(trainer.model(IDS), logits(runs / "shared"))


def test_merging_holds_a_few_rows_at_a_time(runs, tmp_path, monkeypatch):
    export_hf(runs / "shared", tmp_path / "whole", mxfp4=True)
    sizes, read_into = [], HFWeights.read_into

    def noting(self, pieces):
        sizes.extend(piece.data.numel() for piece in pieces)
        read_into(self, pieces)

    weights = open_weights(runs / "shared")
    monkeypatch.setattr("megak3.hf.convert.open_weights", lambda *_, **__: weights)
    monkeypatch.setattr(files, "CHUNK", 1024)
    monkeypatch.setattr(HFWeights, "read_into", noting)
    export_hf(runs / "shared", tmp_path / "chunked", mxfp4=True)
    assert max(sizes) <= 1024
    assert_same_bits(tensors_in(tmp_path / "chunked"), tensors_in(tmp_path / "whole"))


def test_the_share_that_survives_mxfp4_is_the_exports(runs, tmp_path, capsys):
    run("export", runs / "own", tmp_path, "--mxfp4")

    def experts(model):
        return torch.cat([x.flatten() for name, x in model.state_dict().items() if ".experts." in name])

    before, rounded = (experts(loaded(x, torch.float64)) for x in (runs / "base", tmp_path))
    exact = experts(with_adapter(runs / "base", runs / "own-peft").merge_and_unload())
    update = exact - before
    kept, error = (rounded - before) @ update / (update @ update), (rounded - exact).norm() / update.norm()
    assert 0 < kept < 0.9
    found = survival(open_weights(runs / "own"), torch.bfloat16, experts=True, mxfp4=True)
    assert found == pytest.approx((kept.item(), error.item()))
    said = capsys.readouterr().out
    assert f"MXFP4 keeps {kept:.1%} of the routed experts' update" in said and "not in this export" in said


def test_experts_without_adapters_leave_as_they_came(tmp_path, monkeypatch):
    monkeypatch.setattr("megak3.hf.convert.encode", None)
    train(replace(TUNING, lora=LoraConfig(2, targets=("attention", "latent")), steps=1), tmp_path / "run")
    export_hf(tmp_path / "run", tmp_path / "out", mxfp4=True)
    before, after = tensors_in(PACKED), tensors_in(tmp_path / "out")
    changed = {name for name, x in before.items() if not torch.equal(x, after[name])}
    assert changed == {x for x in before if "proj" in x and ("self_attn." in x or "routed_expert_" in x)}


@pytest.mark.filterwarnings("ignore:The following rank_pattern keys")  # those for Moonshot's code
def test_kimi_linears_own_class_takes_the_adapter_and_gives_one(tmp_path):
    native_model().save_pretrained(tmp_path / "base")
    train(replace(TUNING, init_from=tmp_path / "base", steps=1), tmp_path / "run")
    export_adapter(tmp_path / "run", tmp_path / "ours")
    settings = peft.LoraConfig(r=2, target_modules=["f_b_proj", "up_proj"], init_lora_weights=False)
    made = peft.get_peft_model(native_model(), settings)
    made.save_pretrained(tmp_path / "theirs")
    for name, model in (
        ("ours", peft.PeftModel.from_pretrained(native_model(), tmp_path / "ours")),
        ("theirs", made),
    ):
        assert (
            model(input_ids=IDS).logits - logits(tmp_path / name, base=tmp_path / "base")
        ).abs().max() < 1e-3
