# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="no-untyped-def"
"""Moves rows between a local tensor and buffers on other GPUs, at addresses that only the device knows.

`peers` (int64) holds each rank's pointer to its buffer. With `slots` rows in use in each buffer, the address
of a row is rank × slots + slot. Plain torch cannot follow such pointers, so there is no reference path.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels.ahead import indexing

__all__ = ["drain_rows", "get_rows", "put_rows"]

_TILE = 4096  # elements that a program has in flight
_PROGRAMS = 512


def put_rows(peers: Tensor, slots: int, addresses: Tensor, x: Tensor, index: Tensor | None = None) -> None:
    """Write x[index[i]], or x[i], to addresses[i]. Negative addresses are skipped."""
    _launch(peers, slots, addresses, x, index, put=True)


def get_rows(peers: Tensor, slots: int, addresses: Tensor, out: Tensor) -> None:
    """Read addresses[i] into out[i]."""
    _launch(peers, slots, addresses, out, None, put=False)


def drain_rows(peers: Tensor, wanted: Tensor, out: Tensor) -> None:
    """Where wanted[rank, i], add that rank's row i to out[i], in rank order, and leave zeros in its place."""
    width = math.prod(out.shape[1:])
    grid = len(out), min(triton.cdiv(width, _TILE), _PROGRAMS // 2)
    _drain[grid](peers, wanted, out, *wanted.shape, width, _TILE)


def _launch(peers: Tensor, slots: int, addresses: Tensor, x: Tensor, index: Tensor | None, put: bool) -> None:
    count, width = len(addresses), math.prod(x.shape[1:])
    columns = min(triton.next_power_of_2(width), _TILE)
    rows = min(_TILE // columns, 256)
    across = min(triton.cdiv(width, columns), _PROGRAMS // 2)
    grid = min(triton.cdiv(count, rows), _PROGRAMS // across), across
    _move[grid](peers, addresses, x, index, count, slots, width, rows, columns, put)


@indexing
@triton.jit(do_not_specialize=["count", "slots"])
def _move(
    peers, addresses, local, index, count, slots,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PUT: tl.constexpr,
):  # fmt: skip
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)
        address = tl.load(addresses + row, row < count, other=-1).to(tl.int32)
        live = address >= 0
        if tl.max(address) >= 0:
            if index is not None:
                row = tl.load(index + row, live, other=0).to(tl.int32)
            buffer = tl.load(peers + address // slots, live, other=0).to(local.dtype)
            there = tl.multiple_of(buffer, 16) + (address % slots).to(tl.int64) * WIDTH
            here = local + row.to(tl.int64) * WIDTH
            source, target = (here, there) if PUT else (there, here)
            for start in range(tl.program_id(1) * COLUMNS, WIDTH, tl.num_programs(1) * COLUMNS):
                column = start + tl.arange(0, COLUMNS)
                mask = live[:, None] & (column < WIDTH)
                tl.store(target[:, None] + column, tl.load(source[:, None] + column, mask), mask)


@indexing
@triton.jit
def _drain(
    peers, wanted, out, RANKS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    slot = tl.program_id(0).to(tl.int64)
    for rank in range(RANKS):
        if tl.load(wanted + rank * SLOTS + slot):
            there = tl.multiple_of(tl.load(peers + rank).to(out.dtype), 16) + slot * WIDTH
            here = out + slot * WIDTH
            for start in range(tl.program_id(1) * TILE, WIDTH, tl.num_programs(1) * TILE):
                column = start + tl.arange(0, TILE)
                mask = column < WIDTH
                tl.store(here + column, tl.load(here + column, mask) + tl.load(there + column, mask), mask)
                tl.debug_barrier()  # reads and writes may map columns to threads differently
                tl.store(there + column, 0.0, mask)
