"""One program holds some value columns of one head's state, and walks through the tokens."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels.kda.reference import NORM_EPS


def steps(q, k, v, gate, beta, a_log, dt_bias, state, lower_bound, counts):
    sequences, tokens, heads, dim = q.shape
    inputs = [x.contiguous() for x in (q, k, v, gate, beta, a_log, dt_bias, state)]
    out, after, columns = q.new_empty(q.shape), torch.empty_like(inputs[-1]), min(dim, 32)
    _steps[(sequences * heads, dim // columns)](
        *inputs, counts, out, after, tokens, heads, lower_bound, dim, columns, NORM_EPS
    )
    return out, after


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
        query, key = _unit(q + at * DIM + rows, EPS), _unit(k + at * DIM + rows, EPS)
        decay = lower_bound * tl.sigmoid(rate * (tl.load(gate + at * DIM + rows).to(tl.float32) + bias))
        state *= tl.exp(decay)[:, None]
        error = tl.load(v + at * DIM + columns).to(tl.float32) - tl.sum(key[:, None] * state, 0)
        state += key[:, None] * (tl.sigmoid(tl.load(beta + at).to(tl.float32)) * error)[None, :]
        tl.store(out + at * DIM + columns, tl.sum(query[:, None] * state, 0) * DIM**-0.5)
    tl.store(after + tile, state)


@triton.jit
def _unit(pointers, EPS: tl.constexpr):
    x = tl.load(pointers).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + EPS)
