"""What is computed between dispatch and combine."""

from collections.abc import Sequence

from torch import Tensor

from megak3.kernels.activation import Activation
from megak3.kernels.blockwise import BLOCK
from megak3.kernels.experts import experts_backward, experts_forward
from megak3.kernels.fp8_rows import Scaling
from megak3.kernels.lora_experts import Stack
from megak3.kernels.qat import Qat
from megak3.kernels.rows import AddStackGrad
from megak3.kernels.weight import WeightFormat, format_of
from megak3.parallel.phase import Tensors

Stacks = Sequence[Sequence[Tensor]]
"""For each of `Experts.tensors`: this rank's own, and then the borrowed experts' if there are any."""


class Experts:
    """One layer's experts on one rank. The arguments are those of `kernels/experts.py`."""

    wire: tuple[Scaling | None, Scaling | None] = None, None
    """How the input and the output's gradient may travel in FP8, with no change to any result."""

    def __init__(self, gate_up: Tensor, down: Tensor, activation: Activation, *, mxfp8: bool = False) -> None:
        """With `mxfp8`, the input has been rounded to that format."""
        if mxfp8:
            self.wire = "block", None
        elif format_of(down).blockwise:
            self.wire = (None, None) if down.shape[1] % BLOCK else ("tile", "tile")
        elif all(format_of(x).is_scaled(x) for x in (gate_up, down)):
            self.wire = "row", "row"
        self.activation = activation
        self.tensors: Tensors = gate_up, down
        """Each is [own experts, ...], of any dtype. To lend an expert is to send its slice of each."""

    def for_few_rows(self) -> tuple[Stack, Stack, Activation, float] | None:
        """The arguments from which `few_experts` computes what `forward` does, if there are such."""
        if type(self) is Experts and all(type(format_of(x)) in (WeightFormat, Qat) for x in self.tensors):
            return Stack(self.tensors[0]), Stack(self.tensors[1]), self.activation, 1.0
        return None

    def forward(
        self, rows: Tensor, row_weights: Tensor, ends: Tensor, stacks: Stacks, tokens: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        """The weighted outputs, and what backward needs."""
        gate_up, down = stacks
        out, hidden = experts_forward(rows, row_weights, ends, gate_up, down, self.activation, tokens=tokens)
        return out, (hidden,)

    def backward(
        self,
        grad: Tensor,
        rows: Tensor,
        kept: Sequence[Tensor],
        row_weights: Tensor,
        ends: Tensor,
        stacks: Stacks,
        tokens: Tensor | None,
    ) -> tuple[Tensor, Tensor, Sequence[AddStackGrad | None]]:
        """The gradients of the rows and of their weights, and what adds each of `tensors`' gradient.

        That may be None for a tensor that requires none.
        """
        gate_up, down = stacks
        grad_rows, grad_row_weights, *adds = experts_backward(
            grad, rows, kept[0], row_weights, ends, gate_up, down, self.activation, tokens=tokens
        )
        return grad_rows, grad_row_weights, adds
