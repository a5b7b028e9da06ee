# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""Matmuls between one query's heads and the keys that it has kept, which are gathered on the way in.

All heads of a query fill a tile's rows. With them, a whole output would take every register of a
multiprocessor, so the products with the keys and the mix of the values are two kernels.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels._triton.attention_kernels import LOG2E
from megak3.kernels._triton.shared import cdiv, power_of_2
from megak3.kernels.backend import chip
from megak3.kernels.sparse.selection import Keys

# What `products` makes of its logits, with what it is `given`.
SOFTMAX = tl.constexpr(0)  # weights, below a power of two for each tile; those powers, and the tiles' sums
GRADIENTS = tl.constexpr(1)  # the logits' gradient and the probabilities, given log-sum-exps and deltas
MEAN = tl.constexpr(2)  # the probabilities summed over heads, given log-sum-exps
SCORES = tl.constexpr(3)  # the indexer's, given its weights
GATES = tl.constexpr(4)  # the given gradient of each score, for the heads whose logit is positive

PADDED = 256  # slots: a query's keys are padded to a multiple of every tile


class Tiling(NamedTuple):
    TILE: int
    """Keys for `products`, and channels for `mix`."""
    STEP: int
    num_warps: int
    num_stages: int


HOPPER = {
    "products": Tiling(128, 64, 8, 3),
    "gradients": Tiling(128, 64, 8, 4),
    "mix": Tiling(256, 64, 8, 5),
}
FEW_HEADS, PORTABLE, FLOAT32 = Tiling(128, 64, 4, 3), Tiling(64, 32, 8, 3), Tiling(32, 16, 4, 1)
SUM_ROWS, SUM_WARPS = 8, 2


def tiling(kernel: str, a: Tensor, heads: int) -> Tiling:
    if a.itemsize > 2:
        return FLOAT32
    if heads <= 32:
        return FEW_HEADS
    return HOPPER[kernel] if chip(a.device).architecture == "sm90" else PORTABLE


def slots(keys: Keys) -> int:
    return cdiv(keys.width, PADDED) * PADDED


def products(
    mode, a: Tensor, source: Tensor, keys: Keys, out: Tensor | None, given: Tensor, scale: float = 1.0
) -> None:
    """a: [queries, heads, width], with twice the heads for GRADIENTS. Tiles with no key stay unwritten."""
    heads = a.shape[1] // (2 if mode == GRADIENTS else 1)
    tiles = tiling("gradients" if mode == GRADIENTS else "products", a, heads)
    count = slots(keys) // tiles.TILE
    _products[len(a) * count,](
        *(a, out, given, *_source(source, keys), scale * LOG2E.value, count),
        *(mode, heads, max(16, power_of_2(heads))),
        **tiles._asdict(),
    )


def tile_statistics(a: Tensor, keys: Keys) -> Tensor:
    """Room for SOFTMAX's: [queries, tiles, 2, heads]."""
    tiles = slots(keys) // tiling("products", a, a.shape[1]).TILE
    return a.new_empty(len(a), tiles, 2, a.shape[1], dtype=torch.float32)


