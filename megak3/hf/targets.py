"""What each program wants of an exported directory, besides the weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from megak3.data.agreement import warn
from megak3.errors import ConfigError
from megak3.hf import names
from megak3.hf.config import QUANTIZATION, config_to_hf, multimodal_config, nested_config
from megak3.hf.kimi_linear import is_kimi_linear, native_keys
from megak3.hf.shards import json_bytes
from megak3.hf.side_files import (
    GENERATION,
    OUR_CODE,
    SOURCE_CODE,
    Files,
    document_end,
    one_or_all,
    parsed,
    side_files,
    stops_in,
    with_chat_template,
    with_stops,
)
from megak3.hf.tiktoken_json import with_tokenizer_json
from megak3.hf.weights import Convention, Weights
from megak3.model import K3Config

TargetName = Literal["any", "nemo", "vllm", "sglang", "transformers", "llama.cpp"]


@dataclass(frozen=True)
class Target:
    """What one program wants of a text-only K3."""

    architectures: tuple[str, ...]
    prefix: str = ""
    pads_a_log: bool = True
    code: bool = False
    """It runs modelling code from the directory."""


TARGETS: dict[TargetName, Target] = {
    # A program takes the first name that it knows. To SGLang, the last of these is an older model.
    "any": Target(("KimiK3ForCausalLM", "KimiK3LinearForCausalLM", "KimiLinearForCausalLM"), code=True),
    "nemo": Target(("KimiK3ForCausalLM",), prefix=names.TEXT_PREFIX),
    "vllm": Target(("KimiLinearForCausalLM",)),
    "sglang": Target(("KimiK3LinearForCausalLM",)),
    "transformers": Target(("KimiLinearForCausalLM",), pads_a_log=False, code=True),
    "llama.cpp": Target(("KimiLinearForCausalLM",), prefix=names.TEXT_PREFIX, pads_a_log=False),
}
_NEMO_CLASSES = TARGETS["nemo"].architectures


def dress(
    weights: Weights, name: TargetName, dtype: torch.dtype, mxfp4: bool
) -> tuple[Convention, dict[str, Any], Files]:
    """The tensors' form, config.json, and the other files."""
    config, target, files = weights.config, TARGETS[name], side_files(weights.files_dir)
    native = is_kimi_linear(config) and not mxfp4 and name != "nemo"
    nested = _is_nested(weights, name, native)
    theirs = _their_code(parsed(files, SOURCE_CODE), config, name, nested)
    files.pop(SOURCE_CODE, None)
    files = with_tokenizer_json(files, weights.tokenizer_dir)
    form = _form(weights, name, native, nested, bool(theirs))
    if name == "llama.cpp":
        _check_for_llama_cpp(config, mxfp4)
    if name == "nemo" and config.indexer:
        raise ConfigError(
            "NeMo Automodel 0.7.0 has no sparse attention, and would pass over model.indexer. For a later "
            "version that reads K3.1 Pro, --target vllm writes that release's layout"
        )
    _warn_of_mtp(config)

    files, stops = _with_stop_ids(weights, files)
    files = with_chat_template(files, weights.tokenizer_dir)
    text = config_to_hf(config)
    text |= {"eos_token_id": stops, "dtype": str(dtype).removeprefix("torch.")}
    # NeMo's K3 class would pass over the indexer.
    text["architectures"] = [x for x in target.architectures if not config.indexer or x not in _NEMO_CLASSES]
    if native:
        text |= native_keys(config)
    if native or name == "llama.cpp":  # these divide a lone expert's weight by itself, and K3 does not
        text["moe_renormalize"] &= config.moe.top_k > 1
    if name == "llama.cpp" and isinstance(stops, list):  # its converter takes one: the end of a turn
        ends = document_end(weights.tokenizer_dir)
        text["eos_token_id"] = [number for number in stops if number not in ends][-1]
    if mxfp4:
        text["quantization_config"] = QUANTIZATION
    ours = target.code and not (theirs or native)
    if ours:
        text["a_log_shape"] = form.a_log_shape
        files[OUR_CODE] = Path(__file__).with_name(OUR_CODE).read_bytes()
    if theirs.get("text_auto_map"):
        text["auto_map"] = theirs["text_auto_map"]

    raw = multimodal_config(text, config.vision) if config.vision else nested_config(text) if nested else text
    if theirs or ours:
        raw["auto_map"] = theirs.get("auto_map") or _our_classes(config, nested, form)
    return form, raw, files


def _is_nested(weights: Weights, name: TargetName, native: bool) -> bool:
    """Whether the export has the release's layout, with a `text_config`."""
    config = weights.config
    if config.vision:
        return True
    if config.indexer:
        # Only that layout has a model type which programs without sparse attention refuse. Weights that came
        # in the other keep it, unless transformers would take them for Kimi Linear; SiTU stops it.
        came_flat = weights.origin and not weights.origin.prefix
        return not (came_flat and TARGETS[name].code and config.activation.gate_cap)
    return (name == "llama.cpp" and not native) or (name == "vllm" and config.mtp)


