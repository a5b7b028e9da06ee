"""The grouped GEMM behind Hopper's experts, FP8 and Newton-Schulz: its jobs, and their cost."""

import enum
from typing import NamedTuple

from torch import Tensor

from megak3.kernels.activation import Activation
from megak3.kernels.backend import ledger
from megak3.kernels.weight import Scaled


class Job(enum.IntEnum):
    """What is done with each group's rows `a` and its matrix `b`."""

    STORE = 0  # out = a @ b
    ADD = 1  # out += a @ b
    GLU = 2  # second_out = a @ b; out = weight * glu(second_out)
    GLU_BACKWARD = 3  # out = weight * glu(saved); with a @ b as its gradient, second_out = that of saved
    ADD_OUTER = 4  # out[group] += a.T @ b, where b too is the group's rows; out is float32
    SYMMETRIC = 5  # out[group] = a @ b.T, or a.T @ b if b's rows are summed, known to be symmetric
    POLYNOMIAL = 6  # SYMMETRIC, plus beta * saved + gamma * identity


class Epilogue(NamedTuple):
    """What only some jobs take."""

    activation: Activation = Activation()
    row_weights: Tensor | None = None
    second_out: Tensor | None = None
    saved: Tensor | None = None
    row_sums: Tensor | None = None  # [tiles across, rows]; summed, the gradient of row_weights
    alpha: float = 1.0  # multiplies a product of float16 operands
    beta: float = 0.0
    gamma: float = 0.0
    out_scales: tuple[Tensor | None, Tensor | None] = None, None  # of out and second_out, in block-scaled FP8


def gemm(
    job: Job,
    a: Tensor | Scaled,
    b: Tensor | Scaled,
    out: Tensor,
    ends: Tensor,
    groups: range,
    epilogue: Epilogue | None = None,
    *,
    b_rows_summed: bool = True,
) -> None:
    """Run `job` on `groups` of the rows. b is [groups, k, n] if `b_rows_summed`, else [groups, n, k].

    All tensors are contiguous. FP8 operands whose rows are summed over come from `transpose`. With block
    scales, only ADD_OUTER sums over rows, and the gated jobs write what the next GEMM reads in FP8.
    """
    if not (groups and len(a.values if isinstance(a, Scaled) else a)):
        return
    kind = "experts" if isinstance(a, Tensor) else "block_fp8" if a.blockwise else "fp8"
    a, a_scales = _unpack(a, rows_summed=job == Job.ADD_OUTER)
    b, b_scale = _unpack(b, rows_summed=b_rows_summed)
    if out.is_meta:
        return _cost(job, kind, a, b, out, len(groups) / len(ends), epilogue or Epilogue())
    from megak3.kernels._cuda.gemm import launch

    launch(job, (a, a_scales), (b, b_scale), out, ends, groups, epilogue or Epilogue(), b_rows_summed)


def _cost(job: Job, kind: str, a: Tensor, b: Tensor, out: Tensor, share: float, epilogue: Epilogue) -> None:
    """The groups are taken to have their `share` of the rows."""

    def theirs(*tensors: Tensor | None) -> list[Tensor]:
        return [x[: round(len(x) * share)] for x in tensors if x is not None]

    if job == Job.ADD_OUTER:
        tensors, flops = [*theirs(a, b), out, out], 2 * a.numel() * out.shape[-1]
    else:
        tensors = [b, *theirs(a, out, out if job == Job.ADD else None, epilogue.second_out, epilogue.saved)]
        flops = 2 * a.numel() * out.shape[-1] * (2 if job == Job.GLU else 1)
    ledger().launch(tensors, **{kind: flops * share})


def _unpack(x: Tensor | Scaled, *, rows_summed: bool) -> tuple[Tensor, Tensor | None]:
    if not isinstance(x, Scaled):
        return x, None
    if x.layout != (wanted := "transposed" if rows_summed else "rows"):
        raise ValueError(f"a GEMM got an FP8 operand in the layout {x.layout!r}; it needs {wanted!r}")
    return x.values, x.scales
