"""Runs the engine's own code on the meta device, and notes its memory, work and traffic."""

import functools
import gc
import importlib
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megak3.data.agreement import warn
from megak3.kernels.backend import Ledger, planning_for, reporting_to
from megak3.parallel import Layout
from megak3.parallel.group import Meter, Pending
from megak3.planner.hardware import Cluster
from megak3.planner.standin import Price, StandInGroup, StandInMesh, price
from megak3.planner.tape import Op, play

_MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
_GATHERS = {"index", "index_select", "take", "gather", "embedding"}
_SCATTERS = {"index_put_", "index_add_", "scatter_"}
_OVERWRITES = {"copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"}
# The host's time, in kernel launches.
TRANSFER_LAUNCHES = 2.0  # with its events, and its wait
ENTRIES_IN_A_LAUNCH = 3500  # of a table that numpy works through


@dataclass
class Reading:
    """What happened inside `Tracer.reading`. Memory is relative to its start."""

    compute: float = 0.0
    waiting: float = 0.0
    """Seconds of communication that the computation does not hide."""
    hidden: float = 0.0
    networking: float = 0.0
    """Seconds of communication between nodes, hidden or not."""
    launches: float = 0
    source_bytes: float = 0
    """Memory traffic that each further AttnRes source would add."""
    host_bytes: float = 0
    """Copied to or from the host."""
    pinned: float = 0
    grown: float = 0
    peak: float = 0
    tape: list[Op] = field(default_factory=list)

    @cached_property
    def pauses(self) -> list[Op]:
        """All of the tape that bears on memory."""
        return [op for op in self.tape if op.kind == "pause"]


@functools.cache
def _warn_of_unfused(op: str, reason: str) -> None:
    warn(f"The prediction is too low for {op}: it counts a kernel, but plain torch would run, since {reason}")


class Tracer(Meter, Ledger):
    """Tapes kernels and transfers, timed at the cluster's rates, and counts live bytes."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.cluster = cluster
        self.compute = self.networking = self.launches = 0.0
        self.source_bytes = self.host_bytes = self.pinned = self.live = self.peak = 0
        self.work: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        """By the outermost span that it was done in."""
        self._spans: list[tuple[str, str]] = []
        self._tape: list[Op] = []
        self._side, self._events, self._paused_at, self._recent_peak = False, itertools.count(1), 0, 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._mode = _Mode(self)

    def mesh(self, layout: Layout, world_size: int, rank: int = 0) -> StandInMesh:
        return _TracedMesh(layout, world_size, rank, device="meta", meter=self)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Counts only what is allocated inside. Python's collector rests, so that results repeat."""
        # Torch's meta kernels import this on first use, and its garbage would hold the caller's tensors.
        importlib.import_module("torch._dynamo")
        self._sizes, self.live, collecting = {}, 0, gc.isenabled()
        gc.disable()
        try:
            with reporting_to(self), planning_for(self.cluster.gpu.architecture), self._mode:
                yield
        finally:
            if collecting:
                gc.enable()

    @contextmanager
    def reading(self) -> Iterator[Reading]:
        totals = ("compute", "networking", "launches", "source_bytes", "host_bytes", "pinned")
        reading, before, base = Reading(), [getattr(self, name) for name in totals], self.live
        self.peak = self._paused_at = self._recent_peak = base
        self._tape = reading.tape
        yield reading
        self.pause()
        _, reading.waiting, reading.hidden, _ = play([reading.tape])
        self._tape = []
        for name, start in zip(totals, before, strict=True):
            setattr(reading, name, getattr(self, name) - start)
        reading.grown, reading.peak = self.live - base, self.peak - base

    @contextmanager
    def span(self, category: str, name: str, **_: object) -> Iterator[None]:
        self._spans.append((category, name))
        try:
            yield
        finally:
            self._spans.pop()

    def launch(self, tensors: Sequence[Tensor | None], **flops: float) -> None:
        work = flops | {"bytes": sum(x.nbytes for x in tensors if x is not None), "launches": 1}
        self.work[self._spans[0] if self._spans else ("other", "step")].update(work)
        seconds = self.cluster.gpu.seconds(work)
        self.compute += seconds
        self._issue(seconds)

    def unfused(self, op: str, reason: str) -> None:
        _warn_of_unfused(op, reason)

    def copied(self, nbytes: int) -> None:
        """To or from the host, beside the computation."""
        self.host_bytes += nbytes
        self._issue(0.0)

    def read(self, entries: int = 0) -> None:
        self._tape.append(Op("read", self._side, host=self._host(1 + entries / ENTRIES_IN_A_LAUNCH)))

    def _issue(self, seconds: float) -> None:
        host, squares = self._host(1), seconds**2
        if self._tape and self._tape[-1][:2] == ("kernel", self._side):
            earlier = self._tape.pop()
            seconds, host, squares = seconds + earlier.seconds, host + earlier.host, squares + earlier.squares
        self._tape.append(Op("kernel", self._side, seconds, host=host, squares=squares))

    def _host(self, launches: float) -> float:
        self.launches += launches
        return launches / self.cluster.gpu.rates["host_launches"]

    def mark(self) -> int:
        self._tape.append(Op("mark", self._side, event=next(self._events)))
        return self._tape[-1].event

    def wait(self, event: int) -> None:
        self._tape.append(Op("wait", self._side, event=event))

    @contextmanager
    def beside(self, after: int) -> Iterator[None]:
        before, self._side = self._side, True
        self.wait(after)
        yield
        self._side = before

    def pause(self) -> None:
        grown, peak = self.live - self._paused_at, self._recent_peak - self._paused_at
        self._tape.append(Op("pause", grown=grown, peak=peak))
        self._paused_at = self._recent_peak = self.live

    def transfer(self, cost: Price) -> object:
        """The result has a `wait`, as torch's own handles do."""
        event, host = next(self._events), self._host(TRANSFER_LAUNCHES)
        self._tape.append(Op("transfer", self._side, cost.seconds, event, cost.links, host))
        self.networking += cost.networking
        return SimpleNamespace(wait=partial(self.wait, event))

    def allocated(self, x: Tensor) -> None:
        storage = x.untyped_storage()
        if (reference := weakref.ref(storage, self._freed)) not in self._sizes:
            self._sizes[reference] = storage.nbytes()
            self.live += storage.nbytes()
            self.peak, self._recent_peak = max(self.peak, self.live), max(self._recent_peak, self.live)

    def _freed(self, reference: weakref.ref[torch.UntypedStorage]) -> None:
        self.live -= self._sizes.pop(reference, 0)


