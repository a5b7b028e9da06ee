"""K3.1 Pro's format, in and out. The references are llama.cpp's logits, transformers and peft."""

import json
import re
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from megak3 import EvalConfig, LoraConfig, load_model, train
from megak3.cli.convert import import_
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import export_adapter, export_hf, import_hf, names, open_weights
from megak3.hf.config import config_from_hf, config_to_hf
from megak3.hf.convert import plan_export
from megak3.hf.weights import Convention
from megak3.layers import IndexerConfig
from megak3.model import build_model
from megak3.model.config import K3_1_PRO
from tests import micro_recipe
from tests.compare import GOLDEN
from tests.test_hf import (
    RELEASED,
    assert_same_bits,
    config_in,
    released_text_tensors,
    round_trip,
    tensors_in,
    trained_run,
    variant,
)
from tests.test_transformers import IDS, KIMI_LINEAR, MICRO, greedy, loaded, transformers

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

SPARSE = GOLDEN / "sparse"
EXPECTED, DSA = load_file(SPARSE / "expected.safetensors"), config_in(SPARSE)["dsa_config"]
INDEXER = IndexerConfig(top_k=5, num_heads=2, head_dim=8)  # a quarter of its scores tie at 0.0 or -0.0
SMALL = replace(MICRO, mla_layers=(0, 2), indexer=INDEXER)
BRIEF = replace(micro_recipe.quick(), steps=1, eval=EvalConfig(every=0))
RELEASE = ("kimi_k31", ["KimiK31ForConditionalGeneration"])


def labels_in(folder):
    return config_in(folder)["model_type"], config_in(folder)["architectures"]


def error_of(logits):
    return (logits - EXPECTED["logits"]).abs().max()


def test_the_fixture_gives_llama_cpps_logits_by_every_way_in(tmp_path):
    import_(SPARSE, tmp_path / "imported")
    export_hf(tmp_path / "imported", tmp_path / "flat")
    export_hf(tmp_path / "imported", tmp_path / "nested", target="vllm")
    import_hf(tmp_path / "nested", tmp_path / "again")
    assert_same_bits(tensors_in(tmp_path / "flat"), tensors_in(SPARSE))
    assert config_in(tmp_path / "flat")["dsa_config"] == DSA
    assert "KimiK3ForCausalLM" not in config_in(tmp_path / "flat")["architectures"]
    assert error_of(load_model(SPARSE, dtype="float64")(EXPECTED["input_ids"])) < 1e-3
    for source in SPARSE, *(tmp_path / name for name in ("imported", "flat", "again")):
        assert open_weights(source).config == open_weights(SPARSE).config
        assert error_of(load_model(source)(EXPECTED["input_ids"])) < 3e-3


def test_the_release_is_k3_1_pro():
    layers = RELEASED["text_config"]["linear_attn_config"]["full_attn_layers"]
    sparse = DSA | {"dsa_layers": layers, "index_topk": 2048, "index_head_dim": 128}
    text = RELEASED["text_config"] | {"dsa_config": sparse}
    config = config_from_hf(RELEASED | {"model_type": "kimi_k31", "text_config": text})
    assert config.vision and replace(config, vision=None) == K3_1_PRO
    assert config_to_hf(K3_1_PRO)["dsa_config"] == sparse

    shapes = {"wq_b.weight": (4096, 1536), "wk.weight": (128, 7168), "weights_proj.weight": (32, 7168)}
    shapes |= {"k_norm.weight": (128,), "k_norm.bias": (128,)}
    released = released_text_tensors() | {
        f"language_model.model.layers.{n - 1}.self_attn.indexer.{name}": (shape, torch.bfloat16)
        for n in layers
        for name, shape in shapes.items()
    }
    form = Convention(names.TEXT_PREFIX, (128,))
    outputs = plan_export(build_model(K3_1_PRO).parts(), form, names.released_dtype, mxfp4=True)
    assert (
        len(layers) == 24 and {x.spec.name: x.spec[1:] for x in outputs}.items() ^ released.items() == set()
    )


