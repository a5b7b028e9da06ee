"""KDA's short convolution with its Swish, against FLA's."""

from collections.abc import Iterator, Sequence

import torch

from megak3.kernels.conv import short_conv
from megak3.kernels.packing import Packing

from .harness import DOCUMENTS, Case, Op, randn


def cases() -> Iterator[Case]:
    yield case("1 × 8192", [8192], 96 * 128)
    yield case("6 documents in 8192", DOCUMENTS, 96 * 128)
    yield case("2 × 8192", [8192, 8192], 3 * 16 * 128)


def case(label: str, lengths: Sequence[int], channels: int) -> Case:
    packing = Packing(lengths, "cuda")

    def fla() -> Op:
        from fla.modules.causal_conv1d import causal_conv1d

        offsets = packing.offsets.long() if len(lengths) > 1 else None
        return lambda x, weight: causal_conv1d(x[None], weight, activation="silu", cu_seqlens=offsets)[
            0
        ].squeeze(0)

    inputs = randn(packing.tokens, channels), randn(channels, 4, dtype=torch.float32)
    name = f"convolution, {label}, {channels} channels"
    return Case(name, inputs, lambda x, weight: short_conv(x, weight, packing)[0], {"FLA": fla})
