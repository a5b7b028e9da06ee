"""Between `config.json` and `K3Config`."""

import json
import math
import re
from dataclasses import replace
from typing import Any

from megak3.errors import ConfigError
from megak3.hf.kimi_linear import with_released_keys
from megak3.kernels.activation import Activation
from megak3.kernels.mxfp4 import BLOCK
from megak3.layers.config import IndexerConfig, KDAConfig, MLAConfig, MoEConfig, VisionConfig
from megak3.model.config import K3Config

REQUIRED: Any = object()

# By section of K3Config: field -> (key, allowed types, what Moonshot's code takes an absent key to mean).
_FIELDS: dict[str, dict[str, tuple[str, Any, Any]]] = {
    "": {
        "vocab_size": ("vocab_size", int, REQUIRED),
        "hidden_size": ("hidden_size", int, REQUIRED),
        "num_layers": ("num_hidden_layers", int, REQUIRED),
        "num_dense_layers": ("first_k_dense_replace", int, 0),
        "moe_every": ("moe_layer_freq", int, 1),
        "dense_width": ("intermediate_size", int, REQUIRED),
        "attn_res_block": ("attn_res_block_size", int | None, None),
        "norm_eps": ("rms_norm_eps", float, 1e-6),
        "init_std": ("initializer_range", float, 0.02),
        "max_positions": ("max_position_embeddings", int, 4096),
        "bos_token_id": ("bos_token_id", int | None, None),
        "pad_token_id": ("pad_token_id", int | None, None),
    },
    "kda": {
        "num_heads": ("num_heads", int, REQUIRED),
        "head_dim": ("head_dim", int, REQUIRED),
        "conv_taps": ("short_conv_kernel_size", int, REQUIRED),
        "gate_lower_bound": ("gate_lower_bound", float | None, None),
        "full_rank_gate": ("use_full_rank_gate", bool, False),
    },
    "mla": {
        "num_heads": ("num_attention_heads", int, REQUIRED),
        "q_rank": ("q_lora_rank", int | None, None),
        "kv_rank": ("kv_lora_rank", int, REQUIRED),
        "key_dim": ("qk_nope_head_dim", int, REQUIRED),
        "shared_key_dim": ("qk_rope_head_dim", int, REQUIRED),
        "value_dim": ("v_head_dim", int, REQUIRED),
        "output_gate": ("mla_use_output_gate", bool, False),
    },
    "indexer": {
        "top_k": ("index_topk", int, REQUIRED),
        "num_heads": ("index_num_heads", int, REQUIRED),
        "head_dim": ("index_head_dim", int, REQUIRED),
        "skip_top_k_offset": ("index_skip_topk_offset", int | None, None),
    },
    "moe": {
        "num_experts": ("num_experts", int, REQUIRED),
        "top_k": ("num_experts_per_token", int, REQUIRED),
        "expert_width": ("moe_intermediate_size", int, REQUIRED),
        "num_shared": ("num_shared_experts", int, 0),
        "latent_size": ("routed_expert_hidden_size", int | None, None),
        "latent_norm": ("latent_moe_use_norm", bool, False),
        "renormalize": ("moe_renormalize", bool, True),
        "scale": ("routed_scaling_factor", float, 1.0),
    },
    "vision": {
        "num_layers": ("vt_num_hidden_layers", int, REQUIRED),
        "hidden_size": ("vt_hidden_size", int, REQUIRED),
        "mlp_width": ("vt_intermediate_size", int, REQUIRED),
        "num_heads": ("vt_num_attention_heads", int, REQUIRED),
        "patch_size": ("patch_size", int, REQUIRED),
        "max_frames": ("init_pos_emb_time", int, REQUIRED),
        "projector_eps": ("projector_ln_eps", float, REQUIRED),
    },
    "activation": {
        "gate_cap": ("activation_situ_beta", float, REQUIRED),
        "up_cap": ("activation_situ_linear_beta", float | None, None),
    },
}

