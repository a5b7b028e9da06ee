"""Replays a micro-batch's forward and backward from CUDA graphs, so that the host does not set the pace."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, replace

import torch
from torch import Tensor

from megak3.engine.hardware import warn_once
from megak3.engine.objective import NextToken
from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError
from megak3.kernels.backend import forced_backend
from megak3.kernels.capture import Capture, OpenPacking
from megak3.layers import Batch
from megak3.layers.base import is_stock
from megak3.model import Model
from megak3.parallel import Mesh

Pass = Callable[[Batch, Tensor], tuple[Tensor, Callable[[], None]]]
"""From a micro-batch and the loss's scales: where the objective's sums are added, and what runs it."""

_REPLAYED = ("tokens", "targets", "packing", "on_losses")  # the fields of a batch that a replay follows


def check_graphs(recipe: Recipe, model: Model, *, gpu: bool | None = None) -> None:
    """A replay skips Python, so all that keeps state or makes choices there is refused.

    `gpu` says whether the run has GPUs, for a model that only stands for the run's.
    """
    mesh, memory = model.mesh, recipe.memory
    obstacles = {
        f"dtype={recipe.dtype}": recipe.dtype != "bfloat16",
        "MEGAK3_KERNELS=reference": forced_backend() == "reference",
        "layout.pp, tp, cp or ep": max(mesh.pp.size, mesh.sequence.size, mesh.ep.size) > 1,
        "layout.zero=2": mesh.layout.zero == 2 and mesh.dp.size > 1,
        "memory.offload or memory.offload_grads": memory.offload or memory.offload_grads,
        "fp8": recipe.fp8,
        "lora": recipe.lora.rank,
        "a vision tower": model.vision,
        "an MTP layer": model.head.mtp,
        "sparse attention, or another layer with loss terms": model.layers_with_terms(),
        "an objective other than NextToken": type(recipe.objective) is not NextToken,
        "a device other than a GPU": not (mesh.device.type == "cuda" if gpu is None else gpu),
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise ConfigError(f"cuda_graphs does not go with {', nor with '.join(found)}; turn cuda_graphs off")
    _check_layers(model)


def without_refused_graphs(recipe: Recipe, world_size: int, *, gpu: bool) -> Recipe:
    """For a command that is printed: plans and profiles run without graphs, and so meet no refusal."""
    if recipe.cuda_graphs:
        try:
            check_graphs(recipe, recipe.build_model(Mesh(recipe.layout, world_size)), gpu=gpu)
        except ConfigError as error:
            warn_once(f"{error}. The printed flags do that where they must")
            return replace(recipe, cuda_graphs=False)
    return recipe


class MicroBatchGraphs:
    """The first step of a shape runs as usual, which compiles its kernels. The second is captured."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._key: Hashable = None
        self._captured: _Captured | None = None

    def takes(self, batches: Sequence[Batch], settings: Hashable) -> bool:
        """Whether to replay this step. Other `settings` than the last step's need another capture."""
        _check_layers(self.model)
        key = batches[0].packing.tokens, self.model.training, settings
        if not all(batch.packing.tokens == key[0] and _is_plain(batch) for batch in batches):
            warn_once(
                "A step runs without CUDA graphs if its micro-batches differ in size or hold more than text"
            )
            self._key, self._captured = None, None
            return False
        if key != self._key:
            self._key, self._captured = key, None
            return False
        return True

    def run(self, batches: Sequence[Batch], scales: Tensor, one_pass: Pass) -> Tensor:
        """The objective's sums. The batches are on the device."""
        self._captured = captured = self._captured or _Captured(batches[0], scales, one_pass)
        captured.scales.copy_(scales)
        captured.sums.zero_()
        for batch in batches:
            captured.replay(batch)
        return captured.sums


class _Captured:
    def __init__(self, like: Batch, scales: Tensor, one_pass: Pass) -> None:
        self.packing, self.scales = OpenPacking(like.packing.tokens, scales.device), torch.empty_like(scales)
        self.batch = Batch(torch.empty_like(like.tokens), torch.empty_like(like.targets), self.packing)
        self.capture, self.losses = Capture(scales.device), list[Tensor]()
        self.sums, run = one_pass(replace(self.batch, on_losses=self.losses.append), self.scales)
        gc.collect()  # autograd nodes left from earlier steps would belong to another stream
        with self.capture.recording():
            run()

    def replay(self, batch: Batch) -> None:
        self.batch.tokens.copy_(batch.tokens)
        self.batch.targets.copy_(batch.targets)
        self.packing.fill(batch.packing)
        self.capture.replay()
        if batch.on_losses:
            batch.on_losses(*self.losses)


def _check_layers(model: Model) -> None:
    layers = (x for unit in model.own_units for x in unit.modules())
    if custom := [x for x in layers if not is_stock(x) or x._backward_hooks or x._backward_pre_hooks]:
        raise ConfigError(
            f"cuda_graphs would skip the Python of {type(custom[0]).__name__}, which is custom, patched or "
            "hooked; turn cuda_graphs off"
        )


def _is_plain(batch: Batch) -> bool:
    others = (getattr(batch, x.name) for x in fields(batch) if x.name not in _REPLAYED)
    return not any(isinstance(x, Tensor) or x for x in others)
