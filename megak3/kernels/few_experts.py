"""The routed experts for a few tokens, as generation has them. The letters are those of `experts`.

Reading the weights takes all the time here. So nothing is sorted, gathered or kept, tiles have few rows, and
MXFP4 is decoded, and adapters are merged, in registers.
"""

from torch import Tensor

from megak3.kernels.activation import Activation
from megak3.kernels.backend import choose
from megak3.kernels.lora_experts import Stack

__all__ = ["are_few", "few_experts"]

MOST_ROWS = 32  # for each expert, on average
MOST_RANK = 64  # beyond it, the factors' tiles outgrow shared memory


def are_few(ids: Tensor, x: Tensor, experts: int) -> bool:
    """Whether `few_experts` takes these tokens, and is faster than `experts_forward`."""
    return ids.numel() <= MOST_ROWS * experts and choose("experts", x) == "triton"


def few_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Stack,
    down: Stack,
    activation: Activation,
    scale: float = 1.0,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, without autograd.

    x: [S, L]. ids and weights: [S, K]. `scale` multiplies the product of a stack's factors.
    """
    count, latent, width = down.shape
    if (x.shape, weights.shape, gate_up.shape) != ((len(ids), latent), ids.shape, (count, 2 * width, latent)):
        raise ValueError(
            f"x {tuple(x.shape)}, ids {tuple(ids.shape)} and weights {tuple(weights.shape)} do not fit "
            f"gate_up {gate_up.shape} and down {down.shape}"
        )
    from megak3.kernels._triton.few_experts import forward

    return forward(x.contiguous(), ids.contiguous(), weights.contiguous(), gate_up, down, activation, scale)
