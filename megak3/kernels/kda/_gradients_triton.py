# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""The KDA kernel that turns a chunk's entering state and leaving state gradient into input gradients."""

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
    over,
    prefetch,
    scaled_columns,
    sigmoid2,
    tile,
    upcoming,
    widen,
)


@triton.jit(do_not_specialize=["ahead"])
def gradients(
    q, k, gate, beta, a_log, dt_bias, chunks, lower_bound, signs, later,
    d_out, d_v, written, states, d_states,
    d_q, d_k, d_gate, d_beta, d_a_log, d_dt_bias, ahead,
    H: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """The order of the statements keeps registers from spilling, and so does reading q, k and gate twice."""
    dtype: tl.constexpr = q.dtype.element_ty
    index = tl.program_id(0).to(tl.int64)
    head, row, length = locate(chunks, tl.program_id(0), H)
    token, channel, read = tl.arange(0, CHUNK), tl.arange(0, D), tl.arange(0, 2 * CHUNK)
    i, j = token[:, None], token[None, :]
    offsets, valid = i * (H * D) + channel[None, :], i < length
    q_rows, k_rows, gate_rows = q + row * D + offsets, k + row * D + offsets, gate + row * D + offsets
    reader, by_query = read % CHUNK, read < CHUNK  # each token reads twice: by its query, then by its key
    rate, bias = tl.load(a_log + head), tl.load(dt_bias + head * D + channel)
    logits = tl.load(beta + row + reader * H, reader < length, 0.0)
    values = tl.load(written + tile(index, CHUNK, D), eviction_policy=ONCE)
    d_reads = tl.where(by_query[:, None], d_out + row * D, d_v + row * D)
    d_reads = tl.load(
        d_reads + (reader[:, None] * (H * D) + channel[None, :]),
        reader[:, None] < length,
        0.0,
        eviction_policy=ONCE,
    )
    gates, signs = tl.load(gate_rows, valid, 0.0), tl.load(signs + tile(0, CHUNK, CHUNK), valid, 0.0)
    keys, queries = tl.load(k_rows, valid, 0.0), tl.load(q_rows, valid, 0.0)
    prefetch(states + index * (D * D), D, D, D, D)
    prefetch(d_states + index * (D * D), D, D, D, D)
    _, next_row, next_length = locate(chunks, upcoming(ahead), H)

    d_pairs = dot(d_reads, tl.trans(values))
    d_logits = tl.sum(tl.where(reader[:, None] == j, d_pairs, -0.0), 1)
    d_logits *= tl.exp(tl.minimum(-logits.to(tl.float32), 80.0))
    tl.store(d_beta + row + reader * H, d_logits, (reader < length) & ~by_query)
    # Products with e^±80 leave little range, so gradients are brought to a known size and scaled back later.
    size = tl.maximum(tl.max(tl.max(tl.abs(d_pairs), 1)), 1e-18) / 1024
    boost = 1 / size
    weight = tl.where(by_query, boost * D**-0.5, -boost)
    d_pairs = tl.where((reader + by_query)[:, None] > j, d_pairs * weight[:, None], 0.0)
    crosses = (reader[:, None] >= HALF) & (j < HALF)
    within = narrow(tl.where(crosses, 0.0, d_pairs), dtype)
    across = narrow(tl.where(crosses, d_pairs, 0.0), dtype)

    rate = tl.exp(rate) * LOG2_E
    bias = rate * bias[:, None]
    argument = rate * tl.trans(gates).to(tl.float32) + bias
    log, decay, early, late = half_decays(argument, lower_bound, signs, dtype)
    k_scale, q_scale = _inverse_norm(keys), _inverse_norm(queries)
    keys = scaled_columns(keys, k_scale)
    k_left, k_right = narrow(keys * decay, dtype), narrow(keys * tl.exp2(-log), dtype)
    q_left = narrow(scaled_columns(queries, q_scale) * decay, dtype)
    state, d_state = (
        tl.load(states + tile(index, D, D), eviction_policy=ONCE),
        tl.load(d_states + tile(index, D, D), eviction_policy=ONCE),
    )
    d_kept = tl.sum(widen(state) * widen(d_state), 1)[:, None]

    # Back to the readers: from the state, then from the other half chunk, then from their own.
    # d_log uses the operands as they were rounded, so that what a pair of tokens adds at one end cancels
    # exactly at the other. Under strong decay little else is left.
    first = reader[None, :] < HALF
    grad = dot(state, tl.trans(d_reads)) * (weight[None, :] * tl.where(first, 1.0, early))
    grad = dot(k_right, tl.trans(across), grad) * early * tl.where(first, 1.0, late)
    d_q_left, d_k_left = _apart(dot(k_right, tl.trans(within), grad))
    d_log = d_q_left * widen(q_left) + d_k_left * widen(k_left)
    d_keys = narrow(d_k_left * decay, dtype)
    d_queries = _through_norm(
        tl.load(q_rows, valid, 0.0, eviction_policy=ONCE), q_scale, d_q_left * decay, size
    )
    tl.store(d_q + row * D + offsets, d_queries, valid, eviction_policy=ONCE)

    # Back to the keys as writers, by the same three steps.
    left, to_middle = _beside(q_left, k_left), tl.where(j < HALF, early, 1.0)
    grad = dot(d_state, tl.trans(values)) * tl.where(j < HALF, boost * late, boost)
    d_whole = tl.sum(widen(k_right) * (grad * late * to_middle), 1)[:, None]
    grad = dot(left, within, dot(left, across, grad) * late * to_middle)
    keys, gates = (
        tl.load(k_rows, valid, 0.0, eviction_policy=ONCE),
        tl.load(gate_rows, valid, 0.0, eviction_policy=ONCE),
    )
    later = tl.load(later + tile(0, CHUNK, CHUNK))
    d_log -= grad * widen(k_right)
    d_keys = _through_norm(keys, k_scale, widen(d_keys) + over(grad, decay), size)
    tl.store(d_k + row * D + offsets, d_keys, valid, eviction_policy=ONCE)

    # A log-gate is in every later token's log-decay, and in the whole chunk's. Two terms sum to 16 bits.
    high = narrow(d_log, dtype)
    d_log = dot(narrow(d_log - widen(high), dtype), later, dot(high, later))
    for source in tl.static_range(5):
        prefetch((d_out, d_v, gate, k, q)[source] + next_row * D, next_length, H * D, CHUNK, D)
    prefetch(written + upcoming(ahead).to(tl.int64) * (CHUNK * D), CHUNK, D, CHUNK, D)
    d_whole = d_whole * size + d_kept * (early * late) * (early * late)
    argument = rate * tl.trans(gates).to(tl.float32) + bias
    opening, slope = sigmoid2(argument), lower_bound * rate / LOG2_E
    d_gates = (d_log * (size * slope) + d_whole * slope) * (opening - opening * opening)
    d_gates = tl.where(j < length, d_gates, 0.0)
    tl.store(d_gate + row * D + offsets, tl.trans(narrow(d_gates, dtype)), valid, eviction_policy=ONCE)
    tl.store(d_dt_bias + index * D + channel, tl.sum(d_gates, 1))
    tl.store(d_a_log + index * D + channel, tl.sum(d_gates * argument, 1) / rate)


@triton.jit
def _inverse_norm(rows):
    rows = widen(rows)
    return tl.rsqrt(tl.sum(rows * rows, 1) + NORM_EPS)[:, None]


@triton.jit
def _through_norm(rows, scale, grad, size):
    """The gradient of `rows`, where `grad * size` is that of their normalised transpose."""
    dtype: tl.constexpr = rows.dtype
    rows, grad = widen(rows), tl.trans(narrow(grad, dtype)).to(tl.float32)
    along = tl.sum(rows * grad, 1)[:, None] * scale * scale
    return narrow((grad - rows * along) * (scale * size), dtype)


@triton.jit
def _beside(left, right):
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * CHUNK))


@triton.jit
def _apart(both):
    return tl.split(tl.permute(tl.reshape(both, (both.shape[0], 2, CHUNK)), (0, 2, 1)))
