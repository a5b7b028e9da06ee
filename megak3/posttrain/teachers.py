"""Stored models that score the policy's tokens: teachers, and the reference."""

import logging
import zlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megak3.data.agreement import common_tokenizer
from megak3.engine.capacity import check_training_fits
from megak3.engine.forward import forward_pass
from megak3.engine.load import fill_share
from megak3.engine.recipe import Recipe
from megak3.engine.scorers import is_own_base, open_scorer
from megak3.engine.spare import SpareMemory
from megak3.engine.streaming import StreamedModel
from megak3.errors import ConfigError
from megak3.hf import Weights, open_weights
from megak3.hf.adapter import Merged
from megak3.hf.adapter_base import fingerprint
from megak3.layers import Batch
from megak3.model import Model
from megak3.model.lora import base_alone
from megak3.parallel.collectives import all_gather


class Teachers:
    """A LoRA run's own base needs no copy. All ranks make the same calls."""

    def __init__(
        self, paths: Iterable[str | Path], recipe: Recipe, student: Model, tokenizer_dir: Path | None
    ) -> None:
        self.student, self.patches = student, recipe.memory.vision_patches
        self.spare = SpareMemory(student.mesh.device, recipe.memory)  # until a trainer lends its own
        self.models: dict[str | Path, Model] = {}
        self.marks: dict[str | Path, str] = {}
        """Each tells its model from another that comes to lie at the same path."""
        self._bases, sources = set[str | Path](), {}
        for path in dict.fromkeys(paths):
            weights = open_weights(path)
            common_tokenizer([tokenizer_dir, weights.tokenizer_dir], any_tokenizer=recipe.data.any_tokenizer)
            if weights.path != Path(path) and student.mesh.rank == 0:  # a run's newest step may change
                logging.getLogger("megak3").info("%s scores with %s", path, weights.path)
            self.marks[path] = _mark(weights, Path(path))
            if is_own_base(weights, recipe):
                self._bases.add(path)
            else:
                self.models[path], sources[path] = open_scorer(weights, recipe, student.mesh)
        offloaded = self.models if recipe.memory.offload_teachers else {}
        self.streamed = {path: StreamedModel(model) for path, model in offloaded.items()}
        if self.streamed:
            on_host = sum(x.host_bytes for x in self.streamed.values())
            check_training_fits(recipe, student.mesh, teachers=on_host)
        for path, model in self.models.items():
            if path in self.streamed:
                self.streamed[path].read(sources[path])
            else:
                fill_share(model, sources[path])
            model.head.known = student.head.known  # so that its log-probabilities are the sampler's

    def log_probs(self, path: str | Path, batches: Sequence[Batch]) -> list[Tensor]:
        """Of each batch's targets, on the host. They are zeros on the ranks that do not hold the head."""
        model = self.student if path in self._bases else self.models[path]
        if not model.vision and any(batch.images for batch in batches):
            raise ConfigError(f"{path} has no vision tower, so it cannot score episodes with images")
        at_head = partial(_log_probs, model)
        if streamed := self.streamed.get(path):
            with self.spare.buffers(2, streamed.unit_bytes) as buffers:
                found = streamed.forward(batches, at_head, buffers, self.patches)
        else:
            with base_alone(model) if model is self.student else nullcontext():
                found = forward_pass(model, batches, at_head, vision_patches=self.patches)
        return [x.cpu().double() for x in found or [torch.zeros(batch.packing.tokens) for batch in batches]]

    def close(self) -> None:
        for streamed in self.streamed.values():
            streamed.close()
        self.models, self.streamed = {}, {}


def _mark(weights: Weights, path: Path) -> str:
    parts = [weights.base, weights.factors] if isinstance(weights, Merged) else [weights]
    alpha = weights.lora.alpha if isinstance(weights, Merged) else None
    values = f"{zlib.crc32(repr([*map(fingerprint, parts), weights.config, alpha]).encode()):08x}"
    return values if weights.path == path else f"{weights.path.name} ({values})"


def _log_probs(model: Model, sources: list[Tensor], batch: Batch) -> Tensor:
    own = model.head.log_probs(model.head(sources, batch), batch.targets)
    return all_gather(own, model.mesh.sequence)
