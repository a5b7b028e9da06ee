"""Attention Residuals: a softmax mix of earlier blocks' outputs, and the RMS norm that follows it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megak3.kernels.backend import choose, ledger, wide
from megak3.kernels.cost import Pass, kernel_cost
from megak3.kernels.norm import rms_norm, rms_norm_reference

__all__ = ["accumulate_grad_in_place", "attn_res", "attn_res_reference"]

MAX_FUSED_SOURCES = 31  # backward takes one bit of an int32 for each


def accumulate_grad_in_place(leaf: Tensor) -> Tensor:
    """Let the fused backward add straight into `leaf.grad` once that exists, which saves a pass over it.

    Hooks on the leaf and `torch.autograd.grad` miss what is added this way: read `leaf.grad`.
    """
    if not leaf.is_leaf:
        raise ValueError("only a leaf has a .grad to add into; detach() the tensor first")
    vars(leaf)["accumulates_in_place"] = True
    return leaf


def attn_res_reference(
    sources: Sequence[Tensor], query: Tensor, key_weight: Tensor, norm_weight: Tensor, eps: float
) -> Tensor:
    dtype = wide(sources[0].dtype)
    stacked = torch.stack(list(sources)).to(dtype)
    scores = stacked @ (query.to(dtype) * key_weight.to(dtype)) * (stacked.square().mean(-1) + eps).rsqrt()
    mix = (scores.softmax(0)[..., None] * stacked).sum(0)
    return rms_norm_reference(mix, norm_weight, eps).to(sources[0].dtype)


def attn_res(
    sources: Sequence[Tensor], query: Tensor, key_weight: Tensor, norm_weight: Tensor, eps: float
) -> Tensor:
    """rms(Σ softmax(query · rms(source; key_weight)) × source; norm_weight), per token.

    sources: each [tokens, width]. The rest: [width]. With one source, query and key_weight get no gradient.
    """
    return _attn_res(sources, query, key_weight, norm_weight, eps, residual=False)[0]


def attn_res_and_residual(
    sources: Sequence[Tensor], query: Tensor, key_weight: Tensor, norm_weight: Tensor, eps: float
) -> tuple[Tensor, ...]:
    """`attn_res`, and the last source again. Backward adds that one's two gradients with no extra pass."""
    return _attn_res(sources, query, key_weight, norm_weight, eps, residual=True)


def _attn_res(
    sources: Sequence[Tensor],
    query: Tensor,
    key_weight: Tensor,
    norm_weight: Tensor,
    eps: float,
    *,
    residual: bool,
) -> tuple[Tensor, ...]:
    if not sources or any(
        s.ndim != 2 or (s.shape, s.dtype) != (sources[0].shape, sources[0].dtype) for s in sources
    ):
        found = [(tuple(s.shape), s.dtype) for s in sources]
        raise ValueError(
            f"sources must be one or more [tokens, width] tensors of one shape and dtype, not {found}"
        )
    for name, vector in [("query", query), ("key_weight", key_weight), ("norm_weight", norm_weight)]:
        if vector.shape != sources[0].shape[1:]:
            raise ValueError(
                f"{name} has shape {tuple(vector.shape)}; expected {tuple(sources[0].shape[1:])}"
            )
    last = sources[-1:] if residual else ()
    if len(sources) == 1:
        return rms_norm(sources[0], norm_weight, eps), *last
    too_many = f"more than {MAX_FUSED_SOURCES} sources" if len(sources) > MAX_FUSED_SOURCES else None
    match choose("attn_res", sources[0], triton=too_many):
        case "reference":
            return attn_res_reference(sources, query, key_weight, norm_weight, eps), *last
        case "meta":
            return _cost(sources, [query, key_weight, norm_weight], last)
    from megak3.kernels._triton.attn_res import AttnRes

    return AttnRes.apply(eps, residual, *(t.contiguous() for t in (query, key_weight, norm_weight, *sources)))


def _cost(sources: Sequence[Tensor], vectors: Sequence[Tensor], last: Sequence[Tensor]) -> tuple[Tensor, ...]:
    out = sources[0].new_empty(sources[0].shape)
    size, statistics = out.nbytes, out.new_empty(len(out), 2 * len(sources) + 1, dtype=torch.float32)

    def touching_each_source(times: int) -> Pass:
        def report() -> None:
            ledger().source_bytes += times * size

        return Pass(also=report)

    passes = touching_each_source(1), touching_each_source(3)
    return kernel_cost(sources, [out, *last], passes, weights=vectors, saved=[statistics, *sources])
