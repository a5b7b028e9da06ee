"""One program takes a row of the vocabulary. Its later passes over the row come from the L2 cache."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.shared import cdiv, power_of_2
from megak3.kernels.ahead import indexing

BLOCK, WARPS = 8192, 16


def softmax(logits, temperature):
    (rows, size), p = logits.shape, logits.new_empty(logits.shape, dtype=torch.float32)
    _softmax[(rows,)](
        logits, temperature, p, logits.stride(0), temperature.stride(0), rows // len(temperature),
        size, min(BLOCK, power_of_2(size)), num_warps=WARPS,
    )  # fmt: skip
    return p


def search(weights, uniform):
    (rows, size), picked = weights.shape, weights.new_empty(len(weights), dtype=torch.int64)
    block = min(BLOCK, power_of_2(size))
    _search[(rows,)](
        weights, uniform, picked, weights.stride(0), uniform.stride(0),
        size, block, power_of_2(cdiv(size, block)), num_warps=WARPS,
    )  # fmt: skip
    return picked


@triton.jit
def _block(row, start, SIZE: tl.constexpr, BLOCK: tl.constexpr, other):
    at = start + tl.arange(0, BLOCK)
    return at, tl.load(row + at, at < SIZE, other).to(tl.float32)


@triton.jit(do_not_specialize=["step", "positions"], do_not_specialize_on_alignment=["temperatures"])
def _softmax(logits, temperatures, p, stride, step, positions, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    own, temperature = logits + row * stride, tl.load(temperatures + row // positions * step).to(tl.float32)
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, SIZE, BLOCK):
        tops = tl.maximum(tops, _block(own, start, SIZE, BLOCK, float("-inf"))[1])
    top, scale = tl.max(tops), tl.clamp(1 / tl.maximum(temperature, 1e-37), 1e-37, 1e37)
    sums, firsts = tl.zeros([BLOCK], tl.float32), tl.full([BLOCK], SIZE, tl.int32)
    for start in range(0, SIZE, BLOCK):
        at, x = _block(own, start, SIZE, BLOCK, float("-inf"))
        sums += tl.exp((x - top) * scale)
        firsts = tl.minimum(firsts, tl.where(x == top, at, SIZE))
    total, likeliest = tl.sum(sums), tl.min(firsts)
    for start in range(0, SIZE, BLOCK):
        at, x = _block(own, start, SIZE, BLOCK, float("-inf"))
        chance = tl.where(
            temperature > 0, tl.exp((x - top) * scale) / total, (at == likeliest).to(tl.float32)
        )
        tl.store(p + row * SIZE + at, chance, at < SIZE)


@indexing
@triton.jit(do_not_specialize=["step"], do_not_specialize_on_alignment=["uniform"])
def _search(
    weights, uniform, picked, stride, step, SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    own, blocks, sums = weights + row * stride, tl.arange(0, BLOCKS), tl.zeros([BLOCKS], tl.float64)
    for start in range(0, SIZE, BLOCK):
        x = _block(own, start, SIZE, BLOCK, 0.0)[1]
        sums = tl.where(blocks == start // BLOCK, tl.sum(x.to(tl.float64)), sums)
    wanted = tl.load(uniform + row * step) * tl.sum(sums)
    block = _passing(sums, wanted, blocks, BLOCKS)
    x = _block(own, block * BLOCK, SIZE, BLOCK, 0.0)[1].to(tl.float64)
    left = wanted - tl.sum(tl.where(blocks < block, sums, 0.0))
    tl.store(picked + row, block * BLOCK + _passing(x, left, tl.arange(0, BLOCK), BLOCK))


@triton.jit
def _passing(x, wanted, at, COUNT: tl.constexpr):
    """Where the running sum passes `wanted`. No rounding can choose a place that has no weight."""
    first = tl.min(tl.where((tl.cumsum(x, 0) > wanted) & (x > 0), at, COUNT))
    return tl.minimum(first, tl.max(tl.where(x > 0, at, 0)))
