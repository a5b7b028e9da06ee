"""What a run takes over from the jobs before it, and what it says about settings that have changed."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from megak3.checkpoint.choice import FOLDER, candidates, first_whole
from megak3.data.agreement import warn
from megak3.engine import lora
from megak3.engine.indexers import check_indexer
from megak3.engine.initial import with_initial_weights
from megak3.engine.recipe import Recipe
from megak3.engine.record import OF_OBJECTIVE, Record, read_record, settings_of
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import Weights
from megak3.hf.weights import LORA_IN_META
from megak3.paths import require_local

Meta = dict[str, Any]

# The settings that decide what a run learns from a given checkpoint on.
_COURSE = (
    "optimizer",
    "recovery",
    "curriculum",
    "steps",
    "mtp_weight",
    "indexer",
    "indexer_weight",
    "fp8",
    "fp8_scaling",
    "qat",
    "freeze",
)


class Outset(NamedTuple):
    recipe: Recipe
    """With the model of the run or of its source, and with the recorded skips."""
    weights: Weights | None
    """Those of `init_from`, unless the run has a checkpoint of its own. A LoRA run always has its base."""
    source: list[str]
    """The `init_from` that the run began with, as given and as resolved."""
    from_step: int | None
    """The step to go back to, unless an earlier job of the same command did that."""
    record: Record | None


def outset(recipe: Recipe, out: Path) -> Outset:
    """Reads the run directory and changes nothing, so it needs neither the lock nor the other ranks."""
    require_local(out, "--out")
    record, from_step = read_record(out), recipe.recovery.from_step
    if record:
        recipe = skipping(recipe, *record["settings"]["recovery"]["skip"])
        now = settings_of(recipe)
        before = {"indexer": "train", "indexer_weight": Recipe.indexer_weight} | record["settings"]
        course = [*_COURSE, *(name for name in before if name.startswith(OF_OBJECTIVE))]
        widened = recipe.model.mla.wide_output and not before["model"]["mla"]["wide_output"]
        if from_step is not None and not widened and all(before.get(x) == now.get(x) for x in course):
            warn(f"These settings already went back to step {from_step}; the run does not go back again")
            from_step = None
    source = [str(recipe.init_from), str(Path(recipe.init_from).resolve())] if recipe.init_from else []
    if not (paths := candidates(out, from_step)):
        if record and recipe.recovery.from_step != 0:
            _refuse_lost_checkpoints(out, record)
        lora.check_start(recipe)
        if recipe.model.indexer.mtp and not (recipe.model.mtp or source):
            raise ConfigError("model.indexer.mtp does nothing without an MTP layer; add --model.mtp")
        return Outset(*with_initial_weights(recipe), source, from_step, record)

    checkpoint = first_whole(out, paths, verify=False, quiet=True)
    recipe = replace(
        skipping(recipe, *checkpoint.meta.get("skip", ())), tokenizer_dir=checkpoint.tokenizer_dir
    )
    began = checkpoint.meta.get("init_from", source)
    check_indexer(recipe, checkpoint.config, out, resumes=True)
    if recipe.lora.rank or LORA_IN_META in checkpoint.meta:
        return Outset(*lora.resumed(recipe, checkpoint, began), began, from_step, record)
    if source and not set(source) & set(began):
        began = f"--init-from {began[0]}" if began else "no --init-from"
        raise ConfigError(
            f"{out} began with {began} and is at step {checkpoint.step}, so --init-from {source[0]} would "
            f"not be read. To start from those weights, name another --out. To resume, give {began}"
            + (", which need not exist any more" if checkpoint.meta["init_from"] else "")
        )
    if source and source[1] not in began and Path(source[1]).exists():  # a link, or another working folder
        warn(f"{out} began with {began[1]}; --init-from {source[0]} is now {source[1]}, which is not read")
    if checkpoint.config.mtp_normed:  # its recipe is older than that setting
        recipe = replace(recipe, model=replace(recipe.model, mtp_normed=True))
    if source:
        longest = max(checkpoint.config.max_positions, recipe.longest_row)  # a Stage may have been added
        model = replace(checkpoint.config.with_extras_of(recipe.model), max_positions=longest)
        recipe = replace(recipe, model=model)
        if "init_from" not in checkpoint.meta:
            warn(f"{out} resumes from its own step {checkpoint.step}; --init-from {source[0]} is not read")
    elif began and recipe.model != checkpoint.config:  # now, or the recipe's own model would be sized first
        raise ConfigError(
            f"cannot resume {out}: --init-from {began[0]} is left out, so the model is another. "
            "Give that flag again; the source need not exist any more"
        )
    return Outset(recipe, None, began, from_step, record)


def _refuse_lost_checkpoints(out: Path, record: Record) -> None:
    """After a purge or half a copy, the run would start again and drop its metrics."""
    ended, resumed = record.get("ended"), any(launch["step"] for launch in record["launches"][-1:])
    went_back = record["settings"]["recovery"].get("rollbacks")  # a signal may end a run that is back at 0
    saved = resumed or ended in ("finished", "stop_at") or (ended and not went_back)
    if saved and not any((out / FOLDER).glob("set-aside-*")):
        raise CheckpointError(
            f"{out} has saved before, as its run.json shows, but {out / FOLDER} has no checkpoint. Restore "
            "one, or name another --out. To start again and drop the metrics, add --recovery.from-step 0"
        )


def skipping(recipe: Recipe, *ranges: str) -> Recipe:
    return replace(recipe, recovery=replace(recipe.recovery, skip=(*recipe.recovery.skip, *ranges)))


def refuse_late_skips(recipe: Recipe, meta: Meta) -> None:
    if recipe.recovery.skipped_by(meta["step"]) != meta.get("skip", []):
        raise ConfigError(
            f"recovery.skip={' '.join(recipe.recovery.skip)} names batches that the checkpoint of step "
            f"{meta['step']} was trained on; go back before them with --recovery.from-step"
        )


def with_warmup_held(recipe: Recipe, meta: Meta) -> Recipe:
    """The warm-up is a fraction of the steps, but more steps must not reopen one that has ended."""
    if "settings" not in meta:
        return recipe
    optimizer, before, length = recipe.optimizer, meta["settings"]["optimizer"], meta["warmup_steps"]
    if optimizer.warmup_steps is not None or optimizer.warmup != before["warmup"]:
        return recipe
    if meta["warmup_held"] or length <= meta["step"] < optimizer.warmup_length(recipe.steps):
        return replace(recipe, optimizer=replace(optimizer, warmup_steps=length))
    return recipe


def rate_change(recipe: Recipe, meta: Meta, out: Path) -> str | None:
    """A sentence, if the schedule is not the one that led to the checkpoint."""
    step, optimizer = meta["step"], recipe.optimizer
    if step >= recipe.steps:  # the schedule has no next step
        return None
    before = meta["lr"] if "lr" in meta else _logged_rate(out, step)
    if before is None or math.isclose(before, optimizer.rate(step, recipe.steps)):
        return None
    warming = ", in the warm-up" if step < optimizer.warmup_length(recipe.steps) else ""
    return (
        f"The learning rate was {before:.3g} in step {step}; with this optimizer.lr, schedule and steps "
        f"it is {optimizer.rate(step + 1, recipe.steps):.3g} in step {step + 1}{warming}"
    )


def _logged_rate(out: Path, step: int) -> float | None:
    """The first release kept the rate only there."""
    with suppress(OSError), (out / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                if (metrics := json.loads(line))["step"] == step:
                    return metrics["lr"]
    return None
