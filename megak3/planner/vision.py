"""The vision tower in a plan: its memory on each rank, and how much of its time the bubbles hide."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch

from megak3.engine.backprop import Backprop
from megak3.engine.standin import RandomFeed
from megak3.engine.vision import send_grads_to
from megak3.engine.vision_plan import loads, width
from megak3.kernels.backend import planning_for, wide
from megak3.kernels.weight import format_of
from megak3.layers.image import CELL, Window
from megak3.layers.vision import VisionTower
from megak3.model import Model
from megak3.parallel.pipeline.actions import ACTIONS
from megak3.parallel.pipeline.bubbles import Bubbles
from megak3.parallel.pipeline.schedule import timeline
from megak3.parallel.sharding import MOMENTS, sharding_of
from megak3.planner.images import ImageLoad
from megak3.planner.trace import Reading, Tracer

if TYPE_CHECKING:
    from megak3.planner.setting import Setting
    from megak3.planner.timing import Schedule


@dataclass(frozen=True)
class TowerTime:
    images: int
    """In one replica's step."""
    seconds: float
    """Of the tower's passes, on the average GPU."""
    exposed_seconds: float
    """What they add to the step. That can be more, if there are too few images to go round."""
    hidden: float
    """The fraction of `seconds` that the step does not grow by."""
    reducing_seconds: float
    """Reducing its gradients and gathering its weights over all ranks, which nothing hides."""
    rank_seconds: list[float]
    """Of its passes, on each pipeline rank's busiest GPU."""
    flops: float
    """Of all replicas' images."""


class State(NamedTuple):
    """Bytes of the whole tower."""

    weights: float
    grads: float
    optimizer: float


