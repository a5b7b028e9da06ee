"""The AttnRes mix with the norm that follows it, against FLA's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megak3.kernels.attn_res import attn_res

from .harness import Case, Op, randn

EPS = 1e-5


def cases() -> Iterator[Case]:
    vectors = [randn(7168, dtype=torch.float32, scale=scale) for scale in (0.02, 1, 1)]
    sources = [randn(8192, 7168) for _ in range(9)]
    yield Case("AttnRes, 9 sources of 8192 × 7168", [*vectors, *sources], ours, {"FLA": fla})


def ours(query: Tensor, key_weight: Tensor, norm_weight: Tensor, *sources: Tensor) -> Tensor:
    return attn_res(sources, query, key_weight, norm_weight, EPS)


def fla() -> Op:
    from fla.ops.attnres import fused_attnres

    return lambda query, key, norm, *sources: fused_attnres(query, sources, key, norm, rms_eps=EPS)
