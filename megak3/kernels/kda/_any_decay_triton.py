# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""`prepare` and `gradients` for gates that may decay at any speed, so that no decay can be inverted.

A chunk is halved six times. Each pair of tokens is parted by exactly one cut, and its decay is the product
of the two tokens' decays to that cut, which are at most 1. Every sum of log-gates has terms of one sign,
and a log-gate's gradient has only the pairs that span it, so nothing has to cancel.

`spans` has a matrix [step, token] for each level of cuts, with ones at the steps between a token and its
cut. Two more follow, for a cut at the chunk's start and at its end.
"""

import triton
import triton.language as tl

from megak3.kernels.kda._prepare_triton import PART, invert
from megak3.kernels.kda._tiles_triton import (
    CHUNK,
    LOG2_E,
    NORM_EPS,
    dot,
    locate,
    narrow,
    narrow_bounded,
    sigmoid2,
    softplus,
    tile,
    widen,
)

LEVELS = tl.constexpr(6)
START, END = tl.constexpr(6), tl.constexpr(7)
NOTHING = tl.constexpr(-1024.0)  # a log2-gate that leaves nothing in float32; -inf would turn sums into NaN


@triton.jit(do_not_specialize=["keep_solves"])
def prepare(
    q, k, gate, beta, a_log, dt_bias, chunks, lower_bound, spans,
    q_in, k_in, k_out, decays, scores, solves, keep_solves,
    H: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = q.dtype.element_ty
    index = tl.program_id(0).to(tl.int64)
    head, row, length = locate(chunks, tl.program_id(0), H)
    token = tl.arange(0, CHUNK)
    i, j = token[:, None], token[None, :]
    q, k, gate, rows, valid = q + row * D, k + row * D, gate + row * D, i * (H * D), i < length
    q_scale, k_scale = _inverse_norm(q + rows, valid, D), _inverse_norm(k + rows, valid, D)
    qk, kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for part in range(D // PART):
        channel, at = tl.arange(0, PART) + part * PART, tile(index * (D // PART) + part, PART, CHUNK)
        offsets = rows + channel[None, :]
        steps = _gate(gate + offsets, length, a_log + head, dt_bias + head * D + channel, lower_bound)[0]
        tl.store(decays + index * D + channel, tl.exp2(tl.sum(steps, 1)))
        steps = _two_terms(steps, dtype)
        queries, keys = _columns(q + offsets, valid, q_scale), _columns(k + offsets, valid, k_scale)
        from_start = _decays(steps, _span(spans, START))
        tl.store(q_in + at, narrow(queries * from_start * D**-0.5, dtype))
        tl.store(k_in + at, narrow(keys * -from_start, dtype))
        qk = tl.where(i == j, dot(tl.trans(queries), keys, qk), qk)
        for level in range(LEVELS):
            decay, parted = _decays(steps, _span(spans, level)), _parted(level) & (i > j)
            reading, writing = narrow_bounded(queries * decay, dtype), narrow_bounded(keys * decay, dtype)
            qk = tl.where(parted, dot(tl.trans(reading), writing, qk), qk)
            kk = tl.where(parted, dot(tl.trans(writing), writing, kk), kk)

    logits = tl.load(beta + row + token * H, token < length, 0.0)
    paired_logits = tl.load(beta + row + (token ^ 1) * H, token ^ 1 < length, 0.0)
    solve = invert(-kk, logits, paired_logits, dtype)
    factor = narrow_bounded(solve, dtype)
    qk = dot(narrow_bounded(qk, dtype), factor)
    tl.store(scores + tile(index, CHUNK, CHUNK), narrow(qk * D**-0.5, dtype))
    if keep_solves:
        tl.store(solves + tile(index, CHUNK, CHUNK), narrow(solve, dtype))
    for part in range(D // PART):
        channel, at = tl.arange(0, PART) + part * PART, tile(index * (D // PART) + part, PART, CHUNK)
        offsets = rows + channel[None, :]
        steps = _gate(gate + offsets, length, a_log + head, dt_bias + head * D + channel, lower_bound)[0]
        k_end = _columns(k + offsets, valid, k_scale) * _decays(_two_terms(steps, dtype), _span(spans, END))
        tl.store(k_out + at, narrow(dot(narrow_bounded(k_end, dtype), factor), dtype))


@triton.jit
def gradients(
    q, k, gate, beta, a_log, dt_bias, chunks, lower_bound, spans,
    d_out, d_v, written, states, d_states,
    d_q, d_k, d_gate, d_beta, d_a_log, d_dt_bias,
    H: tl.constexpr, D: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """The norms, which join all parts of the channels, come last."""
    dtype: tl.constexpr = q.dtype.element_ty
    index = tl.program_id(0).to(tl.int64)
    head, row, length = locate(chunks, tl.program_id(0), H)
    token, whole = tl.arange(0, CHUNK), tl.arange(0, D)[None, :]
    i, j = token[:, None], token[None, :]
    q, k, gate, d_out, d_v = q + row * D, k + row * D, gate + row * D, d_out + row * D, d_v + row * D
    d_q, d_k, d_gate, rows, valid = d_q + row * D, d_k + row * D, d_gate + row * D, i * (H * D), i < length
    values = tl.trans(tl.load(written + tile(index, CHUNK, D)))
    q_pairs = dot(tl.load(d_out + rows + whole, valid, 0.0), values) * D**-0.5
    k_pairs = dot(tl.load(d_v + rows + whole, valid, 0.0), values)
    logits = tl.load(beta + row + token * H, token < length, 0.0).to(tl.float32)
    d_logits = tl.sum(tl.where(i == j, k_pairs, 0.0), 1) * tl.exp(tl.minimum(-logits, 80.0))
    tl.store(d_beta + row + token * H, d_logits, token < length)
    own = tl.sum(tl.where(i == j, q_pairs, 0.0), 1)[:, None]
    q_pairs, k_pairs = tl.where(i > j, q_pairs, 0.0).to(dtype), tl.where(i > j, -k_pairs, 0.0).to(dtype)
    k_pairs += tl.trans(k_pairs)  # one product then serves a key as a reader and as a writer
    q_scale, k_scale = _inverse_norm(q + rows, valid, D), _inverse_norm(k + rows, valid, D)

    for part in tl.range(D // PART, loop_unroll_factor=UNROLL, disable_licm=True):  # hoisting would spill
        channel, of_state = tl.arange(0, PART) + part * PART, tile(index * (D // PART) + part, PART, D)
        offsets = rows + channel[None, :]
        gating = (gate + offsets, length, a_log + head, dt_bias + head * D + channel, lower_bound)
        steps = _gate(*gating)[0]
        state, d_state = tl.load(states + of_state), tl.load(d_states + of_state)
        d_kept = tl.sum(widen(state) * widen(d_state), 1) * tl.exp2(tl.sum(steps, 1))
        steps = _two_terms(steps, dtype)
        queries, keys = _columns(q + offsets, valid, q_scale), _columns(k + offsets, valid, k_scale)

        span = _span(spans, END)
        d_keys = dot(d_state, tl.trans(tl.load(written + tile(index, CHUNK, D)))) * _decays(steps, span)
        d_steps = dot(narrow(d_keys * keys, dtype), tl.trans(span)) + d_kept[:, None]

        span = _span(spans, START)
        decay = _decays(steps, span)
        d_queries = dot(state, tl.trans(tl.load(d_out + rows + whole, valid, 0.0))) * decay * D**-0.5
        by_key = dot(state, tl.trans(tl.load(d_v + rows + whole, valid, 0.0))) * -decay
        d_keys += by_key
        d_steps = dot(narrow(d_queries * queries + by_key * keys, dtype), tl.trans(span), d_steps)

        for level in range(LEVELS):
            span, parted = _span(spans, level), _parted(level)
            decay, reads = _decays(steps, span), tl.where(parted, q_pairs, 0.0).to(dtype)
            writing = narrow(keys * decay, dtype)
            by_query = dot(writing, tl.trans(reads)) * decay
            d_queries, d_log = d_queries + by_query, by_query * queries
            by_key = dot(writing, tl.where(parted, k_pairs, 0.0).to(dtype))
            by_key = dot(narrow(queries * decay, dtype), reads, by_key) * decay
            d_keys += by_key
            d_steps = dot(narrow(d_log + by_key * keys, dtype), tl.trans(span), d_steps)

        tl.store(d_q + offsets, tl.trans(narrow(d_queries, dtype)), valid)
        tl.store(d_k + offsets, tl.trans(narrow(d_keys, dtype)), valid)
        _, by_logit, by_rate = _gate(*gating)
        d_steps = tl.where(j < length, d_steps, 0.0)
        tl.store(d_gate + offsets, tl.trans(narrow(d_steps * by_logit, dtype)), valid)
        tl.store(d_dt_bias + index * D + channel, tl.sum(d_steps * by_logit, 1))
        tl.store(d_a_log + index * D + channel, tl.sum(d_steps * by_rate, 1))

    tl.debug_barrier()  # other threads read back what was just stored
    queries = widen(tl.load(q + rows + whole, valid, 0.0)) * q_scale
    keys = widen(tl.load(k + rows + whole, valid, 0.0)) * k_scale
    _finish(d_q + rows + whole, valid, own * keys, queries, q_scale)
    _finish(d_k + rows + whole, valid, own * queries, keys, k_scale)


@triton.jit
def _gate(gates, length, a_log, dt_bias, lower_bound):
    """The log2-gates, and the natural log-gates' derivatives by their logits and by a_log."""
    valid, rate = tl.arange(0, CHUNK) < length, tl.exp(tl.load(a_log))
    logit = tl.trans(tl.load(gates, valid[:, None], 0.0)).to(tl.float32) + tl.load(dt_bias)[:, None]
    if lower_bound is None:
        log = -rate * softplus(logit)
        by_logit, by_rate = -rate * sigmoid2(logit * LOG2_E), log
    else:
        log = lower_bound * sigmoid2(logit * (rate * LOG2_E))
        by_logit = log * rate * sigmoid2(logit * (rate * -LOG2_E))
        by_rate = by_logit * logit
    steps = log * LOG2_E
    return tl.where(valid[None, :], tl.where(steps < NOTHING, NOTHING, steps), 0.0), by_logit, by_rate


