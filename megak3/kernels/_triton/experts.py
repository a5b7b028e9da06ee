"""Moves rows between token order and expert order, and numbers each expert's blocks of rows."""
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels._triton.shared import cdiv


@triton.jit(do_not_specialize=["count"])
def _gather(x, tokens, out, count, width, COLUMNS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8)[:, None]
    sources = x + tl.load(tokens + rows, rows < count, 0).to(tl.int64) * width
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < width)
    tl.store(out + rows * width + columns, tl.load(sources + columns, inside), inside, cache_modifier=".cs")


def gather(x: Tensor, tokens: Tensor) -> Tensor:
    """All rows of one strip of columns go before the next strip, so that x is read from L2."""
    out = x.new_empty(len(tokens), x.shape[1])
    _gather[cdiv(len(out), 8), cdiv(x.shape[1], 256)](x, tokens, out, *out.shape, 256, num_warps=2)
    return out


@triton.jit
def _combine(rows, position, out, width, SLOTS: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(SLOTS):
        row = tl.load(position + token * SLOTS + slot).to(tl.int64)
        total += tl.load(rows + row * width + columns, (columns < width) & (row >= 0), 0.0).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)


def combine(rows: Tensor, position: Tensor) -> Tensor:
    (tokens, slots), width = position.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    _combine[tokens, cdiv(width, 512)](rows, position, out, width, slots, 512, num_warps=2)
    return out


@triton.jit
def locate_block(ends, groups, block, ROWS: tl.constexpr, GROUPS: tl.constexpr):
    """Numbers blocks of rows without a prefix sum: group g's begin at number (its start // ROWS + g).

    Returns the block's group, its rows, and which of them exist. Some numbers are spare, and have none.
    """
    each = tl.arange(0, GROUPS)
    next_first = tl.load(ends + each, each < groups) // ROWS + each + 1
    group = tl.sum(((next_first <= block) & (each < groups - 1)).to(tl.int32))
    start = tl.load(ends + group - 1, group > 0, 0)
    rows = start + (block - start // ROWS - group) * ROWS + tl.arange(0, ROWS)
    return group, rows.to(tl.int64), rows < tl.load(ends + group)
