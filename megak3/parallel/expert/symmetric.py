"""Rows are written straight to their places on other GPUs, and the host never learns the plan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels.backend import upload, wide
from megak3.kernels.balance import balance
from megak3.kernels.experts import combine_rows
from megak3.kernels.peer_rows import drain_rows, get_rows, put_rows
from megak3.parallel.expert.plan import places
from megak3.parallel.expert.transport import SideStream, T, Transport
from megak3.parallel.group import Group
from megak3.parallel.mesh import Mesh

_BARRIER_TIMEOUT_MS = 600_000  # a rank whose peer has died must not spin for ever
_UNEQUAL = "layout.dispatch=symmetric needs the same, non-zero number of tokens on all ranks; use balanced"


class PeerBuffer(NamedTuple):
    local: Tensor
    peers: Tensor
    """Every rank's pointer to its own copy, as mapped on this device."""


class PeerMemory:
    """Buffers that every rank of a group can reach, and the stream on which they do."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device, self.side = group, device, SideStream(device)
        self._handles: list[Any] = []

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> PeerBuffer:
        """All ranks must call this together."""
        import torch.distributed._symmetric_memory as symmetric_memory

        local = symmetric_memory.empty(shape, dtype=dtype, device=self.device).zero_()
        handle = symmetric_memory.rendezvous(local, self.group.handle)
        self._handles.append(handle)
        offset = local.data_ptr() - handle.buffer_ptrs[self.group.index]
        return PeerBuffer(local, upload(torch.tensor(handle.buffer_ptrs) + offset, self.device))

    def barrier(self) -> None:
        self._handles[0].barrier(timeout_ms=_BARRIER_TIMEOUT_MS)

    def join(self) -> None:
        with self.group.meter.span("wait", "ep"):
            self.side.join()

    @contextmanager
    def access(self) -> Iterator[None]:
        """The only time when peers touch a rank's buffers. Its tensors must live until `join`."""
        with self.side.fork():
            self.barrier()
            yield
            self.barrier()


class Symmetric(Transport):
    def __init__(self, gate_up: Tensor, down: Tensor, mesh: Mesh) -> None:
        super().__init__(gate_up, down, mesh)
        self.memory = mesh.shared("peer memory", lambda: PeerMemory(mesh.ep, down.device))
        self.spare = [self._buffer(f"spare {i}", own.shape, own.dtype) for i, own in enumerate(self.own)]
        self.stacks = [[own, spare.local] for own, spare in zip(self.own, self.spare, strict=True)]

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], T]
    ) -> tuple[Tensor, Tensor, T]:
        if not len(x):
            raise ConfigError(_UNEQUAL)
        self.shape, rows = ids.shape, ids.numel()
        capacity = ids.shape[1] << (len(x) - 1).bit_length()  # few sizes, since buffers are never freed
        self.inbox = self._buffer("inbox", (capacity, x.shape[1]), x.dtype)
        self.outbox = self._buffer("outbox", (capacity, x.shape[1]), x.dtype)
        self.scalars = self._buffer("scalars", (capacity,), weights.dtype)
        origins = self._buffer("origins", (capacity,), torch.int64)

        with self.memory.access():
            order, addresses = self._plan(ids)
            put_rows(self.inbox.peers, rows, addresses, x, order // ids.shape[1])
            put_rows(self.scalars.peers, rows, addresses, weights.flatten(), order)
            put_rows(origins.peers, rows, addresses, order + self.group.index * rows)
            self._lend()
        try:
            other = meanwhile()
        finally:  # recomputation stops early by raising
            self.memory.join()
        self.origins = origins.local[:rows].clone()
        return self.inbox.local[:rows], self.scalars.local[:rows].clone(), other

    def redispatch(self, x: Tensor, grad: Tensor) -> Callable[[], list[Tensor]]:
        # Read, not written: a deferred weight gradient needs these rows after the buffers are reused.
        self.inbox.local[: len(x)], self.outbox.local[: len(x)] = x, grad
        outs = [x.new_empty(len(self.origins), x.shape[1]) for _ in range(2)]
        with self.memory.access():
            tokens = self.origins // self.shape[1]
            get_rows(self.inbox.peers, len(x), tokens, outs[0])
            get_rows(self.outbox.peers, len(x), tokens, outs[1])
            self._lend()

        def arrived() -> list[Tensor]:
            self.memory.join()
            return outs

        return arrived

    def combine(
        self, rows: Tensor, scalars: Tensor | None, meanwhile: Callable[[], T]
    ) -> tuple[Tensor, Tensor | None, T]:
        count = len(rows)
        with self.memory.access():
            put_rows(self.outbox.peers, count, self.origins, rows)
            if scalars is not None:
                put_rows(self.scalars.peers, count, self.origins, scalars)
        other = meanwhile()
        self.memory.join()
        position = torch.arange(count, device=rows.device).view(self.shape)
        scalars = None if scalars is None else self.scalars.local[position]
        return combine_rows(self.outbox.local[:count], position), scalars, other

    def add_grad(self, add: Callable[[int, Tensor], None], buffer: Tensor) -> None:
        # One buffer serves both matrices. It is all zeros between uses, because draining clears it.
        borrowed = self._buffer("gradients", (self.own[0].numel(),), wide(self.own[0].dtype))
        add(1, borrowed.local[: buffer.numel()].view(buffer.shape))
        add(0, buffer)
        with self.memory.access():
            drain_rows(borrowed.peers, self.lent, buffer)
        self.memory.join()

    def _plan(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The pairs in expert order, and their addresses."""
        me, size, homed = self.group.index, self.group.size, len(self.own[0])
        order, counts, counting = self._count(ids)
        counting.wait()
        torch._assert_async((counts.sum(1) == len(order)).all(), _UNEQUAL)
        shares = balance(counts.sum(0).view(size, homed))
        addresses, slots = places(counts, shares, me, len(order))
        self.ends = slots.cumsum(0, dtype=torch.int32)
        self.lent = shares[:, me * homed : (me + 1) * homed].contiguous() > 0
        self.lent[me].zero_()
        every_slot = torch.arange(size * homed, device=ids.device)
        self.loans = torch.where(self.lent.flatten(), every_slot, -1), every_slot % homed
        return order, addresses

    def _lend(self) -> None:
        addresses, experts = self.loans
        for own, spare in zip(self.own, self.spare, strict=True):
            put_rows(spare.peers, len(own), addresses, own, experts)

    def _buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> PeerBuffer:
        with torch.inference_mode(False):  # training may use it later
            return self.mesh.shared((name, shape, dtype), lambda: self.memory.allocate(shape, dtype))
