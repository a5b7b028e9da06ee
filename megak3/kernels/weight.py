"""The one record of how a weight computes: what its GEMMs read, and where its gradient (wgrad) goes.

A weight is one tensor in any format, so ZeRO gathers it and ranks lend it without knowing the format.
An op's backward hands over a function that adds the gradient to a buffer. The trainer decides which buffer
that is (ZeRO) and when the function runs (pipeline schedules that defer weight gradients).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels.backend import wide

AddInto = Callable[[Tensor], object]
GradSink = Callable[[AddInto, bool], None]


class Scaled(NamedTuple):
    """FP8 values, and what restores them: float32 factors, or the uint8 exponents of `blockwise.py`."""

    values: Tensor
    scales: Tensor
    layout: Literal["rows", "transposed"]
    """rows: as they came. transposed: blocks [width, 128 rows]. These share one factor; rows do not."""

    @property
    def blockwise(self) -> bool:
        return self.scales.dtype == torch.uint8


class WeightFormat:
    """The plain format, and the base of the others. A parameter's format also reads experts on loan."""

    rounds = False
    """`on_update` changes the values, so they are not their master's even in its dtype."""

    blockwise = False
    """The GEMMs' operands are rounded as in `blockwise.py`: by its kernels if `is_scaled`, else in torch."""

    def operand(self, weight: Tensor) -> Tensor:
        """The values, for an op that multiplies in the activations' dtype."""
        return weight

    def projection(self) -> Callable[..., tuple[Tensor, ...]] | None:
        """What stands in for `linears(x, *weights)`, in a format that has parameters of its own."""
        return None

    def is_scaled(self, weight: Tensor) -> bool:
        """Whether ops with FP8 kernels should read `scaled` in place of `operand`."""
        return False

    def scaled(self, weight: Tensor, *, transposed: bool = False) -> Scaled:
        raise TypeError(f"a weight in {type(self).__name__} has no FP8 operand; ask `is_scaled` first")

    def on_update(self, shard: Tensor) -> None:
        """The values have changed. ZeRO is about to send this rank's flat `shard` of them to the others."""


@dataclass
class WeightState:
    format: WeightFormat = field(default_factory=WeightFormat)
    grad_sink: GradSink | None = None


_PLAIN = WeightFormat()


def state_of(weight: Tensor) -> WeightState:
    """It belongs to the tensor object: views, and the copies that saved-tensor hooks return, lack it."""
    if "weight_state" not in vars(weight):
        vars(weight)["weight_state"] = WeightState()
    return vars(weight)["weight_state"]


def format_of(weight: Tensor) -> WeightFormat:
    state = vars(weight).get("weight_state")
    return state.format if state else _PLAIN


def set_format(weight: Tensor, new: WeightFormat) -> None:
    if (old := type(format_of(weight))) not in (WeightFormat, type(new)):
        raise ConfigError(f"a weight cannot compute in both {old.__name__} and {type(new).__name__}")
    state_of(weight).format = new


def operand(weight: Tensor) -> Tensor:
    """The plain values of a weight in any format. Code that does its own arithmetic reads these."""
    return format_of(weight).operand(weight)


def set_grad_sink(weight: Tensor, sink: GradSink) -> None:
    state_of(weight).grad_sink = sink


def weight_grad(weight: Tensor, add_into: AddInto, *, now: bool = False) -> Tensor | None:
    """What backward returns for `weight`: None if a sink took the gradient, else the gradient.

    `weight` must be the object that forward got: keep it on `ctx`, since saved-tensor hooks return copies.
    `add_into` may run much later, so nothing that it reads may be overwritten. With `now`, it runs
    before this returns.
    """
    if not weight.requires_grad:
        return None
    if sink := state_of(weight).grad_sink:
        sink(add_into, now)
        return None
    grad = torch.zeros_like(weight, dtype=wide(weight.dtype))
    add_into(grad)
    return grad.to(weight.dtype)