@triton.jit
def _inverse_norm(starts, valid, D: tl.constexpr):
    rows = widen(tl.load(starts + tl.arange(0, D)[None, :], valid, 0.0))
    return tl.rsqrt(tl.sum(rows * rows, 1) + NORM_EPS)[:, None]


@triton.jit
def _columns(pointers, valid, scale):
    rows = tl.load(pointers, valid, 0.0)
    return tl.trans(narrow_bounded(widen(rows) * scale, rows.dtype))


@triton.jit
def _finish(target, valid, from_own_pair, vectors, scale):
    """Completes the gradient at `target` of the normalised `vectors`, and takes it through their norm."""
    grad = widen(tl.load(target, valid, 0.0)) + from_own_pair
    grad = (grad - vectors * tl.sum(vectors * grad, 1)[:, None]) * scale
    tl.store(target, narrow(grad, target.dtype.element_ty), valid)


@triton.jit
def _two_terms(steps, dtype: tl.constexpr):
    """Two numbers in `dtype` that sum to 16 bits of each step."""
    high = narrow(steps, dtype)
    return high, narrow(steps - widen(high), dtype)


@triton.jit
def _parted(level):
    """The pairs of tokens that this level's cuts part."""
    return (tl.arange(0, CHUNK)[:, None] >> level) ^ 1 == tl.arange(0, CHUNK)[None, :] >> level


@triton.jit
def _span(spans, which):
    return tl.load(spans + tile(0, CHUNK, CHUNK) + which * CHUNK * CHUNK)


@triton.jit
def _decays(steps, span):
    return tl.exp2(dot(steps[0], span, dot(steps[1], span)))
