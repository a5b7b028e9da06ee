"""One rank's share of a model, and the forward and backward passes that give its gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from megak3.engine.graphs import MicroBatchGraphs, check_graphs
from megak3.engine.hardware import warn_once
from megak3.engine.objective import Objective
from megak3.engine.offload import HostLink
from megak3.engine.recipe import Recipe
from megak3.engine.survey import Surveyor
from megak3.engine.vision import VisionStep
from megak3.engine.worker import TrainingWorker
from megak3.errors import ConfigError
from megak3.kernels.backend import upload
from megak3.kernels.fp8 import NARROWEST, enable_fp8
from megak3.layers import Batch
from megak3.model import Model
from megak3.model.indexers import sparse_layers
from megak3.model.parameters import unsaved_buffers
from megak3.parallel.pipeline.actions import flat
from megak3.parallel.pipeline.executor import Executor
from megak3.parallel.pipeline.schedule import timeline
from megak3.parallel.sharding import materialize, set_rule, sharding_of
from megak3.parallel.zero import Zero


class Backprop:
    """Takes `model` from the meta device. Its weights start as zeros."""

    def __init__(self, recipe: Recipe, model: Model) -> None:
        self.model, self.objective, self.memory, mesh = model, recipe.objective, recipe.memory, model.mesh
        self._seed = recipe.seed
        layers = model.layers_with_terms(mtp=_runs_mtp(model, self.objective))
        self._term_layers = [(layer, layer.loss_terms()) for layer in layers]
        self.layer_terms = _joined(self.objective.terms, [terms for _, terms in self._term_layers])
        self.memory.check(model, mesh.pp.size)
        if recipe.cuda_graphs:
            check_graphs(recipe, model)
        self.graphs = MicroBatchGraphs(model) if recipe.cuda_graphs else None
        if mesh.rank == 0 and (buffers := unsaved_buffers(model.named_units())):
            warn_once(
                f"{buffers[0]} is a buffer: each rank has its own, and it is not stored, so it is zero again "
                'after a resume, and in eval and generate. To store it, use scope.vector with rule="buffer", '
                "and keep it equal on all ranks. If it only holds statistics, give it persistent=False"
            )
        if mesh.rank == 0 and model.config.indexer and not sparse_layers(model):
            warn_once("model.indexer is set, but the recipe's block builds no SparseMLA, which would use it")
        materialize(model, mesh.device)
        for matrix in [p for p in model.parameters() if sharding_of(p).rule == "muon"]:
            if recipe.fp8 and min(matrix.shape[-2:]) >= NARROWEST:
                enable_fp8(matrix, recipe.fp8_scaling)
            set_rule(matrix, recipe.optimizer.method)
        layout, shard_grads = mesh.layout, mesh.layout.zero == 2
        self.zero = Zero(
            list(model.own_units), shard_grads=shard_grads, offload_grads=self.memory.offload_grads
        )
        self.link = HostLink(mesh.device, mesh.meter)
        self._timeline = functools.cache(
            lambda count: timeline(layout.pp, model.stages.costs, count, layout.schedule, layout.overlap)
        )
        self.surveyor = None
        if self.memory.offload_to_stages and layout.pp > 1:
            self.surveyor = Surveyor(model, self.zero, self.memory, self._timeline, self.layer_terms)
        elif self.memory.offload_to_stages and mesh.rank == 0:
            warn_once("memory.offload_to_stages parks nothing without a pipeline; set layout.pp")

    def __call__(self, batches: Sequence[Batch], step: int = 0) -> dict[str, Tensor]:
        """Add the gradients of one step, given this replica's micro-batches on the host.

        `step` seeds the random numbers of custom layers.
        Returns the objective's terms and the step's tokens and FLOPs, over all replicas.
        """
        model, mesh, objective = self.model, self.model.mesh, self.objective

        def on_device(numbers: object) -> Tensor:
            return upload(torch.tensor(numbers, dtype=torch.float64), mesh.device)

        for batch in batches:
            model.check_routes(batch)
        counts = [
            [sum(batch.packing.real_lengths), model.training_flops(batch), *self._counts(batch)]
            for batch in batches
        ]
        totals = on_device(counts).sum(0)
        mesh.dp.counted_as("world").all_reduce(totals).wait()
        divisors = totals[2:].clamp_min(1)
        weights = {**objective.terms, **self.layer_terms}
        scales = on_device(list(weights.values())) / divisors

        if self.graphs and self.graphs.takes(batches, self.memory):
            sums = self._replay(self.graphs, batches, scales)
        else:
            sums = self._run(batches, scales, (self._seed, step))
        self.zero.await_grads()
        mesh.world.all_reduce(sums).wait()
        absent = (totals[2:] == 0) & (scales == 0)  # a mean of nothing is not logged as 0
        terms = dict(zip(weights, (sums / divisors).masked_fill(absent, -torch.inf), strict=True))
        return terms | {"tokens": totals[0], "flops": totals[1]}

    def _counts(self, batch: Batch) -> list[float]:
        """The denominators of the objective's terms, and then of the layers'."""
        totals = dict.fromkeys(self.layer_terms, 0.0)
        for layer, terms in self._term_layers:
            counts = layer.loss_counts(batch.packing)
            for name in terms:
                if name not in counts:
                    raise ConfigError(f"{type(layer).__name__}.loss_counts() lacks its loss term {name!r}")
                totals[name] += counts[name]
        return [*self.objective.counts(batch), *totals.values()]

    def _run(self, batches: Sequence[Batch], scales: Tensor, key: tuple[int, ...]) -> Tensor:
        """The objective's numerators on this rank."""
        model, mesh, objective = self.model, self.model.mesh, self.objective
        text, lanes = self.surveyor.plan(batches) if self.surveyor else (self._timeline(len(batches)), {})
        limit = self.memory.vision_patches
        vision = VisionStep(model, batches, text, limit, self.zero) if model.vision else None
        actions = vision.actions if vision else text.actions(mesh.pp.index)
        batches = vision.batches if vision else [batch.to(mesh.device) for batch in batches]
        worker = TrainingWorker(
            model,
            objective,
            batches,
            scales,
            flat(actions),
            self.zero,
            self.memory,
            self.link,
            lanes,
            key,
            self.layer_terms,
        )
        Executor(model.stages, mesh.pp, worker, vision).run(actions)
        worker.terms.check()
        if vision:
            vision.finish()
        return worker.sums

    def _replay(self, graphs: MicroBatchGraphs, batches: Sequence[Batch], scales: Tensor) -> Tensor:
        """The same from graphs, which hold no communication: that comes before and after them."""
        model, mesh, zero = self.model, self.model.mesh, self.zero

        def one_pass(batch: Batch, scales: Tensor) -> tuple[Tensor, Callable[[], None]]:
            actions, batches = self._timeline(1).actions(0), [batch] * 2  # so that it is not a step's last
            worker = TrainingWorker(
                model, self.objective, batches, scales, flat(actions), zero, self.memory, self.link
            )
            return worker.sums, lambda: Executor(model.stages, mesh.pp, worker).run(actions)

        zero.await_all_values()
        with mesh.meter.doing("replaying graphs"):
            sums = graphs.run([batch.to(mesh.device) for batch in batches], scales, one_pass)
        for unit in reversed(model.own_units):
            zero.finish_unit(unit, last=True)
        return sums


def _runs_mtp(model: Model, objective: Objective) -> bool:
    """DPO and RL freeze that layer and pass it by, so it must not count in a mean over layers."""
    mtp = model.head.mtp
    return "mtp_loss" in objective.terms or bool(mtp and any(x.requires_grad for x in mtp.parameters()))


def _joined(objective: Mapping[str, float], by_layer: Sequence[Mapping[str, float]]) -> dict[str, float]:
    joined: dict[str, float] = {}
    for name, weight in (term for terms in by_layer for term in terms.items()):
        if name in objective or joined.setdefault(name, weight) != weight:
            raise ConfigError(
                f"a layer's loss term {name!r} is also the objective's, or has another weight in another "
                "layer; give it a name of its own"
            )
    return joined
