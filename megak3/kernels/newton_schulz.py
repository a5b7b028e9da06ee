"""Muon's orthogonalisation."""

import torch
from torch import Tensor

from megak3.kernels._cuda.limits import why_not_gemm
from megak3.kernels.backend import choose, ledger, wide

__all__ = ["newton_schulz"]

STEPS = 5
RUNS = (3, STEPS - 3)  # the kernels take this many steps on one Gram matrix, and then make a fresh one
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
SMALLEST_NORM = 1e-7


def newton_schulz_reference(x: Tensor, scale: float = 1.0) -> Tensor:
    if x.shape[1] > x.shape[2]:
        return newton_schulz_reference(x.mT, scale).mT.contiguous()
    a, b, c = COEFFICIENTS
    norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=wide(x.dtype))
    x = (x / norm.clamp_min(SMALLEST_NORM)).to(x.dtype)
    for step in range(STEPS):
        factor = scale if step == STEPS - 1 else 1.0
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a * factor, alpha=factor)
    return x


def newton_schulz(x: Tensor, *, scale: float = 1.0) -> Tensor:
    """Bring the singular values of each matrix of x [n, A, B] near `scale`. A zero matrix stays zero."""
    if x.ndim != 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected [matrices, rows, columns]")
    x = x.contiguous()
    reason = why_not_gemm(x, multiple=8)
    match choose("newton_schulz", x, sm90=reason) if x.numel() else "reference":
        case "reference":
            return newton_schulz_reference(x, scale)
        case "meta":
            return newton_schulz_reference(x, scale) if reason else _cost(x)
    from megak3.kernels._cuda.newton_schulz import orthogonalise

    return orthogonalise(x, scale, COEFFICIENTS, RUNS, SMALLEST_NORM)


def _cost(x: Tensor) -> Tensor:
    """Each run makes a Gram matrix and multiplies x once. Its symmetric products take half the work."""
    short, long = sorted(x.shape[1:])
    out, other, grams = x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(4, len(x), short, short)
    products = sum(4 * steps - 3 for steps in RUNS)
    flops, launches = len(x) * short**2 * (3 * len(RUNS) * long + products * short), products + 2 * len(RUNS)
    for _ in range(launches):
        ledger().launch([grams[:2]], newton_schulz=flops / launches)
    ledger().launch([x, other, out] * 3)
    return out
