"""A projection's three GEMMs in FP8: those of a single expert that gets every token."""

from functools import cached_property

import torch
from torch import Tensor

from megak3.kernels import blockwise
from megak3.kernels import scaled as quantised
from megak3.kernels.grouped_gemm import Job, gemm
from megak3.kernels.weight import AddInto, Scaled, format_of

ONLY_GROUP = range(1)


class Input:
    """Quantises x once, for all the weights that project it."""

    def __init__(self, x: Tensor) -> None:
        self.rows, self.dtype = quantised.by_rows(x.contiguous()), x.dtype
        self.ends = torch.full((1,), len(x), dtype=torch.int32, device=x.device)

    @cached_property
    def columns(self) -> Scaled:
        return quantised.transpose(self.rows, self.ends)

    def project(self, weight: Tensor) -> Tensor:
        out, matrix = self._empty(len(weight)), format_of(weight).scaled(weight)
        gemm(Job.STORE, self.rows, matrix, out, self.ends, ONLY_GROUP, b_rows_summed=False)
        return out

    def project_back(self, weight: Tensor, onto: Tensor | None) -> Tensor:
        out = self._empty(weight.shape[1]) if onto is None else onto
        job = Job.STORE if onto is None else Job.ADD
        gemm(job, self.rows, format_of(weight).scaled(weight, transposed=True), out, self.ends, ONLY_GROUP)
        return out

    def outer(self, other: "Input") -> AddInto:
        return lambda buffer: gemm(Job.ADD_OUTER, self.columns, other.columns, buffer, self.ends, ONLY_GROUP)

    def _empty(self, width: int) -> Tensor:
        return self.rows.values.new_empty(len(self.rows.values), width, dtype=self.dtype)


class BlockInput(Input):
    """With block scales. Only the forms that were asked for exist."""

    def __init__(self, x: Tensor, *, rows: bool, columns: bool) -> None:
        self.dtype, self.ends = x.dtype, torch.full((1,), len(x), dtype=torch.int32, device=x.device)
        if rows and columns:
            self.rows, self.columns = blockwise.both_ways(x, self.ends)
        elif rows:
            self.rows = blockwise.by_rows(x, self.ends)
        elif columns:
            self.columns = blockwise.by_columns(x, self.ends)

    def project_back(self, weight: Tensor, onto: Tensor | None) -> Tensor:
        out = self._empty(weight.shape[1]) if onto is None else onto
        job, matrix = (
            Job.STORE if onto is None else Job.ADD,
            format_of(weight).scaled(weight, transposed=True),
        )
        gemm(job, self.rows, matrix, out, self.ends, ONLY_GROUP, b_rows_summed=False)
        return out

    def outer(self, other: Input) -> AddInto:
        dy, x, ends = self.columns, other.columns, self.ends  # a deferred gradient keeps no more than these
        return lambda buffer: gemm(Job.ADD_OUTER, dy, x, buffer, ends, ONLY_GROUP)
