"""The routed experts for any width, dtype and GPU: grouped GEMMs, and the activation between them."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels._triton.activation import _capped
from megak3.kernels._triton.experts import locate_block
from megak3.kernels._triton.shared import cdiv, power_of_2, sigmoid
from megak3.kernels.activation import Activation

BAND = tl.constexpr(8)  # programs walk down bands of this many tiles, to share operands in L2
COLUMNS = tl.constexpr(1024)


class Tiling(NamedTuple):
    M: int
    N: int
    K: int
    num_warps: int
    num_stages: int


LARGE, SMALL = Tiling(128, 256, 32, 8, 4), Tiling(64, 64, 32, 4, 2)  # LARGE takes 96 KiB of shared memory


def _tiling(x: Tensor, sides: torch.Size) -> Tiling:
    """Float32 has no tensor cores, and Triton loads one value at a time unless 16 divides the sides."""
    return LARGE if x.itemsize == 2 and not any(side % 16 for side in sides) else SMALL


@triton.jit
def _tile(place, down, across):
    top = place // (BAND * across) * BAND
    height = tl.minimum(down - top, BAND)
    place -= top * across
    return top + place % height, place // height


@triton.jit(do_not_specialize=["first", "groups", "blocks"])
def _product(
    x, stack, out, ends, first, groups, blocks, n, k, group_stride, k_stride, n_stride,
    RAGGED: tl.constexpr, GROUPS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    block, across = _tile(tl.program_id(0), blocks, tl.cdiv(n, N))
    group, rows, real = locate_block(ends, groups, block, M, GROUPS)
    if group < first or tl.max(real.to(tl.int32)) == 0:
        return
    columns, depth = across * N + tl.arange(0, N)[None, :], tl.arange(0, K)
    a = x + tl.where(real, rows, 0)[:, None] * k + depth
    b = (
        stack
        + (group - first).to(tl.int64) * group_stride
        + depth[:, None] * k_stride
        + columns % n * n_stride
    )
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, k, K):
        if RAGGED:
            left = tl.load(a, depth[None, :] < k - start, 0.0)
            right = tl.load(b, depth[:, None] < k - start, 0.0)
        else:
            left, right = tl.load(a), tl.load(b)
        total = tl.dot(left, right, total, input_precision="ieee")
        a, b = a + K, b + K * k_stride
    tl.store(out + rows[:, None] * n + columns, total, real[:, None] & (columns < n))


def product(x: Tensor, stack: Tensor, out: Tensor, ends: Tensor, groups: range) -> None:
    """out = x @ stack[group] on the rows of `groups`."""
    (_, k, n), tiling = stack.shape, _tiling(x, stack.shape[1:])
    blocks = len(x) // tiling.M + groups.stop
    sizes = groups.start, groups.stop, blocks, n, k, *stack.stride()
    constants = k % tiling.K != 0, power_of_2(len(ends))
    _product[(blocks * cdiv(n, tiling.N),)](x, stack, out, ends, *sizes, *constants, **tiling._asdict())


@triton.jit(do_not_specialize=["first"])
def _add_outer(buffer, dy, x, ends, first, m, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    group = first + tl.program_id(1)
    begin, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    if begin == end:
        return
    down, across = _tile(tl.program_id(0), tl.cdiv(m, M), tl.cdiv(n, N))
    left, right, depth = down * M + tl.arange(0, M), across * N + tl.arange(0, N), tl.arange(0, K)[:, None]
    a, b = dy + begin.to(tl.int64) * m, x + begin.to(tl.int64) * n
    total = tl.zeros([M, N], tl.float32)
    for start in range(begin, end, K):
        real = depth < end - start
        grads = tl.load(a + (depth * m + left % m), real, 0.0)
        total = tl.dot(
            grads.T, tl.load(b + (depth * n + right % n), real, 0.0), total, input_precision="ieee"
        )
        a, b = a + K * m, b + K * n
    rows = buffer + (tl.program_id(1).to(tl.int64) * m + left[:, None]) * n
    halves = total.reshape(M, 2, N // 2).permute(0, 2, 1).split()  # whole, it would not fit in shared memory
    for half in tl.static_range(2):
        columns = across * N + half * (N // 2) + tl.arange(0, N // 2)
        inside = (left[:, None] < m) & (columns < n)
        tl.store(rows + columns, tl.load(rows + columns, inside) + halves[half], inside)


def add_outer(buffer: Tensor, dy: Tensor, x: Tensor, ends: Tensor, groups: range) -> None:
    """buffer[group] += dy.T @ x over the rows of each of `groups`."""
    (_, m, n), tiling = buffer.shape, _tiling(x, buffer.shape[1:])
    grid = cdiv(m, tiling.M) * cdiv(n, tiling.N), len(groups)
    _add_outer[grid](buffer, dy, x, ends, groups.start, m, n, **tiling._asdict())


@triton.jit
def _weighted_glu(
    hidden, weights, inner, grad_inner, grad_hidden, grad_weights,
    WIDTH: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, APPROXIMATE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    weight, dots = tl.load(weights + row).to(tl.float32), tl.zeros([COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside, at = columns < WIDTH, row * 2 * WIDTH + columns
        a = tl.load(hidden + at, inside, 0.0).to(tl.float32)
        gate, gate_slope = _capped(a, GATE_CAP, APPROXIMATE)
        up, up_slope = _capped(tl.load(hidden + at + WIDTH, inside, 0.0).to(tl.float32), UP_CAP, APPROXIMATE)
        s = sigmoid(a)
        tl.store(inner + row * WIDTH + columns, gate * s * up * weight, inside)
        if grad_inner is not None:
            dy = tl.load(grad_inner + row * WIDTH + columns, inside, 0.0).to(tl.float32) * s
            dots += dy * gate * up
            tl.store(grad_hidden + at, dy * weight * up * (gate_slope + gate * (1 - s)), inside)
            tl.store(grad_hidden + at + WIDTH, dy * weight * gate * up_slope, inside)
    if grad_inner is not None:
        tl.store(grad_weights + row, tl.sum(dots))


def weighted_glu(
    hidden: Tensor, weights: Tensor, activation: Activation, grad_inner: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The weighted activation. Given its gradient, also those of `hidden` and `weights`."""
    inner = hidden.new_empty(len(hidden), hidden.shape[1] // 2)
    grads = (None, None) if grad_inner is None else (torch.empty_like(hidden), torch.empty_like(weights))
    constants = activation.gate_cap, activation.up_cap, hidden.is_cuda and hidden.dtype == torch.bfloat16
    _weighted_glu[(len(hidden),)](hidden, weights, inner, grad_inner, *grads, inner.shape[1], *constants)
    return (inner,) if grad_inner is None else (inner, *grads)
