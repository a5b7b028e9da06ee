"""Computes units for the pipeline's executor, during one pass over a step's micro-batches."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from megak3.engine.chance import seeded
from megak3.engine.direct_reads import RefuseDirectReads
from megak3.engine.objective import Objective
from megak3.engine.offload import HostLink, HostLoad, Window
from megak3.engine.parking import GPU, HOST, Lane, Parking
from megak3.engine.policy import EXEMPT, MemoryConfig
from megak3.engine.store import Stash
from megak3.kernels.lora import has_adapter
from megak3.kernels.weight import AddInto, set_grad_sink
from megak3.layers import Batch
from megak3.layers.terms import Terms
from megak3.model import Model
from megak3.parallel.phase import Chain, Graph, Steps, T, within
from megak3.parallel.pipeline.actions import Action
from megak3.parallel.sharding import sharding_of
from megak3.parallel.zero import Zero

Turn = tuple[int, int]  # a unit and a micro-batch
Backward = Callable[[Tensor], Steps[object]]


class ForwardWorker:
    """Evaluation. `sums` collects the objective's numerators on the last pipeline rank."""

    def __init__(self, model: Model, objective: Objective, batches: Sequence[Batch]) -> None:
        self.model, self.objective, self.batches = model, objective, batches
        self.sums = torch.zeros(len(objective.terms), dtype=torch.float64, device=model.mesh.device)

    def empty(self, micro_batch: int) -> Tensor:
        mesh = self.model.mesh
        shape = self.batches[micro_batch].packing.tokens // mesh.sequence.size, self.model.config.hidden_size
        return torch.empty(shape, dtype=self.model.head.weight.dtype, device=mesh.device)

    def forward(self, unit: int, micro_batch: int, sources: list[Tensor]) -> Steps[Tensor]:
        yield from ()
        with torch.no_grad(), self.span("forward", unit, micro_batch):
            return self.compute(unit, sources, self.batch(micro_batch))

    def batch(self, micro_batch: int) -> Batch:
        """As it is now: the vision tower puts its results into `batches` during the step."""
        return self.batches[micro_batch]

    def span(self, category: str, unit: int, micro_batch: int) -> AbstractContextManager[object]:
        kind = self.model.units[unit].kind
        return self.model.mesh.meter.span(category, kind, unit=unit, micro_batch=micro_batch)

    def compute(self, unit: int, sources: list[Tensor], batch: Batch) -> Tensor:
        if self.model.units[unit] is not self.model.head:
            return self.model.units[unit](sources, batch)
        sums = torch.stack(list(self.objective.sums(self.model.head, sources, batch)))
        self.sums[: len(sums)] += sums.detach()
        return sums


