"""Kimi Linear, K3's older sibling, as transformers' own class reads and writes it."""

import math
import re
from typing import Any

from megak3.errors import ConfigError
from megak3.hf.shards import Stored
from megak3.kernels.activation import Activation
from megak3.model import K3Config

_SYNONYMS = {  # that class takes either key of a pair, and Moonshot's code only the first
    "max_position_embeddings": "model_max_length",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
_DEFAULTS = {  # that class's, where Moonshot's code has others
    "first_k_dense_replace": 1,
    "max_position_embeddings": 1048576,
    "mla_use_nope": True,
    "num_shared_experts": 1,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 2.446,
}
_KDA_SIZES = {
    "num_heads": ("linear_num_heads", 32),
    "head_dim": ("linear_head_dim", 128),
    "short_conv_kernel_size": ("linear_conv_kernel_dim", 4),
}


def is_kimi_linear(config: K3Config) -> bool:
    """Whether that class computes this model. It passes over the keys of K3's additions."""
    kda, moe = config.kda, config.moe
    additions = config.attn_res_block, moe.latent_size, kda.full_rank_gate, kda.gate_lower_bound
    others = config.mla.output_gate, config.vision, not moe.num_shared, not config.mla.shared_key_dim
    return config.activation == Activation(None, None) and not any((*additions, *others, config.indexer))


def native_keys(config: K3Config) -> dict[str, Any]:
    return {
        "architectures": ["KimiLinearForCausalLM"],
        "mlp_layer_types": ["sparse" if config.is_moe(n) else "dense" for n in range(config.num_layers)],
        "model_max_length": config.max_positions,
    }


def with_released_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """A config that was written for that class, with the keys that Moonshot's files have."""
    raw = dict(raw)
    if raw.get("model_max_length") is not None:
        raw.setdefault("max_position_embeddings", raw["model_max_length"])
    if not raw.keys() & {"linear_num_heads", "mlp_layer_types"}:
        return raw
    for key, other in _SYNONYMS.items():
        if raw.get(other) is not None and raw.setdefault(key, raw[other]) != raw[other]:
            raise ConfigError(f"{key}={raw[key]} and {other}={raw[other]} are one setting; make them equal")
    raw = _DEFAULTS | raw
    if raw.get("num_experts_per_token") == 1 and raw.get("moe_renormalize", True):
        raise ConfigError("moe_renormalize is true; with one expert a token, megak3 supports only false")
    if isinstance(given := raw.get("linear_attn_config") or {}, dict):
        sizes = {key: raw.get(other, default) for key, (other, default) in _KDA_SIZES.items()}
        raw["linear_attn_config"] = sizes | given | _mixers(raw.get("layer_types"))
    return raw | _expert_layers(raw)


def _mixers(kinds: Any) -> dict[str, list[int]]:
    return {
        key: [number for number, kind in enumerate(kinds, 1) if kind == f"{word}_attention"]
        for key, word in (("full_attn_layers", "full"), ("kda_layers", "linear"))
        if isinstance(kinds, list)
    }


def _expert_layers(raw: dict[str, Any]) -> dict[str, int]:
    """`mlp_layer_types` decides, since that class reads it first."""
    if not isinstance(kinds := raw.get("mlp_layer_types"), list):
        return {}
    sparse = [number for number, kind in enumerate(kinds) if kind == "sparse"]
    first = min(sparse, default=len(kinds))
    own = raw["first_k_dense_replace"], raw.get("moe_layer_freq", 1)
    for dense, every in own, *((first, n) for n in range(1, len(kinds) + 1)):
        usable = type(dense) is type(every) is int and every > 0
        if usable and sparse == [n for n in range(dense, len(kinds)) if n % every == 0]:
            return {"first_k_dense_replace": dense, "moe_layer_freq": every}
    raise ConfigError("mlp_layer_types must be dense layers, and then every n-th layer sparse")


def with_released_names(stored: dict[str, Stored], config: K3Config) -> dict[str, Stored]:
    """`save_pretrained` misnames the dense MLP, and on request keeps its own fused tensors."""
    if not is_kimi_linear(config):
        return stored
    tensors = {}
    for name, values in stored.items():
        if found := re.fullmatch(r"(model\.layers\.(\d+))\.(?:mlp|block_sparse_moe)\.(.+)", name):
            ffn = "block_sparse_moe" if config.is_moe(int(found[2])) else "mlp"
            name = f"{found[1]}.{ffn}.{found[3]}"
        owner, _, last = name.replace(".forget_gate.", ".").rpartition(".")
        if owner.endswith(".conv1d"):
            for letter, rows in zip("qkv", _split(values, 3), strict=True):
                tensors[f"{owner.removesuffix('conv1d')}{letter}_conv1d.weight"] = rows
        elif owner.endswith(".experts") and len(values.shape) == 3:
            matrices = ("w1", "w3") if last == "gate_up_proj" else ("w2",)
            flat = values._replace(shape=(math.prod(values.shape[:2]), values.shape[2]))
            for number, rows in enumerate(_split(flat, values.shape[0] * len(matrices))):
                tensors[f"{owner}.{number // len(matrices)}.{matrices[number % len(matrices)]}.weight"] = rows
        else:
            tensors[f"{owner}.{last}"] = values
    return tensors if len(tensors) >= len(stored) else stored  # two names for one tensor: let the check say


def _split(values: Stored, count: int) -> list[Stored]:
    shape = (values.shape[0] // count, *values.shape[1:])
    size = math.prod(shape) * values.dtype.itemsize
    return [values._replace(start=values.start + n * size, shape=shape) for n in range(count)]
