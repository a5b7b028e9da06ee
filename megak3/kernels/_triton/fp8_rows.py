# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""One program packs or unpacks one row."""

import triton
import triton.language as tl

from megak3.kernels._triton.blockwise import BLOCK as TILE
from megak3.kernels._triton.blockwise import shrink
from megak3.kernels._triton.e4m3 import decode, encode, is_native, power, scale_exponent
from megak3.kernels._triton.fp8 import row_scale
from megak3.kernels._triton.shared import power_of_2

BLOCK = tl.constexpr(32)


@triton.jit
def _pack(x, out, WIDTH: tl.constexpr, PADDED: tl.constexpr, SCALING: tl.constexpr, NATIVE: tl.constexpr):
    SPAN: tl.constexpr = TILE if SCALING == "tile" else BLOCK
    row, span = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED // SPAN)[:, None]
    columns, inside = span * SPAN + tl.arange(0, SPAN), span < WIDTH // SPAN
    values = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if SCALING == "tile":
        data, exponent = shrink(values, tl.max(values.abs(), 1, keep_dims=True), NATIVE)
    else:
        if SCALING == "row":
            scale = row_scale(tl.max(values.abs()))
            exponent = tl.zeros(span.shape, tl.int32) + (scale.to(tl.int32, bitcast=True) >> 23)
        else:
            sizes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            exponent = scale_exponent(tl.max(sizes, 1, keep_dims=True), 1)
        data = encode(values * power(254 - exponent), NATIVE)
    out += row * (WIDTH + WIDTH // BLOCK)
    tl.store(out + columns, data, inside)
    tl.store(
        out + WIDTH + span * (SPAN // BLOCK) + tl.arange(0, SPAN // BLOCK), exponent.to(tl.uint8), inside
    )


@triton.jit
def _unpack(
    packed, out, WIDTH: tl.constexpr, PADDED: tl.constexpr, INWARDS: tl.constexpr, NATIVE: tl.constexpr
):
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED // BLOCK)[:, None]
    columns, inside = block * BLOCK + tl.arange(0, BLOCK), block < WIDTH // BLOCK
    packed += row * (WIDTH + WIDTH // BLOCK)
    values = decode(tl.load(packed + columns, inside, 0), NATIVE).to(tl.float32)
    if INWARDS:
        inwards = tl.where(values.abs() == 224, 1.0, tl.where(values.abs() == 448, -2.0, 0.0))
        values = tl.where(values > 0, values + inwards, values - inwards)
    tl.store(out + row * WIDTH + columns, values * power(tl.load(packed + WIDTH + block, inside, 0)), inside)


def pack(x, out, scaling):
    _pack[(len(x),)](x, out, x.shape[1], power_of_2(x.shape[1]), scaling, is_native(x))


def unpack(packed, out, inwards):
    width = out.shape[1]
    _unpack[(len(out),)](packed, out, width, power_of_2(width), inwards, is_native(out))
