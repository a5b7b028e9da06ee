# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""Two launches: one numbers the tokens of each list, and one turns those numbers into indices."""

import torch
import triton
import triton.language as tl

from megak3.kernels.ahead import indexing

PAIRS = 2048  # in a program's tile
_SIZES = ["longest", "rank_stride", "weights_rank_stride"]  # they change with the micro-batch


@triton.jit
def _wanted(
    ids, position, lists, tokens, shifts, bounds, which, token, rank_stride,
    STRIDE: tl.constexpr, E: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Which pairs of these tokens put them on a list; their experts, and their places in the queues."""
    source, slot = tl.load(lists + 3 * which), tl.arange(0, SLOTS)[None, :]
    low, high = tl.load(lists + 3 * which + 1), tl.load(lists + 3 * which + 2)
    real = (token[:, None] < tl.load(tokens + source)) & (slot < K)
    at = source.to(tl.int64) * rank_stride + token[:, None] * STRIDE + slot
    expert = tl.load(ids + at, real, 0)
    place = tl.load(position + at, real, 0) + tl.load(shifts + source * E + expert)
    inside = (tl.load(bounds + low * E + expert) <= place) & (place < tl.load(bounds + high * E + expert))
    return real & inside, expert, place


@indexing
@triton.jit(do_not_specialize=_SIZES[:2])
def _scan(
    ids, position, lists, tokens, shifts, bounds, seen, totals, told, longest, rank_stride,
    STRIDE: tl.constexpr, E: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    which, total = tl.program_id(0), 0
    for first in range(0, longest, TILE):
        token = first + tl.arange(0, TILE)
        wanted, _, _ = _wanted(
            ids, position, lists, tokens, shifts, bounds, which, token, rank_stride, STRIDE, E, K, SLOTS
        )
        listed = tl.max(wanted.to(tl.int32), 1)
        number = tl.where(listed > 0, total + tl.cumsum(listed, 0) - 1, -1)
        tl.store(seen + which * longest + token, number, token < longest)
        total += tl.sum(listed)
    tl.store(totals + which, total)
    tl.store(told + which, total)  # in the host's memory, for the reason in mapped.py


@triton.jit
def _rows(seen, totals, first, which, token, longest, RANKS: tl.constexpr):
    """The tokens' rows when the lists from `first` on are laid end to end, or -1."""
    earlier = first + tl.arange(0, RANKS)
    number = tl.load(seen + which * longest + token, token < longest, -1)
    return tl.where(number >= 0, number + tl.sum(tl.load(totals + earlier, earlier < which, 0)), -1)


@indexing
@triton.jit(do_not_specialize=_SIZES)
def _place(
    ids, position, weights, lists, tokens, shifts, bounds, firsts, seen, totals,
    across_tokens, across_position, inside_tokens, inside_position,
    arrangement, slots_position, origins, row_weights,
    longest, rank_stride, weights_rank_stride,
    STRIDE: tl.constexpr, E: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr, TILE: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr, N: tl.constexpr, R: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    which, token = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    source = tl.load(lists + 3 * which).to(tl.int64)
    if which < N:
        row = _rows(seen, totals, 0, which, token, longest, RANKS)
        tl.store(across_tokens + row, token, row >= 0)
        tl.store(across_position + token * N + which, row, token < tl.load(tokens + source))
    elif which >= 2 * N + R:
        row = _rows(seen, totals, 2 * N + R, which, token, longest, RANKS)
        wanted, expert, place = _wanted(
            ids, position, lists, tokens, shifts, bounds, which, token, rank_stride, STRIDE, E, K, SLOTS
        )
        computed, slot = tl.where(wanted, place + tl.load(firsts + expert), -1), tl.arange(0, SLOTS)[None, :]
        tl.store(slots_position + row[:, None] * K + slot, computed, (row[:, None] >= 0) & (slot < K))
        tl.store(arrangement + computed, row[:, None], wanted)
        tl.store(origins + computed, (source * longest + token[:, None]) * K + slot, wanted)
        at = source * weights_rank_stride + token[:, None] * WEIGHTS_STRIDE + slot
        tl.store(row_weights + computed, tl.load(weights + at, wanted), wanted)
    elif which >= 2 * N:
        row = _rows(seen, totals, 2 * N, which, token, longest, RANKS)
        relayed = _rows(seen, totals, N, N + which % N, token, longest, RANKS)
        tl.store(inside_tokens + row, relayed, row >= 0)
        tl.store(inside_position + relayed * (R // N) + which // N - 2, row, relayed >= 0)


def scan(choices, tables):
    ids, count = choices.ids, len(tables.lists) // 3
    seen = torch.empty(count, ids.shape[1], dtype=torch.int32, device=ids.device)
    totals, told = seen.new_empty(count), torch.empty(count, dtype=torch.int32, pin_memory=ids.is_cuda)
    sizes = ids.shape[1], ids.stride(0), *_constants(ids, tables)
    _scan[(count,)](*choices[:2], *tables[:4], seen, totals, told, *sizes, num_warps=8)
    if ids.is_cuda:
        torch.cuda.current_stream().synchronize()
    return seen, totals, told.numpy()


def place(choices, tables, seen, totals, out):
    (ranks, longest, _), constants = choices.ids.shape, _constants(choices.ids, tables)
    _place[triton.cdiv(longest, constants[-1]), len(seen)](
        *choices, *tables, seen, totals, *out.across[2:], *out.inside[2:], *out[2:-1],
        longest, choices.ids.stride(0), choices.weights.stride(0), *constants,
        choices.weights.stride(1), len(out.across.sent), ranks, triton.next_power_of_2(ranks), num_warps=8,
    )  # fmt: skip


def _constants(ids, tables):
    slots = triton.next_power_of_2(ids.shape[2])
    return ids.stride(1), len(tables.firsts), ids.shape[2], slots, max(PAIRS // slots, 1)
