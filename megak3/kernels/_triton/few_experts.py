"""Lists each expert's (token, slot) pairs, and multiplies a strip of its weights by all of them."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.activation import _capped
from megak3.kernels._triton.lora import _decode, _padded
from megak3.kernels._triton.shared import cdiv, sigmoid
from megak3.kernels.ahead import indexing
from megak3.kernels.qat import round_inner

SCANNED = 1024  # pairs at a time
HEADER = tl.constexpr(2)  # a list begins with its length and its expert


def forward(x, ids, weights, gate_up, down, activation, scale):
    pairs, slots, (experts, latent, width) = ids.numel(), ids.shape[1], down.shape
    lists = ids.new_empty(min(pairs, experts), HEADER.value + pairs, dtype=torch.int32)
    _list[(len(lists),)](ids, lists, pairs, int(pairs < experts), SCANNED)

    def product(rows, stack, row_weights, out):
        gated, rank = row_weights is not None, 0 if stack.b is None else stack.b.shape[2]
        block, strip, depth, warps, stages = tiling(
            pairs / experts, gated, stack.scales is not None, x.itemsize, rank
        )
        strides = (stack.a.stride(0), stack.b.stride(0)) if rank else (0, 0)
        _product[(cdiv(out.shape[1], strip), len(lists))](
            rows, *stack, float(scale), *strides, lists, row_weights, out, pairs,
            out.shape[1], rows.shape[1], slots if gated else 1, activation.gate_cap, activation.up_cap,
            block, strip, depth, rank, _padded(rank), num_warps=warps, num_stages=stages,
        )  # fmt: skip
        return out

    inner = round_inner(product(x, gate_up, weights, x.new_empty(pairs, width)), activation)
    return product(inner, down, None, x.new_empty(pairs, latent)).unflatten(0, ids.shape).sum(1)


def tiling(rows, gated, packed, item_bytes, rank):
    """For so many rows of an average expert: a tile's rows, output columns and depth; warps; stages."""
    if item_bytes > 2:
        return 16, 32, 32, 4, 2
    if rows < 0.25 and not (packed or rank):  # narrow strips, so that a few experts keep all processors busy
        return 16, 16 if gated else 32, 256, 4, 4
    return 16 if rows < 16 else 32, 64, 64, 4, 4 if rank <= 16 else 2


@indexing
@triton.jit(do_not_specialize=["pairs", "by_pair"])
def _list(ids, lists, pairs, by_pair, BLOCK: tl.constexpr):
    """A list for each expert or, `by_pair`, for each pair, of which only an expert's first is used."""
    group = tl.program_id(0)
    own, expert = lists + group.to(tl.int64) * (HEADER + pairs), group
    if by_pair:
        expert = tl.load(ids + group).to(tl.int32)
    count, first = 0, pairs
    for start in range(0, pairs, BLOCK):
        at = start + tl.arange(0, BLOCK)
        found = tl.load(ids + at, at < pairs, other=-1) == expert
        tl.store(own + HEADER + count + tl.cumsum(found.to(tl.int32), 0) - 1, at, found)
        count += tl.sum(found.to(tl.int32))
        first = tl.minimum(first, tl.min(tl.where(found, at, pairs)))
    tl.store(own, tl.where((by_pair == 0) | (first == group), count, 0))
    tl.store(own + 1, expert)


@triton.jit
def _weights(values, scales, rows, real, start, K: tl.constexpr, DEPTH: tl.constexpr):
    """Columns from `start` on, of these rows of the whole stack."""
    if scales is None:
        columns = start + tl.arange(0, DEPTH)[None, :]
        return tl.load(values + rows * K + columns, real & ((columns < K) | (K % DEPTH == 0)), 0.0)
    else:
        words = start // 8 + tl.arange(0, DEPTH // 8)[None, :]
        inside = real & ((words < K // 8) | (K % DEPTH == 0))
        return _decode(
            tl.load(values.to(tl.pointer_type(tl.int32)) + rows * (K // 8) + words, inside, 0),
            tl.load(scales + rows * (K // 32) + words // 4, inside, 0).to(tl.int32),
        )


@triton.jit
def _update(a, b, start, K: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr):
    """These rows of B, times A's columns from `start` on."""
    ranks, columns = tl.arange(0, b.shape[1])[:, None], start + tl.arange(0, DEPTH)[None, :]
    right = tl.load(a + (ranks * K + columns), (ranks < RANK) & ((columns < K) | (K % DEPTH == 0)), 0.0)
    return tl.dot(b, right, input_precision="ieee")


@triton.jit(do_not_specialize=["pairs"])
def _product(
    x, values, scales, a, b, scale, a_stride, b_stride, lists, row_weights, out, pairs,
    N: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    BLOCK: tl.constexpr, STRIP: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, which the tensor cores want to be the taller one.

    With `row_weights`, each expert has N gate rows and then N up rows, and the result is their activation.
    An adapter is merged into each tile and rounded with it, so these are the weights that training reads.
    """
    GATED: tl.constexpr = row_weights is not None
    own = lists + tl.program_id(1).to(tl.int64) * (HEADER + pairs)
    count, columns = tl.load(own), tl.program_id(0) * STRIP + tl.arange(0, STRIP)[:, None]
    expert = tl.load(own + 1).to(tl.int64)
    rows, real = expert * (2 * N if GATED else N) + columns, (columns < N) | (N % STRIP == 0)
    for first in range(0, count, BLOCK):
        if RANK:
            ranks = tl.arange(0, PADDED)[None, :]
            own_a, own_b = a + expert * a_stride, b + expert * b_stride + (columns * RANK + ranks)
            first_b = tl.load(own_b, real & (ranks < RANK), 0.0)
            if GATED:
                up_b = tl.load(own_b + N * RANK, real & (ranks < RANK), 0.0)
        listed = first + tl.arange(0, BLOCK)[None, :]
        pair = tl.load(own + HEADER + listed, listed < count, 0).to(tl.int64)
        total, up = tl.zeros([STRIP, BLOCK], tl.float32), tl.zeros([STRIP, BLOCK], tl.float32)
        for start in range(0, K, DEPTH):
            across = start + tl.arange(0, DEPTH)[:, None]
            inputs = tl.load(x + pair // SLOTS * K + across, (across < K) | (K % DEPTH == 0), 0.0)
            left = _weights(values, scales, rows, real, start, K, DEPTH)
            if RANK:
                left = left.to(tl.float32) + scale * _update(own_a, first_b, start, K, DEPTH, RANK)
            total = tl.dot(left.to(inputs.dtype), inputs, total, input_precision="ieee")
            if GATED:
                left = _weights(values, scales, rows + N, real, start, K, DEPTH)
                if RANK:
                    left = left.to(tl.float32) + scale * _update(
                        own_a + RANK * K, up_b, start, K, DEPTH, RANK
                    )
                up = tl.dot(left.to(inputs.dtype), inputs, up, input_precision="ieee")
        if GATED:
            # Training rounds the projections before the activation.
            total, up = total.to(x.dtype.element_ty).to(tl.float32), up.to(x.dtype.element_ty).to(tl.float32)
            total = _capped(total, GATE_CAP, False)[0] * sigmoid(total) * _capped(up, UP_CAP, False)[0]
            total *= tl.load(row_weights + pair)
        tl.store(out + pair * N + columns, total, real & (listed < count))