@pytest.mark.parametrize(
    ("changes", "mtp", "numbers"),
    [
        ({"skip_top_k_offset": 0}, False, [1, 3]),
        ({"layers": (2,), "skip_top_k_offset": 1}, False, [3]),
        ({}, True, [1, 3]),
        ({"layers": (0,), "mtp": True}, True, [1, 4]),
    ],
)
def test_configs_round_trip(changes, mtp, numbers):
    config = replace(SMALL, mtp=mtp, indexer=replace(INDEXER, **changes))
    raw = json.loads(json.dumps(config_to_hf(config)))
    assert raw["dsa_config"]["dsa_layers"] == numbers and config_from_hf(raw) == config
    assert raw["dsa_config"].get("index_skip_topk_offset") == changes.get("skip_top_k_offset")
    assert "dsa_config" not in config_to_hf(MICRO)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("index_rope_dim", 16),
        ("index_topk_freq", 4),
        ("indexer_use_fp8", True),
        ("index_k_norm_type", "rmsnorm"),
        ("index_norm_eps", 1e-6),
        ("index_kpool", 4),
        ("index_topk", 0),
        ("index_num_heads", None),
        ("index_head_dim", -1),
        *(("dsa_layers", x) for x in ([], [3, 4], [4, 4, 5], [4, 5, 6], [4.0, 5], [[4]], "all")),
    ],
)
def test_a_dsa_config_that_we_cannot_represent_is_refused_by_key(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps(config_in(SPARSE) | {"dsa_config": DSA | {key: value}}))
    with pytest.raises(ConfigError, match=rf"config\.json: (dsa_config has )?{key}\b"):
        open_weights(tmp_path)


def test_a_setting_in_the_wrong_place_is_refused():
    text = config_in(SPARSE)
    nested = {"model_type": "kimi_k31", "text_config": text}
    assert config_from_hf(nested | {"dsa_config": text["dsa_config"]}) == config_from_hf(text)
    with pytest.raises(ConfigError, match="only inside text_config"):
        config_from_hf(nested | {"dsa_config": DSA | {"index_topk": 7}})
    with pytest.raises(ConfigError, match="index_topk is read only inside dsa_config"):
        config_from_hf(text | {"index_topk": 7})


def test_the_config_and_the_tensors_must_agree_on_the_indexers(tmp_path):
    removed = dict.fromkeys(name for name in tensors_in(SPARSE) if ".indexer." in name)
    for n, (tensors, config, words) in enumerate(
        [
            ({}, {"dsa_config": None}, r"layers \[4, 5\].* no dsa_config"),
            ({}, {"dsa_config": DSA | {"dsa_layers": [5]}}, r"layers \[4, 5\].*dsa_layers is \[5\]"),
            (removed, {}, r"no layer.*dsa_layers is \[4, 5\]"),
        ]
    ):
        with pytest.raises(CheckpointError, match=words):
            open_weights(variant(tmp_path / str(n), SPARSE, tensors, config))
    with pytest.raises(ConfigError, match=r"kimi_k31.*no dsa_config"):
        config_from_hf(RELEASED | {"model_type": "kimi_k31"})
    with pytest.raises(ConfigError, match="dsa_config needs q_lora_rank"):
        open_weights(variant(tmp_path / "rank", SPARSE, config={"q_lora_rank": None}))


@pytest.mark.parametrize("keep", [False, True])
def test_a_sparse_mtp_layer_is_named_only_where_it_is_kept(tmp_path, keep):
    config = replace(SMALL, mtp=True, indexer=replace(INDEXER, mtp=True))
    trained_run(tmp_path / "run", config)
    export_hf(tmp_path / "run", tmp_path / "out", mtp=keep)
    assert config_in(tmp_path / "out")["text_config"]["dsa_config"]["dsa_layers"] == [1, 3] + [4] * keep
    assert load_model(tmp_path / "out").config == (config if keep else SMALL)
    loaded(tmp_path / "out").save_pretrained(tmp_path / "saved")
    assert config_in(tmp_path / "saved")["model_type"] == "kimi_k31"
    assert load_model(tmp_path / "saved").config == SMALL


def test_every_target_gets_the_release_layout_or_refuses(tmp_path):
    config = replace(SMALL, kda=replace(SMALL.kda, num_heads=4))
    masters = trained_run(tmp_path / "run", config)
    for target in "any", "transformers", "vllm", "sglang", "llama.cpp":
        export_hf(tmp_path / "run", tmp_path / target, target=target)
        assert labels_in(tmp_path / target) == RELEASE and open_weights(tmp_path / target).config == config
        assert tensors_in(tmp_path / target).keys() == {names.TEXT_PREFIX + name for name in masters}
    trained_run(tmp_path / "mixed", replace(config, indexer=replace(INDEXER, layers=(2,))))
    for source, target in ("run", "nemo"), ("mixed", "llama.cpp"):
        with pytest.raises(ConfigError, match=r"model\.indexer"):
            export_hf(tmp_path / source, tmp_path / "refused", target=target)
    assert not (tmp_path / "refused").exists()


