"""Stored models that score the policy's tokens: teachers, and the reference."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megak3.data.agreement import common_tokenizer
from megak3.engine.forward import forward_pass
from megak3.engine.load import load_share
from megak3.engine.recipe import Recipe
from megak3.engine.spare import SpareMemory
from megak3.errors import ConfigError
from megak3.hf import open_weights
from megak3.layers import Batch
from megak3.model import Architecture, Model, k3_block
from megak3.parallel.collectives import all_gather


class Teachers:
    """All ranks make the same calls."""

    def __init__(
        self, paths: Iterable[str | Path], recipe: Recipe, student: Model, tokenizer_dir: Path | None
    ) -> None:
        self.recipe, self.student, self.tokenizer_dir = recipe, student, tokenizer_dir
        self.spare = SpareMemory(student.mesh.device, recipe.memory)  # until a trainer lends its own
        self.models = {path: self._open(path) for path in dict.fromkeys(paths)}

    def log_probs(self, path: str | Path, batches: Sequence[Batch]) -> list[Tensor]:
        """Of each batch's targets, on the host. They are zeros on the ranks that do not hold the head."""
        model = self.models[path]

        def at_head(sources: list[Tensor], batch: Batch) -> Tensor:
            own = model.head.log_probs(model.head(sources, batch), batch.targets)
            return all_gather(own, model.mesh.sequence)

        found = forward_pass(model, batches, at_head, vision_patches=self.recipe.memory.vision_patches)
        return [x.cpu().double() for x in found or [torch.zeros(batch.packing.tokens) for batch in batches]]

    def close(self) -> None:
        self.models.clear()

    def _open(self, path: str | Path) -> Model:
        weights, vocabulary = open_weights(path), self.student.config.vocab_size
        common_tokenizer([self.tokenizer_dir, weights.tokenizer_dir])
        if weights.config.vocab_size != vocabulary:
            raise ConfigError(f"the teacher {path} has {weights.config.vocab_size} tokens, not {vocabulary}")
        weights.drop_mtp()
        # A stock teacher stays stock. Any other gets the student's block, and if need be its `adapt`.
        block = k3_block if weights.label == {} else self.recipe.block
        adapted = weights.label and weights.label != Architecture(weights.config, block).describe()[0]
        adapt = self.recipe.adapt if adapted else None
        model = load_share(weights, self.student.mesh, getattr(torch, self.recipe.dtype), block, adapt)
        model.head.known = self.student.head.known  # so that its log-probabilities are the sampler's
        return model
