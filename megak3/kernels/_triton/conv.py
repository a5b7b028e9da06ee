"""The four-tap convolution. A program walks a strip of one document, with the last inputs in registers."""

# ruff: noqa: ANN001, ANN002, ANN202, ANN205
# mypy: ignore-errors

from itertools import pairwise

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.shared import cdiv, pick, sigmoid
from megak3.kernels.backend import upload
from megak3.kernels.capture import eagerly

BLOCK, UNROLL = tl.constexpr(512), tl.constexpr(4)  # channels per program; tokens per step
FORWARD_STRIP, BACKWARD_STRIP = 32, 125  # backward walks three tokens further


@triton.jit
def _columns(parts, WIDTH: tl.constexpr):
    """This program's strip, its pointers into one of `parts`, the same channels' indices in x, and a mask."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    index = tl.program_id(0) % (blocks * len(parts))
    columns = index % blocks * BLOCK + tl.arange(0, BLOCK)
    strip = tl.program_id(0) // (blocks * len(parts))
    return strip, pick(parts, index // blocks) + columns, index // blocks * WIDTH + columns, columns < WIDTH


@triton.jit
def _before(x, x_stride, history, start, first, back: tl.constexpr, channels, mask, CHANNELS: tl.constexpr):
    """The input `back` tokens before `start`, in a document that begins at `first`."""
    row = tl.load(x + (start - back) * x_stride + channels, mask & (start - back >= first), other=0)
    if history is not None:
        row += tl.load(history + (3 - back) * CHANNELS + channels, mask & (start == 0), other=0)
    return row.to(tl.float32)


@triton.jit
def _load_rows(pointers, stride, start, stop, mask):
    """Called a step ahead of use: Triton does not pipeline a loop that carries a sliding window."""
    rows = ()
    for k in tl.static_range(UNROLL):
        rows += (tl.load(pointers + (start + k) * stride, mask & (start + k < stop), other=0),)
    return rows


@triton.jit
def _taps(weight, channels, mask):
    w0 = tl.load(weight + 4 * channels, mask).to(tl.float32)
    w1 = tl.load(weight + 4 * channels + 1, mask).to(tl.float32)
    w2 = tl.load(weight + 4 * channels + 2, mask).to(tl.float32)
    w3 = tl.load(weight + 4 * channels + 3, mask).to(tl.float32)
    return w0, w1, w2, w3


@triton.jit
def _conv_forward(x, x_stride, weight, history, strips, outs, WIDTH: tl.constexpr):
    CHANNELS: tl.constexpr = WIDTH * len(outs)
    strip, out, channels, mask = _columns(outs, WIDTH)
    first, start, stop = (
        tl.load(strips + 4 * strip),
        tl.load(strips + 4 * strip + 1),
        tl.load(strips + 4 * strip + 2),
    )
    w0, w1, w2, w3 = _taps(weight, channels, mask)
    x0 = _before(x, x_stride, history, start, first, 3, channels, mask, CHANNELS)
    x1 = _before(x, x_stride, history, start, first, 2, channels, mask, CHANNELS)
    x2 = _before(x, x_stride, history, start, first, 1, channels, mask, CHANNELS)
    x += start * x_stride + channels
    out += start * WIDTH
    length = (stop - start).to(tl.int32)
    xs = _load_rows(x, x_stride, 0, length, mask)
    for step in range(0, length, UNROLL):
        next_xs = _load_rows(x, x_stride, step + UNROLL, length, mask)
        for k in tl.static_range(UNROLL):
            x3 = xs[k].to(tl.float32)
            z = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            tl.store(out + (step + k) * WIDTH, z * sigmoid(z), mask & (step + k < length))
            x0, x1, x2 = x1, x2, x3
        xs = next_xs


@triton.jit
def _conv_backward(
    x, x_stride, weight, history, strips, d_outs, dx, d_weights,
    WIDTH: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = WIDTH * len(d_outs)
    strip, d_out, channels, mask = _columns(d_outs, WIDTH)
    first, start = tl.load(strips + 4 * strip), tl.load(strips + 4 * strip + 1)
    length = (tl.load(strips + 4 * strip + 2) - start).to(tl.int32)
    needed = tl.minimum(tl.load(strips + 4 * strip + 3) - start, length + 3).to(tl.int32)
    w0, w1, w2, w3 = _taps(weight, channels, mask)
    x0 = _before(x, x_stride, history, start, first, 3, channels, mask, CHANNELS)
    x1 = _before(x, x_stride, history, start, first, 2, channels, mask, CHANNELS)
    x2 = _before(x, x_stride, history, start, first, 1, channels, mask, CHANNELS)
    x += start * x_stride + channels
    d_out += start * WIDTH
    dx += start * CHANNELS + channels
    zero = tl.zeros([BLOCK], tl.float32)
    dw0, dw1, dw2, dw3, dx0, dx1, dx2 = zero, zero, zero, zero, zero, zero, zero
    # An input's gradient is complete three tokens later. dx's first three rows are the history's.
    xs, dys = (
        _load_rows(x, x_stride, 0, needed, mask),
        _load_rows(d_out, WIDTH, 0, needed, mask),
    )
    for step in range(0, length + 3, UNROLL):
        next_xs = _load_rows(x, x_stride, step + UNROLL, needed, mask)
        next_dys = _load_rows(d_out, WIDTH, step + UNROLL, needed, mask)
        for k in tl.static_range(UNROLL):
            i, x3 = step + k, xs[k].to(tl.float32)
            z = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            s = sigmoid(z)
            dz = dys[k].to(tl.float32) * s * (1 + z * (1 - s))
            tl.store(dx + i * CHANNELS, dx0 + w0 * dz, mask & (((i >= 3) | (start == 0)) & (i < length + 3)))
            dx0, dx1, dx2 = dx1 + w1 * dz, dx2 + w2 * dz, w3 * dz
            dz = tl.where(i < length, dz, 0)
            dw0, dw1, dw2, dw3 = dw0 + dz * x0, dw1 + dz * x1, dw2 + dz * x2, dw3 + dz * x3
            x0, x1, x2 = x1, x2, x3
        xs, dys = next_xs, next_dys
    d_weights += strip.to(tl.int64) * 4 * CHANNELS + channels
    tl.store(d_weights, dw0, mask)
    tl.store(d_weights + CHANNELS, dw1, mask)
    tl.store(d_weights + 2 * CHANNELS, dw2, mask)
    tl.store(d_weights + 3 * CHANNELS, dw3, mask)


def _strips(packing, size):
    """[strips, 4] int64: the document's start, the strip's start and stop, and the document's stop."""

    def build():
        table = [
            (first, start, min(start + size, last), last)
            for first, last in pairwise(packing.bounds)
            for start in range(first, last, size)
        ]
        return upload(torch.tensor(table), packing.device)

    return packing.derived(("conv strips", size), build)