def test_transformers_alone_never_takes_it_for_a_dense_model(tmp_path, monkeypatch):
    # An earlier test's remote code must not answer for these model types.
    monkeypatch.setattr(transformers.CONFIG_MAPPING, "_extra_content", {})
    monkeypatch.setattr(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, "_extra_content", {})
    linear = replace(KIMI_LINEAR, mla=replace(KIMI_LINEAR.mla, q_rank=8), indexer=INDEXER)
    trained_run(tmp_path / "run", linear)
    export_hf(tmp_path / "run", tmp_path / "trained")
    flat = tmp_path / "flat"
    flat.mkdir()
    (flat / "config.json").write_text(json.dumps(config_to_hf(linear)))
    tensors = {names.logical_name(name): x for name, x in tensors_in(tmp_path / "trained").items()}
    save_file(tensors, flat / "model.safetensors")
    export_hf(flat, tmp_path / "imported")
    export_hf(SPARSE, tmp_path / "fixture")
    for name, words in ("trained", "custom code"), ("imported", "custom code"), ("fixture", "situ"):
        with pytest.raises((ValueError, KeyError), match=words):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, trust_remote_code=False)
    assert (loaded(tmp_path / "imported")(IDS).logits - load_model(flat)(IDS)).abs().max() < 1e-3


@pytest.mark.parametrize("source", [GOLDEN / "text", GOLDEN / "vision"], ids=["flat", "nested"])
def test_a_model_made_sparse_leaves_its_sources_classes_behind(tmp_path, source):
    classes = {"AutoConfig": "dense.Config", "AutoModelForCausalLM": "dense.Model"}
    dense = variant(tmp_path / "dense", source, config={"auto_map": classes})
    (dense / "dense.py").write_text("raise AssertionError")
    config = replace(open_weights(dense).config, indexer=INDEXER)
    import_hf(dense, tmp_path / "imported")
    trained_run(tmp_path / "run", config, open_weights(tmp_path / "imported").files_dir)
    export_hf(tmp_path / "run", tmp_path / "out", dtype=torch.float64)
    assert labels_in(tmp_path / "out") == RELEASE and (tmp_path / "out/dense.py").exists()
    assert "dense." not in (tmp_path / "out/config.json").read_text()
    assert type(loaded(tmp_path / "out", "auto")).__name__ == "K31ForConditionalGeneration"


def test_a_source_whose_code_has_no_model_gets_ours(tmp_path):
    export_hf(SPARSE, tmp_path / "nested", target="vllm")
    theirs = {"AutoConfig": "theirs.Config"}
    source = variant(tmp_path / "source", tmp_path / "nested", config={"auto_map": theirs})
    (source / "theirs.py").write_text("raise AssertionError")
    export_hf(source, tmp_path / "vllm", target="vllm")
    assert config_in(tmp_path / "vllm")["auto_map"] == theirs
    assert error_of(loaded(round_trip(source, tmp_path))(EXPECTED["input_ids"]).logits) < 3e-3


def test_mxfp4_leaves_the_indexer_alone(tmp_path):
    export_hf(SPARSE, tmp_path, mxfp4=True)
    indexers = {name: x for name, x in tensors_in(tmp_path).items() if ".indexer." in name}
    assert_same_bits(indexers, {name: x for name, x in tensors_in(SPARSE).items() if ".indexer." in name})
    ignored = [x.removeprefix("re:") for x in config_in(tmp_path)["quantization_config"]["ignore"]]
    assert len(indexers) == 10 and all(any(re.fullmatch(x, name) for x in ignored) for name in indexers)
    theirs, ours = loaded(tmp_path, torch.float64), load_model(tmp_path, dtype="float64")
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS))


def test_our_code_gives_llama_cpps_logits_in_the_released_dtypes(tmp_path):
    export_hf(SPARSE, tmp_path, target="transformers")
    assert error_of(loaded(tmp_path)(EXPECTED["input_ids"]).logits) < 3e-3
    model = loaded(tmp_path, "auto")
    assert all(x.dtype == names.released_dtype(name) for name, x in model.state_dict().items())
    assert (model(EXPECTED["input_ids"]).logits - EXPECTED["logits"]).abs().median() < 0.1


def test_an_edit_that_our_code_would_ignore_is_refused_there_and_here(tmp_path):
    trained_run(tmp_path / "run", SMALL)
    export_hf(tmp_path / "run", out := tmp_path / "out")
    clean = json.dumps(config_in(out))
    for place, key, value in [
        ("dsa_config", "index_rope_dim", 16),
        ("dsa_config", "index_topk_freq", 4),
        ("dsa_config", "indexer_use_fp8", True),
        ("dsa_config", "index_k_norm_type", "rmsnorm"),
        ("dsa_config", "index_norm_eps", 1e-3),
        ("dsa_config", "index_topk", 0),
        ("dsa_config", "index_topk", 2.5),
        ("dsa_config", "index_top_k", 2),
        ("dsa_config", "dsa_layers", []),
        ("dsa_config", "dsa_layers", [1, 2, 3]),
        ("text_config", "dsa_config", None),
        ("text_config", "index_topk", 7),
        ("text_config", "mla_use_nope", False),
        ("text_config", "num_expert_group", 2),
        ("text_config", "moe_router_activation_func", "softmax"),
        ("top", "index_topk", 7),
        ("top", "dsa_config", DSA),
    ]:
        top = json.loads(clean)
        text = top["text_config"]
        {"top": top, "text_config": text, "dsa_config": text["dsa_config"]}[place][key] = value
        (out / "config.json").write_text(json.dumps(top))
        with pytest.raises(ValueError, match=key):
            loaded(out)
        with pytest.raises(ConfigError, match=key):
            open_weights(out)


