"""Flash decoding over paged latents.

A sequence's (token, head) pairs are the rows of one matrix of queries, since all read the same keys. With few
rows, several programs share out a sequence's keys, and a second kernel merges their results in a fixed order.
"""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.shared import cdiv
from megak3.kernels.backend import chip

LOG2E = 1.4426950408889634
MOST_SPLITS, SPLIT_KEYS = 32, 128  # a split with fewer keys would not pay for its merge
MERGED = 64  # columns for each program


def attend(q, latents, packing, rank, scale):
    (tokens, heads, width), (pool, table, starts, longest) = q.shape, latents
    sequences, rows = len(table), max(packing.lengths) * heads
    block, step, options = tiling(rows, rank, q.itemsize, chip(q.device).shared_memory)
    blocks = cdiv(rows, block)
    wanted = 2 * chip(q.device).processors // (sequences * blocks)
    splits = max(1, min(wanted, MOST_SPLITS, longest // SPLIT_KEYS))
    out = parts = q.new_empty(tokens, heads, rank)
    lse = None
    if splits > 1:
        parts = q.new_empty(tokens, heads, splits, rank, dtype=torch.float32)
        lse = q.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend[(sequences * blocks, splits)](
        q, pool, table, starts, packing.offsets, parts, lse,
        pool.stride(0), table.stride(0), starts.stride(0), blocks, scale * LOG2E,
        heads, rank, width - rank, pool.shape[1], block, step, **options,
    )  # fmt: skip
    if splits > 1:
        columns = min(rank, MERGED)
        _merge[(tokens * heads, rank // columns)](parts, lse, out, splits, rank, columns, MOST_SPLITS)
    return out


def tiling(rows, rank, item_bytes, shared_memory):
    """Queries and keys in a tile. Large tiles need two-byte values and Hopper's shared memory."""
    if item_bytes > 2 or shared_memory < 200 * 1024:
        return 16, 16, {"num_warps": 4, "num_stages": 1}
    if rows >= 512 and rank <= 256:
        return 128, 64, {"num_warps": 8, "num_stages": 3}
    block, warps = (16, 4) if rows <= 16 else (64, 8)
    return block, 64 if rank <= 256 else 32, {"num_warps": warps, "num_stages": 2}  # these do not spill


@triton.jit(
    do_not_specialize=["table_stride", "starts_stride", "blocks"],
    do_not_specialize_on_alignment=["table", "starts"],
)
def _attend(
    q, pool, table, starts, offsets, out, lse, page_stride, table_stride, starts_stride, blocks, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, SHARED: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = RANK + SHARED
    sequence, first_row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    split, splits = tl.program_id(1), tl.num_programs(1)
    token = tl.load(offsets + sequence)
    count = (tl.load(offsets + sequence + 1) - token) * HEADS
    if first_row >= count:
        return
    start = tl.load(starts + sequence * starts_stride).to(tl.int32)
    rows, columns = first_row + tl.arange(0, BLOCK), tl.arange(0, RANK)[None, :]
    real, at = rows < count, token.to(tl.int64) * HEADS + rows
    query = tl.load(q + at[:, None] * WIDTH + columns, real[:, None], other=0)
    if SHARED > 0:
        others = RANK + tl.arange(0, SHARED)[None, :]
        shared_query = tl.load(q + at[:, None] * WIDTH + others, real[:, None], other=0)
    end = start + tl.cdiv(tl.minimum(first_row + BLOCK, count), HEADS)
    share = tl.cdiv(end, splits * STEP) * STEP
    # Finite, since a row may see none of a split's keys.
    top = tl.full([BLOCK], -1e30, tl.float32)
    total, mixed = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, RANK], tl.float32)
    for first_key in range(split * share, tl.minimum(end, (split + 1) * share), STEP):
        keys = first_key + tl.arange(0, STEP)
        pages = tl.load(table + sequence * table_stride + keys // PAGE, keys < end, other=0)
        places, written = pool + (pages * page_stride + keys % PAGE * WIDTH)[:, None], (keys < end)[:, None]
        latent = tl.load(places + columns, written, other=0)
        logits = tl.dot(query, latent.T, input_precision="ieee")
        if SHARED > 0:
            shared_key = tl.load(places + others, written, other=0)
            logits = tl.dot(shared_query, shared_key.T, logits, input_precision="ieee")
        logits = tl.where(keys[None, :] <= (start + rows // HEADS)[:, None], logits * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        p, shrink = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        mixed = tl.dot(p.to(latent.dtype), latent, mixed * shrink[:, None], input_precision="ieee")
        top = new_top
    total, at = tl.where(total == 0, 1, total), at * splits + split
    tl.store(out + at[:, None] * RANK + columns, mixed / total[:, None], real[:, None])
    if lse is not None:
        tl.store(lse + at, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, lse, out, splits, RANK: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, used = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    logs = tl.load(lse + at, used, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    values = tl.load(parts + at[:, None] * RANK + columns[None, :], used[:, None], other=0)
    tl.store(out + row * RANK + columns, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0))
