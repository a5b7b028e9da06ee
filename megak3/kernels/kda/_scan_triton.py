# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""The KDA kernels that carry a state from chunk to chunk. docs/kda.md has the algebra.

A program holds one state in registers, as [value, key], so that every product of
the serial chain takes its left operand from the one before.
"""

import triton
import triton.language as tl

from megak3.kernels.kda._tiles_triton import CHUNK, dot, tile


@triton.jit
def _locate(segments, H: tl.constexpr, COPIES: tl.constexpr):
    """This program's state, first chunk, first row of [tokens * heads], and length."""
    head = tl.program_id(0) // COPIES % H
    entry = segments + 4 * (tl.program_id(0) // (COPIES * H))
    segment, chunk, start = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    segment, chunk, start = segment.to(tl.int64), chunk.to(tl.int64), start.to(tl.int64)
    return segment * H + head, chunk * H + head, start * H + head, tl.load(entry + 3)


@triton.jit
def _state(index, value, D: tl.constexpr):
    """Offsets of the [value, key] view of state `index`, which is stored as [key, value]."""
    return index * (D * D) + (value[:, None] + tl.arange(0, D)[None, :] * D)


@triton.jit
def scan(
    v, q_in, k_in, k_out, decays, scores, segments,
    solves, first, last, transitions, out, states, written,
    H: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """Run a segment forward from `first`, or from zero, and fill whichever results are not None.

    For `transitions`, a second set of programs carries the identity past values of zero.
    """
    dtype: tl.constexpr = v.dtype.element_ty
    slot, index, row, length = _locate(segments, H, 1 if transitions is None else 2)
    token, key, value = tl.arange(0, CHUNK)[:, None], tl.arange(0, D), tl.arange(0, D)
    real = tl.program_id(0) % (1 if transitions is None else 2) == 0
    if first is not None:
        state = tl.load(first + _state(slot, value, D))
    else:
        state = tl.where((value[:, None] == key[None, :]) & ~real, 1.0, 0.0)
    offsets = token * (H * D) + value[None, :]
    steps = tl.cdiv(length, CHUNK)
    decay = tl.load(decays + index * D + key)
    for step in range(steps):
        at, base = index + step * H, (row + tl.cast(step, tl.int64) * (CHUNK * H)) * D
        valid = token < length - step * CHUNK
        rounded = state.to(dtype)
        values = tl.trans(tl.load(v + base + offsets, valid & real, 0.0)).to(tl.float32)
        residual = dot(rounded, tl.load(k_in + tile(at, D, CHUNK)), values).to(dtype)
        if states is not None:
            tl.store(states + _state(at, value, D), rounded)
            solved = dot(residual, tl.trans(tl.load(solves + tile(at, CHUNK, CHUNK))))
            tl.store(written + tile(at, CHUNK, D), tl.trans(solved.to(dtype)))
        if out is not None:
            read = dot(rounded, tl.load(q_in + tile(at, D, CHUNK)))
            read = dot(residual, tl.trans(tl.load(scores + tile(at, CHUNK, CHUNK))), read)
            tl.store(out + base + offsets, tl.trans(read.to(dtype)), valid)
        state *= decay[None, :]
        decay = tl.load(decays + (index + tl.minimum(step + 1, steps - 1) * H) * D + key)
        state = dot(residual, tl.trans(tl.load(k_out + tile(at, D, CHUNK))), state)
    if last is not None:
        tl.store(last + _state(slot, value, D), state, real)
    if transitions is not None:
        tl.store(transitions + _state(slot, value, D), state, ~real)


@triton.jit
def scan_back(
    d_out, q_in, k_in, k_out, decays, scores, segments,
    d_last, d_first, d_v, d_states,
    H: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """Run a segment's state gradient back from `d_last`, or from zero, and fill the results not None."""
    dtype: tl.constexpr = d_out.dtype.element_ty
    slot, index, row, length = _locate(segments, H, 1)
    token, key, value = tl.arange(0, CHUNK)[:, None], tl.arange(0, D), tl.arange(0, D)
    grad = tl.zeros((D, D), tl.float32) if d_last is None else tl.load(d_last + _state(slot, value, D))
    offsets = token * (H * D) + value[None, :]
    steps = tl.cdiv(length, CHUNK)
    decay = tl.load(decays + (index + (steps - 1) * H) * D + key)
    for done in range(steps):
        step = steps - 1 - done
        at, base = index + step * H, (row + tl.cast(step, tl.int64) * (CHUNK * H)) * D
        valid = token < length - step * CHUNK
        rounded = grad.to(dtype)
        d_outs = tl.trans(tl.load(d_out + base + offsets, valid, 0.0))
        d_values = dot(d_outs, tl.load(scores + tile(at, CHUNK, CHUNK)))
        d_values = dot(rounded, tl.load(k_out + tile(at, D, CHUNK)), d_values).to(dtype)
        if d_states is not None:
            tl.store(d_states + _state(at, value, D), rounded)
            tl.store(d_v + base + offsets, tl.trans(d_values), valid)
        grad *= decay[None, :]
        decay = tl.load(decays + (index + tl.maximum(step - 1, 0) * H) * D + key)
        grad = dot(d_outs, tl.trans(tl.load(q_in + tile(at, D, CHUNK))), grad)
        grad = dot(d_values, tl.trans(tl.load(k_in + tile(at, D, CHUNK))), grad)
    if d_first is not None:
        tl.store(d_first + _state(slot, value, D), grad)


@triton.jit
def compose(
    transitions, added, documents, first, entering, last,
    H: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BACK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Apply a document's segments, S -> transition @ S + added, in turn; transposed and reversed if BACK."""
    document, head = tl.program_id(0) // H, tl.program_id(0) % H
    slot = tl.program_id(0).to(tl.int64)
    key, value = tl.arange(0, D), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    start, stop = tl.load(documents + document), tl.load(documents + document + 1)
    state = tl.zeros((ROWS, D), tl.float32) if first is None else tl.load(first + _state(slot, value, D))
    for done in range(stop - start):
        at = (stop - 1 - done if BACK else start + done).to(tl.int64) * H + head
        tl.store(entering + _state(at, value, D), state)
        transition = tl.load(transitions + (tile(at, D, D) if BACK else _state(at, key, D)))
        state = tl.dot(state, transition, tl.load(added + _state(at, value, D)), input_precision=PRECISION)
    tl.store(last + _state(slot, value, D), state)
