# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""The KDA kernels that take every chunk in parallel. docs/kda.md has the algebra.

Tiles are [channel, token]: the tensor cores then take them straight from registers, and a per-channel
factor is one value per row.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
HALF = tl.constexpr(32)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a, b, acc=None):
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def tile(index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Offsets of matrix `index` in a stack of contiguous matrices."""
    return index * (ROWS * COLUMNS) + (tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """x.to(dtype), two values to an instruction, which the compiler alone often fails to do."""
    if dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, False, 2)
    return x


@triton.jit
def widen(x):
    if x.dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=&r,=r,r", [x], tl.float32, False, 2
        )
    return x


@triton.jit
def _fine(x, dtype: tl.constexpr):
    """Round a bounded operand: float16 has three bits more than bfloat16."""
    return x.to(tl.float32 if dtype == tl.float32 else tl.float16)


@triton.jit
def _sigmoid(x, times):
    """times * sigmoid(x ln 2)."""
    root = tl.rsqrt(tl.exp2(-x) * (1 / times) + 1 / times)  # cheaper than a division
    return root * root


@triton.jit
def _unit(x):
    """The rows of x scaled to length one, as columns, and the scales."""
    wide = widen(x)
    scale = tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)[:, None]
    return tl.trans(_fine(wide * scale, x.dtype)).to(tl.float32), scale


@triton.jit
def _unit_backward(x, scale, grad, size):
    dtype: tl.constexpr = x.dtype
    x, grad = widen(x), tl.trans(narrow(grad, dtype)).to(tl.float32)
    along = tl.sum(x * grad, 1)[:, None] * scale * scale
    return narrow((grad - x * along) * (scale * size), dtype)


@triton.jit
def _decays(argument, signs, lower_bound, dtype: tl.constexpr):
    """The decay from the middle of its half chunk to each token, its inverse, and each half's root decay.

    The middle is where half of the half's log-decay has passed, so with log-gates of at least -5 all of
    these lie within e^±80, which float32 and bfloat16 hold.
    """
    j = tl.arange(0, CHUNK)[None, :]
    steps = _sigmoid(argument, -lower_bound * LOG2_E * 1024)  # slow decays stay clear of float16's subnormals
    log = dot(_fine(steps, dtype), signs)
    decay = tl.exp2(log)
    early = tl.sum(tl.where(j == HALF - 1, decay, -0.0), 1)[:, None]
    late = tl.sum(tl.where(j == CHUNK - 1, decay, -0.0), 1)[:, None]
    return decay, tl.exp2(-log), early, late


@triton.jit
def _invert(lower, dtype: tl.constexpr):
    """(I - lower)^-1 by block substitution, doubling the solved diagonal blocks at each step."""
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    eye = tl.where(apart == 0, 1.0, 0.0)
    inverse = _fine(tl.where(apart == 1, lower, eye), dtype)
    lower = _fine(lower, dtype)
    for level in tl.static_range(1, 6):
        joins = tl.where(apart >> level == 1, dot(inverse, lower), eye)
        inverse = _fine(dot(_fine(joins, dtype), inverse), dtype)
    return inverse


@triton.jit
def _locate(chunks, H: tl.constexpr, D: tl.constexpr):
    """This program's index, head, first row of [tokens * heads] and length, and its tokens' offsets."""
    index = tl.program_id(0).to(tl.int64)
    chunk, head = tl.program_id(0) // H, tl.program_id(0) % H
    row = tl.load(chunks + 2 * chunk).to(tl.int64) * H + head
    offsets = row * D + (tl.arange(0, CHUNK)[:, None] * (H * D) + tl.arange(0, D)[None, :])
    return index, head, row, tl.load(chunks + 2 * chunk + 1), offsets


@triton.jit(do_not_specialize=["keep"])
def prepare(
    q, k, gate, beta, a_log, dt_bias, chunks, lower_bound, signs, later,
    q_in, k_in, k_out, decays, scores, solves, keep,
    H: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """Reduce a chunk to the matrices that the scans multiply the state by."""
    dtype: tl.constexpr = q.dtype.element_ty
    index, head, row, length, offsets = _locate(chunks, H, D)
    token, channel = tl.arange(0, CHUNK), tl.arange(0, D)
    i, j = token[:, None], token[None, :]
    gates = tl.load(gate + offsets, i < length, 0.0)
    keys = tl.load(k + offsets, i < length, 0.0)
    queries = tl.load(q + offsets, i < length, 0.0)
    strength = _sigmoid(tl.load(beta + row + token * H, token < length, 0.0).to(tl.float32) * LOG2_E, 1.0)
    signs = tl.load(signs + tile(0, CHUNK, CHUNK), i < length, 0.0)
    rate = tl.exp(tl.load(a_log + head)) * LOG2_E
    bias = rate * tl.load(dt_bias + head * D + channel)[:, None]

    decay, growth, early, late = _decays(
        rate * tl.trans(gates).to(tl.float32) + bias, signs, lower_bound, dtype
    )
    tl.store(decays + tile(index, D, 1), (early * late) * (early * late))
    from_start = tl.where(j < HALF, early, early * early * late)

    q_left = _unit(queries)[0] * decay
    tl.store(q_in + tile(index, D, CHUNK), narrow(q_left * (from_start * D**-0.5), dtype))
    q_left = tl.trans(narrow(q_left, dtype))
    keys = _unit(keys)[0]
    k_left, k_right = keys * decay, keys * growth
    tl.store(k_in + tile(index, D, CHUNK), narrow(k_left * -from_start, dtype))
    k_across = tl.where(j < HALF, k_right * early * late, k_right)
    k_end = _fine(k_across * late, dtype)
    k_left, k_right, k_across = (
        tl.trans(narrow(k_left, dtype)),
        narrow(k_right, dtype),
        narrow(k_across, dtype),
    )

    early_row = i < HALF
    qk = _fine(tl.where(i >= j, tl.where(early_row, dot(q_left, k_right), dot(q_left, k_across)), 0.0), dtype)
    kk = tl.where(i > j, tl.where(early_row, dot(k_left, k_right), dot(k_left, k_across)), 0.0)
    inverse = _invert(kk * -strength[:, None], dtype)
    strength = strength[None, :]
    tl.store(k_out + tile(index, D, CHUNK), narrow(dot(k_end, inverse) * strength, dtype))
    tl.store(scores + tile(index, CHUNK, CHUNK), narrow(dot(qk, inverse) * (strength * D**-0.5), dtype))
    if keep:
        tl.store(solves + tile(index, CHUNK, CHUNK), narrow(inverse.to(tl.float32) * strength, dtype))


@triton.jit
def _from_earlier(through_state, scale, k_right, across, within, early, late):
    """The gradient of a decayed query or key that reads the state and the keys before it."""
    first = tl.arange(0, CHUNK)[None, :] < HALF
    grad = dot(k_right, tl.trans(across), through_state * tl.where(first, scale, scale * early))
    return dot(k_right, tl.trans(within), grad * early * tl.where(first, 1.0, late))


@triton.jit
def gradients(
    q, k, gate, beta, a_log, dt_bias, chunks, lower_bound, signs, later,
    d_out, d_v, written, states, d_states,
    d_q, d_k, d_gate, d_beta, d_a_log, d_dt_bias,
    H: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """A chunk's remaining gradients, from the state that enters and the gradient of the one that leaves."""
    dtype: tl.constexpr = q.dtype.element_ty
    index, head, row, length, offsets = _locate(chunks, H, D)
    token, channel = tl.arange(0, CHUNK), tl.arange(0, D)
    i, j = token[:, None], token[None, :]
    values = tl.load(written + tile(index, CHUNK, D))
    state = tl.load(states + tile(index, D, D))
    d_state = tl.load(d_states + tile(index, D, D))
    d_outs = tl.load(d_out + offsets, i < length, 0.0)
    d_values = tl.load(d_v + offsets, i < length, 0.0)
    gates = tl.load(gate + offsets, i < length, 0.0)
    keys = tl.load(k + offsets, i < length, 0.0)
    queries = tl.load(q + offsets, i < length, 0.0)
    logits = tl.load(beta + row + token * H, token < length, 0.0).to(tl.float32)
    signs = tl.load(signs + tile(0, CHUNK, CHUNK), i < length, 0.0)
    rate = tl.exp(tl.load(a_log + head)) * LOG2_E
    bias = rate * tl.load(dt_bias + head * D + channel)[:, None]
    later = tl.load(later + tile(0, CHUNK, CHUNK))
    d_kept = tl.sum(widen(state) * widen(d_state), 1)[:, None]

    d_qk, d_kk = dot(d_outs, tl.trans(values)) * D**-0.5, dot(d_values, tl.trans(values))
    d_logits = tl.sum(tl.where(i == j, d_kk, -0.0), 1) * tl.exp(tl.minimum(-logits, 80.0))
    tl.store(d_beta + row + token * H, d_logits, token < length)
    # Products with e^±80 leave little range, so gradients are brought to a known size and scaled back later.
    size = tl.maximum(tl.max(tl.max(tl.maximum(tl.abs(d_qk), tl.abs(d_kk)), 1)), 1e-18) / 1024
    boost = 1 / size
    d_qk, d_kk = tl.where(i >= j, d_qk * boost, 0.0), tl.where(i > j, d_kk * -boost, 0.0)
    across = (i >= HALF) & (j < HALF)
    qk_within, qk_across = (
        narrow(tl.where(across, 0.0, d_qk), dtype),
        narrow(tl.where(across, d_qk, 0.0), dtype),
    )
    kk_within, kk_across = (
        narrow(tl.where(across, 0.0, d_kk), dtype),
        narrow(tl.where(across, d_kk, 0.0), dtype),
    )

    decay, growth, early, late = _decays(
        rate * tl.trans(gates).to(tl.float32) + bias, signs, lower_bound, dtype
    )
    keys, k_scale = _unit(keys)
    k_left, k_right = narrow(keys * decay, dtype), narrow(keys * growth, dtype)
    queries, q_scale = _unit(queries)
    q_left = narrow(queries * decay, dtype)

    # d_log uses the operands as they were rounded, so that what a pair of tokens adds at one end cancels
    # exactly at the other. Under strong decay little else is left.
    grad = _from_earlier(
        dot(state, tl.trans(d_outs)), boost * D**-0.5, k_right, qk_across, qk_within, early, late
    )
    d_log = grad * widen(q_left)
    tl.store(
        d_q + offsets,
        _unit_backward(tl.load(q + offsets, i < length, 0.0), q_scale, grad * decay, size),
        i < length,
    )

    grad = _from_earlier(dot(state, tl.trans(d_values)), -boost, k_right, kk_across, kk_within, early, late)
    d_log += grad * widen(k_left)
    d_keys = grad * decay

    grad = dot(d_state, tl.trans(values)) * tl.where(j < HALF, boost * late, boost)
    d_whole = tl.sum(widen(k_right) * (grad * late * tl.where(j < HALF, early, 1.0)), 1)[:, None]
    grad = dot(k_left, kk_across, dot(q_left, qk_across, grad))
    grad = grad * late * tl.where(j < HALF, early, 1.0)
    grad = dot(k_left, kk_within, dot(q_left, qk_within, grad))
    keys = tl.load(k + offsets, i < length, 0.0)
    gates = tl.load(gate + offsets, i < length, 0.0)
    d_log -= grad * widen(k_right)
    tl.store(d_k + offsets, _unit_backward(keys, k_scale, d_keys + grad * growth, size), i < length)

    # A log-gate is part of every later token's sum. Two terms give that sum 16 bits.
    high = narrow(d_log, dtype)
    d_log = dot(narrow(d_log - widen(high), dtype), later, dot(high, later))
    d_whole = d_whole * size + d_kept * (early * late) * (early * late)
    argument = rate * tl.trans(gates).to(tl.float32) + bias
    opening = _sigmoid(argument, 1.0)
    factor = lower_bound * rate / LOG2_E
    d_gates = (d_log * (size * factor) + d_whole * factor) * (opening - opening * opening)
    d_gates = tl.where(j < length, d_gates, 0.0)
    tl.store(d_gate + offsets, tl.trans(narrow(d_gates, dtype)), i < length)
    tl.store(d_dt_bias + index * D + channel, tl.sum(d_gates, 1))
    tl.store(d_a_log + index * D + channel, tl.sum(d_gates * argument, 1) / rate)
