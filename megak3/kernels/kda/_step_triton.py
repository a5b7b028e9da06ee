"""One program holds some value columns of one head's state, and walks through the tokens."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels.kda._tiles_triton import softplus
from megak3.kernels.kda.reference import NORM_EPS

COLUMNS, WARPS = 32, 4


def steps(q, k, v, gate, beta, a_log, dt_bias, state, lower_bound, counts):
    sequences, tokens, heads, dim = q.shape
    inputs = [x.contiguous() for x in (q, k, v, gate, beta, a_log, dt_bias, state)]
    out, after, columns = q.new_empty(q.shape), torch.empty_like(inputs[-1]), min(dim, COLUMNS)
    _steps[(sequences * heads, dim // columns)](
        *inputs, counts, out, after, tokens, heads, lower_bound, dim, columns, NORM_EPS
    )
    return out, after


def decode(q, k, v, gate, beta, a_log, dt_bias, states, pages, lower_bound, replay, tentative):
    sequences, tokens, heads, dim = q.shape
    inputs = [x.contiguous() for x in (q, k, v, gate, beta, a_log, dt_bias)]
    earlier, counts = (x.contiguous() for x in replay) if replay else (None, None)
    out, columns = q.new_empty(q.shape), min(dim, COLUMNS)
    _decode[(sequences * heads, dim // columns)](
        *inputs, states, pages, earlier, counts, out, states.stride(0), pages.stride(0),
        tokens, earlier.shape[1] if replay else 0, heads, lower_bound, tentative, dim, columns, NORM_EPS,
        num_warps=WARPS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "heads"])
def _steps(
    q, k, v, gate, beta, a_log, dt_bias, before, counts, out, after, tokens, heads, lower_bound,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64)
    sequence, head = pair // heads, pair % heads
    rows, columns = tl.arange(0, DIM), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tile = (pair * DIM + rows[:, None]) * DIM + columns[None, :]
    state = tl.load(before + tile)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head * DIM + rows)
    count = tokens
    if counts is not None:
        count = tl.load(counts + sequence).to(tl.int32)
    for token in range(count):
        at = (sequence * tokens + token) * heads + head
        keys, values = at * DIM + rows, at * DIM + columns
        query = tl.load(q + keys)
        state = _update(state, k + keys, v + values, gate + keys, beta + at, rate, bias, lower_bound, EPS)
        tl.store(out + values, tl.sum(_unit(query, EPS)[:, None] * state, 0) * DIM**-0.5)
    tl.store(after + tile, state)


@triton.jit(
    do_not_specialize=["pages_stride", "tokens", "window", "heads"], do_not_specialize_on_alignment=["pages"]
)
def _decode(
    q, k, v, gate, beta, a_log, dt_bias, states, pages, earlier, counts, out, page_stride, pages_stride,
    tokens, window, heads, lower_bound,
    TENTATIVE: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64)
    sequence, head = pair // heads, pair % heads
    rows, columns = tl.arange(0, DIM), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = states + tl.load(pages + sequence * pages_stride) * page_stride + head * DIM * DIM
    tile = own + rows[:, None] * DIM + columns[None, :]
    state = tl.load(tile)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head * DIM + rows)
    if earlier is not None:
        for token in range(tl.load(counts + sequence).to(tl.int32)):
            row = earlier + ((sequence * window + token) * heads + head) * (3 * DIM + 1)
            key, value, decay = row + rows, row + DIM + columns, row + 2 * DIM + rows
            state = _update(state, key, value, decay, row + 3 * DIM, rate, bias, lower_bound, EPS)
    if TENTATIVE:
        tl.store(tile, state)
    for token in range(tokens):
        at = (sequence * tokens + token) * heads + head
        keys, values = at * DIM + rows, at * DIM + columns
        query = tl.load(q + keys)
        state = _update(state, k + keys, v + values, gate + keys, beta + at, rate, bias, lower_bound, EPS)
        tl.store(out + values, tl.sum(_unit(query, EPS)[:, None] * state, 0) * DIM**-0.5)
    if not TENTATIVE:
        tl.store(tile, state)


@triton.jit
def _update(state, k, v, gate, beta, rate, bias, lower_bound, EPS: tl.constexpr):
    # All loads come first, since the compiler moves none across the sums' barriers.
    k, v, gate, beta = tl.load(k), tl.load(v), tl.load(gate), tl.load(beta)
    key = _unit(k, EPS)
    logit = gate.to(tl.float32) + bias
    if lower_bound is None:
        state *= tl.exp(-rate * softplus(logit))[:, None]
    else:
        state *= tl.exp(lower_bound * tl.sigmoid(rate * logit))[:, None]
    error = v.to(tl.float32) - tl.sum(key[:, None] * state, 0)
    return state + key[:, None] * (tl.sigmoid(beta.to(tl.float32)) * error)[None, :]


@triton.jit
def _unit(x, EPS: tl.constexpr):
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + EPS)
