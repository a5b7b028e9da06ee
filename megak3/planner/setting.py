"""One layout and memory policy, with the facts that the estimates of its memory and time both need."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from megak3.engine.parking import Survey
from megak3.engine.policy import MemoryConfig, Policy
from megak3.engine.survey import new_blocks
from megak3.parallel import Layout
from megak3.parallel.pipeline.schedule import ROUNDS
from megak3.planner.orders import paired_stages
from megak3.planner.parking import Parked, parked
from megak3.planner.standin import micro_batches
from megak3.planner.tape import Playback
from megak3.planner.units import Costs, Units


class Setting:
    def __init__(self, units: Units, layout: Layout, memory: MemoryConfig, world_size: int) -> None:
        self.units, self.layout, self.memory, self.world_size = units, layout, memory, world_size
        self.cluster, recipe = units.cluster, units.recipe
        axes = Layout(pp=layout.pp, tp=layout.tp, cp=layout.cp, ep=layout.ep)
        self.mesh, self.state = units.mesh(axes, world_size), units.state(axes, world_size)
        self.starts, self.stops, self.hops = units.cuts(layout.pp, layout.vp)
        self.micro_batches = micro_batches(recipe.data, layout, world_size)
        self.tokens = recipe.data.micro_batch * recipe.data.seq_len
        tokens = self.tokens // (layout.cp * layout.tp)
        self.hidden_bytes = tokens * recipe.model.hidden_size * getattr(torch, recipe.dtype).itemsize

    @cached_property
    def policies(self) -> list[Policy]:
        """Of each unit."""
        memory, layout = self.memory, self.layout
        lists = MemoryConfig(memory.rebuild, memory.recompute, memory.fp8, memory.offload)
        return self.units.policies(layout.pp, layout.vp, lists)

    @cached_property
    def costs(self) -> Costs:
        return self._costs(self.policies)

    @cached_property
    def pairs(self) -> dict[tuple[int, int], Playback]:
        """By the stages of the backward and of the forward pass: the pairs that the schedule has."""
        return self._pairs(timed=True)

    @cached_property
    def pair_peaks(self) -> dict[tuple[int, int], float]:
        """Far quicker than `pairs`, and most settings that a search tries fail on memory alone."""
        return {stages: pair.peak for stages, pair in self._pairs(timed=False).items()}

    def _pairs(self, *, timed: bool) -> dict[tuple[int, int], Playback]:
        layout, units = self.layout, self.units.traced(self.policies)
        runs = [units[start:stop] for start, stop in zip(self.starts, self.stops, strict=True)]
        count = min(self.micro_batches, ROUNDS * layout.pp)
        stages = paired_stages(layout.pp, layout.vp, count) if layout.overlap else ()
        return {(back, on): self.units.pair(self._traced, runs[back], runs[on], timed) for back, on in stages}

    @cached_property
    def standing(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each rank's weights, gradients and optimizer state: on the GPU, and on the host."""
        state, memory, by_rank = self.state, self.memory, self.by_rank
        optimizer, shards = by_rank(state.optimizer), by_rank(state.grad_shards)
        if memory.offload_grads or self.layout.zero == 2:
            grads = 2 * by_rank(self.rotating, np.maximum) + shards * (not memory.offload_grads)
        else:
            grads = by_rank(state.whole_grads)
        kinds = {"weights": by_rank(state.weights), "gradients": grads}
        kinds["optimizer"] = optimizer * (not memory.offload_optimizer)
        return kinds, shards * memory.offload_grads + optimizer * memory.offload_optimizer

    @cached_property
    def survey(self) -> Survey | None:
        """What the ranks would find out in their first step, if they park activations."""
        if not self.memory.offload_to_stages or self.layout.pp == 1:
            return None
        movable = self._costs([policy._replace(offload=True) for policy in self.policies]).offloaded
        places = [self.by_stage(each) for each in (movable - self.costs.offloaded, self.costs.offloaded)]
        kinds, host = self.standing
        blocks = new_blocks(self.units.closes, self.stops, self.layout.pp) * self.hidden_bytes
        return Survey(
            np.array(places) / self.tokens, blocks / self.tokens, np.array([sum(kinds.values()), host])
        )

    @cached_property
    def parked(self) -> Parked:
        return parked(
            self.survey, self.layout, self.micro_batches, self.tokens, self.mesh.pp.ranks, self.cluster
        )

    @cached_property
    def _traced(self) -> Layout:
        """Without what does not change a unit's own costs, so that more settings share their traces."""
        return replace(self.layout, pp=1, vp=1, zero=1)

    def _costs(self, policies: list[Policy]) -> Costs:
        places = {policy: place for place, policy in enumerate(dict.fromkeys(policies))}
        chosen = np.array([places[policy] for policy in policies]), np.arange(len(policies))
        columns = zip(*(self.units.costs(self._traced, policy) for policy in places), strict=True)
        return Costs(*(np.array(column)[chosen] for column in columns))

    @cached_property
    def rotating(self) -> np.ndarray:
        """The gradient bytes of each unit that are reduced after every micro-batch."""
        if self.memory.offload_grads:
            return self.state.whole_grads
        return self.state.shared_grads * (self.layout.zero == 2)

    def by_stage(self, of_units: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        return combine.reduceat(of_units, self.starts)

    def over_chunks(self, of_stages: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        """From stages to pipeline ranks."""
        return combine.reduce(of_stages.reshape(-1, self.layout.pp, *of_stages.shape[1:]))

    def by_rank(self, of_units: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        return self.over_chunks(self.by_stage(of_units, combine), combine)
