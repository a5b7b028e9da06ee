"""From logits to a token, in one kernel for the distribution and one for the draw."""

import torch
from torch import Tensor

from megak3.kernels.backend import choose, wide

__all__ = ["pick", "tempered", "tempered_reference"]


def tempered_reference(logits: Tensor, temperature: Tensor) -> Tensor:
    """`temperature` broadcasts against the logits."""
    logits = logits.to(wide(logits.dtype))
    temperature, (top, likeliest) = temperature.to(logits.dtype), logits.max(-1, keepdim=True)
    p = ((logits - top) / temperature).softmax(-1)
    return torch.where(temperature > 0, p, torch.arange(p.shape[-1], device=p.device) == likeliest)


def tempered(logits: Tensor, temperature: Tensor) -> Tensor:
    """The softmax of logits [rows, positions, vocabulary] at each row's temperature, without autograd.

    At 0, the first of the likeliest tokens gets everything.
    """
    if logits.ndim != 3 or temperature.shape != logits.shape[:1]:
        raise ValueError(f"logits {tuple(logits.shape)} need one temperature for each row")
    if choose("sampling", logits) != "triton":
        return tempered_reference(logits, temperature[:, None, None])
    from megak3.kernels._triton.sampling import softmax

    return softmax(_by_rows(logits.flatten(0, 1)), temperature).view(logits.shape)


def pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """Where each row's running sum passes that share of its total.

    weights: [rows, vocabulary]. uniform: [rows] in float64.
    """
    if choose("sampling", weights) == "triton":
        from megak3.kernels._triton.sampling import search

        return search(_by_rows(weights), uniform)
    cumulative = weights.cumsum(1, dtype=torch.float64)
    picked = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return picked[:, 0].clamp_max(weights.shape[1] - 1)


def _by_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()