# Keys of which we can represent one value only.
_FIXED = {
    "model_type": "kimi_linear",
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "tie_word_embeddings": False,
    "topk_group": 1,
    "topk_method": "noaux_tc",
}
_FIXED_INDEXER = {
    "index_k_norm_type": "layernorm",
    "index_rope_dim": 0,
    "index_topk_freq": 1,
    "indexer_use_fp8": False,
}
_FIXED_VISION = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "merge_kernel_size": [2, 2],
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "patch_embed_proj_bias": False,
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}
_POSITION_GRID = ("init_pos_emb_height", "init_pos_emb_width")

QUANTIZATION: dict[str, Any] = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "global_compression_ratio": None,
    "kv_cache_scheme": None,
    "ignore": [
        f"re:.*{pattern}.*"
        for pattern in (
            "self_attn",
            "shared_experts",
            r"mlp\.(gate|up|gate_up|down)_proj",
            "lm_head",
            "vision_tower",
            "mm_projector",
        )
    ],
    "config_groups": {
        "group_0": {
            "format": "mxfp4-pack-quantized",
            "targets": ["Linear"],
            "input_activations": None,
            "output_activations": None,
            "weights": {
                "type": "float",
                "num_bits": 4,
                "symmetric": True,
                "strategy": "group",
                "group_size": BLOCK,
                "scale_dtype": "torch.uint8",
                "dynamic": False,
                "observer": "minmax",
                "observer_kwargs": {},
                "actorder": None,
                "block_structure": None,
                "zp_dtype": None,
            },
        }
    },
}


def config_from_hf(raw: dict[str, Any]) -> K3Config:
    """Either layout. What `K3Config` cannot represent is refused by its key."""
    if raw.get("model_type") not in ("kimi_k3", "kimi_k31"):
        return _text_from_hf(with_released_keys(raw))
    _require(raw, "tie_word_embeddings", False)
    inner = _get(raw, "text_config", dict, REQUIRED)
    if raw.get("dsa_config") not in (None, inner.get("dsa_config")):
        raise ConfigError("dsa_config is read only inside text_config; move it there")
    text = _text_from_hf(inner)
    if text.indexer:
        _refuse_stray_sizes(raw, inner["dsa_config"])
    elif raw["model_type"] == "kimi_k31":
        raise ConfigError('model_type is "kimi_k31", but text_config has no dsa_config; restore it')
    if not (vision := _get(raw, "vision_config", dict | None, None)):
        return text
    fields = {field: _get(vision, *rule) for field, rule in _FIELDS["vision"].items()}
    widths = {"mm_hidden_size": fields["hidden_size"], "text_hidden_size": text.hidden_size}
    for key, value in (_FIXED_VISION | widths).items():
        _require(vision, key, value)
    width, heads = _get(vision, "qkv_hidden_size", int, REQUIRED), fields["num_heads"]
    if heads < 1 or width < 1 or width % (4 * heads):
        raise ConfigError(f"qkv_hidden_size={width} must be a multiple of 4 × vt_num_attention_heads={heads}")
    rows, columns = (_get(vision, key, int, REQUIRED) for key in _POSITION_GRID)
    tower = VisionConfig(
        head_dim=width // heads,
        position_grid=(rows, columns),
        factorized=_get(vision, "factorized_attention", bool, False),
        placeholder_id=_get(raw, "media_placeholder_token_id", int, REQUIRED),
        **fields,
    )
    return replace(text, vision=tower)


