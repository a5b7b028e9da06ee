"""Joins the KDA kernels to autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from megak3.kernels.capture import capturing, eagerly
from megak3.kernels.kda._segments import Segments
from megak3.kernels.kda.plan import Plan
from megak3.kernels.kda.relay import StateRelay


class Kernels(Protocol):
    """One pass over all segments. States are float32, one for each segment; None stands for zeros."""

    def summarize(self, transitions: Tensor, added: Tensor) -> None:
        """Fill in how each segment acts on a state: S -> transitions @ S + added."""

    def output(self, first: Tensor | None, last: Tensor | None, out: Tensor) -> None:
        """Fill in the outputs from the states `first`, and `last`."""

    def summarize_back(self, d_out: Tensor, added: Tensor) -> None:
        """Fill in the gradient that each segment's own outputs give to its first state."""

    def gradients(
        self,
        d_out: Tensor,
        first: Tensor | None,
        d_last: Tensor | None,
        d_first: Tensor | None,
        room: Callable[[int], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """a_log's and dt_bias's as terms, [·, heads, dim]. Fills `d_first`, and `room(i)` for input i < 5."""


@dataclass
class Call:
    """Both passes of one call. `inputs` are q, k, v, gate, beta, a_log and dt_bias."""

    make: Callable[[Segments, Sequence[Tensor], bool], Kernels]
    """It is told whether to go back."""
    plan: Callable[[], Plan]
    relay: StateRelay | None
    return_state: bool
    kept: Sequence[Tensor | None] = ()
    """Each segment's first state and its transition, on their way from forward to backward."""

    def forward(self, inputs: Sequence[Tensor], first: Tensor | None, out: Tensor) -> Tensor | None:
        segments = Segments(out, self.plan())
        kernels, transitions = self.make(segments, inputs, False), None
        last: Tensor | None
        if segments.plan.split or self.relay is not None:
            transitions, added = segments.states(), segments.states()
            kernels.summarize(transitions, added)
            if self.relay is not None:
                first = segments.relayed(self.relay, transitions, added, back=False)
            first, last = segments.compose(transitions, added, first, back=False)
            kernels.output(first, None, out)
        else:
            last = segments.states() if self.return_state else None
            kernels.output(first, last, out)
        self.kept = first, transitions
        return last if self.return_state else None

    def backward(
        self, inputs: Sequence[Tensor], d_out: Tensor, d_last: Tensor | None, into: Sequence[Tensor]
    ) -> tuple[Tensor | None, ...]:
        """The gradients of `first` and the inputs. Without `into`, each gets room as late as it can."""
        segments, (first, transitions), self.kept = Segments(d_out, self.plan()), self.kept, ()
        kernels, grads = self.make(segments, inputs, True), dict(enumerate(into))

        def room(index: int) -> Tensor:
            if index not in grads:
                grads[index] = torch.empty_like(inputs[index])
            return grads[index]

        d_first: Tensor | None
        if transitions is not None:
            added = segments.states()
            kernels.summarize_back(d_out, added)
            if self.relay is not None:
                d_last = segments.relayed(self.relay, transitions, added, back=True)
            d_last, d_first = segments.compose(transitions, added, d_last, back=True)
            d_a_log, d_dt_bias = kernels.gradients(d_out, first, d_last, None, room)
        else:
            d_first = None if first is None else segments.states()
            d_a_log, d_dt_bias = kernels.gradients(d_out, first, d_last, d_first, room)
        torch.sum(d_a_log, (0, 2), out=room(5))
        torch.sum(d_dt_bias.flatten(1), 0, out=room(6))
        return d_first, *map(room, range(len(inputs)))


class FusedKDA(torch.autograd.Function):
    """Keeps only its inputs for backward, and two states per segment if documents are split or relayed."""

    @staticmethod
    def forward(ctx: Any, call: Call, first: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        out = torch.empty_like(inputs[2])
        last = eagerly(call.forward, inputs, first, out)
        ctx.save_for_backward(*inputs, *call.kept)
        ctx.call, ctx.count, call.kept = call, len(inputs), ()
        return out, last

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, ctx.call.kept = saved[: ctx.count], saved[ctx.count :]
        d_out, d_last = dense(d_out), None if d_last is None else dense(d_last)
        into = tuple(map(torch.empty_like, inputs)) if capturing() else ()
        d_first, *grads = eagerly(ctx.call.backward, inputs, d_out, d_last, into) or (None, *into)
        return None, d_first if ctx.needs_input_grad[1] else None, *grads


def dense(x: Tensor) -> Tensor:
    """Contiguous, and aligned as the copy engine needs."""
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else x.contiguous()
