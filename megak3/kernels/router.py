"""Chooses each token's experts, and counts what Quantile Balancing needs."""

import torch
from torch import Tensor

from megak3.kernels.backend import choose
from megak3.kernels.cost import kernel_cost

__all__ = ["BINS", "histogram_range", "route", "route_reference", "weights_at"]

BINS = 1000


def histogram_range(bias: Tensor) -> tuple[Tensor, Tensor]:
    """The lower edge of the first bin and the upper edge of the last."""
    return bias.min() - 1, bias.max() + 1


def route_reference(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    renormalize: bool,
    scale: float,
    histogram: Tensor | None,
    counted: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    with torch.no_grad():
        ranked, order = (scores + bias).sort(dim=1, descending=True, stable=True)
        if histogram is not None:
            low, high = histogram_range(bias.to(scores.dtype))
            position = (ranked[:, top_k, None] - scores - low) * (BINS / (high - low))
            bins = position.nan_to_num().clamp(0, BINS - 1).long().T
            ones = histogram.new_ones(()) if counted is None else counted.to(histogram.dtype)
            histogram.scatter_add_(1, bins, ones.expand_as(bins))
    ids = order[:, :top_k]
    return ids.int().contiguous(), _weights(scores.gather(1, ids), renormalize, scale)


def weights_at(logits: Tensor, ids: Tensor, *, renormalize: bool = True, scale: float = 1.0) -> Tensor:
    """The weights that `route` would give to these experts, which differ within each token."""
    return _weights(logits.gather(1, ids.long()).sigmoid(), renormalize and ids.shape[1] > 1, scale)


def _weights(scores: Tensor, renormalize: bool, scale: float) -> Tensor:
    return (scores / (scores.sum(1, keepdim=True) + 1e-20) if renormalize else scores) * scale


def route(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    scale: float = 1.0,
    histogram: Tensor | None = None,
    counted: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The `top_k` largest of sigmoid(logits) + bias, ties to the lowest index: int32 ids and their weights.

    logits: [tokens, experts]. bias: [experts]; it only chooses, and is no part of the weights.
    histogram: integer [experts, BINS]. Each token adds, for each expert, one count of the bias at which that
    expert would just be chosen: the token's best rejected entry minus the expert's score.
    counted: [tokens] bool, False for the tokens that add nothing to it.
    """
    if logits.ndim != 2 or bias.shape != logits.shape[1:]:
        raise ValueError(
            f"logits {tuple(logits.shape)} must be [tokens, experts], for bias {tuple(bias.shape)}"
        )
    experts = len(bias)
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k={top_k} must be between 1 and the {experts} experts")
    if histogram is not None and (
        histogram.shape != (experts, BINS) or histogram.is_floating_point() or not histogram.is_contiguous()
    ):
        raise ValueError(f"histogram must be contiguous integers of shape {(experts, BINS)}")
    if top_k == experts:  # nothing is rejected
        histogram = None
    renormalize = renormalize and top_k > 1
    not_float32 = None if logits.dtype == torch.float32 else "the logits are not float32"
    match choose("route", logits, triton=not_float32):
        case "reference":
            return route_reference(logits, bias, top_k, renormalize, scale, histogram, counted)
        case "meta":
            ids, chosen = (logits.new_empty(len(logits), top_k, dtype=t) for t in (torch.int32, logits.dtype))
            return ids, kernel_cost([logits], [torch.empty_like(chosen)], saved=[ids, chosen])[0]
    from megak3.kernels._triton.router import Route

    counted = None if counted is None else counted.contiguous()
    return Route.apply(
        logits.contiguous(), bias.contiguous(), top_k, renormalize, float(scale), histogram, counted
    )
