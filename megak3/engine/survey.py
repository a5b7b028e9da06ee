"""Finds out what each pipeline rank needs memory for, and so where activations are parked."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from megak3.engine.hardware import warn_once
from megak3.engine.parking import GPU, HOST, Lane, Survey
from megak3.engine.store import MemoryConfig, Stash
from megak3.layers import Batch
from megak3.layers.terms import Terms
from megak3.model import Model
from megak3.parallel.connect import connect_peers
from megak3.parallel.phase import Chain, drain
from megak3.parallel.pipeline.parking import with_parking
from megak3.parallel.pipeline.schedule import Timeline
from megak3.parallel.zero import Zero

Lanes = dict[int, list[Lane]]


class Surveyor:
    """Every rank makes it, and calls `plan`, together. A rank without peers may be given the `survey`."""

    def __init__(
        self,
        model: Model,
        zero: Zero,
        memory: MemoryConfig,
        timeline: Callable[[int], Timeline],
        layer_terms: Mapping[str, float],
    ) -> None:
        self.model, self.zero, self.memory, self._layer_terms = model, zero, memory, layer_terms
        self.survey: Survey | None = None
        self.group, self._peers = model.mesh.parking(), set[int]()
        self._timeline = functools.lru_cache(maxsize=4)(
            lambda count, stages: with_parking(timeline(count), self.group.index, stages)
        )

    def plan(self, batches: Sequence[Batch]) -> tuple[Timeline, Lanes]:
        """This step's schedule, and the lanes of the stages that this rank owns or holds."""
        mesh, (index, pp) = self.model.mesh, (self.group.index, self.group.size)
        self.survey = self.survey or self._take(batches[0])
        lanes = self.survey.lanes(mesh.layout, len(batches), max(batch.packing.tokens for batch in batches))
        if not lanes and self.group.handle and mesh.rank == 0:
            warn_once("memory.offload_to_stages parks nothing: that would not lower the fullest rank's peak")
        ends = {(stage, stage % pp, lane.holder) for stage in lanes for lane in lanes[stage]}
        own = {(stage, owner + holder - index) for stage, owner, holder in ends if index in (owner, holder)}
        # Connecting blocks the host, so it must not happen in the middle of a schedule.
        if self.group.handle and (new := {self.group.ranks[peer] for _, peer in own} - self._peers):
            connect_peers(self.group, new, mesh.device)
            self._peers |= new
        stages = frozenset(stage for stage, _ in own)
        return self._timeline(len(batches), stages), {stage: lanes[stage] for stage in stages}

    def _take(self, batch: Batch) -> Survey:
        model, mesh, stages = self.model, self.model.mesh, self.model.stages
        table = np.zeros((2, len(stages) + mesh.pp.size))
        movable, standing = table[:, : len(stages)], table[:, len(stages) :]
        policies, sent = self.memory.policies(model), mesh.meter.sent.copy()
        terms = Terms(self._layer_terms, *torch.zeros(2, len(self._layer_terms), device=mesh.device))
        batch = replace(batch.to(mesh.device), terms=terms, replay=True)  # so that no statistic counts it
        with model.inference():
            for stage in range(mesh.pp.index, len(stages), mesh.pp.size):
                for unit in stages.units[stage]:
                    if 0 < unit < stages.last_unit and model.needs_backward(unit):
                        place = HOST if policies[unit].offload else GPU
                        movable[place, stage] += self._kept(unit, batch) / batch.packing.tokens
        mesh.meter.sent.clear()
        mesh.meter.sent.update(sent)  # it counts the traffic of steps

        grads = {x.untyped_storage() for x in (bucket.grad for bucket in self.zero.trained)}
        state = sum(x.nbytes for bucket in self.zero.trained for x in bucket.state.values())
        own = standing[:, mesh.pp.index]
        own[GPU] = sum(x.nbytes for x in (*self.zero.buffers, *(b.values for b in self.zero.buckets)))
        own[HOST if self.memory.offload_grads else GPU] += sum(storage.nbytes() for storage in grads)
        own[HOST if self.memory.offload_optimizer else GPU] += state

        shared = torch.from_numpy(table).to(mesh.device)
        mesh.world.all_reduce(shared, "max").wait()
        table[:] = shared.cpu().numpy()
        block = model.config.hidden_size * model.head.weight.itemsize / mesh.sequence.size
        blocks = new_blocks(stages.closes, [units.stop for units in stages.units], mesh.pp.size)
        return Survey(movable, blocks * block, standing)

    def _kept(self, unit: int, batch: Batch) -> int:
        """Runs one unit forward on noise, and counts the bytes that the store could move."""
        model, layer, like = self.model, self.model.units[unit], self.model.head.weight
        shape = batch.packing.tokens // model.mesh.sequence.size, model.config.hidden_size
        generator = torch.Generator(model.mesh.device).manual_seed(model.mesh.rank)
        noise = torch.randn(shape, generator=generator, dtype=like.dtype, device=model.mesh.device)
        sources = [noise.clone().requires_grad_() for _ in model.stages.reads(unit)]
        closed = sources if model.stages.closes[unit - 1] else sources[:-1]
        policy = self.memory.policies(model)[unit]
        stash = Stash(policy, like.dtype, [*closed, *layer.parameters()], parks=True)
        if policy.recompute:
            stash.save(sources[-1])
        else:
            with stash.hooks(), torch.enable_grad():
                drain(Chain(layer.phases(batch)).forward(*sources))
        return sum(len(blob.data) for blob in stash.seal())


def new_blocks(closes: ArrayLike, stops: ArrayLike, pp: int) -> np.ndarray:
    """How many closed blocks each stage adds to those that its rank has, if the stages end at these units."""
    seen = np.cumsum(closes)[np.subtract(stops, 1)]
    return seen - np.concatenate([0 * seen[:pp], seen[:-pp]])
