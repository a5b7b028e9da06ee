"""Rows travel by all-to-all, and borrowed experts point to point. This works on any network."""

from collections.abc import Callable

import torch
from torch import Tensor

from megak3.kernels.backend import upload
from megak3.kernels.balance import balance_reference
from megak3.kernels.experts import combine_rows, gather_rows
from megak3.parallel.expert.plan import home_shares, inverse, overlap, transposition
from megak3.parallel.expert.transport import SideStream, T, Transport
from megak3.parallel.group import Pending


class Collective(Transport):
    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], T]
    ) -> tuple[Tensor, Tensor, T]:
        order, counts, counting = self._count(ids)
        side = self.mesh.shared("expert stream", lambda: SideStream(x.device))
        beside = side.fork()
        other = meanwhile()  # queued first, so that the device has work while the host reads and plans
        with beside:
            counting.wait()
            order = self._plan(counts.cpu().long(), order)
            self.tokens, self.position = order // ids.shape[1], inverse(order).view(ids.shape)
            rows, first = self._scatter(gather_rows(x, self.tokens))
            row_weights, second = self._scatter(weights.take(order))
            _wait(first, second, self._borrow())
        with self.group.meter.span("wait", "ep"):
            side.join()
        return rows, row_weights[self.arrangement], other

    def redispatch(self, x: Tensor, grad: Tensor) -> Callable[[], list[Tensor]]:
        arriving = [self._scatter(gather_rows(tensor, self.tokens)) for tensor in (x, grad)]
        borrowing = self._borrow()

        def arrived() -> list[Tensor]:
            _wait(*(pending for _, pending in arriving), borrowing)
            return [rows for rows, _ in arriving]

        return arrived

    def combine(
        self, rows: Tensor, scalars: Tensor | None, meanwhile: Callable[[], T]
    ) -> tuple[Tensor, Tensor | None, T]:
        rows, first = self._send_back(gather_rows(rows, self.arrival))
        scalars, second = (None, Pending()) if scalars is None else self._send_back(scalars[self.arrival])
        other = meanwhile()
        _wait(first, second)
        return combine_rows(rows, self.position), None if scalars is None else scalars[self.position], other

    def add_grad(self, add: Callable[[int, Tensor], None], buffer: Tensor) -> None:
        borrowed = buffer.new_zeros(len(self.lenders), *buffer.shape[1:])
        if self.lenders:
            add(1, borrowed)
        lent = buffer.new_empty(len(self.loans), *buffer.shape[1:])
        pending = self.group.exchange(
            list(zip(self.lenders, borrowed, strict=True)),
            [(rank, grad) for (rank, _), grad in zip(self.loans, lent, strict=True)],
        )
        add(0, buffer)
        pending.wait()
        for (_, expert), grad in zip(self.loans, lent, strict=True):
            buffer[expert] += grad

    def _plan(self, counts: Tensor, order: Tensor) -> Tensor:
        """Takes the pairs in expert order, and returns them in the order in which they are sent."""
        me, ranks, homed = self.group.index, self.group.ranks, len(self.own[0])
        balanced = self.mesh.layout.dispatch == "balanced"
        shares = balance_reference(counts.sum(0).view(-1, homed)) if balanced else home_shares(counts)
        home = range(me * homed, (me + 1) * homed)
        borrowed = [expert for expert in shares[me].nonzero().flatten().tolist() if expert not in home]
        lent = shares[:, home.start : home.stop].nonzero().tolist()
        self.lenders = [ranks[expert // homed] for expert in borrowed]
        self.loans = [(ranks[rank], expert) for rank, expert in lent if rank != me]
        self.stacks = [[own] for own in self.own]
        if balanced:
            for stacks, spare in zip(self.stacks, self._spare_slots(), strict=True):
                stacks += [spare[: len(borrowed)]] if borrowed else []

        sends, receives = overlap(counts, shares, me), overlap(shares, counts, me)
        self.sent, self.received = sends.sum(1).tolist(), receives.sum(1).tolist()
        self.ends = upload(shares[me, [*home, *borrowed]].cumsum(0, dtype=torch.int32), order.device)
        by_expert = transposition(upload(receives, order.device), sum(self.received))
        self.arrangement = by_expert.roll(-int(shares[me, : home.start].sum()))  # own experts first
        self.arrival = inverse(self.arrangement)
        return order[transposition(upload(sends, order.device).T, len(order))]

    def _spare_slots(self) -> list[Tensor]:
        key = "spare experts", self.own[0].shape, self.own[0].dtype
        with torch.inference_mode(False):  # training may use them later
            return self.mesh.shared(key, lambda: [torch.empty_like(own) for own in self.own])

    def _borrow(self) -> Pending:
        sends = [(rank, own[expert]) for own in self.own for rank, expert in self.loans]
        receives = [(rank, stack[1][slot]) for stack in self.stacks for slot, rank in enumerate(self.lenders)]
        return self.group.exchange(sends, receives)

    def _scatter(self, rows: Tensor) -> tuple[Tensor, Pending]:
        out = rows.new_empty(sum(self.received), *rows.shape[1:])
        return out, self.group.all_to_all(out, rows, self.received, self.sent)

    def _send_back(self, rows: Tensor) -> tuple[Tensor, Pending]:
        out = rows.new_empty(sum(self.sent), *rows.shape[1:])
        return out, self.group.all_to_all(out, rows, self.sent, self.received)


def _wait(*transfers: Pending) -> None:
    for pending in transfers:
        pending.wait()
