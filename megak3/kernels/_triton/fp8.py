"""The kernels of `kernels/scaled.py`."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels import scaled
from megak3.kernels._triton.experts import locate_block
from megak3.kernels._triton.shared import cdiv, power_of_2
from megak3.kernels.weight import Scaled

BLOCK = tl.constexpr(scaled.BLOCK)


@triton.jit
def row_scale(largest):
    bits = tl.maximum(largest / 448, 1e-30).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)  # rounded up to a power of two


@triton.jit
def _by_rows(x, tokens, used, common_largest, values, scales, width, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if used is not None and row >= tl.load(used):
        tl.store(scales + row, 0.0)
        return
    x += (row if tokens is None else tl.load(tokens + row).to(tl.int64)) * width
    columns = tl.arange(0, COLUMNS)
    if common_largest is None:
        sizes = tl.zeros([COLUMNS], tl.float32)
        for start in range(0, width, COLUMNS):
            sizes = tl.maximum(
                sizes, tl.load(x + start + columns, start + columns < width, 0.0).to(tl.float32).abs()
            )
        largest = tl.max(sizes)
    else:
        largest = tl.load(common_largest).to(tl.float32)
    scale = row_scale(largest)
    tl.store(scales + row, scale)
    for start in range(0, width, COLUMNS):
        inside = start + columns < width
        shrunk = tl.load(x + start + columns, inside).to(tl.float32) * (1 / scale)
        tl.store(values + row * width + start + columns, shrunk, inside)


def quantise_rows(
    x: Tensor, tokens: Tensor | None, used: Tensor | None, largest: Tensor | None, out: Scaled
) -> None:
    rows, width = out.values.shape
    columns = 1024 if width < 3072 else 4096
    _by_rows[(rows,)](x, tokens, used, largest, *out[:2], width, columns, num_warps=columns // 512)


@triton.jit(do_not_specialize=["groups"])
def _transpose(values, scales, ends, common_scale, out, groups, width, GROUPS: tl.constexpr):
    _, rows, real = locate_block(ends, groups, tl.program_id(1), BLOCK, GROUPS)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(values + rows[:, None] * width + columns, real[:, None] & (columns < width), 0.0)
    shift = tl.where(real, tl.load(scales + rows, real) / tl.load(common_scale), 0.0)
    to = (tl.program_id(1).to(tl.int64) * width + columns) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tl.store(out + to, (x.to(tl.float16) * shift[:, None].to(tl.float16)).to(x.dtype), columns < width)


def transpose_blocks(x: Scaled, ends: Tensor, out: Scaled) -> None:
    (blocks, width, _), groups = out.values.shape, len(ends)
    grid = cdiv(width, BLOCK.value), blocks
    _transpose[grid](*x[:2], ends, out.scales, out.values, groups, width, power_of_2(groups))
