"""Decodes MXFP4 experts and adds their low-rank update; the thin GEMMs of that update's gradients."""
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels._triton.experts import locate_block

ROWS = tl.constexpr(64)
MERGE = 64, 8, 3  # a tile's width, the tiles of one block, and how many it loads ahead


def _padded(rank: int) -> int:
    return max(16, triton.next_power_of_2(rank))


@triton.jit
def _decode(words, scales):
    """int32 words of eight E2M1 values each, and each word's E8M0 scale, to float32."""
    shifted = words[:, :, None] << (28 - 4 * tl.arange(0, 8))[None, None, :]
    # The sign stays on top, and the other three bits become the end of the exponent and the mantissa's start.
    tiny = ((shifted >> 6) & -0x7E400000).to(tl.float32, bitcast=True)
    power = tl.where(scales == 255, 0x7FC00000, tl.maximum(scales << 23, 0x400000))
    values = tiny * 2.0**126 * power.to(tl.float32, bitcast=True)[:, :, None]
    return tl.reshape(values, [words.shape[0], 8 * words.shape[1]])


@triton.jit(do_not_specialize=["first"])
def _merge(
    out, values, scales, a, b, scale, ends, first, a_stride, b_stride,
    M: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr,
    WIDTH: tl.constexpr, TILES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    expert, part = (tl.program_id(2) // PARTS).to(tl.int64), tl.program_id(2) % PARTS
    group = first + expert
    if tl.load(ends + group) == tl.load(ends + group - 1, group > 0, 0):
        return
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    top, real_rows = (expert * PARTS + part) * M, (rows < M) | (M % ROWS.value == 0)
    if RANK:
        across, down = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED)[:, None]
        own_a, own_b = a + expert * a_stride + part * RANK * N, b + expert * b_stride + part * M * RANK
        left = tl.load(own_b + (rows * RANK + across), real_rows & (across < RANK), 0.0)
    for tile in tl.range(TILES, num_stages=STAGES):
        start = (tl.program_id(0) * TILES + tile) * WIDTH
        columns, whole = start + tl.arange(0, WIDTH)[None, :], N % (TILES * WIDTH) == 0
        real_columns = (columns < N) | whole
        if scales is None:
            total = tl.load(values + top * N + (rows * N + columns), real_rows & real_columns).to(tl.float32)
        else:
            words = start // 8 + tl.arange(0, WIDTH // 8)[None, :]
            inside = real_rows & ((words < N // 8) | whole)
            packed = values.to(tl.pointer_type(tl.int32)) + top * (N // 8)
            total = _decode(
                tl.load(packed + (rows * (N // 8) + words), inside, 0),
                tl.load(scales + top * (N // 32) + (rows * (N // 32) + words // 4), inside, 0).to(tl.int32),
            )
        if RANK:
            right = tl.load(own_a + (down * N + columns), (down < RANK) & real_columns, 0.0)
            total += scale * tl.dot(left, right, input_precision="ieee")
        tl.store(out + top * N + (rows * N + columns), total, real_rows & real_columns)


def merge(
    out: Tensor,
    values: Tensor,
    scales: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    scale: float,
    ends: Tensor,
    first: int,
) -> None:
    """Each expert's matrices are contiguous."""
    (count, rows, n), rank = out.shape, 0 if b is None else b.shape[2]
    parts, strides = (a.shape[1] // rank, (a.stride(0), b.stride(0))) if rank else (1, (0, 0))
    width, tiles, stages = MERGE if out.itemsize == 2 and rank <= 128 else (32, 16, 1)
    grid = triton.cdiv(n, width * tiles), triton.cdiv(rows // parts, ROWS.value), count * parts
    sizes = rows // parts, n, parts, rank, _padded(rank), width, tiles, stages
    _merge[grid](out, values, scales, a, b, float(scale), ends, first, *strides, *sizes)


@triton.jit(do_not_specialize=["first", "groups"])
def _project(
    out, x, tokens, factor, ends, first, groups, group_stride, k_stride, rank_stride,
    K: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    group, rows, real = locate_block(ends, groups, tl.program_id(0), 2 * ROWS, GROUPS)
    if group < first:
        return
    sources = rows if tokens is None else tl.load(tokens + rows, real, 0).to(tl.int64)
    ranks = tl.program_id(1) * PADDED + tl.arange(0, PADDED)[None, :]
    matrix = factor + (group - first).to(tl.int64) * group_stride + ranks * rank_stride
    total = tl.zeros([2 * ROWS, PADDED], tl.float32)
    for start in range(0, K, 64):
        depth = start + tl.arange(0, 64)
        left = tl.load(x + sources[:, None] * K + depth, real[:, None] & (depth < K), 0.0)
        right = tl.load(matrix + depth[:, None] * k_stride, (depth[:, None] < K) & (ranks < RANK), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows[:, None] * RANK + ranks, total, real[:, None] & (ranks < RANK))


def project(
    out: Tensor, x: Tensor, factor: Tensor, ends: Tensor, groups: range, tokens: Tensor | None
) -> None:
    _, k, rank = factor.shape
    padded = min(_padded(rank), 64)
    _project[len(out) // (2 * ROWS.value) + groups.stop, triton.cdiv(rank, padded)](
        out, x, tokens, factor, ends, groups.start, groups.stop, *factor.stride(),
        k, rank, padded, triton.next_power_of_2(len(ends)), num_stages=3 if x.itemsize == 2 else 1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first", "count"])
def _walk(
    grad, sums, x, tokens, low, factor, ends, first, count, group_stride, column_stride, rank_stride,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """One block takes a strip of columns through all of a group's rows, so nothing is added atomically."""
    strip, expert = tl.program_id(0), tl.program_id(2).to(tl.int64)
    part, ranks = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS * PADDED + tl.arange(0, PADDED)[None, :]
    within = strip * STRIP + tl.arange(0, STRIP)
    columns, real_columns = part * WIDTH + within, within < WIDTH
    inside = real_columns[:, None] & (ranks < RANK)
    if sums is not None:
        own = factor + expert * group_stride + columns[:, None] * column_stride + ranks * rank_stride
        matrix = tl.load(own, inside, 0.0)
    total = tl.zeros([STRIP, PADDED], tl.float32)
    group = first + expert
    end = tl.load(ends + group)
    for start in range(tl.load(ends + group - 1, group > 0, 0), end, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)
        real = rows < end
        sources = rows if tokens is None else tl.load(tokens + rows, real, 0).to(tl.int64)
        tile = tl.load(x + sources[:, None] * (PARTS * WIDTH) + columns, real[:, None] & real_columns, 0.0)
        places, wanted = (rows[:, None] * PARTS + part) * RANK + ranks, real[:, None] & (ranks < RANK)
        total = tl.dot(tl.trans(tile), tl.load(low + places, wanted, 0.0), total, input_precision="ieee")
        if sums is not None:
            partial = tl.dot(tile, matrix, input_precision="ieee")
            tl.store(sums + strip.to(tl.int64) * count * (PARTS * RANK) + places, partial, wanted)
    tl.store(grad + (expert * (PARTS * WIDTH) + columns[:, None]) * RANK + ranks, total, inside)


def walk(
    grad: Tensor,
    sums: Tensor | None,
    x: Tensor,
    low: Tensor,
    factor: Tensor,
    ends: Tensor,
    groups: range,
    tokens: Tensor | None,
    strip: int,
) -> None:
    """grad[group] = x.T @ low, and sums[strip] = that strip's share of x @ factor[group]; both by part."""
    rank = factor.shape[2]
    parts, padded = low.shape[1] // rank, min(_padded(rank), 64 if x.itemsize == 2 else 16)
    width, strip = x.shape[1] // parts, strip // 2 if sums is None else strip
    grid = triton.cdiv(width, strip), parts * triton.cdiv(rank, padded), len(groups)
    _walk[grid](
        grad, sums, x, tokens, low, factor, ends, groups.start, len(low), *factor.stride(),
        width, parts, rank, padded, strip, num_stages=(3 if tokens is None else 5) if x.itemsize == 2 else 1,
    )  # fmt: skip
