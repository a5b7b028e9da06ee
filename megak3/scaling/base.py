"""What a sweep takes from its base recipe: the settings that all runs share, and the data."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megak3.data.chat_rows import content_key
from megak3.data.corpus import Corpus, CorpusWriter
from megak3.data.mixing import (
    open_corpora,
    ordered_rows,
    training_corpora,
    validation_corpora,
    warn_of_validating_on_training,
)
from megak3.engine.feed import TextFeed
from megak3.engine.objective import NextToken
from megak3.engine.recipe import Recipe
from megak3.engine.record import changes, settings_of
from megak3.errors import ConfigError
from megak3.recipes import BUILT_IN, load_recipe
from megak3.scaling.ladder import WIDTHS, shaped
from megak3.scaling.record import Record, Settings, write
from megak3.scaling.space import Space

# These change how a run is carried out, and its loss only by rounding. Corpora are known by content instead.
_HARMLESS = (
    *("layout.", "memory.", "checkpoint.", "log.", "cuda_graphs", "device", "eval.every"),
    *("data.micro_batch", "data.train", "data.valid", "data.any_tokenizer", "data.allow_changed"),
)
_SEARCH_STARTS = ("optimizer.lr", "optimizer.final_lr", "data.global_batch", "seed")
_SET_BY_THE_SWEEP = {
    "steps": "--tokens-per-parameter",
    "optimizer.schedule": "--schedules",
    "eval.every": "--valid-tokens",
    "eval.batches": "--valid-tokens",
    "data.valid_sets": "--data.valid",
}


def flat(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    found: Settings = {}
    for name, value in settings.items():
        found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return found


def material(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if not name.startswith(_HARMLESS)}


def describe(name: str, base: Recipe, space: Space, out: Path, valid_tokens: int) -> Record:
    """A new sweep's record. `base` is the recipe `name` with the flags. Nothing is written."""
    _refuse_unsuitable(base)
    written, given = flat(settings_of(load_recipe(name))), flat(settings_of(base))
    flags = {key: value for key, value in given.items() if written.get(key) != value}
    shapes = {x: flat(settings_of(replace(base, model=shaped(base.model, x)))) for x in WIDTHS}
    sizes = [key for key in given if any(shape[key] != given[key] for shape in shapes.values())]
    own = _SET_BY_THE_SWEEP | dict.fromkeys(sizes, "--widths")
    for key in flags.keys() & own.keys():
        raise ConfigError(f"a sweep sets --{key.replace('_', '-')} itself; use {own[key]}")

    source = _validation_source(base, warn=True)  # the runs see only a sample of it
    rows = ordered_rows(source, base.data.seq_len, base.model.vocab_size).rows
    sampled = _is_sampled(source, valid_tokens)
    flags |= {"data.valid": os.path.abspath(out / "valid/sample" if sampled else source.prefix)}
    flags |= {"data.train": given["data.train"]}  # an edit of the base recipe must not swap it unseen
    flags |= {"data.valid_sets": []} if base.data.valid_sets else {}
    identity = {key: x for key, x in material(given).items() if key not in (*own, *_SEARCH_STARTS)}
    identity |= corpora_of(base) | {"min_lr": space.min_lr, "valid_tokens": valid_tokens}
    if name not in BUILT_IN:
        name = os.path.abspath(name)
        if not base.architecture.is_stock:  # its layers go by their names alone
            text = Path(name.rpartition(".py")[0] + ".py").read_bytes()
            identity["the recipe's file"] = hashlib.sha256(text).hexdigest()[:12]
    models = {width: {key: shape[key] for key in sizes} for width, shape in shapes.items()}
    rows = -(-valid_tokens // base.data.seq_len) if sampled else rows
    if base.data.packing and not source.is_chat:
        rows *= 2  # padding takes more rows, but best fit leaves at most one half empty
    return Record(name, flags, models, base.data.micro_batch, rows, identity, space)


def corpora_of(base: Recipe) -> Settings:
    def content(prefix: str) -> str:
        corpus = Corpus(prefix)
        return f"{len(corpus):,} tokens with checksum {content_key(corpus):08x}"

    mix = [
        content(x) + (f" at weight {share}" if share else "") for _, x, share in training_corpora(base.data)
    ]
    return {"data.train": mix, "data.valid": content(validation_corpora(base.data)[""])}


def refuse_changes(out: Path, before: Settings, now: Settings) -> None:
    if changed := list(changes(before, now)):
        raise ConfigError(
            f"the runs in {out} cannot be compared with new ones: {'; '.join(changed)}. "
            "Change that back, or name another --out"
        )


def pin_corpora(out: Path, identity: Settings) -> None:
    """Runs and the validation sample outlast a deleted sweep.json, and do not say what they were made of."""
    path = out / "corpora.json"
    now = {"version": 1} | {name: identity[name] for name in ("data.train", "data.valid", "valid_tokens")}
    with suppress(FileNotFoundError, json.JSONDecodeError):
        refuse_changes(out, json.loads(path.read_bytes()), now)
    write(path, json.dumps(now))


def repeats(base: Recipe, tokens: int) -> Iterator[tuple[str, float]]:
    """The corpora that a run of so many tokens reads more than once, with their epochs."""
    corpora = [(prefix, len(Corpus(prefix)), weight) for _, prefix, weight in training_corpora(base.data)]
    total = sum(weight or size for _, size, weight in corpora)
    for prefix, size, weight in corpora:
        if (epochs := tokens * (weight or size) / total / size) > 1:
            yield prefix, epochs


def sample_validation(base: Recipe, out: Path, tokens: int) -> None:
    """`train` spreads its validation by the batch size. So runs read all of one small set, made here."""
    source, length, vocabulary = _validation_source(base), base.data.seq_len, base.model.vocab_size
    if not _is_sampled(source, tokens) or (out / "valid").exists():
        return
    rows = -(-tokens // length)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        (staged := Path(scratch, "valid")).mkdir()
        with CorpusWriter(staged / "sample", vocabulary) as writer:
            for start in (row * len(source) // rows for row in range(rows)):
                stop = min(start + length, len(source))
                lengths = np.diff(np.union1d([start, stop], source.document_ends(start, stop)))
                writer.add(source.read(start, stop, vocabulary), lengths, np.ones(len(lengths), bool))
        if source.tokenizer_dir:
            shutil.copytree(source.tokenizer_dir, staged / "sample.tokenizer")
        staged.rename(out / "valid")


def _validation_source(base: Recipe, *, warn: bool = False) -> Corpus:
    if not (prefix := validation_corpora(base.data).get("")):
        raise ConfigError("a sweep judges runs by their validation loss; add --data.valid PREFIX")
    trained = [prefix for _, prefix, _ in training_corpora(base.data)]
    corpora = open_corpora([*trained, prefix], base.model.vocab_size, None)
    if warn:
        warn_of_validating_on_training(replace(base.data, valid_sets=()), corpora)
    return corpora[prefix]


def _is_sampled(source: Corpus, tokens: int) -> bool:
    return len(source) > tokens and not source.is_chat


def _refuse_unsuitable(base: Recipe) -> None:
    recovery = base.recovery
    unsuitable = {
        "--init-from": base.init_from,
        "--stop-at": base.stop_at,
        "--freeze": base.freeze,
        "--lora.rank": base.lora.rank,
        "--optimizer.warmup-steps (use --optimizer.warmup)": base.optimizer.warmup_steps is not None,
        "--recovery.rollbacks, skip or from-step": (
            recovery.rollbacks or recovery.skip or recovery.from_step is not None
        ),
        "a curriculum": base.curriculum,
        "a vision tower": base.model.vision,
        "its own feed or objective": base.feed is not TextFeed or type(base.objective) is not NextToken,
    }
    if found := [name for name, present in unsuitable.items() if present]:
        raise ConfigError(
            f"a sweep trains text models of many sizes and lengths from scratch; leave out {', '.join(found)}"
        )