class Tower:
    """`model` is a skeleton. Passes are traced, and placed by the engine's own plan."""

    def __init__(self, model: Model, images: ImageLoad) -> None:
        self.model, self.tower, self.images = model, cast(VisionTower, model.vision), images
        self._traces: dict[tuple[int, int, int], tuple[Reading, Reading]] = {}
        self._state: State | None = None

    def standing(self, setting: Setting) -> tuple[np.ndarray, float]:
        """Weights, gradients and optimizer state: each pipeline rank's bytes on the GPU, and on the host."""
        (weights, grads, optimizer), memory, ranks = self.state(setting), setting.memory, setting.world_size
        shards = np.array([grads, optimizer]) / ranks
        host = float(shards @ [memory.offload_grads, memory.offload_optimizer])
        if memory.offload_grads or (setting.layout.zero == 2 and ranks > 1):
            # It borrows the two rotating buffers, which are as large as the largest borrower.
            whole = 2 * (grads - setting.by_rank(setting.rotating, np.maximum)).clip(0)
        else:
            whole = np.full(setting.layout.pp, grads - shards[0])
        return weights + whole + shards.sum() - host, host

    def state(self, setting: Setting) -> State:
        if self._state is None:
            rows = []
            for parameter in cast(VisionTower, _bench(setting).model.vision).parameters():
                rule = sharding_of(parameter).rule
                grad = parameter.numel() * wide(parameter.dtype).itemsize * (rule in MOMENTS)
                with planning_for(setting.cluster.gpu.architecture):
                    copies = 2 * parameter.numel() * format_of(parameter).is_scaled(parameter)  # in FP8
                rows.append((parameter.nbytes + copies, grad, grad * (1 + len(MOMENTS.get(rule, ())))))
            self._state = State(*np.sum(rows, axis=0, dtype=float))
        return self._state

    def tokens(self, setting: Setting) -> np.ndarray:
        """Bytes of visual tokens, or of their gradients, that wait on each pipeline rank.

        A rank takes an equal share of the images, or at most one in proportion to its bubble.
        """
        pp, images = setting.layout.pp, self._count(setting)
        shares = np.maximum(1, 2 * np.arange(pp) / max(1, pp - 1)) / pp
        each = self.images.grid.cells * self.tower.project_norm.numel() * self.tower.project_out.itemsize
        split = self._width(setting)
        return np.ceil(images * shares / (setting.mesh.sequence.size // split)) * each / split

    def workspace(self, setting: Setting) -> float:
        """The peak of its largest pass, which runs while a rank holds no other activations."""
        most = math.ceil(self._count(setting) / setting.mesh.sequence.size)
        return max(reading.peak for reading in self._trace(setting, most)) if most else 0.0

    def time(self, setting: Setting, schedule: Schedule) -> TowerTime:
        layout, mesh, cluster, state = setting.layout, setting.mesh, setting.cluster, self.state(setting)
        sent = (state.grads + state.weights) * (1 - 1 / mesh.world.size) * (state.grads > 0)
        reducing = cluster.transfer_seconds(sent, mesh.world.ranks, ring=True)
        if not (count := self._count(setting)):
            return TowerTime(0, 0.0, 0.0, 0.0, reducing, [0.0] * layout.pp, 0.0)

        plan, split, gpus = self.plan(setting), self._width(setting), layout.pp * mesh.sequence.size
        together = min(self._most(setting), math.ceil(count / gpus))
        readings = zip(("encode", "encode_backward"), self._trace(setting, together), strict=True)
        each = {  # seconds for one GPU's share of an image
            kind: max(x.compute + x.waiting, x.launches / cluster.gpu.rates["host_launches"]) / together
            for kind, x in readings
        }
        share = plan.loads[0].cost / split
        jobs = {job: x / (ACTIONS[job.kind].cost * share) * each[job.kind] for job, x in plan.costs.items()}
        seconds = sum(each[job.kind] * split * len(seats) for job, seats in plan.jobs.items()) / gpus
        exposed = plan.delay(schedule.duration, jobs, schedule.latency)
        by_rank = np.bincount([job.stage for job in jobs], list(jobs.values()), layout.pp).tolist()
        flops = self.tower.training_flops(self.images.grid) * count * mesh.dp.size
        return TowerTime(count, seconds, exposed, max(0.0, 1 - exposed / seconds), reducing, by_rank, flops)

    def plan(self, setting: Setting) -> Bubbles:
        layout, members, count = setting.layout, setting.mesh.sequence.size, setting.micro_batches
        batch = RandomFeed(setting.units.recipe, self.model).batch
        batches = self.images.added_to([batch] * count, self.tower.config.patch_size)
        costs = setting.by_stage(np.array(setting.units.flops, float)).tolist()
        text = timeline(layout.pp, costs, count, layout.schedule, layout.overlap)
        images = loads(self.model, batches, members, setting.memory.vision_patches)
        return Bubbles(text, images, members, backward=self.state(setting).grads > 0)

    def _count(self, setting: Setting) -> int:
        data = setting.units.recipe.data
        return self.images.count(data.micro_batch * data.seq_len, setting.micro_batches)

    def _width(self, setting: Setting) -> int:
        return width(self.images.grid, setting.mesh.sequence.size, setting.memory.vision_patches)

    def _most(self, setting: Setting) -> int:
        """Images in one pass."""
        return max(1, setting.memory.vision_patches // self.images.grid.patches)

    def _trace(self, setting: Setting, images: int) -> tuple[Reading, Reading]:
        """Forward, and then forward and backward, for a pass of at most so many images."""
        key = min(images, self._most(setting)), self._width(setting), setting.memory.vision_patches
        if key not in self._traces:
            (images, split, limit), grid, bench = key, self.images.grid, _bench(setting)
            tower, tracer = cast(VisionTower, bench.model.vision), cast(Tracer, bench.model.mesh.meter)
            window = Window(grid, range(math.ceil(grid.cells / split)))

            def run() -> torch.Tensor:
                shape = images * len(window.cells), CELL, 1, 3 * tower.config.patch_size**2
                patches = torch.empty(shape, dtype=torch.uint8, device="meta")
                recompute = window.patches > limit and torch.is_grad_enabled()
                return tower(patches, [window] * images, split=range(split), recompute=recompute)

            send_grads_to(bench.zero, tower)
            with tracer.tracing():
                with tracer.reading() as forward, torch.no_grad():
                    run()
                with tracer.reading() as backward:
                    if self.state(setting).grads:
                        tokens = run()
                        tokens.backward(torch.empty_like(tokens))
            self._traces[key] = forward, backward
        return self._traces[key]


def _bench(setting: Setting) -> Backprop:
    return setting.units.bench(setting.layout.tp, setting.layout.cp, setting.layout.ep)
