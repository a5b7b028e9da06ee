"""One rank's training state, and the step that advances it."""

from collections.abc import Callable

import torch
from torch import Tensor

from megak3.checkpoint import Checkpoint
from megak3.checkpoint.files import DTYPES
from megak3.engine.backprop import Backprop
from megak3.engine.data_guard import check_vocabulary
from megak3.engine.evaluation import evaluate
from megak3.engine.recipe import Recipe
from megak3.engine.spare import SpareMemory
from megak3.hf import Weights
from megak3.optim.optimizer import Optimizer
from megak3.optim.statistics import LayerStatistics
from megak3.parallel import Mesh
from megak3.parallel.init import initialize
from megak3.parallel.sharding import Piece, sharding_of

STATE_KINDS = ("weight", "momentum", "exp_avg", "exp_avg_sq")


class Trainer:
    """Call `initialize` first, or fill `state()` and then call `zero.load_masters`."""

    def __init__(
        self, recipe: Recipe, mesh: Mesh, *, before_allocating: Callable[[], None] | None = None
    ) -> None:
        self.recipe, self.mesh = recipe, mesh
        self.model = recipe.build_model(mesh)
        self.feed = recipe.feed(recipe.in_batches(), self.model)
        self.before_update: Callable[[], None] = lambda: None
        if before_allocating:
            before_allocating()
        self.backprop = Backprop(recipe, self.model)
        self.zero = self.backprop.zero
        if recipe.lora.rank:
            self.zero.leave_frozen_unsaved()
        self.model.await_weights = self.zero.await_all_values
        self.optimizer = Optimizer(
            recipe.optimizer, self.model, self.zero, on_host=recipe.memory.offload_optimizer
        )
        self._lend()

    def initialize(self, weights: Weights | None = None) -> None:
        """Whatever `weights` lack, such as a new MTP layer, starts from the seed."""
        check_vocabulary(self.recipe.model, self.recipe.data, self.feed.tokenizer_dir, weights)
        stored = {name: spec.dtype for name, spec in weights.tensors.items()} if weights else {}
        self.zero.keep_exact(stored)
        pieces = self.zero.pieces("weight")
        initialize([p for p in pieces if p.part.name not in stored], self.recipe.seed, self.mesh.device)
        if weights:
            weights.read_share([p for p in pieces if p.part.name in stored], self.mesh)
        self.zero.load_masters()

    def read_frozen(self, weights: Weights) -> None:
        """For a run whose checkpoints leave those weights out."""
        weights.read_share(self.zero.pieces("weight", self.zero.unsaved), self.mesh)

    def start_over(self, recipe: Recipe) -> None:
        """Become a new trainer, in the same memory, for a recipe that skips other batches."""
        self.zero.await_all_values()
        for shard in (shard for bucket in self.zero.trained for shard in bucket.state.values()):
            shard.zero_()
        self.feed.close()
        self.recipe, self.feed = recipe, recipe.feed(recipe.in_batches(), self.model)
        self._lend()

    def state(self) -> dict[str, list[Piece]]:
        saved = [bucket for bucket in self.zero.buckets if bucket not in self.zero.unsaved]
        return {kind: self.zero.pieces(kind, saved) for kind in STATE_KINDS}

    def state_for(self, checkpoint: Checkpoint) -> dict[str, list[Piece]]:
        """`state`, with room for all the precision that this checkpoint has."""
        if self.zero.unsaved:
            return self.state()
        frozen = [p for bucket in self.zero.buckets if not bucket.trained for p in bucket.starts]
        entries = {x.name: checkpoint.entry("weight", x.name) for p in frozen for x in sharding_of(p).parts}
        self.zero.keep_exact({name: DTYPES[entry.dtype] for name, entry in entries.items() if entry})
        state = self.state()
        # An empty piece claims the optimizer state that is no longer needed, and reads none of it.
        for part in (part for part in self.model.had_moments if part.name in entries):
            corner = (0,) * len(part.shape)
            for kind in (kind for kind in STATE_KINDS[1:] if checkpoint.entry(kind, part.name)):
                state[kind].append(Piece(part, corner, torch.empty(corner)))
        return state

    def step(self, step: int, statistics: LayerStatistics | None = None) -> dict[str, Tensor]:
        """Steps count from 1. The metrics are the same on every rank, and are still on the device."""
        self.zero.clear_grads()
        with self.mesh.meter.doing("getting its batches"):
            batches = self.feed.train(self.recipe.recovery.batch(step))
        metrics = self.backprop(batches, step)
        metrics |= getattr(self.feed, "metrics", dict)()
        self.before_update()
        with self.mesh.meter.span("optimizer", "step"):
            # A run at rate zero must change nothing at all.
            learning = self.recipe.optimizer.lr > 0 and not getattr(self.feed, "idle", False)
            rate = self.recipe.optimizer.rate(step, self.recipe.steps) * learning
            extremes = self.optimizer.step(step, rate, statistics, adjust=learning)
        largest = torch.stack([value.double() for value in extremes.values()])
        self.mesh.pp.counted_as("world").all_reduce(largest, "max").wait()
        return metrics | dict(zip(extremes, largest, strict=True))

    def validate(self) -> dict[str, float]:
        self.zero.await_all_values()
        sets = {"": self.feed.valid()} | getattr(self.feed, "valid_sets", dict)()
        objective, patches = self.recipe.objective, self.recipe.memory.vision_patches
        return {
            f"valid_{term}/{name}".removesuffix("/"): mean
            for name, rounds in sets.items()
            for term, mean in evaluate(self.model, objective, rounds, patches).items()
        }

    def _lend(self) -> None:
        borrow = getattr(self.feed, "borrow", None)
        self.spare = SpareMemory(self.mesh.device, self.recipe.memory, self.zero if borrow else None)
        if borrow:
            borrow(self.spare)
