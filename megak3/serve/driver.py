"""Makes all the calls to the engine, on one thread, and keeps the ranks in step."""

import queue
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from megak3.inference import Engine, Output, Request
from megak3.serve.copies import Copies

IDLE_WAIT = 0.05  # seconds between looks at `until`, which also keep the other ranks from timing out

Order = tuple[int, Request | None]
"""A ticket and its request. None cancels the ticket."""
Delivery = list[tuple[int, Output]]
"""A step's outputs, each with its ticket."""


class Driver:
    """On rank 0, any thread may `check` and put orders into `inbox`. `deliver` gets all copies' outputs."""

    def __init__(self, engine: Engine, deliver: Callable[[Delivery], None]) -> None:
        self._engine, self._deliver, self._mesh = engine, deliver, (mesh := engine.model.mesh)
        self.inbox, self.first = queue.SimpleQueue[list[Order]](), mesh.rank == 0
        self._ids, self._tickets = dict[int, int](), dict[int, int]()  # the engine's by ours, and back
        self._copies, self._group = Copies(mesh.dp.size), None
        if mesh.world.size > 1:  # on the host, so that no order waits for a GPU
            self._group = mesh.shared("serve", lambda: dist.new_group(backend="gloo"))
        self.max_length = -self._largest(-engine.max_length)[0]
        """What every copy has room for."""
        self.check = engine.check

    def run(self, until: Callable[[], bool]) -> list[Output]:
        others, engine, busy = list[Output](), self._engine, True
        while True:
            orders = self._placed(wait=not busy) if self.first else {}
            ordered, stop = self._largest(len(orders), until())
            if ordered:
                self._obey(self._from_first(orders).get(self._mesh.dp.index, []))
            if stop:
                return others
            if busy := bool(self._largest(engine.busy)[0]):  # an idle copy still lends its experts
                others += self._step()

    def cancel_all(self) -> None:
        self._obey([(ticket, None) for ticket in self._ids])

    def _placed(self, *, wait: bool) -> dict[int, list[Order]]:
        """The new orders, by copy."""
        placed = defaultdict[int, list[Order]](list)
        with suppress(queue.Empty):
            for first in [True, *[False] * self.inbox.qsize()]:
                for ticket, request in self.inbox.get(wait and first, IDLE_WAIT):
                    copy = (
                        self._copies.place(ticket, request.prompt)
                        if request
                        else self._copies.release(ticket)
                    )
                    if copy is not None:
                        placed[copy].append((ticket, request))
        return placed

    def _obey(self, orders: list[Order]) -> None:
        for ticket, request in orders:
            if request:
                self._ids[ticket] = number = self._engine.submit(request)
                self._tickets[number] = ticket
            elif ticket in self._ids:
                self._engine.cancel(self._forget(ticket))

    def _step(self) -> list[Output]:
        """Gives the outputs of requests that are not the server's."""
        ours, others = [], []
        for output in self._engine.step():
            if (ticket := self._tickets.get(output.request)) is None:
                others.append(output)
                continue
            ours.append((ticket, output))
            if output.finish:
                self._forget(ticket)
        if outputs := self._to_first(ours):
            for ticket, output in outputs:
                if output.finish:
                    self._copies.release(ticket)
            self._deliver(outputs)
        return others

    def _forget(self, ticket: int) -> int:
        del self._tickets[number := self._ids.pop(ticket)]
        return number

    def _largest(self, *values: int) -> list[int]:
        if self._group is None:
            return list(values)
        dist.all_reduce(each := torch.tensor(values, dtype=torch.int64), dist.ReduceOp.MAX, self._group)
        return each.tolist()

    def _from_first(self, orders: dict[int, list[Order]]) -> dict[int, list[Order]]:
        box = [orders]
        if self._group is not None:
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def _to_first(self, outputs: Delivery) -> Delivery:
        mesh = self._mesh
        if mesh.dp.size == 1:
            return outputs if self.first else []
        gathered: list[Any] = [None] * mesh.world.size if self.first else []
        speaks = mesh.pp.index == mesh.sequence.index == 0  # for its copy
        dist.gather_object(outputs if speaks else [], gathered or None, 0, self._group)
        return [output for each in gathered for output in each]
