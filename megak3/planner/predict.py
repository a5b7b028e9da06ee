"""The memory, time and traffic of a whole step, from the units' costs and the executor's own schedules."""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from megak3.engine.gpu import warn_once
from megak3.engine.layouts import batch_problem
from megak3.engine.recipe import Recipe
from megak3.engine.store import MemoryConfig
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.parallel import Layout
from megak3.parallel.pipeline.executor import SENDS_IN_FLIGHT
from megak3.parallel.pipeline.schedule import compute_order, simulate
from megak3.planner.hardware import GIB, Cluster
from megak3.planner.standin import alone, micro_batches
from megak3.planner.trace import Tracer
from megak3.planner.units import PASSES, Costs, State, Units

KINDS = ("weights", "gradients", "optimizer", "activations", "residuals", "workspace")
"""`residuals` are AttnRes blocks, their gradients, and pipeline messages."""
ROUNDS = 4  # of pp micro-batches. By then a schedule is steady, and each further one adds the same time.
HOST_OPTIMIZER_RATE = 10e9  # bytes of offloaded state that the CPU updates in a second, for each GPU


@dataclass(frozen=True)
class Footprint:
    """Bytes for each pipeline rank, at the moment when it holds the most."""

    kinds: dict[str, np.ndarray]
    host: np.ndarray

    @property
    def peak(self) -> np.ndarray:
        return sum(self.kinds.values(), np.zeros(()))


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    tokens_per_s: float
    mfu: float
    bubble: float
    """The fraction of the step in which the average rank waits for the pipeline."""
    waiting: float
    """The fraction in which it waits for other communication."""
    compute_seconds: np.ndarray
    """Of each pipeline rank, as if communication were free. The optimizer and offloading count."""
    rank: int
    traffic: dict[str, int]
    """The bytes that `rank` sends in a step, by axis."""


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    memory: MemoryConfig
    footprint: Footprint
    problem: str | None
    """Why it does not fit."""
    timing: Timing | None

    def merit(self) -> tuple[bool, float]:
        """Sorts the fastest first, and then those that do not fit, the smallest first."""
        fits = self.timing and not self.problem
        return not fits, self.timing.step_seconds if fits and self.timing else self.footprint.peak.max()


