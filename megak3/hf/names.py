"""How the released files name, shape and type a logical tensor."""

import re

import torch

TEXT_PREFIX = "language_model."
_FLOAT32 = ("A_log", "dt_bias", "_conv1d.weight", ".o_norm.weight", "e_score_correction_bias")
_EXPERT = re.compile(r"\.experts\.\d+\.w[123]\.weight$")


def stored_name(name: str, prefix: str) -> str:
    """The multimodal layout prefixes the text model's names, and no others."""
    return prefix + name if name.startswith(("model.", "lm_head.")) else name


def logical_name(name: str) -> str:
    return name.removeprefix(TEXT_PREFIX)


def mxfp4_names(name: str) -> tuple[str, str]:
    return f"{name}_packed", f"{name}_scale"


def is_routed_expert(name: str) -> bool:
    return bool(_EXPERT.search(name))


def indexer_layer(name: str) -> int | None:
    """The layer, if this tensor belongs to an indexer."""
    found = re.match(r"model\.layers\.(\d+)\.self_attn\.indexer\.", name)
    return int(found[1]) if found else None


def is_a_log(name: str) -> bool:
    return name.endswith(".A_log")


def padded_heads(heads: int) -> int:
    """The length of a zero-padded `A_log`."""
    return -(-heads // 128) * 128


def released_dtype(name: str) -> torch.dtype:
    return torch.float32 if name.endswith(_FLOAT32) else torch.bfloat16
