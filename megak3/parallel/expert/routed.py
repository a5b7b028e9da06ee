"""The routed experts of one MoE layer."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from megak3.kernels.activation import Activation
from megak3.parallel.expert.local import LocalExperts
from megak3.parallel.mesh import Mesh

T = TypeVar("T")


def routed_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: Activation,
    mesh: Mesh,
    meanwhile: Callable[[], T],
) -> tuple[Tensor, T]:
    """Each token's weighted sum of its experts' outputs, and the result of `meanwhile()`."""
    return LocalExperts.apply(x, ids, weights, gate_up, down, activation), meanwhile()