def _text_from_hf(raw: dict[str, Any]) -> K3Config:
    for key, value in (_FIXED | {"rope_scaling": None, "attention_bias": False, "is_causal": True}).items():
        _require(raw, key, value)
    for key in ("model_type", "mla_use_nope"):
        _get(raw, key, str | bool, REQUIRED)
    for key in ("quant_method", "format"):
        _require(_get(raw, "quantization_config", dict | None, None) or {}, key, QUANTIZATION[key])
    linear = _get(raw, "linear_attn_config", dict, REQUIRED)

    def read(section: str, source: dict[str, Any]) -> dict[str, Any]:
        return {field: _get(source, *rule) for field, rule in _FIELDS[section].items()}

    if (activation := _get(raw, "hidden_act", str, "silu")) not in ("situ", "silu"):
        raise ConfigError(f'hidden_act is "{activation}"; megak3 supports "situ" and "silu"')
    if (mtp_layers := _get(raw, "num_nextn_predict_layers", int, 0)) not in (0, 1):
        raise ConfigError(f"num_nextn_predict_layers is {mtp_layers}; megak3 supports 0 and 1")
    config = K3Config(
        eos_token_id=next(iter(stop_ids(raw)), None),
        mtp=bool(mtp_layers),
        draft=_get(raw, "megak3_draft", bool, False),
        # The first release wrote neither key, and files from other programs have the second.
        mtp_normed=bool(mtp_layers)
        and _get(raw, "megak3_mtp_normed", bool, "transformers_version" not in raw),
        kda=KDAConfig(**read("kda", linear)),
        mla=MLAConfig(**read("mla", raw)),
        moe=MoEConfig(**read("moe", raw)),
        activation=Activation(**read("activation", raw)) if activation == "situ" else Activation(None, None),
        **read("", raw),
    )
    if raw.get("num_key_value_heads") is not None:
        _require(raw, "num_key_value_heads", config.mla.num_heads)

    mla, kda = (_get(linear, key, list, REQUIRED) for key in ("full_attn_layers", "kda_layers"))
    if any(type(n) is not int for n in mla + kda) or sorted(mla + kda) != [*range(1, config.num_layers + 1)]:
        raise ConfigError(
            f"full_attn_layers and kda_layers must split layers 1 to num_hidden_layers={config.num_layers}"
        )
    if sorted(mla) != _layer_lists(config)["full_attn_layers"]:
        config = replace(config, mla_layers=tuple(sorted(n - 1 for n in mla)))
    sparse = _get(raw, "dsa_config", dict | None, None)
    if sparse is None:
        return config
    _refuse_stray_sizes(raw, sparse)
    return replace(config, indexer=_indexer_from_hf(sparse, config))


def _refuse_stray_sizes(outer: dict[str, Any], sparse: dict[str, Any]) -> None:
    for key, *_ in _FIELDS["indexer"].values():
        if outer.get(key) not in (None, sparse.get(key)):  # DeepSeek's configs have them there
            raise ConfigError(f"{key} is read only inside dsa_config; move it there")


def _indexer_from_hf(raw: dict[str, Any], dense: K3Config) -> IndexerConfig:
    fixed = _FIXED_INDEXER | {"index_norm_eps": dense.norm_eps}  # llama.cpp reads that one
    for key, value in fixed.items():
        _require(raw, key, value)
    if unknown := raw.keys() - {"dsa_layers", *fixed, *(key for key, *_ in _FIELDS["indexer"].values())}:
        raise ConfigError(
            f"dsa_config has {', '.join(sorted(unknown))}, which megak3 does not know; "
            "remove what has no effect on the model"
        )
    fields = {field: _get(raw, *rule) for field, rule in _FIELDS["indexer"].items()}
    if fields["top_k"] < 1:
        raise ConfigError(f"index_topk={fields['top_k']} must be at least 1")
    numbers, mla = _get(raw, "dsa_layers", list, REQUIRED), _layer_lists(dense)["full_attn_layers"]
    own, mtp = [n for n in mla if n in numbers], dense.mtp and dense.num_layers + 1 in numbers
    if not own or len(numbers) != len(own) + mtp or any(type(n) is not int for n in numbers):
        raise ConfigError(
            f"dsa_layers is {json.dumps(numbers)}; it must name some of full_attn_layers, {mla}, once each"
            + f", and may add the MTP layer, {dense.num_layers + 1}" * dense.mtp
        )
    return IndexerConfig(layers=None if own == mla else tuple(n - 1 for n in own), mtp=mtp, **fields)


def dsa_layers(config: K3Config) -> list[int]:
    """The sparse layers, counted from 1, with the MTP layer."""
    return [n + 1 for n in range(config.num_layers + config.mtp) if config.is_sparse(n)]


def stop_ids(raw: dict[str, Any]) -> list[int]:
    """`eos_token_id`, which is one id, a list of them, or null."""
    value = raw.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if any(type(number) is not int or number < 0 for number in ids):
        raise ConfigError(f"eos_token_id is {json.dumps(value)}; expected a token id, or a list of them")
    return ids