class Planner:
    """Predicts one recipe on one cluster, under any layout and memory policy."""

    def __init__(self, recipe: Recipe, world_size: int, cluster: Cluster) -> None:
        if recipe.fp8:
            warn_once("FP8 matmuls are planned at the rates and memory of bf16")
        self.recipe, self.world_size, self.cluster = replace(alone(recipe), fp8=False), world_size, cluster
        self.units = Units(self.recipe, cluster)
        self._walk, self.simulated_seconds = (
            functools.cache(self._activations),
            functools.cache(self._simulate),
        )
        self._table, self._hops = functools.cache(_order_table), functools.cache(self._count_hops)

    def refusal(self, layout: Layout) -> str | None:
        """Why the engine would refuse this layout."""
        if problem := batch_problem(replace(self.recipe, layout=layout), self.world_size):
            return problem
        try:
            self.units.bench(layout.tp, layout.cp, layout.ep)
            self.units.stages(layout.pp, layout.vp)
        except ConfigError as error:
            return str(error)
        return None

    def predict(self, layout: Layout, memory: MemoryConfig, rank: int | None = None) -> Prediction:
        """One rank's optimizer step is traced: `rank`, or one with the most parameters. A layout that does
        not fit is timed only if `rank` is given.
        """
        footprint = self.footprint(layout, memory)
        if rank is None and (problem := self.misfit(footprint)):
            return Prediction(layout, memory, footprint, problem, None)
        if rank is None:
            rank = int(footprint.kinds["weights"].argmax()) * (self.world_size // layout.pp)
        optimizer, workspace, traffic = self._trace_update(layout, memory, rank)
        # The optimizer runs when activations are gone, and may need more room than they did.
        passing = sum(footprint.kinds[kind] for kind in KINDS[3:])
        kinds = footprint.kinds | {
            "workspace": footprint.kinds["workspace"] + np.maximum(workspace - passing, 0)
        }
        footprint = replace(footprint, kinds=kinds)
        timing = self._timing(layout, memory, optimizer, rank, traffic)
        return Prediction(layout, memory, footprint, self.misfit(footprint), timing)

    def of_rank(self, rank: int) -> tuple[float, float]:
        """One rank's peak bytes and seconds of computing, under the recipe's own layout."""
        prediction = self.predict(self.recipe.layout, self.recipe.memory, rank)
        stage, timing = rank * self.recipe.layout.pp // self.world_size, cast(Timing, prediction.timing)
        return float(prediction.footprint.peak[stage]), float(timing.compute_seconds[stage])

    def misfit(self, footprint: Footprint) -> str | None:
        peak, usable, host = footprint.peak, self.cluster.usable_bytes, self.cluster.network.host_gib
        if peak[worst := int(peak.argmax())] > usable:
            largest = sorted(footprint.kinds, key=lambda kind: -footprint.kinds[kind][worst])[:3]
            parts = ", ".join(f"{kind} {footprint.kinds[kind][worst] / GIB:,.1f}" for kind in largest)
            return f"pipeline rank {worst} needs {peak[worst] / GIB:,.1f} GiB of {usable / GIB:.1f} ({parts})"
        if footprint.host[worst := int(footprint.host.argmax())] > host * GIB:
            needed = footprint.host[worst] / GIB
            return f"pipeline rank {worst} needs {needed:,.0f} GiB of host memory, of {host:g}"
        return None

    def standing(self, layout: Layout, memory: MemoryConfig) -> Footprint:
        """Weights, gradients and optimizer state, which need no tracing."""
        state = self._state(layout)
        weights, optimizer, shards = (
            self._by_rank(layout, x) for x in (state.weights, state.optimizer, state.grad_shards)
        )
        rotating = self._rotating(layout, memory)
        if memory.offload_grads or layout.zero == 2:
            grads = 2 * self._by_rank(layout, rotating, np.maximum) + shards * (not memory.offload_grads)
        else:
            grads = self._by_rank(layout, state.whole_grads)
        kinds = {
            "weights": weights,
            "gradients": grads,
            "optimizer": optimizer * (not memory.offload_optimizer),
        }
        return Footprint(kinds, shards * memory.offload_grads + optimizer * memory.offload_optimizer)

    def footprint(self, layout: Layout, memory: MemoryConfig) -> Footprint:
        standing, passing = self.standing(layout, memory), self._walk(replace(layout, zero=1), _lists(memory))
        return Footprint(standing.kinds | passing.kinds, standing.host + passing.host)

    def rough_seconds(self, layout: Layout, memory: MemoryConfig) -> float:
        """The busiest rank's work, and the time to fill and drain the pipeline. Good enough to rank by."""
        stages = self._stage_seconds(layout, memory)[1]
        busiest = stages.sum(1).reshape(-1, layout.pp).sum(0).max()
        filling = stages.sum() * (1 - 1 / layout.pp) / layout.vp
        return float(busiest * self._count(layout) + filling + self._tail(layout, memory, stages))

    def _simulate(self, layout: Layout, memory: MemoryConfig) -> float:
        """The step without the optimizer, from the executor's own order of actions."""
        pp, count, stages = layout.pp, self._count(layout), self._stage_seconds(layout, memory)[1]
        simulated = min(count, ROUNDS * pp + count % pp)
        orders = [compute_order(pp, layout.vp, simulated, index, layout.schedule) for index in range(pp)]
        hop = self._hops(pp, layout.vp).sum() / max(1, len(stages) - 1) * self._hidden_bytes(layout)
        neighbours = self.units.mesh(_axes(layout), self.world_size).pp.ranks[:2]
        latency = self.cluster.transfer_seconds(hop, neighbours, ring=False)
        durations = dict(zip(PASSES, stages.T.tolist(), strict=True))
        times = simulate(orders, lambda action: durations[action.kind][action.stage], latency)
        rest = (count - simulated) * stages.sum(1).reshape(-1, pp).sum(0).max()
        return float(max(end for _, end in times.values()) + rest + self._tail(layout, memory, stages))

    def _activations(self, layout: Layout, memory: MemoryConfig) -> Footprint:
        """Follow each rank's actions, adding up what they keep and free."""
        costs, stages, pp = self._costs(layout, memory), self.units.stages(layout.pp, layout.vp), layout.pp
        starts, stops = (
            np.array([getattr(units, end) for units in stages.units]) for end in ("start", "stop")
        )
        by_stage = functools.partial(np.add.reduceat, indices=starts)
        kept, deferred, offloaded = by_stage(costs.kept), by_stage(costs.deferred), by_stage(costs.offloaded)
        zero = np.zeros(len(stages))

        # A stage's peak, over what was held when it began: forward runs up its units, and backward down.
        before = np.cumsum(costs.kept) - costs.kept
        forward = np.maximum.reduceat(before + costs.forward_peak, starts) - before[starts]
        freed = np.cumsum(costs.kept - costs.deferred)
        backward = np.maximum.reduceat(freed + costs.backward_peak, starts) - freed[stops - 1]

        # A rank keeps the blocks that it has seen, and from its first backward on their gradients too.
        seen = np.cumsum(self.units.closes)[stops - 1] * self._hidden_bytes(layout)
        new, last = (
            seen - np.r_[np.zeros(pp), seen[:-pp]],
            seen * (np.arange(len(stages)) >= len(stages) - pp),
        )

        index = self._table(pp, layout.vp, min(self._count(layout), ROUNDS * pp), layout.schedule)

        def held(change: list[np.ndarray], during: list[np.ndarray]) -> np.ndarray:
            changes = np.concatenate(change)[index]
            return changes.cumsum(1) - changes + np.concatenate(during)[index]

        activations = held([kept, deferred - kept, -deferred], [kept, zero, zero])
        blocks = held([new, last - 2 * new, zero], [new, last, zero])
        workspace = np.concatenate([forward - kept, backward, zero])[index]
        moment = np.arange(pp), (activations + blocks + workspace).argmax(1)
        host = held([offloaded, -offloaded, zero], [offloaded, zero, zero]).max(1)
        messages = (SENDS_IN_FLIGHT + 1) * self._hops(pp, layout.vp).reshape(-1, pp).max(0)
        kinds = {
            "activations": activations[moment],
            "residuals": blocks[moment] + messages * self._hidden_bytes(layout),
            "workspace": workspace[moment] + self._by_rank(layout, costs.standing, np.maximum),
        }
        return Footprint(kinds, host)

    def _stage_seconds(self, layout: Layout, memory: MemoryConfig) -> tuple[np.ndarray, np.ndarray]:
        """For each stage and pass: the time that a rank would take alone, and with communication."""
        costs, state, rates = self._costs(layout, memory), self._state(layout), self.cluster.gpu.rates
        starts = [units.start for units in self.units.stages(layout.pp, layout.vp).units]
        compute, rotating = costs.compute.copy(), self._rotating(layout, memory)
        last = PASSES.index("weights" if layout.schedule == "deferred" else "backward")
        # A rotating buffer is cleared before each use, and its shard is then added to the total.
        compute[:, last] += (rotating + 3 * state.grad_shards * (rotating > 0)) / rates["bytes"]
        total = np.add.reduceat(np.maximum(compute + costs.waiting, costs.copying), starts)
        compute = np.maximum(compute, costs.copying)
        launching = np.add.reduceat(costs.launches, starts) / rates["host_launches"]
        host = 2 * state.grad_shards * memory.offload_grads / (self.cluster.network.host_gb_s * 1e9)
        # Reductions run beside the next unit, but share the network with its own traffic.
        reducing = np.add.reduceat(
            (state.reducing + host) * (rotating > 0) + costs.networking[:, last], starts
        )
        total[:, last] = np.maximum(total[:, last], reducing)
        return np.maximum(np.add.reduceat(compute, starts), launching), np.maximum(total, launching)

    def _tail(self, layout: Layout, memory: MemoryConfig, stages: np.ndarray) -> float:
        """Once a step: what one micro-batch does not hide of ZeRO's collectives, and offloaded updates."""
        state, passes = self._state(layout), stages.reshape(-1, layout.pp, len(PASSES)).sum(0)
        reducing = self._by_rank(layout, state.reducing * (self._rotating(layout, memory) == 0))
        gathering = self._by_rank(layout, state.gathering)
        exposed = (reducing - passes[:, 1:].sum(1)).clip(0) + (gathering - passes[:, 0]).clip(0)
        on_host = self._by_rank(layout, state.optimizer) * memory.offload_optimizer / HOST_OPTIMIZER_RATE
        return float((exposed + on_host).max())

    def _timing(
        self,
        layout: Layout,
        memory: MemoryConfig,
        optimizer: tuple[float, float],
        rank: int,
        traffic: Counter[str],
    ) -> Timing:
        count, data = self._count(layout), self.recipe.data
        compute, stages = self._stage_seconds(layout, memory)
        busy, computing = (x.sum(1).reshape(-1, layout.pp).sum(0) for x in (stages, compute))
        seconds = self.simulated_seconds(layout, memory) + sum(optimizer)
        pipeline = seconds - sum(optimizer) - self._tail(layout, memory, stages)
        flops = self.units.model.size.training_flops([data.seq_len]) * data.global_batch
        bubble, computing = max(0, pipeline - busy.mean() * count) / seconds, computing * count + optimizer[0]
        return Timing(
            step_seconds=seconds,
            tokens_per_s=data.global_batch * data.seq_len / seconds,
            mfu=flops / seconds / self.world_size / (self.cluster.gpu.peak_tflops * 1e12),
            bubble=float(bubble),
            waiting=float(max(0, 1 - bubble - computing.mean() / seconds)),
            compute_seconds=computing,
            rank=rank,
            traffic={axis: traffic[axis] for axis in ("pp", "dp", "cp", "tp", "ep", "muon")},
        )

    def _trace_update(
        self, layout: Layout, memory: MemoryConfig, rank: int
    ) -> tuple[tuple[float, float], float, Counter[str]]:
        """The optimizer's seconds of computing and waiting, its workspace, and the whole step's traffic."""
        tracer, count = Tracer(self.recipe, self.cluster), self._count(layout)
        recipe = replace(
            self.recipe, layout=replace(layout, dispatch=self.recipe.layout.dispatch), memory=memory
        )
        trainer = Trainer(recipe, mesh := tracer.mesh(recipe.layout, self.world_size, rank))
        stages = trainer.model.stages

        def reductions(last: bool) -> Counter[str]:
            tracer.sent.clear()
            for unit in trainer.model.own_units:
                trainer.zero.finish_unit(unit, last=last)
            return tracer.sent.copy()

        with tracer.tracing():
            usual, final = reductions(last=False), reductions(last=True)
            trainer.zero.await_grads()
            tracer.sent.clear()
            with tracer.reading() as update:
                trainer.zero.clear_grads()
                trainer.optimizer.step(1, recipe.optimizer.lr)

        each = self.units.sent(layout, memory, stages.units_on(mesh.pp.index))
        hops = np.r_[self._hops(layout.pp, layout.vp), 0]  # forward into the next stage, backward out of this
        each["pp"] = int((hops[:-1] + hops[1:])[mesh.pp.index :: layout.pp].sum()) * self._hidden_bytes(
            layout
        )
        traffic = tracer.sent + final
        traffic.update({axis: count * each[axis] + (count - 1) * usual[axis] for axis in each | usual})
        return (update.compute, update.waiting), update.peak, traffic

    def _count_hops(self, pp: int, vp: int) -> np.ndarray:
        """How many tensors each stage receives for a micro-batch."""
        stages = self.units.stages(pp, vp)
        return np.array([len(stages.hop(stage)) * (pp > 1) for stage in range(len(stages))])

    def _by_rank(self, layout: Layout, of_units: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        starts = [units.start for units in self.units.stages(layout.pp, layout.vp).units]
        return combine.reduce(combine.reduceat(of_units, starts).reshape(-1, layout.pp))

    def _rotating(self, layout: Layout, memory: MemoryConfig) -> np.ndarray:
        """The gradient bytes of each unit that are reduced after every micro-batch."""
        state = self._state(layout)
        return state.whole_grads if memory.offload_grads else state.shared_grads * (layout.zero == 2)

    def _state(self, layout: Layout) -> State:
        return self.units.state(_axes(layout), self.world_size)

    def _costs(self, layout: Layout, memory: MemoryConfig) -> Costs:
        inner = Layout(tp=layout.tp, cp=layout.cp, ep=layout.ep, schedule=layout.schedule)
        return self.units.costs(inner, _lists(memory))

    def _count(self, layout: Layout) -> int:
        return micro_batches(self.recipe.data, layout, self.world_size)

    def _hidden_bytes(self, layout: Layout) -> int:
        recipe = self.recipe
        tokens = recipe.data.micro_batch * recipe.data.seq_len // (layout.cp * layout.tp)
        return tokens * recipe.model.hidden_size * getattr(torch, recipe.dtype).itemsize


def _axes(layout: Layout) -> Layout:
    return Layout(pp=layout.pp, tp=layout.tp, cp=layout.cp, ep=layout.ep)


def _lists(memory: MemoryConfig) -> MemoryConfig:
    return replace(memory, offload_grads=False, offload_optimizer=False)


def _order_table(pp: int, vp: int, count: int, mode: str) -> np.ndarray:
    """Each rank's actions, as indices into an array of [pass, stage]."""
    orders = (compute_order(pp, vp, count, rank, mode) for rank in range(pp))  # type: ignore[arg-type]
    return np.array([[PASSES.index(a.kind) * pp * vp + a.stage for a in order] for order in orders])
