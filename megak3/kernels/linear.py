"""Bias-free projections whose weight gradients the GEMM adds straight into the trainer's buffer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megak3.kernels._cuda.linear_fp8 import BlockInput, Input
from megak3.kernels.backend import choose, ledger, wide
from megak3.kernels.blockwise import round_columns, round_rows, round_weight
from megak3.kernels.weight import AddInto, format_of, operand, weight_grad

__all__ = ["accumulate_outer", "linear", "linears", "shared_input"]


def linear(x: Tensor, weight: Tensor, *, wide_output: bool = False) -> Tensor:
    """x [tokens, in] times weight [out, in], transposed. `wide_output` leaves the float32 sums unrounded."""
    if not wide_output:
        return linears(x, weight)[0]
    return _Linears.apply(x, True, operand(weight) if format_of(weight).projection() else weight)[0]


def linears(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Several projections of one input, which is saved once and whose gradient is summed inside the GEMMs."""
    projections = {format_of(weight).projection() for weight in weights}
    if len(projections) > 1:
        return tuple(linear(x, weight) for weight in weights)
    return own(x, *weights) if (own := projections.pop()) else _Linears.apply(x, False, *weights)


def shared_input(x: Tensor) -> Tensor:
    """x, for separate calls of `linear` whose gradients of it are to be summed inside their GEMMs too.

    Those gradients go straight to `x`, so a hook on the result would miss them.
    """
    if not (x.requires_grad and torch.is_grad_enabled()) or choose("linear", x) == "reference":
        return x
    return _Shared.apply(x)


def check_operands(x: Tensor, weights: Sequence[Tensor]) -> None:
    for weight in weights:
        if x.ndim != 2 or x.shape[1:] != weight.shape[1:]:
            raise ValueError(
                f"x {tuple(x.shape)} and weight {tuple(weight.shape)} must be [tokens, in] and [out, in]"
            )
        if x.dtype != weight.dtype:
            raise ValueError(f"x is {x.dtype} but the weight {weight.dtype}; convert one of them")


def accumulate_outer(buffer: Tensor, dy: Tensor, x: Tensor) -> None:
    """buffer [out, in] += dy.T @ x, in the buffer's precision."""
    if buffer.is_cuda and buffer.dtype != x.dtype:
        torch.addmm(buffer, dy.T, x, out_dtype=buffer.dtype, out=buffer)
    elif buffer.is_meta:
        ledger().launch([dy, x, buffer, buffer], matmul=2 * dy.numel() * x.shape[1])
    else:
        buffer.addmm_(dy.T.to(buffer.dtype), x.to(buffer.dtype))


def _wide_product(x: Tensor, weight: Tensor) -> Tensor:
    dtype = wide(x.dtype)
    if x.is_cuda and dtype != x.dtype:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return x.to(dtype) @ weight.T.to(dtype)


class _Plain:
    """An operand, x or its output's gradient, with the three GEMMs in its own dtype."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def project(self, weight: Tensor) -> Tensor:
        return self.x @ self._matrix(weight).T

    def project_back(self, weight: Tensor, onto: Tensor | None) -> Tensor:
        return self.x @ self._matrix(weight) if onto is None else onto.addmm_(self.x, self._matrix(weight))

    def outer(self, other: "_Plain") -> AddInto:
        return partial(accumulate_outer, dy=self.x, x=other.x)

    def _matrix(self, weight: Tensor) -> Tensor:
        return operand(weight)


class _Rounded(_Plain):
    """The reference for block-scaled FP8."""

    def __init__(self, x: Tensor) -> None:
        self.x = round_rows(x)

    def outer(self, other: _Plain) -> AddInto:
        return partial(accumulate_outer, dy=round_columns(self.x), x=round_columns(other.x))

    def _matrix(self, weight: Tensor) -> Tensor:
        return round_weight(weight)


def _kind(weight: Tensor) -> type:
    """The class of the operands that this weight multiplies."""
    if (form := format_of(weight)).is_scaled(weight):
        return BlockInput if form.blockwise else Input
    return _Rounded if form.blockwise else _Plain


def _prepared(kind: type, x: Tensor, *, rows: bool, columns: bool) -> Any:
    """`rows` and `columns` say which of its dimensions the GEMMs will sum along."""
    return BlockInput(x, rows=rows, columns=columns) if kind is BlockInput else kind(x)


class _Total:
    """The sum so far. What a backward pass that stopped short of the input left here does not count."""

    def __init__(self) -> None:
        self._by_pass: dict[int, Tensor | None] = {}

    def take(self) -> Tensor | None:
        return self._by_pass.pop(torch._C._current_graph_task_id(), None)

    def put(self, grad: Tensor | None) -> None:
        self._by_pass = {torch._C._current_graph_task_id(): grad}


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shared_total = _Total()
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if (total := ctx.shared_total.take()) is None:
            return grad
        return total if grad is None else total.add_(grad)


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, wide_output: bool, *weights: Tensor) -> tuple[Tensor, ...]:
        check_operands(x, weights)
        ctx.weights, ctx.kinds = weights, [_Plain if wide_output else _kind(w) for w in weights]
        ctx.total = getattr(x.grad_fn, "shared_total", None)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None)
        if wide_output:
            return tuple(_wide_product(x, operand(weight)) for weight in weights)
        inputs = {kind: _prepared(kind, x, rows=True, columns=False) for kind in dict.fromkeys(ctx.kinds)}
        return tuple(inputs[kind].project(w) for w, kind in zip(weights, ctx.kinds, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), needs_dx = ctx.saved_tensors, ctx.needs_input_grad[0]
        dx, inputs, weight_grads = ctx.total and ctx.total.take(), {}, list[Tensor | None]()
        for grad, weight, kind in zip(grads, ctx.weights, ctx.kinds, strict=True):
            dy = _prepared(kind, grad.to(weight.dtype), rows=needs_dx, columns=weight.requires_grad)
            if needs_dx:
                dx = dy.project_back(weight, onto=dx)
            if weight.requires_grad and kind not in inputs:
                inputs[kind] = _prepared(kind, x, rows=False, columns=True)
            weight_grads.append(weight_grad(weight, dy.outer(inputs[kind])) if weight.requires_grad else None)
        if ctx.total:
            ctx.total.put(dx)
        return None if ctx.total else dx, None, *weight_grads