class TrainingWorker(ForwardWorker):
    """`scales` is the loss's gradient with respect to the objective's numerators, and then `layer_terms`'.

    `lanes` are those of the stages whose activations this rank parks or holds. `key` seeds custom layers.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        batches: Sequence[Batch],
        scales: Tensor,
        actions: Sequence[Action],
        zero: Zero,
        memory: MemoryConfig,
        link: HostLink,
        lanes: dict[int, list[Lane]] | None = None,
        key: tuple[int, ...] = (),
        layer_terms: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(model, objective, batches)
        own = len(objective.terms)
        self.scales, self.zero, self.memory, self.link = scales[:own], zero, memory, link
        self.sums = self.sums.new_zeros(len(scales))
        self.terms = Terms(layer_terms or {}, self.sums[own:], scales[own:])
        self._policies, self._dtype = memory.policies(model), model.head.weight.dtype
        self._custom, self._key = model.custom_units(), key
        self._stage = {unit: stage for stage, units in enumerate(model.stages.units) for unit in units}
        lanes, tokens = lanes or {}, [batch.packing.tokens for batch in batches]
        self._window = Window(self._returning(actions, lanes), memory.offload_window)
        self.parking = Parking(lanes, tokens, model.mesh, self._window, link)
        self._waiting: dict[Turn, Backward] = {}
        self._defers = any(action.kind == "weights" for action in actions)
        self._deferred: dict[Turn, list[tuple[torch.nn.Parameter, AddInto]]] = {}
        self._turn: Turn = (0, 0)  # whose backward pass is running
        for parameter in model.parameters():
            set_grad_sink(parameter, partial(self._take_grad, parameter))

    def batch(self, micro_batch: int) -> Batch:
        return replace(super().batch(micro_batch), terms=self.terms)

    def forward(self, unit: int, micro_batch: int, sources: list[Tensor]) -> Steps[Tensor]:
        layer, batch = self.model.units[unit], self.batch(micro_batch)
        self.zero.await_values(layer)
        if not self.model.needs_backward(unit):
            return (yield from self._seeded((unit, micro_batch), super().forward(unit, micro_batch, sources)))

        policy = self._policies[unit]
        closed = sources if self.model.stages.closes[unit - 1] else sources[:-1]
        parks = self._stage[unit] in self.parking.lanes and layer.kind not in EXEMPT
        custom = self._custom.get(unit, "")
        stash = Stash(policy, self._dtype, chain(closed, layer.parameters()), parks=parks, custom=custom)

        @contextmanager
        def modes() -> Iterator[None]:
            with (
                self.span("forward", unit, micro_batch),
                stash.hooks(),
                torch.set_grad_enabled(not policy.recompute),
            ):
                yield

        def forward() -> Steps[Tensor]:
            turn, phases = (unit, micro_batch), self._phases(unit, batch)
            steps = self._seeded(turn, phases.forward(*sources))
            if custom and micro_batch == 0 and any(map(has_adapter, layer.parameters())):
                steps = within(RefuseDirectReads, steps)
            (output,) = yield from steps
            self._waiting[turn] = self._replay(turn, sources, stash) if policy.recompute else phases.backward
            blobs = stash.seal()
            if parks:
                self.parking.fill(self._stage[unit], micro_batch, blobs, HOST if policy.offload else GPU)
            if policy.offload:
                self._window.put((unit, micro_batch), HostLoad(blobs, self.link, unit))
            return output

        return (yield from within(modes, forward()))

    def backward(self, unit: int, micro_batch: int, grad: Tensor | None) -> Steps[None]:
        turn = unit, micro_batch

        @contextmanager
        def modes() -> Iterator[None]:
            self._turn = turn
            # On this thread: a hand-over to autograd's own, for every unit, only adds latency.
            with (
                self.span("backward", *turn),
                torch.autograd.set_multithreading_enabled(False),
                torch.no_grad(),
            ):
                yield

        def backward() -> Steps[None]:
            if self._policies[unit].offload:
                self._window.take(turn)
            yield from self._waiting.pop(turn)(self.scales if grad is None else grad)

        # Under overlap, the weight gradients of a unit that dispatches tokens are what hides their return.
        if self._defers and not (self.model.mesh.layout.overlap and self._dispatches(unit)):
            self._deferred[turn] = []
        if self.model.needs_backward(unit):
            yield from within(modes, backward())
        if turn not in self._deferred:
            self._finish(turn, [])

    def weights(self, unit: int, micro_batch: int) -> None:
        if (unit, micro_batch) in self._deferred:
            self._finish((unit, micro_batch), self._deferred.pop((unit, micro_batch)))

    def _returning(self, actions: Sequence[Action], lanes: dict[int, list[Lane]]) -> Iterator[Hashable]:
        """What comes back from the host, in order: this rank's own activations, and those that it holds."""
        for action in actions:
            if action.kind == "backward":
                for unit in reversed(self.model.stages.units[action.stage]):
                    if self._policies[unit].offload and self.model.needs_backward(unit):
                        yield unit, action.micro_batch
            elif action.kind == "unpark" and (self.model.mesh.pp.index, HOST) in (
                x[:2] for x in lanes[action.stage]
            ):
                yield action

    def _finish(self, turn: Turn, deferred: list[tuple[torch.nn.Parameter, AddInto]]) -> None:
        with self.span("weights", *turn), torch.no_grad():
            for parameter, add_into in deferred:
                self.zero.add_grad(parameter, add_into)
            self.zero.finish_unit(self.model.units[turn[0]], last=turn[1] == len(self.batches) - 1)

    def _dispatches(self, unit: int) -> bool:
        mesh, parameters = self.model.mesh, self.model.units[unit].parameters()
        return mesh.ep.size > 1 and any(sharding_of(p).replicas is mesh.expert_copies for p in parameters)

    def _phases(self, unit: int, batch: Batch) -> Chain:
        if (layer := self.model.units[unit]) is not self.model.head:
            return Chain(layer.phases(batch))
        return Chain([Graph(lambda *sources: self.compute(unit, list(sources), batch))])

    def _seeded(self, turn: Turn, steps: Steps[T]) -> Steps[T]:
        if self._key and turn[0] in self._custom:
            return within(seeded(self.model.mesh, *self._key, *turn), steps)
        return steps

    def _take_grad(self, parameter: torch.nn.Parameter, add_into: AddInto, now: bool) -> None:
        if self._turn in self._deferred and not now:
            self._deferred[self._turn].append((parameter, add_into))
        else:
            self.zero.add_grad(parameter, add_into)

    def _replay(self, turn: Turn, sources: list[Tensor], stash: Stash) -> Backward:
        """Activation checkpointing: the same phases again, and then their backward passes."""
        inputs = [stash.save(source) for source in sources]

        def backward(grad: Tensor) -> Steps[None]:
            for source, load in zip(sources, inputs, strict=True):
                source.data = load()
            phases = self._phases(turn[0], replace(self.batch(turn[1]), replay=True))
            yield from within(torch.enable_grad, self._seeded(turn, phases.forward(*sources)))
            yield from phases.backward(grad)

        return backward