def _their_code(source: dict[str, Any], config: K3Config, name: TargetName, nested: bool) -> dict[str, Any]:
    """What the source's config.json said of its code, if that code suits this export."""
    model_type = ("kimi_k31" if config.indexer else "kimi_k3") if nested else "kimi_linear"
    if name == "transformers" or source.get("model_type") != model_type:
        return {}
    has_model = any(auto.startswith("AutoModel") for auto in source["auto_map"])  # K3.1's release has none
    return {} if config.indexer and TARGETS[name].code and not has_model else source


def _form(weights: Weights, name: TargetName, native: bool, nested: bool, their_code: bool) -> Convention:
    target, heads = TARGETS[name], weights.config.kda.num_heads
    if native:
        return Convention("", (1, 1, heads, 1))
    if weights.origin and name == "any":
        renamed = nested and weights.config.indexer
        return replace(weights.origin, prefix=names.TEXT_PREFIX) if renamed else weights.origin
    padded = target.pads_a_log and not (their_code and target.code)  # Moonshot's code refuses padding
    a_log = (names.padded_heads(heads) if padded else heads,)
    return Convention(names.TEXT_PREFIX if nested else target.prefix, a_log)


def _with_stop_ids(weights: Weights, files: Files) -> tuple[Files, int | list[int] | None]:
    """The files with every stop id in generation_config.json, and config.json's `eos_token_id`."""
    config, imported = weights.config, weights.origin
    own = [] if config.eos_token_id is None else [config.eos_token_id]
    if not (stops := stops_in(files)) and not (imported and own):
        own += document_end(weights.tokenizer_dir)
    files = with_stops(files, [] if stops else own)
    if not (stops := [x for x in stops_in(files) if x < config.vocab_size]):
        warn(f"{weights.path} has no tokenizer or model.eos_token_id, so nothing will end its generations")
    known = {key: x for key in ("bos_token_id", "pad_token_id") if (x := getattr(config, key)) is not None}
    if stops and (generation := parsed(files, GENERATION)).keys() == {"eos_token_id"}:
        files[GENERATION] = json_bytes(known | generation)
    as_it_came = imported and own and not imported.lists_stops
    return files, one_or_all(own if as_it_came else stops)


def _our_classes(config: K3Config, nested: bool, form: Convention) -> dict[str, str]:
    outer, flat = "K31" if config.indexer else "K3", "K3Prefixed" if form.prefix else "K3"
    model = f"{outer}ForConditionalGeneration" if nested else f"{flat}ForCausalLM"
    classes = {"AutoConfig": f"{outer}Config" if nested else "K3TextConfig", "AutoModelForCausalLM": model}
    classes["AutoModel"] = model if form.prefix else "K3Model"
    return {auto: f"{OUR_CODE.removesuffix('.py')}.{name}" for auto, name in classes.items()}


def _warn_of_mtp(config: K3Config) -> None:
    if config.mtp and config.indexer:
        warn("vLLM 0.36 looks for an MTP layer only in dense models, so it will not draft with this one")
    elif config.mtp and config.mtp_normed:
        warn(
            "This MTP layer reads normed states (model.mtp_normed), so vLLM will draft worse with it. "
            "For vLLM, export without --mtp, and train a new layer on that export; see docs/exports.md"
        )
    elif config.draft:
        warn(
            "vLLM passes over this draft's fc_delta, so it will draft worse there than here. "
            "For vLLM, train the draft with --model.no-draft; see docs/exports.md"
        )


def _check_for_llama_cpp(config: K3Config, mxfp4: bool) -> None:
    needs: dict[str, object] = {
        f"model.kda.num_heads={config.kda.num_heads} to equal model.mla.num_heads={config.mla.num_heads}": (
            config.kda.num_heads == config.mla.num_heads
        ),
        "model.moe_every=1": config.moe_every == 1,
        "model.moe.num_shared of 1 or more": config.moe.num_shared,
        "no MTP layer (leave out --mtp)": not config.mtp,
        "an indexer in every MLA layer (model.indexer.layers=None)": not config.indexer
        or all(config.is_sparse(n) == config.is_mla(n) for n in range(config.num_layers)),
    }
    if is_kimi_linear(config):
        needs |= {
            "no --mxfp4 for Kimi Linear": not mxfp4,
            "model.mla.q_rank=None": not config.mla.q_rank,
            "model.moe.renormalize, and top_k of 2 or more": config.moe.renormalize and config.moe.top_k > 1,
        }
    else:
        needs |= {
            "model.attn_res_block": config.attn_res_block,
            "model.kda.full_rank_gate": config.kda.full_rank_gate,
            "model.activation.gate_cap and up_cap": config.activation.gate_cap and config.activation.up_cap,
        }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ConfigError(f"llama.cpp needs {'; '.join(unmet)}. For this model, use another --target")
