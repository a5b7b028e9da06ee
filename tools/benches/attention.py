"""MLA's core and the vision tower's attention, against the kernels that torch ships."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megak3.kernels.attention import full_attention, mla_attention
from megak3.kernels.packing import Packing

from .harness import DOCUMENTS, Case, Op, randn

OWN, SHARED, VALUE = 128, 64, 128


def cases() -> Iterator[Case]:
    yield mla_case("1 × 8192", [8192], heads=96)
    yield mla_case("6 documents in 8192", DOCUMENTS, heads=96)
    yield mla_case("2 × 8192", [8192, 8192], heads=16)
    yield mla_case("40 documents in 16384", [*range(20, 760, 19), 1525], heads=16)
    yield mla_case("1 × 65536", [65536], heads=4)
    yield vision_case([4096, 1024, 2304, 768], heads=12)


def mla_case(label: str, lengths: Sequence[int], heads: int) -> Case:
    """Every kernel starts from what the projections give, so the peers have to assemble their keys."""
    packing = Packing(lengths, "cuda")
    tokens, offsets, longest = packing.tokens, packing.offsets, max(lengths)

    def keys(kv: Tensor, shared_key: Tensor) -> Tensor:
        return torch.cat([kv[..., :OWN], shared_key[:, None].expand(-1, heads, -1)], dim=-1)

    def cudnn(q: Tensor, kv: Tensor, shared_key: Tensor) -> Tensor:
        kv_own, v = kv.split([OWN, VALUE], dim=-1)
        rows = (x.unflatten(0, (-1, longest)).transpose(1, 2) for x in (q, keys(kv_own, shared_key), v))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*rows, is_causal=True).transpose(1, 2).flatten(0, 1)

    def varlen() -> Op:
        from torch.nn.attention.varlen import varlen_attn

        def op(q: Tensor, kv: Tensor, shared_key: Tensor) -> Tensor:
            kv_own, v = kv.split([OWN, VALUE], dim=-1)
            k, v = keys(kv_own, shared_key), F.pad(v, (0, OWN + SHARED - VALUE))
            return varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=(-1, 0))[..., :VALUE]

        return op

    return Case(
        f"MLA, {label}, {heads} heads",
        [randn(tokens, heads, OWN + SHARED), randn(tokens, heads, OWN + VALUE), randn(tokens, SHARED)],
        lambda *inputs: mla_attention(*inputs, packing)[0],
        {"cuDNN": lambda: cudnn} if len(set(lengths)) == 1 else {"torch varlen_attn": varlen},
    )


def vision_case(lengths: Sequence[int], heads: int) -> Case:
    packing = Packing(lengths, "cuda")

    def varlen() -> Op:
        from torch.nn.attention.varlen import varlen_attn

        return lambda *qkv: varlen_attn(*qkv, packing.offsets, packing.offsets, max(lengths), max(lengths))

    return Case(
        f"Vision attention, {len(lengths)} images in {packing.tokens}, {heads} heads",
        [randn(packing.tokens, heads, 128) for _ in range(3)],
        lambda *qkv: full_attention(*qkv, packing, packing),
        {"torch varlen_attn": varlen},
    )
