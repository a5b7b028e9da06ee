"""How a LoRA run begins and resumes. Its checkpoints hold only the adapter, so it always reads its base."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megak3.checkpoint import Checkpoint
from megak3.checkpoint.choice import FOLDER
from megak3.data.agreement import warn
from megak3.engine.recipe import Recipe
from megak3.engine.record import read_record
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import Weights
from megak3.hf.adapter import Apart, Merged, base_of, is_packed, settings_in
from megak3.hf.adapter_base import pinned
from megak3.hf.weights import LORA_IN_META
from megak3.model import LoraConfig, Model
from megak3.parallel.sharding import Part


def check_start(recipe: Recipe) -> None:
    """For a run that has no checkpoint yet."""
    if recipe.lora.rank and not recipe.init_from:
        raise ConfigError("--lora.rank adapts a trained model; name one with --init-from")
    if not recipe.lora.rank and replace(recipe.lora, base=None) != LoraConfig():
        warn("lora.rank is 0, so the other lora settings do nothing, and the model itself is trained")


def check_places(weights: Weights | None, model: Model) -> None:
    """A run that goes on from an adapter must take over all of it."""
    if isinstance(weights, Apart):
        weights.check_places(model)


def meta_of(weights: Weights | None, folder: Path) -> dict[str, Any]:
    """What a checkpoint in `folder` says of the base, if the run has one."""
    return weights.meta(folder) if isinstance(weights, Apart) else {}


def begun(recipe: Recipe, source: Weights, parts: list[Part]) -> tuple[Recipe, Apart]:
    """`parts` are the model's, without adapters. A `source` that has an adapter goes on training it."""
    if missing := [part.name for part in parts if part.name not in source.tensors]:
        raise ConfigError(
            f"{source.path} has no {missing[0]}, which LoRA would freeze at its random start; leave that "
            "part of the model out, or train without --lora.rank"
        )
    if not isinstance(source, Merged):
        _warn_of_a_passing_base(source.path)
        return _over(recipe, pinned(source), None)
    stored = source.lora
    shared = tuple(target for target in stored.targets if target in recipe.lora.targets)
    if not shared or _effect(replace(recipe.lora, targets=shared)) != _effect(stored):
        raise ConfigError(
            f"to go on training the adapter in {source.path}, give {_flags(stored)}; for a new adapter on "
            "top of it, start from its merged `megak3 export`"
        )
    return _over(recipe, source.base, source)


def resumed(recipe: Recipe, checkpoint: Checkpoint, began: list[str]) -> tuple[Recipe, Apart]:
    """`began` is the run's first `init_from`. Another one must be the same base in a new place."""
    stored = settings_in(checkpoint) if LORA_IN_META in checkpoint.meta else LoraConfig()
    if _effect(stored) != _effect(recipe.lora):
        raise ConfigError(
            f"cannot resume {checkpoint.path.parents[1]}: it was trained with {_flags(stored)}, not "
            f"{_flags(recipe.lora)}. Change that back, or name another --out"
        )
    source = [Path(recipe.init_from)] if recipe.init_from else []
    same = all(str(x.resolve()) in began or (str(x) in began and not x.exists()) for x in source)
    base = base_of(checkpoint, recipe.lora.base or (None if same else source[0]), source)
    recipe, weights = _over(replace(recipe, model=checkpoint.config.as_wide_as(recipe.model)), base, None)
    weights.files_dir = checkpoint.tokenizer_dir
    return recipe, weights


def _warn_of_a_passing_base(base: Path) -> None:
    with suppress(CheckpointError):
        record = read_record(run := base.parent.parent) if base.parent.name == FOLDER else None
        if record and record.get("ended") != "finished":
            warn(
                f"{run} is not finished. If it goes on, it will delete {base}, and the adapter is of no use "
                "without that base. Keep a copy of that folder; --base DIR names it later"
            )


def _over(recipe: Recipe, base: Weights, start: Merged | None) -> tuple[Recipe, Apart]:
    if recipe.qat:
        warn("qat is left off: under LoRA the experts are frozen, and their adapters are not rounded")
    lora = replace(recipe.lora, packed=is_packed(base))
    return replace(recipe, lora=lora, base_dir=base.path), Apart(base, lora, start)


def _effect(lora: LoraConfig) -> object:
    """Equal for settings that give the same adapters."""
    ranks = {target: lora.rank_of(target) for target in lora.targets}
    return lora.rank and (ranks, lora.alpha, lora.share_latent and "experts" in ranks)


def _flags(lora: LoraConfig) -> str:
    if not lora.rank:
        return "--lora.rank 0"
    flags = f"--lora.rank {lora.rank} --lora.alpha {lora.alpha:g} --lora.targets {' '.join(lora.targets)}"
    if "experts" in lora.targets:
        flags += f" --lora.expert-rank {lora.rank_of('experts')}"
        flags += f" --lora.{'' if lora.share_latent else 'no-'}share-latent"
    return flags
