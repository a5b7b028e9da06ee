"""Exports in transformers and peft: through our modelling file, and Kimi Linear through its own class."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import megak3
from megak3.errors import ConfigError
from megak3.hf import export_hf, open_weights
from megak3.hf.config import config_from_hf
from megak3.hf.names import released_dtype
from megak3.inference import Sample, Sampling, generate
from megak3.kernels.activation import Activation
from megak3.recipes import load_recipe
from tests import micro_recipe
from tests.compare import GOLDEN
from tests.test_generation import drafted_states
from tests.test_hf import PACKED, TEXT, config_in, tensors_in, trained_run, variant
from tests.test_plan import H100, Planner, footprint

transformers = pytest.importorskip("transformers")

MICRO = micro_recipe.recipe().model
KIMI_LINEAR = replace(
    MICRO,
    attn_res_block=None,
    activation=Activation(None, None),
    kda=replace(MICRO.kda, gate_lower_bound=None, full_rank_gate=False),
    mla=replace(MICRO.mla, q_rank=None, output_gate=False),
    moe=replace(MICRO.moe, latent_size=None, latent_norm=False, num_shared=1, scale=2.446),
)
IDS = torch.randint(100, (2, 37), generator=torch.Generator().manual_seed(0))


def loaded(folder, dtype=torch.float32, trust_remote_code=True):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    assert not any(report.values())
    return model


def greedy(model, prompts, count):
    samples = [Sample(prompt, count) for prompt in prompts]
    generate(model, samples, sampling=Sampling(0))
    return [sample.tokens for sample in samples]


@pytest.mark.parametrize(
    ("source", "options"),
    [(TEXT, {}), (TEXT, {"target": "transformers"}), (PACKED, {"mxfp4": True}), (GOLDEN / "vision", {})],
)
def test_our_code_gives_the_logits_of_moonshots(tmp_path, source, options):
    export_hf(source, tmp_path, **options)
    model, expected = loaded(tmp_path), load_file(source / "expected.safetensors")
    images = {key: expected[key] for key in ("pixel_values", "grid_thws") if key in expected}
    out = model(expected["input_ids"], labels=expected["labels"], **images)
    assert (out.logits - expected["logits"]).abs().max() < 5e-4
    assert abs(out.loss - expected["loss"]) < 1e-5
    out.loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and (wanted := expected.get(f"grad.{name}")) is not None:
            wanted = wanted[: len(parameter)]
            assert (parameter.grad - wanted).abs().max() <= 2e-3 * wanted.abs().max(), name
    model = loaded(tmp_path, "auto")
    assert all(x.dtype == released_dtype(name) for name, x in model.state_dict().items())
    narrow = model(expected["input_ids"], **images).logits
    assert narrow.dtype == torch.bfloat16 and (narrow - expected["logits"]).abs().median() < 0.3


def test_it_generates_from_the_released_processors_inputs(tmp_path):
    export_hf(GOLDEN / "vision", tmp_path)
    expected, ours = load_file(GOLDEN / "vision/expected.safetensors"), megak3.load_model(tmp_path)
    ids, grids = expected["input_ids_unexpanded"][:1], expected["grid_thws"][:2]
    images = {"pixel_values": expected["pixel_values"][: grids.prod(1).sum()], "grid_thws": grids}
    out = loaded(tmp_path).generate(ids, max_new_tokens=3, **images)
    assert torch.equal(ours(out[:, :-1], **images)[0, -3:].argmax(1), out[0, -3:])


@pytest.mark.parametrize("ids", ["input_ids", "input_ids_unexpanded"])
def test_each_beam_and_sample_sees_its_rows_images(tmp_path, ids):
    export_hf(GOLDEN / "vision", tmp_path)
    model, expected = loaded(tmp_path), load_file(GOLDEN / "vision/expected.safetensors")
    pixels = (expected["pixel_values"].clamp(-1, 1) * 127.5 + 127.5).to(torch.uint8)
    given = {"grid_thws": expected["grid_thws"], "attention_mask": torch.ones_like(expected[ids])}
    given |= {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    (once,) = model.generate(expected[ids], pixel_values=pixels / 127.5 - 1, **given).logits
    for way in {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}:
        (twice,) = model.generate(expected[ids], pixel_values=pixels, **given, **way).logits
        assert len(once) > 1 and (twice - once.repeat_interleave(2, 0)).abs().max() < 1e-4


@pytest.mark.parametrize(
    "config",
    [
        replace(MICRO, mtp=True),
        replace(KIMI_LINEAR, attn_res_block=2, moe_every=2, moe=replace(MICRO.moe, top_k=1, num_shared=0)),
    ],
)
def test_padded_batches_generate_our_greedy_tokens(tmp_path, config):
    trained_run(tmp_path / "run", config)
    export_hf(tmp_path / "run", tmp_path / "out", dtype=torch.float64, mtp=config.mtp)
    model, ours = loaded(tmp_path / "out", "auto"), megak3.load_model(tmp_path / "run", dtype="float64")
    mask = torch.ones_like(IDS)
    mask[0, :19] = mask[1, 20:23] = 0
    prompts = [row[kept.bool()].tolist() for row, kept in zip(IDS, mask, strict=True)]
    torch.testing.assert_close(model(IDS, mask).logits[1, mask[1] > 0], ours(torch.tensor(prompts[1:]))[0])
    options = {"attention_mask": mask, "max_new_tokens": 6}
    assert model.generate(IDS, **options)[:, -6:].tolist() == greedy(ours, prompts, 6)
    beams = [model.generate(IDS, num_beams=3, use_cache=cached, **options) for cached in (True, False)]
    assert torch.equal(*beams)


@pytest.mark.parametrize("length", [1, 6])
def test_the_mtp_layer_drafts_as_vllm_wires_it(tmp_path, length):
    """vLLM 0.36's wiring, written out over the export's tensors."""
    trained_run(tmp_path / "run", replace(MICRO, mtp=True))
    export_hf(tmp_path / "run", tmp_path / "out", dtype=torch.float64, mtp=True)
    model, layer = loaded(tmp_path / "out", "auto"), f"model.layers.{MICRO.num_layers}."
    own = {name.removeprefix(layer): x for name, x in tensors_in(tmp_path / "out").items() if layer in name}
    code = sys.modules[type(model).__module__]
    block = torch.nn.ModuleDict(
        {"self_attn": code.MLA(model.config), "block_sparse_moe": code.MoE(model.config)}
    )
    assert not block.double().load_state_dict(own, strict=False).missing_keys

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[2:], own[f"{name}.weight"], MICRO.norm_eps)

    before_norm, ids, expected = [], IDS[:1], []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.extend(inputs))
    model(ids[:, :length])
    states = before_norm[0]
    for end in range(length, length + 3):
        embedded = model.model.embed_tokens(ids[:, 1 : end + 1]) * (torch.arange(end) > 0)[:, None]
        x = torch.cat([norm(embedded, "enorm"), norm(states, "hnorm")], 2) @ own["eh_proj.weight"].T
        x = x + block.self_attn(norm(x, "input_layernorm"), torch.ones(1, end).bool(), code.K3Cache())
        x = x + block.block_sparse_moe(norm(x, "post_attention_layernorm"))
        expected.append(norm(x, "shared_head.norm")[0, -1])
        states = torch.cat([states, x[:, -1:]], 1)

    ours, text = megak3.load_model(tmp_path / "out", dtype="float64"), [*ids[0].tolist(), 0, 0, 0, 0]
    (actual,) = drafted_states(ours, text, length, [text[length + 1 : length + 4]])
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=1e-8)

    model.save_pretrained(tmp_path / "saved")
    assert not open_weights(tmp_path / "saved").config.mtp


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
def test_peft_trains_an_adapter_and_the_merge_comes_back(tmp_path):
    peft = pytest.importorskip("peft")
    export_hf(PACKED, tmp_path / "base", mxfp4=True)
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(loaded(tmp_path / "base"), settings)
    model.gradient_checkpointing_enable()
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    assert all(x.grad.any() for x in model.parameters() if x.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "adapter")
    logits, tokens = model(input_ids=IDS).logits, model.generate(input_ids=IDS[:1], max_new_tokens=3)
    assert (logits - megak3.load_model(PACKED)(IDS)).abs().max() > 0.5
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    ours = megak3.load_model(tmp_path / "merged")
    assert (logits - ours(IDS)).abs().max() < 5e-4
    assert tokens[:, -3:].tolist() == greedy(ours, IDS[:1].tolist(), 3)


ELSEWHERE = """
import json, sys
sys.modules["megak3"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
batch = tokenizer(sys.argv[2:], return_tensors="pt", padding=True)
print(json.dumps(model.generate(**batch, max_new_tokens=5)[:, -5:].tolist()))
"""


def test_a_run_generates_where_megak3_is_not_installed(tmp_path):
    megak3.train(replace(micro_recipe.recipe(), steps=1), tmp_path / "run")
    export_hf(tmp_path / "run", tmp_path / "out", dtype=torch.float64)
    texts = ["naïve 你好", "x"]
    command = [sys.executable, "-c", ELSEWHERE, "out", *texts]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    ours = megak3.load_model(tmp_path / "run", dtype="float64")
    assert json.loads(done.stdout) == greedy(ours, [list(text.encode()) for text in texts], 5)


def test_our_code_refuses_what_it_would_get_wrong(tmp_path):
    export_hf(TEXT, tmp_path)
    with pytest.raises(ValueError, match="packed documents"):
        loaded(tmp_path)(IDS[:1, :4], position_ids=torch.tensor([[0, 1, 0, 1]]))
    (tmp_path / "config.json").write_text(json.dumps(config_in(tmp_path) | {"megak3_architecture": {"a": 1}}))
    with pytest.raises(ValueError, match="--recipe"):
        loaded(tmp_path)


def native_model(**changes):
    torch.manual_seed(0)
    sizes = dict.fromkeys(["qk_nope_head_dim", "v_head_dim", "kv_lora_rank", "linear_head_dim"], 8)
    sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "linear_num_heads"], 2)
    sizes |= {"vocab_size": 288, "hidden_size": 16, "intermediate_size": 24, "moe_intermediate_size": 12}
    sizes |= {"num_hidden_layers": 4, "qk_rope_head_dim": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.KimiLinearConfig(
        layer_types=[f"{kind}_attention" for kind in ("linear", "full", "linear", "full")],
        max_position_embeddings=65536,
        **{"bos_token_id": 256, "eos_token_id": [257, 262], "pad_token_id": 258} | sizes | changes,
    )
    model = transformers.KimiLinearForCausalLM(config).eval()
    for x in model.state_dict().values():
        x.add_(0.2 * torch.randn_like(x))
    return model


@pytest.mark.parametrize(
    ("changes", "saving"),
    [
        ({}, {"max_shard_size": "20KB"}),
        ({"q_lora_rank": 8, "mlp_layer_types": ["dense", "dense", "sparse", "dense"]}, {}),
        ({"mlp_layer_types": ["sparse"] * 4}, {"save_original_format": False}),
    ],
)
def test_kimi_linear_comes_in_trains_and_goes_out(tmp_path, changes, saving):
    theirs = native_model(**changes)
    theirs.save_pretrained(tmp_path / "in", **saving)
    assert (megak3.load_model(tmp_path / "in")(IDS) - theirs(IDS).logits).abs().max() < 1e-4

    megak3.train(replace(micro_recipe.recipe(), steps=3, init_from=tmp_path / "in"), tmp_path / "run")
    export_hf(tmp_path / "run", tmp_path / "out", dtype=torch.float32)
    theirs, ours = loaded(tmp_path / "out", trust_remote_code=False), megak3.load_model(tmp_path / "run")
    assert type(theirs) is transformers.KimiLinearForCausalLM and not [*(tmp_path / "out").glob("*.py")]
    assert (ours(IDS) - theirs(IDS).logits).abs().max() < 1e-4
    assert theirs.generate(IDS, max_new_tokens=4)[:, -4:].tolist() == greedy(ours, IDS.tolist(), 4)
    assert theirs.config.max_position_embeddings == 65536
    assert theirs.generation_config.eos_token_id == [257, 262]
    theirs.save_pretrained(tmp_path / "again")
    assert open_weights(tmp_path / "again").config == open_weights(tmp_path / "run").config


def test_the_kimi_linear_recipe_is_the_released_model_and_fits_one_node():
    recipe, theirs = (
        load_recipe(str(GOLDEN.parents[2] / "recipes/kimi_linear.py")),
        transformers.KimiLinearConfig(),
    )
    ours = config_from_hf(json.loads(theirs.to_json_string()))
    assert replace(ours, mla_layers=None) == recipe.model  # that class's default has its MLA layers elsewhere
    assert footprint(Planner(recipe, 8, H100).setting(recipe.layout, recipe.memory)).problem(H100) is None


def test_a_config_for_the_native_class_is_read_as_that_class_reads_it(tmp_path):
    native_model().save_pretrained(tmp_path / "in")
    export_hf(tmp_path / "in", out := tmp_path / "out", dtype=torch.float32)
    clean = json.loads((out / "config.json").read_text())
    absent = {"rms_norm_eps", "routed_scaling_factor", "num_shared_experts", "num_experts_per_token"}
    sparse = {key: x for key, x in clean.items() if key not in absent} | {"num_experts_per_tok": 3}
    (out / "config.json").write_text(json.dumps(sparse))
    assert (megak3.load_model(out)(IDS) - loaded(out, trust_remote_code=False)(IDS).logits).abs().max() < 1e-4
    for edit, message in [
        ({"num_experts_per_token": 1}, "moe_renormalize"),
        ({"num_experts_per_tok": 3}, "num_experts_per_tok=3"),
        ({"mlp_layer_types": ["sparse", "sparse", "dense", "sparse"]}, "mlp_layer_types"),
        ({"layer_types": ["full_attention"]}, "must split layers"),
        ({"is_causal": False}, "is_causal"),
        ({"model_max_length": 7}, "model_max_length=7"),
        ({"linear_num_heads": 2, "linear_attn_config": [1], "layer_types": []}, "linear_attn_config"),
    ]:
        with pytest.raises(ConfigError, match=message):
            config_from_hf(clean | edit)


def test_a_lone_expert_keeps_its_weight_in_the_native_class(tmp_path):
    trained_run(tmp_path / "run", replace(KIMI_LINEAR, moe=replace(KIMI_LINEAR.moe, top_k=1)))
    export_hf(tmp_path / "run", tmp_path / "out", dtype=torch.float32)
    difference = megak3.load_model(tmp_path / "run")(IDS) - loaded(tmp_path / "out")(IDS).logits
    assert difference.abs().max() < 1e-3


@pytest.mark.parametrize(
    ("key", "value"),
    [("mlp_layer_types", ["sparse", "sparse", "dense", "sparse"]), ("num_experts_per_token", 1)],
)
def test_a_native_config_that_we_would_get_wrong_is_refused(tmp_path, key, value):
    native_model().save_pretrained(tmp_path / "saved")
    with pytest.raises(ConfigError, match=r"mlp_layer_types|moe_renormalize"):
        open_weights(variant(tmp_path / "changed", tmp_path / "saved", config={key: value}))
