"""How the state of a sequence that is cut into pieces travels between them."""

from typing import Protocol

from torch import Tensor


class StateRelay(Protocol):
    """Context parallelism for `kda`, which calls each method exactly once per pass.

    All tensors are [heads, key, ·] in float32, or float64 in a float64 run. `transition` is zero when the
    piece holds several documents. The relay masks document boundaries that fall between pieces.
    """

    def forward(self, transition: Tensor, state: Tensor) -> Tensor:
        """Given this piece's action S -> transition @ S + state, return the S that enters it."""

    def backward(self, transition: Tensor, grad: Tensor) -> Tensor:
        """Given the mirror action dS -> transition @ dS + grad, return the dS of the state that leaves."""
