"""One rank's training state, and the step that advances it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from megak3.engine.evaluation import evaluate
from megak3.engine.recipe import Recipe
from megak3.engine.worker import TrainingWorker
from megak3.errors import ConfigError
from megak3.hf import Weights
from megak3.kernels.backend import upload
from megak3.kernels.fp8 import enable_fp8
from megak3.layers import Batch
from megak3.model import Model
from megak3.optim.optimizer import Optimizer
from megak3.parallel import Mesh
from megak3.parallel.host import SideStream
from megak3.parallel.init import initialize
from megak3.parallel.pipeline.executor import Executor
from megak3.parallel.pipeline.schedule import build_schedule
from megak3.parallel.sharding import Piece, materialize, sharding_of
from megak3.parallel.zero import Zero

STATE_KINDS = ("weight", "momentum", "exp_avg", "exp_avg_sq")
FP8_LEAST_WIDTH = 512  # thinner matmuls are bound by memory, and gain nothing


class Trainer:
    """Weights are undefined until `initialize`, or until `state()` is filled and `zero.load_masters` run."""

    def __init__(self, recipe: Recipe, mesh: Mesh) -> None:
        self.recipe, self.mesh, memory = recipe, mesh, recipe.memory
        self.model = recipe.build_model(mesh)
        _check_policies(recipe, self.model)
        self.feed = recipe.feed(recipe, self.model)
        materialize(self.model, mesh.device)
        self.zero = Zero(
            list(self.model.own_units),
            shard_grads=mesh.layout.zero == 2,
            offload_grads=memory.offload_grads,
            offload_state=memory.offload_optimizer,
        )
        self.optimizer = Optimizer(recipe.optimizer, self.model, self.zero)
        if recipe.fp8:
            for parameter in self.model.parameters():
                if sharding_of(parameter).rule == "muon" and min(parameter.shape[-2:]) >= FP8_LEAST_WIDTH:
                    enable_fp8(parameter)
        self._side = SideStream(mesh.device)
        self._schedule = functools.cache(
            lambda count: build_schedule(mesh.pp.size, self.model.stages.costs, count, mesh.layout.schedule)
        )

    def initialize(self, weights: Weights | None = None) -> None:
        if weights:
            weights.read_into(self.zero.pieces("weight"))
        else:
            initialize(self.zero.pieces("weight"), self.recipe.seed)
        self.zero.load_masters()

    def state(self) -> dict[str, list[Piece]]:
        return {kind: self.zero.pieces(kind) for kind in STATE_KINDS}

    def step(self, step: int) -> dict[str, Tensor]:
        """Train on step `step`'s data. The metrics are the same on every rank, and are still on the device."""
        metrics = self.forward_backward(self.feed.train(step))
        with self.mesh.meter.span("optimizer", "step"):
            extremes = self.optimizer.step(step, self.recipe.optimizer.rate(step, self.recipe.steps))
        largest = torch.stack([value.double() for value in extremes.values()])
        self.mesh.pp.counted_as("world").all_reduce(largest, "max").wait()
        return metrics | dict(zip(extremes, largest, strict=True))

    def forward_backward(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Replace the gradients with those of this replica's `batches` and of all the others'."""
        mesh, model, objective = self.mesh, self.model, self.recipe.objective
        counts = [
            [batch.packing.tokens, model.size.training_flops(batch.packing.lengths), *objective.counts(batch)]
            for batch in batches
        ]
        totals = upload(torch.tensor(counts, dtype=torch.float64).sum(0), mesh.device)
        mesh.dp.counted_as("world").all_reduce(totals).wait()
        divisors = totals[2:].clamp_min(1)
        scales = (
            upload(torch.tensor(list(objective.terms.values()), dtype=torch.float64), mesh.device) / divisors
        )

        self.zero.clear_grads()
        actions = self._schedule(len(batches))[mesh.pp.index]
        batches = [batch.to(mesh.device) for batch in batches]
        worker = TrainingWorker(
            model, objective, batches, scales, actions, self.zero, self.recipe.memory, self._side
        )
        Executor(model.stages, mesh.pp, worker, training=True).run(actions)
        self.zero.await_grads()
        mesh.world.all_reduce(worker.sums).wait()
        return dict(
            zip(objective.terms, worker.sums / divisors, strict=True), tokens=totals[0], flops=totals[1]
        )

    def validate(self) -> dict[str, float]:
        for unit in self.model.own_units:
            self.zero.await_values(unit)
        means = evaluate(self.model, self.recipe.objective, self.feed.valid())
        return {f"valid_{name}": mean for name, mean in means.items()}


def _check_policies(recipe: Recipe, model: Model) -> None:
    kinds = sorted({unit.kind for unit in model.units[1:-1]} | {"kda", "mla", "moe", "mlp"})
    for name in ("recompute", "fp8", "offload"):
        if unknown := set(getattr(recipe.memory, name)) - {"all", *kinds}:
            raise ConfigError(f"memory.{name} names {unknown.pop()!r}; choose from all, {', '.join(kinds)}")
