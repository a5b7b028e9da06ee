"""One kernel pair for an RMS norm (given a weight), a sigmoid gate (given a gate), or both.

Inputs are [tokens, heads, width] with any token and head strides. A row is one head of one token.
"""

# ruff: noqa: ANN001, ANN202, ANN205
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.shared import cdiv, power_of_2, sigmoid
from megak3.kernels.backend import chip

TILE = 1024  # values that a program takes at a time, unless one row has more
WARPS_PER_SM = 16  # backward's programs all stay resident, each with its own sum for the weight's gradient


@triton.jit
def _load(source, strides, rows, columns, mask, HEADS: tl.constexpr):
    offsets = (rows // HEADS).to(tl.int64) * strides[0] + (rows % HEADS).to(tl.int64) * strides[1]
    return tl.load(source + offsets + columns, mask, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _norm_forward(
    x, x_strides, gate, gate_strides, weight, out, count, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (rows < count) & (columns < WIDTH)
    y = _load(x, x_strides, rows, columns, mask, HEADS)
    factor = 1.0
    if gate is not None:
        factor = sigmoid(_load(gate, gate_strides, rows, columns, mask, HEADS))
    if weight is not None:
        factor *= tl.load(weight + columns, mask).to(tl.float32)
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + rows.to(tl.int64) * WIDTH + columns, y * factor, mask)


@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    x, x_strides, gate, gate_strides, weight, d_out, dx, d_gate, d_weights, count, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    w, dw = 1.0, tl.zeros([ROWS, BLOCK], tl.float32)
    if weight is not None:  # loaded in the tile's shape, so that it shares the tile's register layout
        w = tl.load(weight + columns.broadcast_to(ROWS, BLOCK), columns < WIDTH, other=0).to(tl.float32)
    for start in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=3):
        rows = start + tl.arange(0, ROWS)[:, None]
        mask, offsets = (rows < count) & (columns < WIDTH), rows.to(tl.int64) * WIDTH + columns
        y = _load(x, x_strides, rows, columns, mask, HEADS)
        dy = tl.load(d_out + offsets, mask, other=0).to(tl.float32)
        if gate is not None:
            s = sigmoid(_load(gate, gate_strides, rows, columns, mask, HEADS))
            dy *= s
        if weight is not None:
            inverse_rms = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
            y *= inverse_rms
            dw += tl.where(rows < count, dy * y, 0)
            dy *= w
        if gate is not None:
            tl.store(d_gate + offsets, dy * y * (1 - s), mask)
        if weight is not None:
            dy = (dy - y * (tl.sum(dy * y, 1, keep_dims=True) / WIDTH)) * inverse_rms
        tl.store(dx + offsets, dy, mask)
    if weight is not None:
        tl.store(
            d_weights + tl.program_id(0) * WIDTH + columns, tl.sum(dw, 0, keep_dims=True), columns < WIDTH
        )


def _tiling(heads, width):
    block = power_of_2(width)
    warps = min(16, max(TILE, block) // 512)
    return {"HEADS": heads, "WIDTH": width, "ROWS": max(1, TILE // block), "BLOCK": block, "num_warps": warps}


def _strided(x, shape):
    """`x` as [tokens, heads, width], and its first two strides."""
    if x is None:
        return None, None
    x = (x if x.stride(-1) == 1 else x.contiguous()).reshape(shape)
    return x, x.stride()[:2]


class Norm(torch.autograd.Function):
    """Takes and returns the caller's shape, so that what is saved is the caller's own tensor."""

    @staticmethod
    def forward(ctx, x, gate, weight, eps, shape):
        ctx.weight, ctx.eps, ctx.shape = weight, eps, shape
        ctx.save_for_backward(x, gate)
        out = x.new_empty(x.shape)
        count, tiling = shape[0] * shape[1], _tiling(*shape[1:])
        grid = (cdiv(count, tiling["ROWS"]),)
        _norm_forward[grid](*_strided(x, shape), *_strided(gate, shape), weight, out, count, eps, **tiling)
        return out

    @staticmethod
    def backward(ctx, d_out):
        (x, gate), weight, shape = ctx.saved_tensors, ctx.weight, ctx.shape
        count, tiling = shape[0] * shape[1], _tiling(*shape[1:])
        resident = chip(x.device).processors * WARPS_PER_SM // tiling["num_warps"]
        programs = min(resident, cdiv(count, tiling["ROWS"]))
        dx, d_gate = x.new_empty(x.shape), None if gate is None else gate.new_empty(x.shape)
        d_weights = None if weight is None else x.new_empty(programs, shape[2], dtype=torch.float32)
        _norm_backward[(programs,)](
            *_strided(x, shape), *_strided(gate, shape), weight, d_out.contiguous(), dx, d_gate, d_weights,
            count, ctx.eps, **tiling,
        )  # fmt: skip
        return dx, d_gate, None if weight is None else d_weights.sum(0), None, None
