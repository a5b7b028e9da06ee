# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""Scores a chunk of queries against all their keys, and finds each query's best."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels._triton.shared import cdiv, power_of_2
from megak3.kernels.ahead import indexing
from megak3.kernels.sparse.selection import Selection, token_places

LEAST, MOST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


class Tiling(NamedTuple):
    ROWS: int
    COLUMNS: int
    num_warps: int
    num_stages: int


SCORES, FLOAT32_SCORES = Tiling(64, 128, 4, 2), Tiling(32, 32, 4, 1)
SELECT_WARPS = 8


def select(q: Tensor, weights: Tensor, keys: Tensor, queries: Selection, top_k: int, pairs: int) -> Tensor:
    q, keys, (_, origins, counts) = q.contiguous(), keys.contiguous(), token_places(queries.row)
    ids = q.new_empty(len(q), top_k, dtype=torch.int32)
    tiling = FLOAT32_SCORES if q.itemsize > 2 else SCORES
    for chunk in queries.chunks(pairs, tiling.ROWS):
        rows, reach, size = chunk.within(queries), chunk.reach(), chunk.stop - chunk.first
        scores = q.new_empty(size, cdiv(reach, 16) * 16, dtype=torch.float32)
        grid = cdiv(reach + tiling.ROWS, tiling.COLUMNS), cdiv(size, tiling.ROWS)
        _scores[grid](
            *(q[rows], weights[rows].T.contiguous(), keys, origins, scores),
            *(chunk.first, size, scores.shape[1], top_k, *q.shape[1:]),
            **tiling._asdict(),
        )
        best(scores, counts[chunk.first : chunk.stop], origins[chunk.first : chunk.stop], ids[rows])
    return ids


def best(scores: Tensor, counts: Tensor, origins: Tensor | None, ids: Tensor) -> None:
    """Fills `ids` from each row's first `counts` scores, which it overwrites."""
    places, block = torch.empty_like(scores, dtype=torch.int32), max(128, 2 * power_of_2(ids.shape[1]))
    warps = SELECT_WARPS * max(1, block // 4096) if block >= 2048 else 4
    _best[len(ids),](
        scores.view(torch.int32),
        places,
        counts,
        origins,
        ids,
        scores.shape[1],
        ids.shape[1],
        block,
        num_warps=warps,
    )


@triton.jit(
    do_not_specialize=["first", "queries", "stride", "top_k"], do_not_specialize_on_alignment=["weights"]
)
def _scores(
    q, weights, keys, origins, scores, first, queries, stride, top_k,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A score's column is its key's position in the document. Heads add in one order in every tile."""
    corner = tl.program_id(1) * ROWS
    rows, stop = (
        tl.minimum(corner + tl.arange(0, ROWS), queries - 1),
        first + tl.minimum(corner + ROWS, queries),
    )
    origin, at = (
        tl.load(origins + first + rows),
        tl.load(origins + first + corner) + tl.program_id(0) * COLUMNS,
    )
    if at >= stop or tl.max(first + rows - origin) < top_k:
        return
    columns, channels = at + tl.arange(0, COLUMNS), tl.arange(0, WIDTH)[None, :]
    k = tl.load(keys + tl.minimum(columns, stop - 1).to(tl.int64)[:, None] * WIDTH + channels)
    q += rows.to(tl.int64)[:, None] * (HEADS * WIDTH) + channels
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for head in range(HEADS):
        logits = tl.dot(tl.load(q + head * WIDTH), k.T, input_precision="ieee")
        total += tl.maximum(logits, 0) * tl.load(weights + head * queries + rows)[:, None]
    seen = (columns[None, :] >= origin[:, None]) & (columns[None, :] <= first + rows[:, None])
    tl.store(scores + (rows.to(tl.int64) * stride - origin)[:, None] + columns[None, :], total, seen)


@triton.jit
def _ranks(scores, at, count):
    """Floats' bits as integers in the same order, with both zeros equal and NaN above all."""
    bits = tl.load(scores + at, at < (count + 15) // 16 * 16, other=0)
    size = bits & MOST
    return tl.where(at < count, tl.where(size > 0x7F800000, MOST, tl.where(bits < 0, -size, size)), LEAST)


@triton.jit
def _at_least(ranks, more, count, bar):
    """How many of `count` ranks reach the bar. The first block is in `ranks`, and the rest in memory."""
    BLOCK: tl.constexpr = ranks.shape[0]
    reached = (ranks >= bar).to(tl.int32)
    for first in range(BLOCK, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        reached += (tl.load(more + at, at < count, other=LEAST) >= bar).to(tl.int32)
    return tl.sum(reached)


@triton.jit
def _kth(ranks, more, count, k):
    """The k-th largest, found bit by bit."""
    bar, bit = tl.full([], LEAST, tl.int32), tl.full([], LEAST, tl.int32)
    for _ in range(32):
        bar = tl.where(_at_least(ranks, more, count, bar ^ bit) >= k, bar ^ bit, bar)
        bit = (bit >> 1) & ~bit
    return bar


@indexing
@triton.jit(
    do_not_specialize=["stride", "top_k"], do_not_specialize_on_alignment=["counts", "origins", "ids"]
)
def _best(scores, places, counts, origins, ids, stride, top_k, BLOCK: tl.constexpr):
    """Reads a row twice. The k-th best of its lanes' maxima is a bar that about 1.4 k scores reach."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    count, origin = tl.load(counts + row).to(tl.int32), 0 if origins is None else tl.load(origins + row)
    ids += row * top_k
    if count <= top_k:
        tl.store(ids + lanes, tl.where(lanes < count, origin + lanes, -1), lanes < top_k)
        return
    scores, places = scores + row * (stride // 16) * 16, places + row * (stride // 16) * 16
    maxima = tl.full([BLOCK], LEAST, tl.int32)
    for first in range(0, count, BLOCK):
        maxima = tl.maximum(maxima, _ranks(scores, first + lanes, count))
    bar, found = _kth(maxima, scores, 0, top_k), 0
    for first in range(0, count, BLOCK):  # those move to the front of the row, in their order
        ranks = _ranks(scores, first + lanes, count)
        reached = (ranks >= bar).to(tl.int32)
        to = found + tl.cumsum(reached, 0) - 1
        tl.store(scores + to, ranks, reached != 0)
        tl.store(places + to, first + lanes, reached != 0)
        found += tl.sum(reached)
    tl.debug_barrier()

    ranks = tl.load(scores + lanes, lanes < found, other=LEAST)
    bar = _kth(ranks, scores, found, top_k)
    ties = top_k - tl.where(bar == MOST, 0, _at_least(ranks, scores, found, bar + 1))
    for first in range(0, found, BLOCK):
        at = first + lanes
        ranks = tl.load(scores + at, at < found, other=LEAST)
        tied = (ranks == bar).to(tl.int32)
        kept = ((ranks > bar) | ((ranks == bar) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
        tl.store(ids + tl.cumsum(kept, 0) - 1, origin + tl.load(places + at, at < found), kept != 0)
        ids += tl.sum(kept)
        ties -= tl.sum(tied)
