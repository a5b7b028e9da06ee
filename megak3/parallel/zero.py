"""ZeRO-1 and ZeRO-2 over flat buckets. The trainer calls it unit by unit, so there are no hooks."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from megak3.kernels.backend import wide
from megak3.kernels.weight import AddInto
from megak3.parallel.bucket import Bucket
from megak3.parallel.group import Pending
from megak3.parallel.sharding import Piece, sharding_of
from megak3.parallel.streams import SideStream


class Zero:
    """Owns the weights, gradients and optimizer state of this rank's units.

    Level 1 accumulates whole gradients and reduces them in the last micro-batch. With `shard_grads`, a unit
    borrows one of two rotating buffers for each micro-batch, and the reduced shard is added to its total.
    """

    def __init__(
        self,
        units: Sequence[nn.Module],
        *,
        shard_grads: bool = False,
        offload_grads: bool = False,
    ) -> None:
        self._of_unit = {unit: _buckets(unit) for unit in units}
        self.buckets = [bucket for buckets in self._of_unit.values() for bucket in buckets]
        self.trained = [bucket for bucket in self.buckets if bucket.trained]
        self.unsaved: list[Bucket] = []
        self.keep_exact({})
        self._home = {
            p: (unit, b) for unit, buckets in self._of_unit.items() for b in buckets for p in b.starts
        }
        self._reducing: list[Pending] = []

        self._rotating: dict[nn.Module, list[Bucket]] = {unit: [] for unit in units}
        for unit, buckets in self._of_unit.items():
            for bucket in (bucket for bucket in buckets if bucket.trained):
                if offload_grads or (shard_grads and bucket.group.size > 1):
                    bucket.grad = bucket.new_shard(on_host=offload_grads)
                    self._rotating[unit].append(bucket)
                else:
                    bucket.whole_grad = torch.zeros_like(bucket.values, dtype=wide(bucket.values.dtype))
                    bucket.grad = bucket.shard(bucket.whole_grad)
        like = self.buckets[0].values
        largest = max(sum(len(bucket.values) for bucket in buckets) for buckets in self._rotating.values())
        self.buffers = [like.new_empty(largest, dtype=wide(like.dtype)) for _ in range(2)]
        # With each idle buffer goes the wait for the reduction that last used it.
        self._idle: deque[tuple[Tensor, Callable[[], None]]] = deque((b, lambda: None) for b in self.buffers)
        self._borrowed: dict[nn.Module, Tensor] = {}
        self._side, self._span = SideStream(like.device), self.buckets[0].group.meter.span

    def pieces(self, kind: str, buckets: Sequence[Bucket] | None = None) -> list[Piece]:
        """This rank's share of "weight", "grad", or one of the optimizer's kinds of state."""
        if kind == "grad":
            return [piece for bucket in self.trained for piece in bucket.pieces(bucket.grad)]
        buckets = self.buckets if buckets is None else buckets
        return [piece for b in buckets if kind in b.state for piece in b.pieces(b.state[kind])]

    def bucket_of(self, parameter: nn.Parameter) -> Bucket:
        return self._home[parameter][1]

    def keep_exact(self, stored: Mapping[str, torch.dtype]) -> None:
        """Before weights of these dtypes are loaded: see `Bucket.keep_exact`. Earlier pieces are void."""
        for bucket in self.buckets:
            if not bucket.trained and bucket not in self.unsaved:
                bucket.keep_exact(stored)

    def leave_frozen_unsaved(self) -> None:
        """Checkpoints will not hold what is not trained, so that needs no exact copy."""
        self.unsaved = [bucket for bucket in self.buckets if not bucket.trained]
        for bucket in self.unsaved:
            bucket.state = {"weight": bucket.shard(bucket.values)}

    def load_masters(self) -> None:
        """Make the parameters follow the masters, once those were initialised or loaded."""
        for bucket in self.buckets:
            bucket.gathering.wait()
            bucket.shard(bucket.values).copy_(bucket.state["weight"])
        self.publish(self.buckets)

    def publish(self, buckets: Sequence[Bucket]) -> None:
        """Start gathering new values, in the order in which the next forward needs them."""
        for bucket in buckets:
            bucket.gather()

    def await_values(self, unit: nn.Module) -> None:
        for bucket in self._of_unit[unit]:
            bucket.gathering.wait()

    def await_all_values(self) -> None:
        for bucket in self.buckets:
            bucket.gathering.wait()

    def grad_memory(self) -> list[Tensor]:
        """All the tensors that gradients live in. Each is a whole allocation."""
        own = (b.whole_grad if b.grad._base is b.whole_grad else b.grad for b in self.trained)
        return [x for x in (*self.buffers, *own) if len(x)]

    def clear_grads(self) -> None:
        for bucket in self.trained:
            (bucket.whole_grad if bucket.grad._base is bucket.whole_grad else bucket.grad).zero_()

    def add_grad(self, parameter: nn.Parameter, add_into: AddInto) -> None:
        unit, bucket = self._home[parameter]
        self._borrow(unit)
        add_into(bucket.grad_of(parameter))

    def finish_unit(self, unit: nn.Module, *, last: bool) -> None:
        """All of the unit's gradients for a micro-batch are in. Start whatever reductions are due."""
        self._borrow(unit)
        rotating = self._rotating[unit]
        for bucket in (bucket for bucket in self._of_unit[unit] if bucket.trained):
            # Small parameters get theirs from autograd.
            if grads := {p: p.grad for p in bucket.starts if p.grad is not None}:
                torch._foreach_add_([bucket.grad_of(p) for p in grads], list(grads.values()))
                for parameter in grads:
                    parameter.grad = None
            if last and bucket not in rotating:
                self._reducing.append(bucket.group.reduce_scatter(bucket.grad, bucket.whole_grad))
        if rotating:
            self._idle.append((self._borrowed.pop(unit), self._side.run(lambda: _reduce_and_add(rotating))))

    def await_grads(self) -> None:
        while self._reducing:
            self._reducing.pop().wait()
        for _, join in self._idle:
            with self._span("wait", "dp"):
                join()

    def _borrow(self, unit: nn.Module) -> None:
        if unit in self._borrowed or not self._rotating[unit]:
            return
        buffer, join = self._idle.popleft()
        with self._span("wait", "dp"):
            join()
        self._borrowed[unit] = buffer
        sizes = [len(bucket.values) for bucket in self._rotating[unit]]
        for bucket, whole in zip(
            self._rotating[unit], buffer[: sum(sizes)].zero_().split(sizes), strict=True
        ):
            bucket.whole_grad = whole


def _buckets(unit: nn.Module) -> list[Bucket]:
    groups = defaultdict(list)
    for parameter in unit.parameters():
        sharding = sharding_of(parameter)
        groups[sharding.replicas.ranks, sharding.rule, parameter.dtype].append(parameter)
    return [Bucket(parameters) for parameters in groups.values()]


def _reduce_and_add(buckets: list[Bucket]) -> None:
    shards = [bucket.shard(bucket.whole_grad) for bucket in buckets]
    reductions = [
        b.group.reduce_scatter(shard, b.whole_grad) for b, shard in zip(buckets, shards, strict=True)
    ]
    for bucket, shard, reduction in zip(buckets, shards, reductions, strict=True):
        reduction.wait()
        if bucket.grad.device == shard.device:
            bucket.grad += shard
        else:  # adding on the GPU costs a round trip, but the host never has to wait for it
            bucket.grad.copy_(shard.add_(bucket.grad.to(shard.device, non_blocking=True)), non_blocking=True)
