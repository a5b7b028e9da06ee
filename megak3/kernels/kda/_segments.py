"""One call's segments, and how states pass between them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megak3.kernels.kda._scan_triton import compose
from megak3.kernels.kda.plan import Plan
from megak3.kernels.kda.relay import StateRelay

COMPOSE_ROWS = 16


class Segments:
    def __init__(self, like: Tensor, plan: Plan) -> None:
        _, self.heads, self.dim = like.shape
        self.dtype, self.device, self.plan = like.dtype, like.device, plan
        self.count, self.chunks = len(plan.segments), len(plan.chunks)

    def per_chunk(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(self.chunks, self.heads, *shape, dtype=dtype or self.dtype, device=self.device)

    def states(self, count: int | None = None) -> Tensor:
        shape = (count or self.count, self.heads, self.dim, self.dim)
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def compose(
        self, transitions: Tensor, added: Tensor, first: Tensor | None, back: bool
    ) -> Sequence[Tensor]:
        """The state that enters each segment, and the one that leaves each document."""
        entering, last = self.states(), self.states(len(self.plan.documents) - 1)
        precision = "ieee" if self.dtype == torch.float32 else "tf32"
        compose[len(last) * self.heads, self.dim // COMPOSE_ROWS](
            transitions, added, self.plan.documents, first, entering, last,
            H=self.heads, D=self.dim, ROWS=COMPOSE_ROWS, BACK=back, PRECISION=precision, num_stages=2,
        )  # fmt: skip
        return entering, last

    def relayed(self, relay: StateRelay, transitions: Tensor, added: Tensor, back: bool) -> Tensor:
        """The states that the documents start from: zero, but for the one that a neighbour continues."""
        _, last = self.compose(transitions, added, None, back)
        first = torch.zeros_like(last)
        if len(last) == 1:
            eye = torch.eye(self.dim, device=self.device).expand_as(last).contiguous()
            transition = self.compose(transitions, torch.zeros_like(added), eye, back)[1][0]
        else:
            transition = torch.zeros_like(last[0])
        if back:
            first[-1] = relay.backward(transition, last[0])
        else:
            first[0] = relay.forward(transition, last[-1])
        return first
