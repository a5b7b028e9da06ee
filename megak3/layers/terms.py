"""Terms of the loss that a layer adds by itself, as an indexer or an auxiliary loss needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from megak3.kernels.packing import Packing


@runtime_checkable
class HasTerms(Protocol):
    """Like an objective's, a term is a sum over the step's tokens and layers, over one count."""

    def loss_terms(self) -> Mapping[str, float]:
        """Each term's name in the metrics, and its weight: 0 for one that is only logged."""

    def loss_counts(self, row: Packing) -> Mapping[str, float]:
        """What a whole micro-batch adds to each denominator."""


class Terms(NamedTuple):
    """During a training step: where each term's numerator goes, and the loss's gradient of it."""

    names: Sequence[str]
    sums: Tensor
    scales: Tensor

    def add(self, name: str, total: Tensor, y: Tensor, *, replay: bool) -> Tensor:
        place = self.names.index(name)
        if not replay:
            self.sums[place] += total.detach()
        return _Carries.apply(y, total, self.scales[place]) if total.requires_grad else y


class _Carries(torch.autograd.Function):
    """A unit has one output, so a term's backward pass starts when that output's does."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, total: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale.to(total.dtype)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.scale, None
