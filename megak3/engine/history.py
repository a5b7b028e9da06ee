"""A trainer's ties to its run directory: where it starts, what it saves, and how it goes back."""

import json
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from megak3.checkpoint import RunDirectory
from megak3.checkpoint.choice import step_path
from megak3.checkpoint.format import MismatchError, some
from megak3.engine import lora
from megak3.engine.health import Health, weights_rms
from megak3.engine.indexers import indexer_warnings
from megak3.engine.initial import bias_warning, with_initial_weights
from megak3.engine.recipe import Recipe
from megak3.engine.record import changes, describe_launch, settings_of, write_record
from megak3.engine.resuming import Meta, Outset, rate_change, refuse_late_skips, skipping, with_warmup_held
from megak3.engine.trainer import Trainer
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import Weights
from megak3.hf.side_files import Files, run_files
from megak3.hf.weights import LABEL_IN_META, unlabelled
from megak3.model.label import Label, differences, label_from_json, label_to_json

logger = logging.getLogger("megak3")

_DECIDE_THE_MOMENTS = ("optimizer.method ", "lora.optimizer ", "freeze ", "adapt ", "indexer ")


class History:
    """Every rank makes the same calls. Making one fills the trainer, from a checkpoint if there is one."""

    def __init__(self, trainer: Trainer, directory: RunDirectory, outset: Outset, label: Label) -> None:
        self.trainer, self.directory, self.outset, self.label = trainer, directory, outset, label
        self.recipe = recipe = outset.recipe
        """As the user gave it. The trainer's may have a warm-up that is held."""
        fixed = {"model": asdict(recipe.model), "seed": recipe.seed, "dtype": recipe.dtype}
        self.identity = json.loads(json.dumps(fixed | trainer.feed.identity))
        self.record = describe_launch(recipe)
        lora.check_places(outset.weights, trainer.model)
        self._base = lora.meta_of(outset.weights, step_path(directory.path, 0))
        seen = recipe.recovery.skip, outset.from_step, getattr(outset.weights, "fingerprint", None)
        if len(set(directory.peers.from_all(seen))) > 1:
            raise CheckpointError(f"the ranks see different files in {directory.path}; repeat the command")
        self.tokenizer_dir = directory.keep_files(self._side_files)
        self._meta = self._restore(outset.from_step, outset.weights)
        if outset.from_step is not None:
            self.set_aside(outset.from_step)

    def announce(self) -> None:
        """Say what differs from the job that saved the checkpoint, and write run.json."""
        earlier, meta = self.outset.record or {}, self._meta or {}
        changed = list(changes(meta.get("settings", earlier.get("settings", {})), self.record["settings"]))
        for change in changed:
            self.warn(f"Changed: {change}")
        if meta and "settings" not in meta:
            self.warn(f"{self.directory.path} does not record its settings, so changed ones cannot be named")
        if self.trainer.recipe.optimizer != self.recipe.optimizer:
            self.warn(f"The warm-up stays at the {meta['warmup_steps']} step(s) that it took")
        if meta and self.directory.peers.leads:
            self.warn(rate_change(self.trainer.recipe, meta, self.directory.path))
        if self.outset.weights and not meta:
            self.warn(bias_warning(self.recipe, self.trainer.model, self.outset.weights))
        source = self.outset.weights.config if self.outset.weights else None
        for warning in indexer_warnings(self.recipe, self.trainer.model, source, begins=not meta):
            self.warn(warning)
        if self.recipe.memory.offload_for_generation and not hasattr(self.trainer.feed, "borrow"):
            self.warn("memory.offload_for_generation does nothing, since this recipe does not generate")
        if self.recipe.mtp_weight not in (0, Recipe.mtp_weight) and not self.recipe.model.mtp and not meta:
            self.warn("mtp_weight does nothing, since the model has no MTP layer; --model.mtp adds one")
        if self.recipe.model.draft and self.trainer.model.frozen_units and not (source or meta):
            self.warn("With no --init-from, the draft model learns to follow random, frozen weights")
        if skip := self.recipe.recovery.skip:
            self.warn(f"Leaving out batches {' '.join(skip)}")
        launch = {name: self.record[name] for name in ("started", "command", "ranks")}
        self.write(launches=[*earlier.get("launches", []), launch | {"step": self.step, "changed": changed}])

    def write(self, **fields: Any) -> None:
        """Change run.json."""
        self.record |= fields
        self.directory.wait()  # the ranks agree over the group that a save uses
        with self.directory.peers.agreement():
            if self.directory.peers.leads:
                write_record(self.directory.path, self.record)

    def saver(self) -> Callable[..., None]:
        """A function that saves this step, even once the feed has moved on to the next."""
        recipe, optimizer, health = self.recipe, self.trainer.recipe.optimizer, self.health
        meta = {
            "step": self.step,
            "skipped": self.skipped,
            "identity": self.identity,
            LABEL_IN_META: label_to_json(self.label),
            "feed": json.loads(json.dumps(self.trainer.feed.state())),
            "settings": self.record["settings"],
            "init_from": self.outset.source,
            "skip": recipe.recovery.skipped_by(self.step),
            "lr": optimizer.rate(self.step, recipe.steps),
            "warmup_steps": optimizer.warmup_length(recipe.steps),
            "warmup_held": optimizer != recipe.optimizer,
            "health": vars(health) | {"saved": self.step},
            "save_seconds": self.directory.save_seconds,
            **self._base,
        }
        settings: Meta = {"config": recipe.model, "tokenizer_dir": self.tokenizer_dir, "good": health.good}
        step, state, spare = self.step, self.state, self.trainer.spare

        def save(**how: Any) -> None:
            with spare.readable(state) as found:
                self.directory.save(step, found, meta=meta, **settings, **how)

        return save

    def reserve(self) -> None:
        """Make room for the first save."""
        self.directory.reserve(self.state)
        if self.recipe.memory.offload_for_generation:  # the state must not leave while it is being measured
            self.directory.wait()

    def set_aside(self, after: int) -> None:
        """The later checkpoints leave the run. The newest takes along a copy of the metrics."""
        moved = self.directory.set_aside(after)
        if moved and self.directory.peers.leads:
            with suppress(OSError):
                shutil.copy(self.directory.path / "metrics.jsonl", moved[0])
            self.warn(f"Set aside in {moved[0].parent}, for you to delete: {some(x.name for x in moved)}")

    def roll_back(self, skip: str) -> None:
        """Go back to the last good checkpoint, and leave out these batches from now on."""
        good, trainer = self.health.good, self.trainer
        self.set_aside(good)
        self.recipe = replace(skipping(self.recipe, skip), tokenizer_dir=self.tokenizer_dir)
        self.write(settings=settings_of(self.recipe))
        trainer.start_over(self.recipe)
        self._restore(None, None)
        self.reserve()

    def warn(self, message: str | None) -> None:
        if message and self.directory.peers.leads:
            logger.warning("%s", message)

    def _side_files(self) -> Files:
        feed, weights, eos = self.trainer.feed, self.outset.weights, self.recipe.model.eos_token_id
        model = weights.files_dir if weights else self.recipe.tokenizer_dir
        stops, chat = getattr(feed, "stop", ()), getattr(feed, "chat", True)
        return run_files(model, feed.tokenizer_dir, stops, eos, chat=chat)

    def _restore(self, step: int | None, weights: Weights | None) -> Meta | None:
        trainer, directory = self.trainer, self.directory
        if attach := getattr(trainer.feed, "attach", None):
            attach(directory)
        try:
            meta = directory.resume(trainer.state_for, self._refuse_changes, step=step)
        except MismatchError as error:
            other_model = error.kind == "weight" and not self.recipe.lora.rank  # `freeze` removes adapters
            raise error if other_model else self._other_optimizer(error) from None
        if meta:
            self.step, self.skipped = meta["step"], meta["skipped"]
            if weights:
                trainer.read_frozen(weights)
            trainer.zero.load_masters()
            trainer.feed.restore(meta["feed"])
            trainer.recipe = with_warmup_held(self.recipe, meta)
            directory.save_seconds = directory.save_seconds or meta.get("save_seconds")
        else:
            self.step = self.skipped = 0
            trainer.initialize(weights or with_initial_weights(self.recipe)[1])
        self.health = Health(**(meta or {}).get("health", {"good": self.step, "saved": self.step}))
        self.health.rms = weights_rms(trainer.zero, trainer.mesh)
        self.state = trainer.state()
        return meta

    def _refuse_changes(self, meta: Meta) -> None:
        self._tried = meta
        if check := getattr(self.trainer.feed, "check_resume", None):
            check(meta["identity"], meta["feed"])
        changed = [x for x in changes(meta["identity"], self.identity) if ".wide_output " not in x]
        if self.recipe.init_from:  # it follows the longest row
            changed = [x for x in changed if not x.startswith("model.max_positions ")]
        if LABEL_IN_META not in meta:
            self.warn(unlabelled(self.directory.path, self.label))
        elif other := differences(label_from_json(meta[LABEL_IN_META], self.directory.path), self.label):
            changed.append(f"the recipe's block or adapt gives another architecture: {other}")
        if changed and meta.get("init_from") and not self.recipe.init_from:
            changed.insert(0, f"--init-from {meta['init_from'][0]} is left out")
        if changed:
            raise self._refusal("; ".join(changed))
        refuse_late_skips(self.recipe, meta)

    def _other_optimizer(self, error: MismatchError) -> ConfigError:
        before = self._tried.get("settings", {})
        named = [x for x in changes(before, self.record["settings"]) if x.startswith(_DECIDE_THE_MOMENTS)]
        return self._refusal(
            f"{'; '.join(named) or 'optimizer.method, freeze or adapt has changed'}, so the optimizer state "
            f"that was saved is not the one that this run needs ({error})"
        )

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"cannot resume {self.directory.path}: {reason}. Change that back, or start "
            "a new run from its weights with --init-from and another --out"
        )
