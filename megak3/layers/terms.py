"""Terms of the loss that a layer adds by itself, as an indexer or an auxiliary loss needs."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels.packing import Packing


@runtime_checkable
class HasTerms(Protocol):
    """Like an objective's, a term is a sum over the step's tokens and layers, over one count."""

    def loss_terms(self) -> Mapping[str, float]:
        """Each term's name in the metrics, and its weight: 0 for one that is only logged."""

    def loss_counts(self, row: Packing) -> Mapping[str, float]:
        """What a whole micro-batch adds to each denominator."""


class Terms:
    """During a training step: where each term's numerator goes, and the loss's gradient of it."""

    def __init__(self, weights: Mapping[str, float], sums: Tensor, scales: Tensor) -> None:
        self.weights, self.sums, self.scales = weights, sums, scales
        self._waiting = Counter[str]()  # for their backward passes

    def add(self, name: str, total: Tensor, y: Tensor, *, replay: bool) -> Tensor:
        if name not in self.weights:
            raise ConfigError(
                f"a layer adds to the loss term {name!r}, which no layer declares; name it in that layer's "
                "loss_terms() and loss_counts()"
            )
        if total.ndim:
            raise ConfigError(f"the loss term {name!r} got a tensor of shape {tuple(total.shape)}; sum it")
        place = [*self.weights].index(name)
        if not replay:
            self.sums[place] += total.detach()
        if not (total.requires_grad and self.weights[name] and torch.is_grad_enabled()):
            return y
        self._waiting[name] += 1
        return _Carries.apply(y, total, self.scales[place], lambda: self._waiting.subtract([name]))

    def check(self) -> None:
        """After all backward passes."""
        for name in +self._waiting:
            raise ConfigError(
                f"the loss term {name!r} got no backward pass, so it would train nothing; its layer must go "
                f"on with the result of `y = batch.add_term({name!r}, total, y)`"
            )


class _Carries(torch.autograd.Function):
    """A unit has one output, so a term's backward pass starts when that output's does."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, total: Tensor, scale: Tensor, reached: Callable[[], None]) -> Tensor:
        ctx.scale, ctx.reached = scale.to(total.dtype), reached
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        ctx.reached()
        return grad, ctx.scale, None, None
