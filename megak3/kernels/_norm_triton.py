"""One kernel pair for an RMS norm (given a weight), a sigmoid gate (given a gate), or both.

Inputs are [tokens, heads, width] with any token and head strides. A row is one head of one token.
"""

# ruff: noqa: ANN001, ANN202, ANN205
# mypy: ignore-errors

import functools

import torch
import triton
import triton.language as tl

FORWARD = {"tile": 2048, "per_thread": 16}
BACKWARD = {"tile": 2048, "per_thread": 16, "warps_per_sm": 16, "stages": 3}


@triton.jit
def sigmoid(x):
    """Five instructions, where tl.sigmoid's range checks make a dozen."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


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
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    w, dw = 1.0, tl.zeros([ROWS, BLOCK], tl.float32)
    if weight is not None:
        w = tl.load(weight + columns.broadcast_to(ROWS, BLOCK), columns < WIDTH, other=0).to(tl.float32)
    for start in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=STAGES):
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


@functools.cache
def multiprocessors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _tiling(x, config):
    _, heads, width = x.shape
    block = triton.next_power_of_2(width)
    rows = max(1, config["tile"] // block)
    warps = min(16, rows * block // (32 * config["per_thread"]))
    return {"HEADS": heads, "WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": warps}


def _strided(x, gate):
    return x, x.stride()[:2], gate, None if gate is None else gate.stride()[:2]


class Norm(torch.autograd.Function):
    """Takes and returns the caller's shape, so that what is saved is the caller's own tensor."""

    @staticmethod
    def forward(ctx, x, gate, weight, eps, shape):
        ctx.weight, ctx.eps, ctx.shape = weight, eps, shape
        ctx.save_for_backward(x, gate)
        out = x.new_empty(x.shape)
        x, gate = _rows(x, shape), _rows(gate, shape)
        count, tiling = shape[0] * shape[1], _tiling(x, FORWARD)
        _norm_forward[(triton.cdiv(count, tiling["ROWS"]),)](
            *_strided(x, gate), weight, out, count, eps, **tiling
        )
        return out

    @staticmethod
    def backward(ctx, d_out):
        x, gate = (_rows(saved, ctx.shape) for saved in ctx.saved_tensors)
        count, tiling = ctx.shape[0] * ctx.shape[1], _tiling(x, BACKWARD)
        resident = multiprocessors(x.device) * max(1, BACKWARD["warps_per_sm"] // tiling["num_warps"])
        programs = min(resident, triton.cdiv(count, tiling["ROWS"]))
        dx = x.new_empty(d_out.shape)
        d_gate = None if gate is None else gate.new_empty(d_out.shape)
        d_weights = None if ctx.weight is None else x.new_empty(programs, ctx.shape[2], dtype=torch.float32)
        _norm_backward[(programs,)](
            *_strided(x, gate), ctx.weight, d_out.contiguous(), dx, d_gate, d_weights, count, ctx.eps,
            STAGES=BACKWARD["stages"], **tiling,
        )  # fmt: skip
        return dx, d_gate, None if d_weights is None else d_weights.sum(0), None, None


def _rows(x, shape):
    if x is None:
        return None
    return (x if x.stride(-1) == 1 else x.contiguous()).reshape(shape)
