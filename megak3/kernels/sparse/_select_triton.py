# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""Scores a chunk of queries against all their keys, and finds each query's best."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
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


SCORES, FLOAT32_SCORES = Tiling(64, 128, 4, 3), Tiling(32, 32, 4, 1)
SELECT_STEP, SELECT_WARPS = 1024, 8


def select(q: Tensor, weights: Tensor, keys: Tensor, queries: Selection, top_k: int, pairs: int) -> Tensor:
    q, keys, (_, origins, counts) = q.contiguous(), keys.contiguous(), token_places(queries.row)
    ids = q.new_empty(len(q), top_k, dtype=torch.int32)
    tiling = FLOAT32_SCORES if q.itemsize > 2 else SCORES
    for chunk in queries.chunks(pairs, tiling.ROWS):
        rows, tokens, size = chunk.within(queries), slice(chunk.first, chunk.stop), chunk.stop - chunk.first
        across, down = cdiv(chunk.reach() + tiling.ROWS, tiling.COLUMNS), cdiv(size, tiling.ROWS)
        scores, by_head = weights.new_empty(down * tiling.ROWS, across * tiling.COLUMNS), weights[rows].T
        by_head = F.pad(by_head, (0, len(scores) - size)).contiguous()
        sizes = chunk.first, size, top_k, *q.shape[1:]
        _scores[across, down](q[rows], by_head, keys, origins, scores, *sizes, **tiling._asdict())
        best(scores, counts[tokens], ids[rows], origins[tokens], tiling.ROWS)
    return ids


def best(
    scores: Tensor, counts: Tensor, ids: Tensor, origins: Tensor | None = None, together: int = 1
) -> None:
    """Fills `ids` from each row's `counts` scores, which it overwrites.

    Rows come in groups of `together`, whose column 0 is the key at the first one's origin.
    """
    places, block = torch.empty_like(scores, dtype=torch.int32), max(128, 2 * power_of_2(ids.shape[1]))
    sizes = scores.shape[1] // 16, ids.shape[1], together, block, min(block, SELECT_STEP)
    warps = SELECT_WARPS * max(1, block // 4096) if block >= 2048 else 4
    _best[len(ids),](scores.view(torch.int32), places, counts, origins, ids, *sizes, num_warps=warps)


@triton.jit(do_not_specialize=["first", "queries", "top_k"])
def _scores(
    q, weights, keys, origins, scores, first, queries, top_k,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Heads add in one order in every tile, so a score does not depend on how the queries are divided."""
    corner, stop = tl.program_id(1) * ROWS, first + tl.minimum((tl.program_id(1) + 1) * ROWS, queries)
    rows, columns = corner + tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    real, origin = tl.minimum(rows, queries - 1), tl.load(origins + first + corner)
    if origin + tl.program_id(0) * COLUMNS >= stop or stop - origin <= top_k:
        return
    channels = tl.arange(0, WIDTH)[None, :]
    k = tl.load(keys + tl.minimum(origin + columns, stop - 1).to(tl.int64)[:, None] * WIDTH + channels)
    q += real.to(tl.int64)[:, None] * (HEADS * WIDTH) + channels
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for head in range(HEADS):
        weight = tl.load(weights + head * tl.num_programs(1) * ROWS + rows)
        logits = tl.dot(tl.load(q + head * WIDTH), k.T, input_precision="ieee")
        total += tl.maximum(logits, 0) * weight[:, None]
    stride = tl.num_programs(0) * COLUMNS
    tl.store(scores + corner.to(tl.int64) * stride + (tl.arange(0, ROWS)[:, None] * stride + columns), total)


@triton.jit
def _ranks(scores, at, start, stop):
    """Floats' bits as integers in the same order, with both zeros equal and NaN above all."""
    bits = tl.load(scores + at, at < (stop + 15) // 16 * 16, other=0)
    size = bits & MOST
    ranks = tl.where(size > 0x7F800000, MOST, tl.where(bits < 0, -size, size))
    return tl.where((at >= start) & (at < stop), ranks, LEAST)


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
@triton.jit(do_not_specialize=["pitch", "top_k"], do_not_specialize_on_alignment=["counts", "origins", "ids"])
def _best(
    scores, places, counts, origins, ids, pitch, top_k,
    TOGETHER: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Reads a row twice. The k-th best of its lanes' maxima is a bar that about 1.4 k scores reach."""
    row, lanes, steps = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, STEP)
    count, origin, corner = tl.load(counts + row).to(tl.int32), 0, 0
    if origins is not None:
        origin, corner = tl.load(origins + row), tl.load(origins + row // TOGETHER * TOGETHER)
    ids += row * top_k
    if count <= top_k:
        for first in range(0, top_k, STEP):
            at = first + steps
            tl.store(ids + at, tl.where(at < count, origin + at, -1), at < top_k)
        return
    scores, places, start = scores + row * pitch * 16, places + row * pitch * 16, origin - corner
    maxima = tl.full([BLOCK], LEAST, tl.int32)
    for first in range(start // BLOCK * BLOCK, start + count, BLOCK):
        maxima = tl.maximum(maxima, _ranks(scores, first + lanes, start, start + count))
    bar, found = _kth(maxima, scores, 0, top_k), 0
    for first in range(start // STEP * STEP, start + count, STEP):  # those move to the front, in their order
        ranks = _ranks(scores, first + steps, start, start + count)
        reached = (ranks >= bar).to(tl.int32)
        to = tl.where(ranks >= bar, found + tl.cumsum(reached, 0) - 1, -1)
        tl.store(scores + to, ranks, to >= 0)
        tl.store(places + to, corner + first + steps, to >= 0)
        found += tl.sum(reached)
    tl.debug_barrier()

    candidates = tl.load(scores + lanes, lanes < found, other=LEAST)
    bar = _kth(candidates, scores, found, top_k)
    ties = top_k - tl.where(bar == MOST, 0, _at_least(candidates, scores, found, bar + 1))
    for first in range(0, found, STEP):
        at = first + steps
        ranks = tl.load(scores + at, at < found, other=LEAST)
        tied = (ranks == bar).to(tl.int32)
        kept = ((ranks > bar) | ((ranks == bar) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
        tl.store(ids + tl.cumsum(kept, 0) - 1, tl.load(places + at, at < found), kept != 0)
        ids += tl.sum(kept)
        ties -= tl.sum(tied)