def in_hf_terms(message: str) -> str:
    """Respell the fields that a message of `K3Config`'s names, as config.json does."""
    keys = {
        f"model.{section}.{field}".replace("..", "."): rule[0]
        for section, fields in _FIELDS.items()
        for field, rule in fields.items()
    }
    keys["model.indexer"] = "dsa_config"
    keys["model.mtp"] = "num_nextn_predict_layers"
    keys["model.vision.placeholder_id"] = "media_placeholder_token_id"
    keys["model.vision.position_grid"] = f"({', '.join(_POSITION_GRID)})"
    return re.sub(r"model(\.\w+)+", lambda match: keys.get(match[0], match[0]), message)


def config_to_hf(config: K3Config) -> dict[str, Any]:
    """Every key of the text model, since programs disagree on what an absent one means."""

    def write(section: str) -> dict[str, Any]:
        source = getattr(config, section) if section else config
        return {key: getattr(source, field) for field, (key, *_) in _FIELDS[section].items()}

    if config.activation.gate_cap is None and config.activation.up_cap is not None:
        raise ConfigError("config.json cannot express model.activation.up_cap without gate_cap")
    derived = {
        "eos_token_id": config.eos_token_id,
        "hidden_act": "silu" if config.activation.gate_cap is None else "situ",
        "linear_attn_config": write("kda") | _layer_lists(config),
        "num_key_value_heads": config.mla.num_heads,
        "num_nextn_predict_layers": int(config.mtp),
        **({"megak3_draft": True} if config.draft else {}),
        **({"megak3_mtp_normed": config.mtp_normed} if config.mtp else {}),
        "use_cache": True,
        "use_grouped_topk": True,
    }
    if config.indexer:
        sizes = {key: value for key, value in write("indexer").items() if value is not None}
        derived["dsa_config"] = {"dsa_layers": dsa_layers(config)} | sizes | _FIXED_INDEXER
    return _FIXED | write("") | write("mla") | write("moe") | write("activation") | derived


def multimodal_config(text: dict[str, Any], vision: VisionConfig) -> dict[str, Any]:
    """The multimodal layout around a finished text config."""
    tower = {key: getattr(vision, field) for field, (key, *_) in _FIELDS["vision"].items()}
    tower |= _FIXED_VISION | dict(zip(_POSITION_GRID, vision.position_grid, strict=True))
    tower |= {
        "_attn_implementation": "flash_attention_2",
        "mm_hidden_size": vision.hidden_size,
        "qkv_hidden_size": vision.num_heads * vision.head_dim,
        "text_hidden_size": text["hidden_size"],
    }
    if vision.factorized:  # a key of our own: the release has no such option
        tower["factorized_attention"] = True
    return nested_config(text) | {
        "ignore_index": -100,
        "image_placeholder": "<|kimi_image_placeholder|>",
        "media_placeholder_token_id": vision.placeholder_id,
        "vision_config": tower,
    }


def nested_config(text: dict[str, Any]) -> dict[str, Any]:
    """The release's outer config, with no tower."""
    repeated = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "tie_word_embeddings")
    version = "31" if "dsa_config" in text else "3"
    return {key: text[key] for key in repeated} | {
        "architectures": [f"KimiK{version}ForConditionalGeneration"],
        "model_type": f"kimi_k{version}",
        "text_config": text | {"architectures": ["KimiLinearForCausalLM"]},
    }


def _layer_lists(config: K3Config) -> dict[str, list[int]]:
    numbers = range(1, config.num_layers + 1)  # these lists count from 1, and tensor names from 0
    return {
        "full_attn_layers": [n for n in numbers if config.is_mla(n - 1)],
        "kda_layers": [n for n in numbers if not config.is_mla(n - 1)],
    }


def _get(source: dict[str, Any], key: str, kind: Any, default: Any) -> Any:
    value = source.get(key, default)
    if value is REQUIRED:
        raise ConfigError(f"{key} is missing")
    if type(value) is int and isinstance(0.0, kind):
        value = float(value)
    if type(value) not in getattr(kind, "__args__", (kind,)) or (
        type(value) is float and not math.isfinite(value)
    ):
        raise ConfigError(f"{key} is {json.dumps(value)}; expected {getattr(kind, '__name__', kind)}")
    return value


def _require(source: dict[str, Any], key: str, value: object) -> None:
    if source.get(key, value) != value:
        raise ConfigError(f"{key} is {json.dumps(source[key])}; megak3 supports only {json.dumps(value)}")
