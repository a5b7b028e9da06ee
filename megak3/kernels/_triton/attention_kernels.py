# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""Flash attention over packed items, with keys in two parts: each head's own, and one that all heads share.

Inputs are tensor descriptors over [heads, tokens, width]. A program owns BLOCK rows of one item and one head,
and walks the other side STEP rows at a time. Tiles may run on into the next item: those rows get
probability zero, and are never stored.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # a finite maximum, for a row whose mask has hidden all keys so far


@triton.jit
def read_job(jobs, group):
    """This program's head and its row of the job table. group heads go through the table together."""
    head = tl.program_id(1) * group + tl.program_id(0) % group
    job = jobs + tl.program_id(0) // group * 7
    start, q_first, q_length = tl.load(job), tl.load(job + 1), tl.load(job + 2)
    return (
        head,
        start,
        q_first,
        q_length,
        tl.load(job + 3),
        tl.load(job + 4),
        tl.load(job + 5),
        tl.load(job + 6),
    )


@triton.jit
def _load(source, head, token):
    return source.load([head, token, 0]).reshape(source.block_shape[1], source.block_shape[2])


@triton.jit
def _store(target, tile, head, token, count, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Write the first `count` rows of `tile` into a [tokens, HEADS, WIDTH] tensor."""
    rows, columns = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])
    corner = target + (token.to(tl.int64) * HEADS + head) * WIDTH
    tl.store(corner + rows * (HEADS * WIDTH) + columns, tile.to(target.dtype.element_ty), rows < count)


@triton.jit
def _dot(a, b, acc=None):
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def _mask_keys(logits, start, at, k_length, CAUSAL: tl.constexpr):
    """Hide the keys from `at` on that the queries from `start` on may not see. Most tiles have none."""
    keys = at + tl.arange(0, logits.shape[1])[None, :]
    if CAUSAL:
        if at >= start:
            logits = tl.where(keys <= start + tl.arange(0, logits.shape[0])[:, None], logits, -float("inf"))
    elif at + logits.shape[1] > k_length:
        logits = tl.where(keys < k_length, logits, -float("inf"))
    return logits


@triton.jit
def _hide(logits, mask, words, token, at):
    """Sparse attention: `mask` has a row of bits for each token, and this tile begins at bit `at`."""
    rows, columns = (
        token + tl.arange(0, logits.shape[0])[:, None],
        at + tl.arange(0, logits.shape[1])[None, :],
    )
    bits = tl.load(mask + rows * words + (columns >> 5)) >> (columns & 31)
    return tl.where(bits & 1 != 0, logits, -float("inf"))


@triton.jit
def spill_row(first_tile, query, key, BLOCK: tl.constexpr):
    """Logit gradients lie in [keys, queries] tiles: an item's causal triangle, query block by query block."""
    block = query // BLOCK
    return (first_tile + block * (block + 1) // 2) * BLOCK + key


@triton.jit(do_not_specialize=["group", "tokens", "words"])
def forward(
    Q, QS, K, KS, V, out, wide_out, lse, jobs, tokens, scale, mask, words,
    HEADS: tl.constexpr, group, CAUSAL: tl.constexpr,
):  # fmt: skip
    BLOCK: tl.constexpr = Q.block_shape[1]
    STEP: tl.constexpr = K.block_shape[1]
    DV: tl.constexpr = V.block_shape[2]
    head, start, q_first, q_length, k_first, k_length, _, _ = read_job(jobs, group)
    token, count = q_first + start, q_length - start
    q = _load(Q, head, token)
    if QS is not None:
        qs = _load(QS, head, token)
    top = tl.full([BLOCK], -float("inf") if mask is None else LOWEST, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, DV], tl.float32)
    scale *= LOG2E
    for at in range(0, tl.minimum(start + BLOCK, k_length) if CAUSAL else k_length, STEP):
        logits = _dot(q, _load(K, head, k_first + at).T)
        if QS is not None:
            logits = _dot(qs, _load(KS, 0, k_first + at).T, logits)
        logits = _mask_keys(logits, start, at, k_length, CAUSAL)
        if mask is not None:
            logits = _hide(logits, mask, words, token, at)
        new_top = tl.maximum(top, tl.max(logits, 1) * scale)
        p = tl.exp2(logits * scale - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = _dot(p.to(q.dtype), _load(V, head, k_first + at), acc * shrink[:, None])
        top = new_top
    acc *= (1 / total)[:, None]
    _store(out, acc, head, token, count, HEADS, DV)
    if wide_out is not None:
        _store(wide_out, acc, head, token, count, HEADS, DV)
    rows = tl.arange(0, BLOCK)
    tl.store(lse + head.to(tl.int64) * tokens + token + rows, (top + tl.log2(total)) / LOG2E, rows < count)


@triton.jit(do_not_specialize=["group", "tokens", "slots"])
def row_statistics(
    OUT, DO, lse, stats, jobs, tokens, slots, HEADS: tl.constexpr, group
):  # fmt: skip
    """stats [heads, 2, slots × BLOCK]: each query's base-2 log-sum-exp, and its out · d_out.

    Items are padded to whole blocks with an infinite log-sum-exp, which gives those rows probability zero.
    """
    BLOCK: tl.constexpr = DO.block_shape[1]
    head, start, q_first, q_length, _, _, first_slot, _ = read_job(jobs, group)
    token, rows = q_first + start, tl.arange(0, BLOCK)
    delta = tl.sum(_load(OUT, head, token).to(tl.float32) * _load(DO, head, token).to(tl.float32), 1)
    row_lse = tl.load(lse + head.to(tl.int64) * tokens + token + rows, start + rows < q_length, float("inf"))
    stats += (head.to(tl.int64) * 2 * slots + first_slot) * BLOCK + start
    tl.store(stats + rows, row_lse * LOG2E)
    tl.store(stats + slots * BLOCK + rows, delta)


@triton.jit(do_not_specialize=["group", "slots", "tiles", "first_head", "words"])
def backward_keys(
    Q, QS, K, KS, V, DO, SPILL, stats, d_kv, d_shared, jobs, slots, tiles, first_head, scale,
    HEADS: tl.constexpr, group, mask, words, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Gradients of the keys and values, and each head's share of the shared key's."""
    BLOCK: tl.constexpr = K.block_shape[1]
    STEP: tl.constexpr = Q.block_shape[1]
    DK: tl.constexpr = K.block_shape[2]
    DV: tl.constexpr = V.block_shape[2]
    spill_head, start, q_first, q_length, k_first, k_length, first_slot, first_tile = read_job(jobs, group)
    head, token, count = first_head + spill_head, k_first + start, k_length - start
    stats += (head.to(tl.int64) * 2 * slots + first_slot) * BLOCK
    k, v = _load(K, head, token), _load(V, head, token)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    if QS is not None:
        ks = _load(KS, 0, token)
        dks = tl.zeros(ks.shape, tl.float32)
    first = start if CAUSAL else 0
    tl.assume(first < q_length)
    for at in range(first, q_length, STEP):
        queries = tl.multiple_of(at, STEP) + tl.arange(0, STEP)
        q, do = _load(Q, head, q_first + at), _load(DO, head, q_first + at)
        logits = _dot(k, q.T)
        if QS is not None:
            qs = _load(QS, head, q_first + at)
            logits = _dot(ks, qs.T, logits)
        if CAUSAL and at < start + BLOCK:
            logits = tl.where(start + tl.arange(0, BLOCK)[:, None] <= queries, logits, -float("inf"))
        if mask is not None:
            logits = _hide(logits, mask, words, token, at)
        p = tl.exp2(logits * (scale * LOG2E) - tl.load(stats + queries))
        ds = (p * (_dot(v, do.T) - tl.load(stats + slots * BLOCK + queries))).to(q.dtype)
        if SPILL is not None:
            SPILL.store([spill_row(spill_head * tiles + first_tile, at, start, BLOCK), at % BLOCK], ds)
        dv = _dot(p.to(q.dtype), do, dv)
        dk = _dot(ds, q, dk)
        if QS is not None:
            dks = _dot(ds, qs, dks)
    _store(d_kv, dk * scale, head, token, count, HEADS, DK + DV)
    _store(d_kv + DK, dv, head, token, count, HEADS, DK + DV)
    if QS is not None:
        _store(d_shared, dks * scale, head, token, count, HEADS, ks.shape[1])


@triton.jit(do_not_specialize=["group", "slots", "tiles", "first_head", "words"])
def backward_queries(
    Q, QS, K, KS, V, DO, SPILL, stats, d_q, jobs, slots, tiles, first_head, scale,
    HEADS: tl.constexpr, group, mask, words, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Gradients of the queries, from logit gradients that `backward_keys` spilled, or else recomputed."""
    BLOCK: tl.constexpr = Q.block_shape[1]
    STEP: tl.constexpr = K.block_shape[1]
    DK: tl.constexpr = K.block_shape[2]
    DS: tl.constexpr = 0 if QS is None else QS.block_shape[2]
    spill_head, start, q_first, q_length, k_first, k_length, first_slot, first_tile = read_job(jobs, group)
    head, token, count = first_head + spill_head, q_first + start, q_length - start
    dq = tl.zeros([BLOCK, DK], tl.float32)
    if QS is not None:
        dqs = tl.zeros([BLOCK, DS], tl.float32)
    if SPILL is None:
        stats += (head.to(tl.int64) * 2 * slots + first_slot) * BLOCK + start + tl.arange(0, BLOCK)
        lse, delta = tl.load(stats)[:, None], tl.load(stats + slots * BLOCK)[:, None]
        q, do = _load(Q, head, token), _load(DO, head, token)
        if QS is not None:
            qs = _load(QS, head, token)
    for at in range(0, tl.minimum(start + BLOCK, k_length) if CAUSAL else k_length, STEP):
        k = _load(K, head, k_first + at)
        if QS is not None:
            ks = _load(KS, 0, k_first + at)
        if SPILL is None:
            logits = _dot(q, k.T)
            if QS is not None:
                logits = _dot(qs, ks.T, logits)
            if mask is not None:
                logits = _hide(logits, mask, words, token, at)
            p = tl.exp2(_mask_keys(logits, start, at, k_length, CAUSAL) * (scale * LOG2E) - lse)
            ds = (p * (_dot(do, _load(V, head, k_first + at).T) - delta)).to(k.dtype)
        else:
            ds = SPILL.load([spill_row(spill_head * tiles + first_tile, start, at, BLOCK), 0]).T
        dq = _dot(ds, k, dq)
        if QS is not None:
            dqs = _dot(ds, ks, dqs)
    _store(d_q, dq * scale, head, token, count, HEADS, DK + DS)
    if QS is not None:
        _store(d_q + DK, dqs * scale, head, token, count, HEADS, DK + DS)
