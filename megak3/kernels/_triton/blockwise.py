"""The kernels of `kernels/blockwise.py`. A program takes 128 × 128 values."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels import blockwise
from megak3.kernels._triton.e4m3 import decode, encode, is_native, power, scale_exponent
from megak3.kernels._triton.experts import locate_block
from megak3.kernels._triton.shared import cdiv, power_of_2
from megak3.kernels.weight import Scaled

BLOCK, LEAST = tl.constexpr(blockwise.BLOCK), tl.constexpr(blockwise.LEAST_EXPONENT)
STRIP = tl.constexpr(512)  # all rows of so many columns go first, so that gathered rows come from L2


@triton.jit
def shrink(x, largest, NATIVE: tl.constexpr):
    exponent = scale_exponent(largest, LEAST)
    return encode(x * (power(254 - exponent) + 0 * largest), NATIVE), exponent.to(tl.uint8)


@triton.jit(do_not_specialize=["groups", "count"])
def _quantise(
    x, x_scales, tokens, ends, by_rows, row_scales, by_columns, column_scales, groups, count, width,
    GROUPS: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    block, left = tl.program_id(1).to(tl.int64), tl.program_id(2) * STRIP + tl.program_id(0) * BLOCK
    if left >= width:
        return
    _, rows, real = locate_block(ends, groups, tl.program_id(1), BLOCK, GROUPS)
    rows, real, columns = rows[:, None], real[:, None], left + tl.arange(0, BLOCK)[None, :]
    sources = rows if tokens is None else tl.load(tokens + rows, real, 0).to(tl.int64)
    values = tl.load(x + sources * width + columns, real & (columns < width), 0)
    scales = (left // BLOCK).to(tl.int64) * count + rows
    if x_scales is None:
        values = values.to(tl.float32)
        values, exponents = shrink(values, tl.max(values.abs(), 1, keep_dims=True), NATIVE)
    else:
        exponents = tl.load(x_scales + scales, real, 0)
    if by_rows is not None:
        tl.store(by_rows + rows * width + columns, values, real & (columns < width))
        tl.store(row_scales + scales, exponents, real)
    if by_columns is not None:
        restored = decode(values, NATIVE).to(tl.float32) * power(exponents)
        values, exponents = shrink(restored, tl.max(restored.abs(), 0, keep_dims=True), NATIVE)
        to = by_columns + block * width * BLOCK
        tl.store(to + columns * BLOCK + tl.arange(0, BLOCK)[:, None], values, columns < width)
        tl.store(column_scales + block * width + columns, exponents, columns < width)


def quantise(
    x: Tensor,
    x_scales: Tensor | None,
    tokens: Tensor | None,
    ends: Tensor,
    rows: Scaled | None,
    columns: Scaled | None,
) -> None:
    count, width, groups = len(x if tokens is None else tokens), x.shape[1], len(ends)
    options = {"num_warps": 4} if x_scales is None else {"num_warps": 8, "maxnreg": 80}  # as timed on an H100
    grid = STRIP.value // BLOCK.value, count // BLOCK.value + groups, cdiv(width, STRIP.value)
    source = x if x_scales is None else x.view(torch.uint8)
    tensors = source, x_scales, tokens, ends, *_bytes(rows), *_bytes(columns)
    sizes = groups, count, width, power_of_2(groups), is_native(x)
    _quantise[grid](*tensors, *sizes, **options)


def _bytes(x: Scaled | None) -> tuple[Tensor | None, Tensor | None]:
    return (x.values.view(torch.uint8), x.scales) if x else (None, None)


@triton.jit
def _quantise_weight(x, out, scales, height, width, TRANSPOSED: tl.constexpr, NATIVE: tl.constexpr):
    across, down, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows = down.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = across.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, start = (rows < height) & (columns < width), matrix * height * width
    values = tl.load(x + start + rows * width + columns, inside, 0).to(tl.float32)
    values, exponent = shrink(values, tl.max(values.abs()), NATIVE)
    scales += matrix * tl.num_programs(0) * tl.num_programs(1)
    if TRANSPOSED:
        tl.store(out + start + columns * height + rows, values, inside)
        tl.store(scales + across * tl.num_programs(1) + down, exponent)
    else:
        tl.store(out + start + rows * width + columns, values, inside)
        tl.store(scales + down * tl.num_programs(0) + across, exponent)


def quantise_weight(x: Tensor, out: Scaled, transposed: bool) -> None:
    height, width = x.shape[-2:]
    grid = cdiv(width, BLOCK.value), cdiv(height, BLOCK.value), x.shape[:-2].numel()
    _quantise_weight[grid](x, *_bytes(out), height, width, transposed, is_native(x), num_warps=8)