def test_our_code_follows_a_later_top_k_and_refuses_an_indexer_without_weights(tmp_path):
    trained_run(tmp_path / "run", SMALL)
    export_hf(tmp_path / "run", out := tmp_path / "out")
    model = loaded(out)
    before = model(IDS).logits
    model.config.get_text_config().dsa_config["index_topk"] = 1
    model.save_pretrained(tmp_path / "saved")
    after = model(IDS).logits
    assert not torch.equal(after, before) and torch.equal(after, loaded(tmp_path / "saved")(IDS).logits)
    kept = {name: x for name, x in tensors_in(out).items() if ".2.self_attn.indexer." not in name}
    save_file(kept, out / "model.safetensors")
    with pytest.raises(ValueError, match=r"lack .*layers\.2\.self_attn\.indexer"):
        loaded(out)


def test_padded_batches_generate_our_greedy_tokens(tmp_path, monkeypatch):
    trained_run(tmp_path / "run", SMALL)
    export_hf(tmp_path / "run", tmp_path / "out", dtype=torch.float64)
    model, ours = loaded(tmp_path / "out", "auto"), load_model(tmp_path / "run", dtype="float64")
    monkeypatch.setattr(sys.modules[type(model).__module__], "QUERIES", 16)
    mask = torch.ones_like(IDS)
    mask[0, :34] = mask[1, 20:23] = 0  # the first prompt outgrows top_k while it is decoded
    prompts = [row[kept.bool()].tolist() for row, kept in zip(IDS, mask, strict=True)]
    options = {"attention_mask": mask, "max_new_tokens": 6}
    out = model.generate(IDS, output_logits=True, return_dict_in_generate=True, **options)
    tokens = out.sequences[:, -6:].tolist()
    assert tokens == greedy(ours, prompts, 6)
    for row, prompt in enumerate(prompts):
        expected = ours(torch.tensor([prompt + tokens[row]]))[0]
        torch.testing.assert_close(model(IDS, mask).logits[row, mask[row] > 0], expected[:-6])
        torch.testing.assert_close(torch.stack(out.logits)[:, row], expected[-7:-1].float())
    beams = [model.generate(IDS, num_beams=3, use_cache=cached, **options) for cached in (True, False)]
    assert torch.equal(*beams)


@pytest.mark.parametrize("trained", [False, True])
def test_adapters_over_a_sparse_base_go_to_peft_and_come_back(tmp_path, trained):
    peft, base = pytest.importorskip("peft"), SPARSE
    if trained:
        train(replace(BRIEF, model=SMALL), base := tmp_path / "run")
    train(replace(BRIEF, init_from=base, lora=LoraConfig(rank=2)), tmp_path / "lora")
    export_adapter(tmp_path / "lora", tmp_path / "adapter", dtype=torch.float64)
    export_hf(base, tmp_path / "base", dtype=torch.float64)
    export_hf(tmp_path / "lora", tmp_path / "merged", dtype=torch.float64)
    model = peft.PeftModel.from_pretrained(loaded(tmp_path / "base", "auto"), tmp_path / "adapter")
    expected = model(input_ids=IDS).logits
    assert (expected - load_model(base, dtype="float64")(IDS)).abs().max() > 0.1
    for name in "lora", "adapter", "merged":
        torch.testing.assert_close(load_model(tmp_path / name, dtype="float64")(IDS), expected)


def test_the_indexer_takes_no_adapter(tmp_path):
    peft, adapter = pytest.importorskip("peft"), tmp_path / "adapter"
    export_hf(SPARSE, tmp_path / "base")
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(loaded(tmp_path / "base", torch.float64), settings)
    model.save_pretrained(adapter)
    torch.testing.assert_close(load_model(adapter, dtype="float64")(IDS), model(input_ids=IDS).logits)

    owner, file = (
        "base_model.model.model.layers.3.self_attn.indexer.wk",
        adapter / "adapter_model.safetensors",
    )
    extra = {f"{owner}.lora_A.weight": torch.ones(2, 48), f"{owner}.lora_B.weight": torch.ones(32, 2)}
    save_file({name: x.clone() for name, x in load_file(file).items()} | extra, file)
    with pytest.raises(CheckpointError, match=r"adapts the indexer.*indexer\.wk\.lora_A"):
        open_weights(adapter)
