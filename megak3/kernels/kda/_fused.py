"""Joins the KDA kernels to autograd."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from megak3.kernels.kda._segments import Segments
from megak3.kernels.kda.relay import StateRelay


class Kernels(Protocol):
    """One pass over all segments. States are float32, one for each segment; None stands for zeros."""

    def summarize(self, transitions: Tensor, added: Tensor) -> None:
        """Fill in how each segment acts on a state: S -> transitions @ S + added."""

    def output(self, first: Tensor | None, last: Tensor | None) -> Tensor:
        """The outputs from the states `first`. Fills `last`."""

    def summarize_back(self, d_out: Tensor, added: Tensor) -> None:
        """Fill in the gradient that each segment's own outputs give to its first state."""

    def gradients(
        self, d_out: Tensor, first: Tensor | None, d_last: Tensor | None, d_first: Tensor | None
    ) -> Sequence[Tensor]:
        """Each input's gradient; a_log's and dt_bias's as terms, [·, heads, dim]. Fills `d_first`."""


class FusedKDA(torch.autograd.Function):
    """Keeps only its inputs for backward, and two states per segment if documents are split or relayed."""

    @staticmethod
    def forward(
        ctx: Any,
        make: Callable[[Sequence[Tensor], bool], Kernels],
        segments: Segments,
        relay: StateRelay | None,
        return_state: bool,
        first: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        """`inputs` are q, k, v, gate, beta, a_log and dt_bias. `make` takes them, and whether to go back."""
        kernels, transitions = make(inputs, False), None
        last: Tensor | None
        if segments.plan.split or relay is not None:
            transitions, added = segments.states(), segments.states()
            kernels.summarize(transitions, added)
            if relay is not None:
                first = segments.relayed(relay, transitions, added, back=False)
            first, last = segments.compose(transitions, added, first, back=False)
            out = kernels.output(first, None)
        else:
            last = segments.states() if return_state else None
            out = kernels.output(first, last)
        ctx.save_for_backward(*inputs, first, transitions)
        ctx.make, ctx.segments, ctx.relay = make, segments, relay
        return out, last if return_state else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        segments, (*inputs, first, transitions) = ctx.segments, ctx.saved_tensors
        d_out, d_last = dense(d_out), None if d_last is None else dense(d_last)
        kernels = ctx.make(inputs, True)
        if transitions is not None:
            added = segments.states()
            kernels.summarize_back(d_out, added)
            if ctx.relay is not None:
                d_last = segments.relayed(ctx.relay, transitions, added, back=True)
            d_last, d_first = segments.compose(transitions, added, d_last, back=True)
            *grads, d_a_log, d_dt_bias = kernels.gradients(d_out, first, d_last, None)
        else:
            d_first = None if first is None else segments.states()
            *grads, d_a_log, d_dt_bias = kernels.gradients(d_out, first, d_last, d_first)
        d_first = d_first if ctx.needs_input_grad[4] else None
        return None, None, None, None, d_first, *grads, d_a_log.sum((0, 2)), d_dt_bias.sum(0).flatten()


def dense(x: Tensor) -> Tensor:
    """Contiguous, and aligned as the copy engine needs."""
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else x.contiguous()