def mix(
    weights: Tensor, source: Tensor, keys: Keys, out: Tensor, softmax: tuple[Tensor, Tensor] | None = None
) -> None:
    """out [queries, heads, channels] = weights @ the kept rows' first channels.

    `softmax` has SOFTMAX's statistics, which normalise the weights, and room for the log-sum-exps.
    """
    (queries, heads, channels), (statistics, lse) = out.shape, softmax or (None, None)
    tiles, span = tiling("mix", weights, heads), tiling("products", weights, heads).TILE
    whole = channels // tiles.TILE * tiles.TILE
    for first, stop, tile in (0, whole, tiles.TILE), (whole, channels, max(16, power_of_2(channels - whole))):
        if first < stop:
            _mix[queries * cdiv(stop - first, tile),](
                *(weights, out, statistics, lse, *_source(source, keys), slots(keys) // span),
                *(heads, weights.stride(0) // weights.stride(1), max(16, power_of_2(heads))),
                *(first, stop, channels, span),
                **tiles._replace(TILE=tile, STEP=min(tiles.STEP, span))._asdict(),
            )


def add_by_key(total: Tensor, rows: Tensor, keys: Keys, seen: range) -> None:
    """total[key] += its rows of [queries, slots, width], in the order of the queries: no atomics."""
    ranked, order = keys.table(rows.shape[1]).flatten().sort(stable=True)
    wanted = torch.arange(seen.start, seen.stop + 1, dtype=torch.int32, device=total.device)
    width, main = total.shape[1], 1 << total.shape[1].bit_length() - 1
    _add_by_key[len(seen),](
        *(total, rows, order, torch.searchsorted(ranked, wanted), seen.start),
        *(width, main, power_of_2(max(1, width - main)), SUM_ROWS),
        num_warps=SUM_WARPS if main > 128 else 1,
    )


def row_dots(a: Tensor, b: Tensor, out: Tensor) -> None:
    """out [queries, heads] = Σ a · b, over b's channels. a and out may be parts of wider tensors."""
    queries, heads, width = b.shape
    _row_dots[queries, cdiv(heads, 8)](
        a, b, out, *a.stride()[:2], out.stride(0), heads, width, power_of_2(width)
    )


def divergence(target: Tensor, scores: Tensor, counts: Tensor, real: Tensor | None) -> Tensor:
    """Each query's KL(target, normalised ‖ softmax(scores)). Its gradient overwrites `scores`."""
    losses = scores.new_empty(len(scores))
    _divergence[len(scores),](target, scores, counts, real, losses, scores.shape[1] // PADDED, PADDED, 2048)
    return losses


def _source(source: Tensor, keys: Keys) -> tuple[object, ...]:
    table, lines = keys.pages or (None, None)
    paging = (table.stride(0), source.stride(0), source.shape[1]) if keys.pages else (0, 0, 0)
    return source, keys.ids, keys.begin, keys.counts, table, lines, *paging, source.shape[-1]


_ANYWHERE = ["ids", "begin", "counts", "table", "lines", "given", "lse"]  # parts that start at any query


@triton.jit
def _rows(source, ids, table, at, count, PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to the rows in slots `at`. Unused slots name row 0, so that loads need no mask."""
    rows = tl.load(ids + at, at < count, other=0)
    if table is None:
        offsets = rows.to(tl.int64) * WIDTH
    else:
        offsets = tl.load(table + rows // PAGE) * PAGE_STRIDE + rows % PAGE * WIDTH
    return source + offsets[:, None]


@triton.jit(do_not_specialize=["table_stride", "tiles"], do_not_specialize_on_alignment=_ANYWHERE)
def _products(
    a, out, given, source, ids, begin, counts, table, lines, table_stride,
    PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr, scale, tiles,
    MODE: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    query, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    count = tl.load(counts + query)
    if tile * TILE >= count:
        return
    if table is not None:
        table += tl.load(lines + query) * table_stride
    PARTS: tl.constexpr = 2 if MODE == GRADIENTS else 1
    heads, at, slots = tl.arange(0, ROWS), tile * TILE + tl.arange(0, TILE), tiles * TILE
    real, used = (heads < HEADS)[:, None], (at < count)[None, :]
    rows = _rows(source, ids + tl.load(begin + query), table, at, count, PAGE_STRIDE, PAGE, WIDTH)
    a += (query * PARTS * HEADS + heads[:, None]) * WIDTH
    logits, second = tl.zeros([ROWS, TILE], tl.float32), tl.zeros([ROWS, TILE], tl.float32)
    for first in range(0, WIDTH, STEP):
        channels = first + tl.arange(0, STEP)[None, :]
        if WIDTH % STEP == 0:
            k, inside = tl.load(rows + channels), real
        else:
            k, inside = tl.load(rows + channels, channels < WIDTH, other=0), real & (channels < WIDTH)
        logits = tl.dot(tl.load(a + channels, inside, other=0), k.T, logits, input_precision="ieee")
        if MODE == GRADIENTS:
            d_out = tl.load(a + HEADS * WIDTH + channels, inside, other=0)
            second = tl.dot(d_out, k.T, second, input_precision="ieee")

    by_head = (query * PARTS * HEADS + heads[:, None]) * slots + at[None, :]
    if MODE == SOFTMAX:
        logits = tl.where(used, logits * scale, -float("inf"))
        top = tl.ceil(tl.max(logits, 1))
        weights = tl.exp2(logits - top[:, None])
        given += (query * tiles + tile) * 2 * HEADS + heads
        tl.store(given, top, heads < HEADS)
        tl.store(given + HEADS, tl.sum(weights, 1), heads < HEADS)
        if out is not None:
            tl.store(out + by_head, weights.to(out.dtype.element_ty), real)
    elif MODE == GATES:
        gates = tl.where(used & (logits > 0), tl.load(given + query * slots + at)[None, :], 0)
        tl.store(out + by_head, gates.to(out.dtype.element_ty), real)
    else:
        given += query * PARTS * HEADS + heads[:, None]
        if MODE == SCORES:
            terms = tl.maximum(logits, 0) * tl.load(given, real, other=0)
        else:
            terms = tl.where(
                used, tl.exp2(logits * scale - tl.load(given, real, other=float("inf")) * LOG2E), 0
            )
        if MODE == GRADIENTS:
            d_logits = terms * (second - tl.load(given + HEADS, real, other=0)) * (scale / LOG2E)
            tl.store(out + by_head, d_logits.to(out.dtype.element_ty), real)
            tl.store(out + HEADS * slots + by_head, terms.to(out.dtype.element_ty), real)
        else:
            tl.store(out + query * slots + at, tl.sum(terms, 0))


@triton.jit(do_not_specialize=["table_stride", "spans"], do_not_specialize_on_alignment=_ANYWHERE)
def _mix(
    weights, out, statistics, lse, source, ids, begin, counts, table, lines, table_stride,
    PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr, spans,
    HEADS: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, FIRST: tl.constexpr, STOP: tl.constexpr,
    CHANNELS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (STOP - FIRST + TILE - 1) // TILE
    query, heads = (tl.program_id(0) // TILES).to(tl.int64), tl.arange(0, ROWS)
    channels = FIRST + tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)[None, :]
    count, real = tl.load(counts + query), heads < HEADS
    ids += tl.load(begin + query)
    if table is not None:
        table += tl.load(lines + query) * table_stride
    if statistics is not None:
        statistics += query * spans * 2 * HEADS + heads
        top, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        for first in range(0, count, 16 * SPAN):
            span = first // SPAN + tl.arange(0, 16)[:, None]
            written = (span * SPAN < count) & real[None, :]
            tops = tl.load(statistics[None, :] + span * 2 * HEADS, written, other=-1e30)
            sums = tl.load(statistics[None, :] + span * 2 * HEADS + HEADS, written, other=0)
            new_top = tl.maximum(top, tl.max(tops, 0))
            total = total * tl.exp2(top - new_top) + tl.sum(sums * tl.exp2(tops - new_top[None, :]), 0)
            top = new_top
        total = tl.where(real, total, 1)
        tl.store(lse + query * HEADS + heads, (top + tl.log2(total)) / LOG2E, real)

    weights += (query * PITCH + heads[:, None]) * (spans * SPAN)
    acc = tl.zeros([ROWS, TILE], tl.float32)
    for first in range(0, count, STEP):
        at = first + tl.arange(0, STEP)
        p = tl.load(weights + at[None, :], real[:, None], other=0)
        if statistics is not None:  # by a power of two, so nothing is rounded twice
            own_top = tl.load(statistics + first // SPAN * 2 * HEADS, real, other=-1e30)
            p *= tl.exp2(own_top - top).to(p.dtype)[:, None]
        rows = _rows(source, ids, table, at, count, PAGE_STRIDE, PAGE, WIDTH) + channels
        values = tl.load(rows) if (STOP - FIRST) % TILE == 0 else tl.load(rows, channels < STOP, other=0)
        acc = tl.dot(p, values, acc, input_precision="ieee")
    if statistics is not None:
        acc *= (1 / total)[:, None]
    out += (query * HEADS + heads[:, None]) * CHANNELS + channels
    tl.store(out, acc.to(out.dtype.element_ty), real[:, None] & (channels < STOP))


@triton.jit(do_not_specialize=["first_key"])
def _add_by_key(
    total, rows, order, bounds, first_key,
    WIDTH: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    start, stop = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    if start == stop:
        return
    total += (first_key + tl.program_id(0)).to(tl.int64) * WIDTH
    main, rest = tl.arange(0, MAIN), MAIN + tl.arange(0, REST)
    main_sum, rest_sums = tl.load(total + main), tl.zeros([ROWS, REST], tl.float32)
    for first in range(start, stop, ROWS):
        at = first + tl.arange(0, ROWS)[:, None]
        found = rows + tl.load(order + at, at < stop, other=0) * WIDTH
        main_sum += tl.sum(tl.load(found + main[None, :], at < stop, other=0).to(tl.float32), 0)
        if WIDTH > MAIN:
            rest_sums += tl.load(found + rest[None, :], (at < stop) & (rest[None, :] < WIDTH), other=0)
    tl.store(total + main, main_sum)
    if WIDTH > MAIN:
        tl.store(total + rest, tl.load(total + rest, rest < WIDTH) + tl.sum(rest_sums, 0), rest < WIDTH)


@triton.jit
def _row_dots(
    a, b, out, A_QUERY: tl.constexpr, A_HEAD: tl.constexpr, OUT_QUERY: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    query, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * 8 + tl.arange(0, 8)
    channels = tl.arange(0, BLOCK)[None, :]
    inside = (heads[:, None] < HEADS) & (channels < WIDTH)
    x = tl.load(a + query * A_QUERY + heads[:, None] * A_HEAD + channels, inside, other=0).to(tl.float32)
    y = tl.load(b + (query * HEADS + heads[:, None]) * WIDTH + channels, inside, other=0).to(tl.float32)
    tl.store(out + query * OUT_QUERY + heads, tl.sum(x * y, 1), heads < HEADS)


@triton.jit(do_not_specialize=["pitch"], do_not_specialize_on_alignment=["counts", "real"])
def _divergence(target, scores, counts, real, losses, pitch, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    query, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    target, scores = target + query * pitch * PADDED, scores + query * pitch * PADDED
    count, counted = tl.load(counts + query), True if real is None else tl.load(real + query) != 0
    top, total, mass = tl.full([], -float("inf"), tl.float32), 0.0, 0.0
    for first in range(0, count, BLOCK):
        at = first + lanes
        x = tl.load(scores + at, at < count, other=-float("inf"))
        new_top = tl.maximum(top, tl.max(x))
        total, top = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top)), new_top
        mass += tl.sum(tl.load(target + at, at < count, other=0))
    loss = 0.0
    for first in range(0, count, BLOCK):
        at = first + lanes
        p = tl.load(target + at, at < count, other=0) / mass
        guess = tl.load(scores + at, at < count, other=top) - top - tl.log(total)
        loss += tl.sum(p * (tl.log(tl.maximum(p, 1e-30)) - guess))
        tl.store(scores + at, tl.where(counted, tl.exp(guess) - p, 0), at < count)
    tl.store(losses + query, tl.where(counted, loss, 0))
