"""Kimi Linear, K3's older sibling, as transformers' own class reads and writes it."""

import math
import re
from typing import Any

from megak3.errors import ConfigError
from megak3.hf.shards import Stored
from megak3.kernels.activation import Activation
from megak3.model import K3Config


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
    """A config that `save_pretrained` wrote, with the keys that Moonshot's files have."""
    raw = dict(raw)
    if raw.get("model_max_length") is not None:
        raw.setdefault("max_position_embeddings", raw["model_max_length"])
    if "linear_num_heads" not in raw or not isinstance(kinds := raw.get("layer_types"), list):
        return raw
    if raw.get("num_experts_per_token") == 1 and raw.get("moe_renormalize"):
        raise ConfigError("moe_renormalize is true; with one expert a token, megak3 supports only false")
    sizes = {
        "num_heads": raw["linear_num_heads"],
        "head_dim": raw.get("linear_head_dim"),
        "short_conv_kernel_size": raw.get("linear_conv_kernel_dim"),
    }
    layers = {
        key: [number for number, kind in enumerate(kinds, 1) if kind == f"{word}_attention"]
        for key, word in (("full_attn_layers", "full"), ("kda_layers", "linear"))
    }
    raw["linear_attn_config"] = sizes | (raw.get("linear_attn_config") or {}) | layers
    if isinstance(kinds := raw.get("mlp_layer_types"), list):
        sparse = [number for number, kind in enumerate(kinds) if kind == "sparse"]
        first, layers_in_all = min(sparse, default=len(kinds)), len(kinds)
        fitting = (n for n in range(1, layers_in_all + 1) if sparse == [*range(first, layers_in_all, n)])
        if not (every := next((n for n in fitting if first % n == 0), None)):
            raise ConfigError("mlp_layer_types must be dense layers, and then every n-th layer sparse")
        raw |= {"first_k_dense_replace": first, "moe_layer_freq": every}
    return {"mla_use_nope": True} | raw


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
