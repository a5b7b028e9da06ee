"""The whole prediction for a layout: memory, time and traffic."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from megak3.engine.layouts import batch_problem
from megak3.engine.recipe import Recipe
from megak3.engine.store import MemoryConfig
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.parallel import Layout
from megak3.planner.hardware import Cluster
from megak3.planner.images import USUAL_IMAGES, ImageLoad
from megak3.planner.memory import Footprint, footprint
from megak3.planner.rl import Phases, RlLoad, phases
from megak3.planner.setting import Setting
from megak3.planner.standin import alone
from megak3.planner.timing import Schedule
from megak3.planner.trace import Reading, Tracer
from megak3.planner.units import Units, fp8_copies
from megak3.planner.vision import TowerTime

AXES = ("pp", "dp", "cp", "tp", "ep", "muon", "parking")


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    tokens_per_s: float
    mfu: float
    bubble: float
    """The fraction of the step in which the average rank waits for the pipeline."""
    waiting: float
    """The fraction in which it waits for other communication."""
    compute_seconds: list[float]
    """Of each pipeline rank, as if communication were free. The optimizer and offloading count."""
    rank: int
    traffic: dict[str, int]
    """The bytes that `rank` sends in a step, by axis."""
    busy_seconds: list[float]
    """Of each pipeline rank, with all that communication adds, but without the bubble."""
    vision: TowerTime | None = None


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    memory: MemoryConfig
    footprint: Footprint
    problem: str | None
    """Why it does not fit."""
    timing: Timing | None
    rl: Phases | None = None

    def merit(self) -> tuple[bool, float]:
        """Sorts the fastest first, and then those that do not fit, the smallest first."""
        if self.timing and not self.problem:
            return False, self.timing.step_seconds
        return True, self.footprint.peak.max()


class Planner:
    """Predicts one recipe on one cluster, under any layout and memory policy."""

    def __init__(
        self,
        recipe: Recipe,
        world_size: int,
        cluster: Cluster,
        images: ImageLoad = USUAL_IMAGES,
        rl: RlLoad | None = None,
    ) -> None:
        self.given = recipe.layout
        layout = replace(recipe.layout, node_size=recipe.layout.node_size or cluster.network.node_gpus)
        recipe = replace(recipe, layout=layout)
        self.recipe, self.world_size, self.cluster = alone(recipe, images), world_size, cluster
        self.units = Units(self.recipe, cluster, images, rl)

    def refusal(self, layout: Layout) -> str | None:
        """Why the engine would refuse this layout."""
        if problem := batch_problem(replace(self.recipe, layout=layout), self.world_size):
            return problem
        try:
            self.units.bench(layout.tp, layout.cp, layout.ep)
            self.units.cuts(layout.pp, layout.vp)
        except ConfigError as error:
            return str(error)
        return None

    def setting(self, layout: Layout, memory: MemoryConfig) -> Setting:
        return Setting(self.units, layout, memory, self.world_size)

    def predict(self, layout: Layout, memory: MemoryConfig, rank: int | None = None) -> Prediction:
        """One rank's optimizer step is traced: `rank`, or one with the most parameters.

        A layout that does not fit is timed only if `rank` is given.
        """
        memory.check(self.units.model, layout.pp)
        setting = self.setting(layout, memory)
        if rank is None:
            if (needed := footprint(setting)).problem(self.cluster):
                return self._judged(setting, needed, None)
            rank = setting.mesh.pp.ranks[needed.kinds["weights"].argmax()]
        update, traffic = self._trace_update(setting, rank)
        needed, timing = footprint(setting, update.peak), self._timing(setting, update, rank, traffic)
        return self._judged(setting, needed, timing)

    def of_rank(self, rank: int, *, wire: bool = False) -> tuple[float, float]:
        """Under the recipe's layout: a rank's peak bytes, and its compute or, with `wire`, busy seconds."""
        prediction = self.predict(self.recipe.layout, self.recipe.memory, rank)
        stage, timing = rank * self.recipe.layout.pp // self.world_size, cast(Timing, prediction.timing)
        return float(prediction.footprint.peak[stage]), (
            timing.busy_seconds if wire else timing.compute_seconds
        )[stage]

    def _judged(self, setting: Setting, needed: Footprint, timing: Timing | None) -> Prediction:
        rl = phases(self.units.rl, setting, needed) if self.units.rl else None
        problem = needed.problem(self.cluster) or (rl.problem if rl else None)
        return Prediction(setting.layout, setting.memory, needed, problem, timing, rl)

    def _timing(self, setting: Setting, update: Reading, rank: int, traffic: Counter[str]) -> Timing:
        schedule, data = Schedule(setting), self.recipe.data
        passes = schedule.simulated_seconds()
        seconds = passes + update.compute + update.waiting
        bubble = max(0.0, passes - schedule.tail - float(schedule.busy.mean()) * setting.micro_batches)
        compute = schedule.alone * setting.micro_batches + update.compute
        flops: float = self.units.model.size.training_flops([data.seq_len]) * data.global_batch
        busy = schedule.busy * setting.micro_batches + seconds - passes + schedule.tails
        if vision := self.units.tower.time(setting, schedule) if self.units.tower else None:
            seconds += vision.exposed_seconds + vision.reducing_seconds
            bubble, flops = max(0.0, bubble + vision.exposed_seconds - vision.seconds), flops + vision.flops
            compute += vision.rank_seconds
            busy += np.add(vision.rank_seconds, vision.reducing_seconds)
        return Timing(
            step_seconds=seconds,
            tokens_per_s=data.global_batch * data.seq_len / seconds,
            mfu=flops / seconds / self.world_size / (self.cluster.gpu.peak_tflops * 1e12),
            bubble=bubble / seconds,
            waiting=max(0.0, seconds - bubble - float(compute.mean())) / seconds,
            compute_seconds=compute.tolist(),
            rank=rank,
            busy_seconds=busy.tolist(),
            vision=vision,
            traffic={axis: traffic[axis] for axis in AXES},
        )

    def _trace_update(self, setting: Setting, rank: int) -> tuple[Reading, Counter[str]]:
        """The optimizer's step on this rank's real buckets, and the whole step's traffic."""
        own, count = self.recipe.layout, setting.micro_batches
        layout = replace(setting.layout, dispatch=own.dispatch, node_size=own.node_size)
        tracer = Tracer(self.cluster)
        mesh = tracer.mesh(layout, self.world_size, rank)
        trainer = Trainer(replace(self.recipe, layout=layout, memory=setting.memory), mesh)

        def reductions(last: bool) -> Counter[str]:
            tracer.sent.clear()
            for unit in trainer.model.own_units:
                trainer.zero.finish_unit(unit, last=last)
            trainer.zero.await_grads()
            return tracer.sent.copy()

        with tracer.tracing():
            usual = reductions(last=False)
            reductions(last=True)
            with tracer.reading() as update:
                trainer.zero.clear_grads()
                trainer.optimizer.step(1, self.recipe.optimizer.lr)
            with tracer.reading() as quantising:
                fp8_copies(trainer.model, self.cluster.gpu)
            update.compute += quantising.compute

        each = self.units.sent(layout, setting.policies, trainer.model.stages.units_on(mesh.pp.index))
        messages = setting.hops + np.append(setting.hops[1:], 0)  # gradients go back, and outputs on
        each["pp"] = int(setting.over_chunks(messages)[mesh.pp.index]) * setting.hidden_bytes
        lent, held = setting.over_chunks(setting.parked.lent.sum(0)), setting.parked.held.sum((0, 2))
        each["parking"] = int((lent + held)[mesh.pp.index])
        tracer.sent.update({axis: count * each[axis] + (count - 1) * usual[axis] for axis in AXES})
        return update, tracer.sent
