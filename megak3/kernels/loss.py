"""The output head and its softmax, in chunks of tokens, so that [tokens, vocabulary] is never held."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megak3.kernels.backend import choose, ledger, wide
from megak3.kernels.linear import accumulate_outer
from megak3.kernels.weight import operand, weight_grad

__all__ = ["cross_entropy_sum", "logit_statistics"]

CHUNK_LOGITS = 2**27
UNKNOWN = -3e4  # a logit with no probability; finite, since a rank's whole slice may have it
MIN_CHUNK_TOKENS = 2048  # with fewer, adding to the weight's gradient is bound by memory traffic


def logit_statistics(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, known: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's log-sum-exp and target logit, of `hidden @ weight.T`. Backward recomputes the logits.

    hidden: [tokens, width]. weight: [vocabulary, width]. A target outside the vocabulary has a logit of 0.
    With `known`, the vocabulary's later rows get no probability.
    """
    _check(hidden, weight, targets)
    return _LogitStatistics.apply(hidden, weight, targets.contiguous(), known)


def cross_entropy_sum(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, on_losses: Callable[[Tensor], None] | None = None
) -> Tensor:
    """Σ (log-sum-exp − target logit) over the tokens whose target is in the vocabulary.

    A sum's gradient is known up to one factor, so forward computes it while it has the logits: three
    matrix products to `logit_statistics`' four, for a float32 tensor of the weight's size until backward.
    `on_losses` is shown the sum's terms, [tokens], with no gradient.
    """
    _check(hidden, weight, targets)
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        total, losses = _CrossEntropySum.apply(hidden, weight, targets.contiguous())
    else:
        lse, picked = logit_statistics(hidden, weight, targets)
        total = (losses := (lse - picked).where(_inside(targets, len(weight)), 0)).sum()
    if on_losses:
        on_losses(losses)
    return total


class _LogitStatistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, known: int | None
    ) -> tuple[Tensor, Tensor]:
        lse, picked = (hidden.new_empty(len(hidden), dtype=wide(hidden.dtype)) for _ in range(2))
        for rows, logits in _logit_chunks(hidden, operand(weight), known):
            _softmax(logits, rows, targets, lse, picked)
        ctx.weight, ctx.known = weight, known
        ctx.save_for_backward(hidden, targets, lse)
        return lse, picked

    @staticmethod
    def backward(ctx: Any, d_lse: Tensor, d_picked: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (hidden, targets, lse), weight = ctx.saved_tensors, ctx.weight
        d_lse, d_picked, d_hidden = d_lse.contiguous(), d_picked.contiguous(), hidden.new_empty(hidden.shape)

        def run(buffer: Tensor | None) -> None:
            matrix = operand(weight)
            for rows, logits in _logit_chunks(hidden, matrix, ctx.known):
                _softmax(logits, rows, targets, lse, None, d_lse, d_picked)
                torch.mm(logits, matrix, out=d_hidden[rows])
                if buffer is not None:
                    accumulate_outer(buffer, logits, hidden[rows])

        if not weight.requires_grad:
            run(None)
        return d_hidden, weight_grad(weight, run, now=True), None, None


class _CrossEntropySum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        dtype, counted = wide(hidden.dtype), _inside(targets, len(weight))
        d_lse = counted.to(dtype)
        lse, picked, d_picked = torch.empty_like(d_lse), torch.empty_like(d_lse), -d_lse
        d_hidden, matrix = hidden.new_empty(hidden.shape), operand(weight)
        d_weight = torch.zeros_like(weight, dtype=dtype) if weight.requires_grad else None
        for rows, logits in _logit_chunks(hidden, matrix):
            _softmax(logits, rows, targets, lse, picked, d_lse, d_picked)
            torch.mm(logits, matrix, out=d_hidden[rows])
            if d_weight is not None:
                accumulate_outer(d_weight, logits, hidden[rows])
        ctx.weight, ctx.gradients = weight, (d_hidden, d_weight)  # not saved: a store might round them
        ctx.mark_non_differentiable(losses := (lse - picked).where(counted, 0))
        ctx.set_materialize_grads(False)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor, _: None) -> tuple[Tensor, Tensor | None, None]:
        d_hidden, d_weight = vars(ctx).pop("gradients")
        add_into = partial(Tensor.addcmul_, tensor1=d_weight, tensor2=factor)
        # A 0-d factor would be rounded to the hidden dtype first.
        d_hidden = torch.mul(d_hidden, factor.view(1), out=d_hidden)
        return d_hidden, weight_grad(ctx.weight, add_into, now=True), None


def _check(hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        shapes = ", ".join(str(tuple(t.shape)) for t in (hidden, weight, targets))
        raise ValueError(f"hidden, weight and targets are {shapes}; expected [T, d], [V, d] and [T]")


def _inside(targets: Tensor, vocabulary: int) -> Tensor:
    return (targets >= 0) & (targets < vocabulary)


def _logit_chunks(hidden: Tensor, weight: Tensor, known: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk overwrites the one before."""
    size = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS // len(weight))
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden) - start])
        if known is not None and known < len(weight):
            logits[:, max(0, known) :] = UNKNOWN
        yield rows, logits


def _softmax(
    logits: Tensor, rows: slice, targets: Tensor, lse: Tensor, picked: Tensor | None, *upstream: Tensor
) -> None:
    """Given `picked`, fills it and `lse`. Given the gradients of both, overwrites the logits with theirs."""
    targets, lse, picked = targets[rows], lse[rows], None if picked is None else picked[rows]
    d_lse, d_picked = [gradient[rows] for gradient in upstream] or (None, None)
    if (backend := choose("the loss", logits)) == "meta":
        return ledger().launch([logits] * (2 if upstream else 1))
    if backend == "triton":
        from megak3.kernels._triton.loss import softmax

        return softmax(logits, targets, lse, picked, d_lse, d_picked)
    inside = _inside(targets, logits.shape[1])
    columns = (targets * inside)[:, None]
    if picked is not None:
        torch.logsumexp(logits.to(lse.dtype), dim=1, out=lse)
        picked.copy_(logits.gather(1, columns)[:, 0].where(inside, 0))
    if d_lse is not None and d_picked is not None:
        gradient = (logits - lse[:, None]).exp_().mul_(d_lse[:, None])
        logits.copy_(gradient.scatter_add_(1, columns, (d_picked * inside)[:, None]))
