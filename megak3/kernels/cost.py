"""Joins an op's cost to autograd. On the meta device it allocates, saves and reports as its kernels would."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megak3.kernels.backend import ledger


class Pass(NamedTuple):
    """One pass of a kernel, beyond reading its inputs and writing its outputs."""

    flops: dict[str, float] = {}  # noqa: RUF012
    scratch: float = 0
    """Bytes that are written, read and freed."""
    also: Callable[[], object] = lambda: None


def kernel_cost(
    inputs: Sequence[Tensor | None],
    outs: Sequence[Tensor],
    passes: tuple[Pass, Pass] = (Pass(), Pass()),
    *,
    weights: Sequence[Tensor | None] = (),
    saved: Sequence[Tensor | None] | None = None,
) -> tuple[Tensor, ...]:
    """`outs`, as a function of `inputs` and `weights` whose forward and backward cost `passes`.

    Backward reads the weights, which bypass saved-tensor hooks, and `saved`, by default the inputs.
    """
    given, kept, parameters = (
        [x for x in tensors if x is not None]
        for tensors in (inputs, inputs if saved is None else saved, weights)
    )
    return _Kernel.apply(outs, kept, parameters, passes, *given, *parameters)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        outs: Sequence[Tensor],
        saved: list[Tensor],
        weights: list[Tensor],
        passes: tuple[Pass, Pass],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.weights, ctx.backward_pass = weights, passes[1]
        ctx.leaves = [x if "accumulates_in_place" in vars(x) else None for x in inputs]
        ctx.shapes = [(x.shape, x.dtype) for x in inputs]
        ctx.save_for_backward(*saved)
        _run(passes[0], [*inputs, *(out for out in outs if not any(out is x for x in inputs))])
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        held = [None if leaf is None else leaf.grad for leaf in ctx.leaves]
        results = [
            torch.empty(shape, dtype=dtype, device="meta") if needed and grad is None else None
            for (shape, dtype), needed, grad in zip(ctx.shapes, ctx.needs_input_grad[4:], held, strict=True)
        ]
        _run(ctx.backward_pass, [*saved, *ctx.weights, *grads, *results, *held, *held])
        return None, None, None, None, *results


def _run(step: Pass, tensors: list[Tensor | None]) -> None:
    scratch = torch.empty(int(step.scratch), dtype=torch.uint8, device="meta") if step.scratch else None
    ledger().launch(tensors, **step.flops)
    step.also()
    del scratch
