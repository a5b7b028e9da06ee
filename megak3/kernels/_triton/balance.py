# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""The balancing loop is sequential, so one warp runs it, with the whole table in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels.ahead import indexing


@indexing
@triton.jit
def _balance(load, shares, R: tl.constexpr, P: tl.constexpr, R_TILE: tl.constexpr, P_TILE: tl.constexpr):
    ranks, experts = tl.arange(0, R_TILE), tl.arange(0, P_TILE)
    cells = ranks[:, None] * P + experts
    real = (ranks[:, None] < R) & (experts < P)
    left = tl.load(load + cells, real, other=0).to(tl.int32)
    held = tl.sum(left, 1)
    total = tl.sum(held)
    excess = tl.where(ranks < R, held - total // R - (ranks < total % R).to(tl.int32), 0)
    while tl.min(excess) < 0:
        gap, borrower, lender = -tl.min(excess), tl.argmin(excess, 0), tl.argmax(excess, 0)
        excess = tl.where(ranks == borrower, 0, tl.where(ranks == lender, excess - gap, excess))
        offer = tl.sum(tl.where(ranks[:, None] == lender, left, 0), 0)
        while gap > 0:
            taken, expert = tl.minimum(gap, tl.max(offer)), tl.argmax(offer, 0)
            tl.store(shares + (borrower * R + lender) * P + expert, taken)
            offer = tl.where(experts == expert, offer - taken, offer)
            gap -= taken
        left = tl.where(ranks[:, None] == lender, offer[None, :], left)
    tl.store(shares + ranks[:, None] * R * P + cells, left, real)


def balance_fused(load: Tensor) -> Tensor:
    shares = load.new_zeros(len(load), load.numel(), dtype=torch.int64)
    _balance[(1,)](
        load.contiguous(), shares, *load.shape, *map(triton.next_power_of_2, load.shape), num_warps=1
    )
    return shares
