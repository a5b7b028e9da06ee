# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""The KDA kernel that reduces each chunk to the matrices that the scans multiply the state by."""

import triton
import triton.language as tl

from megak3.kernels.kda._tiles_triton import (
    CHUNK,
    HALF,
    LOG2_E,
    NORM_EPS,
    ONCE,
    dot,
    half_decays,
    locate,
    narrow,
    narrow_bounded,
    over,
    prefetch,
    scaled_columns,
    sigmoid2,
    tile,
    upcoming,
    widen,
)

PART = tl.constexpr(64)  # channels taken at a time; more would spill registers


@triton.jit(do_not_specialize=["keep_solves", "ahead"])
def prepare(
    q, k, gate, beta, a_log, dt_bias, chunks, lower_bound, signs,
    q_in, k_in, k_out, decays, scores, solves, keep_solves, ahead,
    H: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = q.dtype.element_ty
    index = tl.program_id(0).to(tl.int64)
    head, row, length = locate(chunks, tl.program_id(0), H)
    _, next_row, next_length = locate(chunks, upcoming(ahead), H)
    token, channel = tl.arange(0, CHUNK), tl.arange(0, PART)
    i, j = token[:, None], token[None, :]
    rate = tl.exp(tl.load(a_log + head)) * LOG2_E
    loaded, q_squares, k_squares = (), 0.0, 0.0
    for part in tl.static_range(D // PART):
        offsets = i * (H * D) + channel[None, :]
        gates = tl.load(gate + row * D + offsets + part * PART, i < length, 0.0, eviction_policy=ONCE)
        queries = tl.load(q + row * D + offsets + part * PART, i < length, 0.0, eviction_policy=ONCE)
        keys = tl.load(k + row * D + offsets + part * PART, i < length, 0.0, eviction_policy=ONCE)
        loaded += ((gates, queries, keys, tl.load(dt_bias + head * D + part * PART + channel)[:, None]),)
        q_squares += widen(queries) * widen(queries)
        k_squares += widen(keys) * widen(keys)
    signs = tl.load(signs + tile(0, CHUNK, CHUNK), i < length, 0.0)
    q_scale = tl.rsqrt(tl.sum(q_squares, 1) + NORM_EPS)[:, None]
    k_scale = tl.rsqrt(tl.sum(k_squares, 1) + NORM_EPS)[:, None]

    q_lefts, k_lefts, rights, k_ends = (), (), (), ()
    for part in tl.static_range(D // PART):
        gates, queries, keys, bias = loaded[part]
        at = index * (D // PART) + part
        argument = rate * tl.trans(gates).to(tl.float32) + rate * bias
        _, decay, early, late = half_decays(argument, lower_bound, signs, dtype)
        tl.store(decays + tile(at, PART, 1), (early * late) * (early * late))
        from_start = tl.where(j < HALF, early, early * early * late)

        q_left = scaled_columns(queries, q_scale) * decay
        q_start = narrow(q_left * (from_start * D**-0.5), dtype)
        q_lefts += (tl.trans(narrow(q_left, dtype)),)
        tl.store(q_in + tile(at, PART, CHUNK), q_start, eviction_policy=ONCE)

        keys = scaled_columns(keys, k_scale)
        k_left, k_right = keys * -decay, over(keys, decay)
        k_start = narrow(k_left * from_start, dtype)
        k_lefts += (tl.trans(narrow(k_left, dtype)),)
        k_late = tl.where(j < HALF, k_right * early * late, k_right)  # as seen from the late half's middle
        rights += ((narrow(k_right, dtype), narrow(k_late, dtype)),)
        k_ends += (narrow_bounded(k_late * late, dtype),)
        tl.store(k_in + tile(at, PART, CHUNK), k_start, eviction_policy=ONCE)

    for source in tl.static_range(3):
        prefetch((gate, k, q)[source] + next_row * D, next_length, H * D, CHUNK, D)

    logits = tl.load(beta + row + token * H, token < length, 0.0)
    paired_logits = tl.load(beta + row + (token ^ 1) * H, token ^ 1 < length, 0.0)
    qk = narrow_bounded(tl.where(i >= j, _products(q_lefts, rights), 0.0), dtype)
    solve = invert(tl.where(i > j, _products(k_lefts, rights), 0.0), logits, paired_logits, dtype)
    factor = narrow_bounded(solve, dtype)
    qk, k_ends = dot(qk, factor), [dot(k_end, factor) for k_end in k_ends]
    for part in tl.static_range(D // PART):
        tl.store(
            k_out + tile(index * (D // PART) + part, PART, CHUNK),
            narrow(k_ends[part], dtype),
            eviction_policy=ONCE,
        )
    tl.store(scores + tile(index, CHUNK, CHUNK), narrow(qk * D**-0.5, dtype), eviction_policy=ONCE)
    if keep_solves:
        tl.store(solves + tile(index, CHUNK, CHUNK), narrow(solve, dtype), eviction_policy=ONCE)


@triton.jit
def _products(lefts, rights):
    """Decayed products of every pair of tokens. Those above the diagonal may overflow."""
    early, late = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for part in tl.static_range(len(lefts)):
        early, late = dot(lefts[part], rights[part][0], early), dot(lefts[part], rights[part][1], late)
    return tl.where(tl.arange(0, CHUNK)[:, None] < HALF, early, late)


@triton.jit
def invert(lower, logits, paired_logits, dtype: tl.constexpr):
    """(diag(1 / beta) - lower)^-1 by block substitution, doubling the solved blocks at each step."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    beta = sigmoid2(logits.to(tl.float32) * LOG2_E)[:, None]
    paired = sigmoid2(paired_logits.to(tl.float32) * LOG2_E)[:, None]
    solve = tl.where(i == j, beta, tl.where(i ^ 1 == j, lower * (beta * paired), 0.0))
    lower = narrow_bounded(lower, dtype)
    for level in tl.static_range(1, 6):
        blocks = narrow_bounded(solve, dtype)
        joins = tl.where((i >> level) ^ 1 == j >> level, dot(blocks, lower), 0.0)
        solve = dot(narrow_bounded(joins, dtype), blocks, solve)
    return solve