def _launch(kernel, x, weight, history, strips, parts, *results):
    width = parts[0].shape[1]
    grid = (len(strips) * len(parts) * cdiv(width, BLOCK.value),)
    kernel[grid](x, x.stride(0), weight, history, strips, parts, *results, width)


def _forward(x, weight, history, packing, outs):
    _launch(_conv_forward, x, weight, history, _strips(packing, FORWARD_STRIP), outs)


def _backward(x, weight, history, packing, d_outs, dx, d_weight):
    strips = _strips(packing, BACKWARD_STRIP)
    d_weights = d_weight.new_empty(len(strips), *d_weight.shape)
    _launch(_conv_backward, x, weight, history, strips, d_outs, dx, d_weights)
    torch.sum(d_weights, 0, out=d_weight)


class ShortConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, history, packing, splits):
        outs = tuple(x.new_empty(len(x), x.shape[1] // splits) for _ in range(splits))
        eagerly(_forward, x, weight, history, packing, outs)
        ctx.packing, ctx.weight = packing, weight
        ctx.save_for_backward(x, history)
        return outs

    @staticmethod
    def backward(ctx, *d_outs):
        x, history = ctx.saved_tensors
        dx, d_weight = x.new_empty(3 + len(x), x.shape[1]), x.new_empty(4, x.shape[1], dtype=torch.float32)
        d_outs = tuple(d_out.contiguous() for d_out in d_outs)
        eagerly(_backward, x, ctx.weight, history, ctx.packing, d_outs, dx, d_weight)
        return dx[3:], d_weight.T, None if history is None else dx[:3], None, None
