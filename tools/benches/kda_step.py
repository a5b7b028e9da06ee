"""One token of KDA for many sequences, against FLA's. Both update float32 states in place."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megak3.kernels.kda.step import kda_decode

from .harness import Case, Op, randn

DIM = 128


def cases() -> Iterator[Case]:
    yield case(256, 16)
    yield case(128, 96)


def case(sequences: int, heads: int) -> Case:
    states, pages = torch.randn(sequences, heads, DIM, DIM, device="cuda"), torch.arange(sequences).cuda()
    theirs = states.clone()

    def ours(*inputs: Tensor) -> Tensor:
        return kda_decode(inputs[:5], *inputs[5:], states, pages, -5.0)

    def fla() -> Op:
        from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd  # the public one copies the states

        fuse = {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
        return lambda *inputs: fused_recurrent_kda_fwd(*inputs, theirs, lower_bound=-5.0, **fuse)[0]

    inputs = (
        *(randn(sequences, 1, heads, DIM) for _ in range(4)),
        randn(sequences, 1, heads),
        randn(heads, dtype=torch.float32, scale=0.1),
        randn(heads * DIM, dtype=torch.float32),
    )
    return Case(f"KDA step, {sequences} sequences, {heads} heads", inputs, ours, {"FLA": fla}, backward=False)