class _TracedGroup(StandInGroup):
    def _start(self, sent: int, collective: Any, *args: object) -> Pending:
        pending = super()._start(sent, collective, *args)
        tracer = cast(Tracer, self.meter)
        if (cost := price(tracer.cluster, self, sent, collective, args)).seconds:
            pending.works = [tracer.transfer(cost)]
        return pending


class _TracedMesh(StandInMesh):
    group_type = _TracedGroup


class _Mode(TorchDispatchMode):
    """Sees torch's own operators. It remembers shapes, since most of torch's meta kernels are slow."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self._shapes: dict[object, tuple[Any, ...]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard would slow every operator

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, views, mutates) = kwargs or {}, _describe(op)
        if views:
            return op(*args, **kwargs)
        inputs = _tensors(args)
        if not mutates or not any(x.is_meta for x in inputs):
            result = self._result(op, args, kwargs)
            outputs = [x for x in _tensors([result]) if x.is_meta]
            for x in outputs:
                self.tracer.allocated(x)
        elif name == "copy_" and args[0].device != args[1].device:
            self.tracer.copied(args[0].nbytes)
            return args[0]
        else:  # there are no values to change
            result = kwargs.get("out", args[0]) if op._schema.returns else None
            outputs = _tensors([kwargs.get("out", args[0])])
        if outputs and "empty" not in name:
            self._charge(name, inputs, outputs)
        return result

    def _result(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = op, _signature(args), _signature(list(kwargs.items()))
        if known := self._shapes.get(key):
            return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._shapes[key] = result.shape, result.stride(), result.dtype
        return result

    def _charge(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        flops = {"matmul": 2 * outputs[0].numel() * inputs[-1].shape[-2]} if name in _MATMULS else {}
        if name in _GATHERS:
            inputs = outputs
        elif name in _SCATTERS:
            inputs, outputs = inputs[1:], inputs[1:] * 2
        elif name in _OVERWRITES:
            outputs = []
        elif name.startswith("new_") or name.endswith("_like"):
            inputs = []
        self.tracer.launch([*inputs, *outputs], **flops)


@functools.cache
def _describe(op: Any) -> tuple[str, bool, bool]:
    name = op.overloadpacket.__name__
    return (
        name,
        op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags,
        op._schema.is_mutable,
    )


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    nested = (value if type(value) in (list, tuple) else (value,) for value in values)
    return [x for each in nested for x in each if isinstance(x, Tensor)]


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, (list, tuple)) else (type(value), value)
