"""Projections by a frozen weight plus a low-rank update, W + scale × B A (LoRA).

The factors' product is written first and the large GEMM adds to it, since a GEMM that is bound by arithmetic
reads its output almost for free. Adding it afterwards would cost one more pass over the output.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from megak3.kernels.backend import wide
from megak3.kernels.linear import accumulate_outer, check_operands
from megak3.kernels.weight import WeightFormat, format_of, weight_grad


@dataclass(eq=False)
class LowRank(WeightFormat):
    """Each matrix that a weight fuses has its own pair: `a` is [parts × rank, in], `b` [out, rank]."""

    a: Tensor
    b: Tensor
    scale: float
    enabled: bool = True

    def operand(self, weight: Tensor) -> Tensor:
        """The merged values. Autograd takes their gradient on to the factors."""
        return torch.addmm(weight, self.diagonal(), self.a, alpha=self.scale) if self.enabled else weight

    def projection(self) -> Any:
        return _AdaptedLinears.project if self.enabled else None

    def diagonal(self) -> Tensor:
        """[out, parts × rank]: each part's `b` in the columns that meet its own `a`."""
        parts = len(self.a) // self.b.shape[1]
        return self.b if parts == 1 else torch.block_diag(*self.b.chunk(parts))


def has_adapter(weight: Tensor) -> bool:
    return isinstance(format_of(weight), LowRank)


class _AdaptedLinears(torch.autograd.Function):
    @staticmethod
    def project(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        pairs = [cast(LowRank, format_of(weight)) for weight in weights]
        return _AdaptedLinears.apply(x, weights, pairs, *(f for pair in pairs for f in (pair.a, pair.b)))

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: tuple[Tensor, ...], pairs: list[LowRank], *factors: Tensor
    ) -> tuple[Tensor, ...]:
        """`factors` repeats those of `pairs`, for autograd to see."""
        check_operands(x, weights)
        ctx.weights, ctx.pairs, ctx.ranks = weights, pairs, [len(pair.a) for pair in pairs]
        low = x @ _scaled_a(pairs).T
        ctx.save_for_backward(x, low)
        return tuple(
            (own @ pair.diagonal().T).addmm_(x, weight.T)
            for own, pair, weight in zip(low.split(ctx.ranks, dim=1), pairs, weights, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, low), pairs = ctx.saved_tensors, ctx.pairs
        grad_low = torch.cat([dy @ pair.diagonal() for dy, pair in zip(grads, pairs, strict=True)], dim=1)
        dx = None
        if ctx.needs_input_grad[0]:
            dx = grad_low @ _scaled_a(pairs)
            for dy, weight in zip(grads, ctx.weights, strict=True):
                dx.addmm_(dy, weight)

        # These are small, so they are made now: a deferred schedule then keeps no activations for them.
        factor_grads = []
        grads_a, lows = _outer(grad_low, x).split(ctx.ranks), low.split(ctx.ranks, dim=1)
        for pair, dy, grad_a, own in zip(pairs, grads, grads_a, lows, strict=True):
            factor_grads += [
                weight_grad(pair.a, partial(Tensor.add_, other=grad_a, alpha=pair.scale)),
                weight_grad(pair.b, partial(_add_diagonal, _outer(dy, own))),
            ]
        return dx, None, None, *factor_grads


def _scaled_a(pairs: list[LowRank]) -> Tensor:
    """All of them in one matrix, so that x is read once."""
    scaled = [pair.a * pair.scale for pair in pairs]
    return scaled[0] if len(scaled) == 1 else torch.cat(scaled)


def _outer(dy: Tensor, x: Tensor) -> Tensor:
    accumulate_outer(total := x.new_zeros(dy.shape[1], x.shape[1], dtype=wide(x.dtype)), dy, x)
    return total


def _add_diagonal(grad: Tensor, buffer: Tensor) -> None:
    parts, rank = grad.shape[1] // buffer.shape[1], buffer.shape[1]
    buffer.view(parts, -1, rank).add_(grad.view(parts, -1, parts, rank).diagonal(0, 0, 2).permute(2, 0, 1))
