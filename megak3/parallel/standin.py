"""Groups without peers, on which one rank of any layout runs alone."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from megak3.kernels.routes import Choices
from megak3.parallel.expert.census import Census
from megak3.parallel.expert.drawn import draw_choices, draw_counts
from megak3.parallel.group import Group, Message, Pending
from megak3.parallel.mesh import Mesh, T


class StandInGroup(Group):
    """Counts bytes as a real group does, and answers with this rank's own data, or with noise."""

    def all_gather(self, whole: Tensor, part: Tensor) -> Pending:
        if self.size > 1 and not part.is_meta and part.untyped_storage() is not whole.untyped_storage():
            with self.waiting():
                whole.view(self.size, *part.shape).copy_(part)
        return super().all_gather(whole, part)

    def all_gather_giving(self, whole: Tensor, part: Tensor, answer: Tensor) -> Pending:
        self._answer(whole, answer)
        return super().all_gather(whole, part)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Pending:
        if part.untyped_storage() is not whole.untyped_storage():
            self._answer(part, whole.chunk(self.size)[self.index])
        return super().reduce_scatter(part, whole)

    def all_to_all(
        self, out: Tensor, x: Tensor, out_rows: list[int] | None = None, rows: list[int] | None = None
    ) -> Pending:
        packed = len(x) > 0 and not x.is_floating_point()  # noise would be no valid rows
        self._answer(out, x if x.shape == out.shape or packed else None)
        return super().all_to_all(out, x, out_rows, rows)

    def received(self, x: Tensor, make: Callable[[], Tensor]) -> Tensor:
        if x.is_meta:
            return x
        with self.waiting():
            return make()

    def exchange(self, sends: Sequence[Message] = (), receives: Sequence[Message] = ()) -> Pending:
        for _, x in receives:
            self._answer(x, None)
        return self._start(sum(x.nbytes for _, x in sends), None, sends, receives)

    def _start(self, sent: int, collective: Any, *args: object) -> Pending:
        self.meter.sent[self.axis] += sent
        return Pending(self, (), args)

    def _answer(self, out: Tensor, data: Tensor | None) -> None:
        if self.size > 1 and not out.is_meta:
            with self.waiting():  # so that this does not count as computing
                deliver(out, data)


def deliver(out: Tensor, data: Tensor | None) -> None:
    """Rows of `data` repeat if need be. Without any: noise, or for bytes zeros, which any format reads."""
    if data is not None:
        out.copy_(
            data if len(data) == len(out) else data[torch.arange(len(out), device=out.device) % len(data)]
        )
    else:
        out.normal_(std=0.1) if out.is_floating_point() else out.zero_()


class DrawnCensus(Census):
    """Answers with drawn routing, this rank's included, so that a rehearsal does what was planned."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self._group, self._drawn = cast(StandInGroup, mesh.ep), dict[Hashable, tuple[Tensor, Tensor]]()

    def start(self, ids: Tensor, weights: Tensor, experts: int) -> Callable[[], tuple[np.ndarray, Choices]]:
        if (key := (ids.shape, experts, weights.dtype)) not in self._drawn:
            counts = draw_counts(len(ids), ids.shape[1], experts, self.mesh)
            answers = [torch.from_numpy(counts).int(), ids.new_empty(0)]
            if not ids.is_meta:  # on which only the counts are real
                answers = [x.to(ids.device) for x in (answers[0], draw_choices(counts, ids.shape[1], key[2]))]
            self._drawn[key] = answers[0], answers[1]
        self._counts, self._table = self._drawn[key]
        self._longest = deque([len(ids)])
        return super().start(ids, weights, experts)

    def _gather_counts(self, counts: Tensor, mine: Tensor) -> Pending:
        return self._group.all_gather_giving(counts, mine, self._counts)

    def _gather_choices(self, table: Tensor, part: Tensor) -> Pending:
        return self._group.all_gather_giving(table, part, self._table)


class StandInMesh(Mesh):
    group_type = StandInGroup

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        return super().shared(key, (lambda: cast(T, DrawnCensus(self))) if key is Census else build)

    def forget(self) -> None:
        """Drop what the layers share, so that it is made anew."""
        self._shared.clear()

    def _group(self, name: str, axis: str, grid: np.ndarray, *dims: int) -> Group:
        return self.group_type(**vars(super()._group(name, axis, grid, *dims)))
