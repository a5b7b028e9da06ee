"""What the experts' forward and backward need from the network."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from megak3.kernels.experts import sort_rows
from megak3.parallel.group import Pending
from megak3.parallel.mesh import Mesh

T = TypeVar("T")


class Transport(ABC):
    """Carries one layer's rows for one micro-batch. Every rank of the group makes the same calls.

    A `meanwhile` argument is called once, while the rows travel, and its result is returned last.
    """

    ends: Tensor
    """Cumulative row ends of the experts computed here. Like the next two, it is set by `dispatch`."""
    stacks: list[list[Tensor]]
    """For gate_up, then down: the own experts, and the spare slots if any are in use."""
    arrangement: Tensor | None = None
    """The index that sorts the arrived rows by expert, unless they arrive sorted."""

    def __init__(self, gate_up: Tensor, down: Tensor, mesh: Mesh) -> None:
        self.mesh, self.group = mesh, mesh.ep
        self.own = [gate_up.detach().contiguous(), down.detach().contiguous()]
        for own, parameter in zip(self.own, (gate_up, down), strict=True):
            vars(own).update(vars(parameter))  # keeps the FP8 mark, with its cached copies

    @abstractmethod
    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], T]
    ) -> tuple[Tensor, Tensor, T]:
        """Plan, and borrow experts. Returns the rows to compute, and their weights sorted by expert."""

    @abstractmethod
    def redispatch(self, x: Tensor, grad: Tensor) -> Callable[[], list[Tensor]]:
        """Start on the same plan again. The function waits for both tensors' rows, which the caller owns."""

    @abstractmethod
    def combine(
        self, rows: Tensor, scalars: Tensor | None, meanwhile: Callable[[], T]
    ) -> tuple[Tensor, Tensor | None, T]:
        """Send results back: each token's sum of `rows` [S, L], and its `scalars` [S, K]."""

    @abstractmethod
    def add_grad(self, add: Callable[[int, Tensor], None], buffer: Tensor) -> None:
        """Add the own experts' gradient to `buffer`, wherever it arises. `add` is `experts_backward`'s."""

    def _count(self, ids: Tensor) -> tuple[Tensor, Tensor, Pending]:
        """The (token, slot) pairs in expert order, and every rank's counts [R, E], still on their way."""
        order, _, mine = sort_rows(ids, len(self.own[0]) * self.group.size)
        counts = mine.new_empty(self.group.size * len(mine))
        return order, counts.view(self.group.size, -1), self.group.all_gather(counts, mine)


class SideStream:
    """A stream that runs beside the current one. On the CPU, everything simply runs in order.

    Memory is safe without `record_stream` if what the side reads stays alive until `join`: what the side
    allocates is reused only by the side, after a later `fork`.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def fork(self) -> AbstractContextManager[object]:
        """A context whose work follows what is queued by now, but nothing queued later."""
        if self.stream is None:
            return nullcontext()
        self.stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self.stream)

    def join(self) -> None:
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)
