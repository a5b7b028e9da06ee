"""Newton-Schulz on the Gram matrix.

A step is X <- Z X, with Z a polynomial in G = X Xᵀ, so the next G is Z G Z, and several steps' Zs can be
multiplied together before they touch X. These square matrices are symmetric and commute, so each product
needs only its lower triangle. Rounding gives G small negative eigenvalues, which every step magnifies: hence
float16, and a fresh G after three steps. The result is closer to float64's than plain bfloat16 steps are.
"""
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megak3.kernels.newton_schulz import COEFFICIENTS, SMALLEST_NORM, STEPS

RUNS = (3, STEPS - 3)
LIFT = 64.0  # X is held times this, and G times its square, to keep them clear of float16's underflow
TILE, DEPTH = tl.constexpr(128), tl.constexpr(64)


@triton.jit
def _strip(matrices, index, row, start, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return matrices.load([index, start, row]).reshape(DEPTH, TILE).T
    else:
        return matrices.load([index, row, start]).reshape(TILE, DEPTH)


@triton.jit(do_not_specialize=["depth"])
def _symmetric_product(a, b, addend, out, depth, alpha, beta, gamma, TRANSPOSED: tl.constexpr):
    tile, index = tl.program_id(0), tl.program_id(1)
    down = (tl.sqrt(2.0 * tile + 1.0) - 0.5).to(tl.int32)  # row `down` of the triangle holds down + 1 tiles
    row, column = down * TILE, (tile - down * (down + 1) // 2) * TILE
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, depth, DEPTH):
        left, right = _strip(a, index, row, start, TRANSPOSED), _strip(b, index, column, start, TRANSPOSED)
        total = tl.dot(left, right.T, total)
    if addend is not None:
        each = tl.arange(0, TILE)
        total = alpha * total + beta * addend.load([index, row, column]).reshape(TILE, TILE).to(tl.float32)
        total += tl.where(row + each[:, None] == column + each[None, :], gamma, 0.0)
    result = total.to(out.dtype)
    out.store([index, row, column], result.reshape(1, TILE, TILE))
    if column < row:
        out.store([index, column, row], result.T.reshape(1, TILE, TILE))


def _product(a: Tensor, b: Tensor, *, transposed: bool = False, polynomial: tuple | None = None) -> Tensor:
    """a bᵀ, or aᵀ b if `transposed`, known to be symmetric. With a polynomial: α a bᵀ + β a + γ I."""
    count, side, depth = a.mT.shape if transposed else a.shape
    out, tiles = a.new_empty(count, side, side), triton.cdiv(side, TILE.value)
    strip = [1, DEPTH.value, TILE.value] if transposed else [1, TILE.value, DEPTH.value]
    square, describe = [1, TILE.value, TILE.value], TensorDescriptor.from_tensor
    _symmetric_product[tiles * (tiles + 1) // 2, count](
        describe(a, strip),
        describe(b, strip),
        polynomial and describe(a, square),
        describe(out, square),
        depth,
        *(polynomial or (1.0, 0.0, 0.0)),
        transposed,
        num_stages=3,  # two blocks fit on a multiprocessor, and hide each other's epilogue
    )
    return out


def orthogonalise(x: Tensor, scale: float) -> Tensor:
    a, b, c = COEFFICIENTS
    tall = x.shape[1] > x.shape[2]
    norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
    y = torch.mul(x, LIFT / norm.clamp_min(SMALLEST_NORM), out=x.new_empty(x.shape, dtype=torch.float16))
    for steps in RUNS:
        gram = _product(y, y, transposed=tall)
        factors = None
        for step in range(steps):
            factor = _product(gram, gram, polynomial=(c / LIFT**4, b / LIFT**2, a))
            factors = factor if factors is None else _product(factor, factors)
            if step < steps - 1:
                gram = _product(factor, _product(factor, gram))
        y = y @ factors if tall else factors @ y
    return torch.mul(y, scale / LIFT, out=x.new_empty(x.shape))
