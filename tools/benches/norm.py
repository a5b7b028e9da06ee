"""The gated head norm and the plain RMS norm, against FLA's."""

from collections.abc import Iterator
from functools import partial

import torch

from megak3.kernels.norm import gated_norm, rms_norm

from .harness import Case, Op, randn

EPS = 1e-5


def cases() -> Iterator[Case]:
    for tokens, heads in [(8192, 96), (16384, 16)]:
        inputs = randn(tokens, heads, 128), randn(tokens, heads, 128), randn(128, dtype=torch.float32)
        yield Case(
            f"gated norm, {tokens} × {heads} heads", inputs, partial(gated_norm, eps=EPS), {"FLA": fla_gated}
        )
    inputs = randn(8192, 7168), randn(7168, dtype=torch.float32)
    yield Case("RMS norm, 8192 × 7168", inputs, partial(rms_norm, eps=EPS), {"FLA": fla_plain})


def fla_gated() -> Op:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return partial(rms_norm_gated, bias=None, activation="sigmoid", eps=EPS)


def fla_plain() -> Op:
    from fla.modules.norm.layernorm import rms_norm

    return partial(rms_norm, bias=None, eps=EPS)
