"""A set of ranks. Every byte that training sends goes through here, and is counted."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor

Message = tuple[int, Tensor]  # the peer's global rank, and a contiguous tensor

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Meter:
    """What one rank has sent, by axis. A profiler overrides `span` to time the parts of a step."""

    def __init__(self) -> None:
        self.sent: Counter[str] = Counter()
        self.collectives: Counter[str] = Counter()
        """How many have begun, by the group's name."""

    def doing(self, phase: str) -> AbstractContextManager[object]:
        """Names a phase of the run, such as saving, for the watchdog. It is not a part of a profile."""
        return nullcontext()

    def span(
        self,
        category: str,
        name: str,
        *,
        unit: int | None = None,
        micro_batch: int | None = None,
        group: str = "",
    ) -> AbstractContextManager[object]:
        """A pass and a kind of layer, or `wait` and an axis. The rest says which unit, or which group."""
        return nullcontext()

    def started(self, group: "Group", works: Sequence[Any]) -> None:
        """A transfer has begun; `works` are torch's handles for it."""


@dataclass
class Pending:
    """Communication in flight. It keeps its tensors alive until it has been waited for."""

    group: "Group | None" = None
    works: Sequence[Any] = ()
    tensors: object = None

    def wait(self) -> None:
        if self.group and self.works:
            with self.group.waiting():
                for work in self.works:
                    work.wait()
        self.works, self.tensors = (), None


@dataclass(frozen=True)
class Group:
    """Operations start at once and return a `Pending`. Bytes are counted as a ring would send them."""

    axis: str
    """What its bytes are counted under. Several groups share `dp`."""
    ranks: tuple[int, ...]
    """Global ranks."""
    index: int
    """This rank's position in `ranks`."""
    meter: Meter = field(default_factory=Meter, compare=False)
    handle: Any = field(default=None, compare=False)
    name: str = field(default="", compare=False)
    """Its attribute on the mesh."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def rank(self) -> int:
        return self.ranks[self.index]

    def counted_as(self, axis: str) -> "Group":
        return replace(self, axis=axis)

    def part(self, members: range) -> "Group":
        """Some members, this rank among them. They have no communicator, so they can only `exchange`."""
        return replace(self, ranks=tuple(self.ranks[i] for i in members), index=members.index(self.index))

    def waiting(self) -> AbstractContextManager[object]:
        return self.meter.span("wait", self.axis, group=self.name)

    def all_reduce(self, x: Tensor, op: Literal["sum", "max", "min"] = "sum") -> Pending:
        if self.size == 1:
            return Pending()
        sent = 2 * x.nbytes * (self.size - 1) // self.size
        return self._start(sent, dist.all_reduce, x, _REDUCTIONS[op])

    def all_gather(self, whole: Tensor, part: Tensor) -> Pending:
        """Concatenate along dimension 0. `part` may be this rank's slice of `whole`."""
        if self.size == 1:
            return _copy(whole, part)
        return self._start(part.nbytes * (self.size - 1), _all_gather, whole, part)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Pending:
        """Sum, and split along dimension 0. `part` may be this rank's slice of `whole`."""
        if self.size == 1:
            return _copy(part, whole)
        return self._start(part.nbytes * (self.size - 1), _reduce_scatter, part, whole)

    def all_to_all(
        self, out: Tensor, x: Tensor, out_rows: list[int] | None = None, rows: list[int] | None = None
    ) -> Pending:
        """Send `rows[i]` rows of `x` to member i and receive `out_rows[i]`; equal shares by default."""
        if self.size == 1:
            return _copy(out, x)
        kept = rows[self.index] if rows else len(x) // self.size
        return self._start(x[kept:].nbytes, dist.all_to_all_single, out, x, out_rows, rows)

    def received(self, x: Tensor, make: Callable[[], Tensor]) -> Tensor:
        """`x`, which came from the members. A stand-in gives `make()`, for data that must make sense."""
        return x

    def exchange(self, sends: Sequence[Message] = (), receives: Sequence[Message] = ()) -> Pending:
        """Point-to-point transfers, started together. Between two ranks they pair by order alone."""
        ops = [dist.P2POp(dist.isend, x, peer, self.handle) for peer, x in sends]
        ops += [dist.P2POp(dist.irecv, x, peer, self.handle) for peer, x in receives]
        self.meter.sent[self.axis] += sum(x.nbytes for _, x in sends)
        return self._pending(dist.batch_isend_irecv(ops), ops) if ops else Pending()

    def _start(self, sent: int, collective: Any, *args: object) -> Pending:
        self.meter.sent[self.axis] += sent
        self.meter.collectives[self.name] += 1
        return self._pending([collective(*args, group=self.handle, async_op=True)], args)

    def _pending(self, works: Sequence[Any], tensors: object) -> Pending:
        self.meter.started(self, works)
        return Pending(self, works, tensors)


def _copy(out: Tensor, x: Tensor) -> Pending:
    if out.data_ptr() != x.data_ptr():
        out.copy_(x)
    return Pending()
