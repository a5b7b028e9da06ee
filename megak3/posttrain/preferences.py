"""The feed of DPO: pairs, each with its log-probabilities under the model that the run began with."""

import base64
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megak3.data import Corpus, DataConfig
from megak3.data.chat_rows import ChatRows, content_key
from megak3.data.mixing import open_corpora, training_corpora, validation_corpora
from megak3.engine.curriculum import periods
from megak3.engine.display import PLAIN_INTERVAL
from megak3.engine.feed import TextFeed, validation_batches
from megak3.engine.forward import forward_pass
from megak3.engine.recipe import Recipe
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import open_weights
from megak3.hf.adapter import Merged
from megak3.kernels.backend import upload
from megak3.layers import Batch
from megak3.model import Model, base_alone
from megak3.model.architecture import Adapt
from megak3.posttrain.checks import warn_of_dropout
from megak3.posttrain.dpo import DPO, pair_log_probs

logger = logging.getLogger("megak3")

_VERSION = 1


def dpo_training(recipe: Recipe, objective: DPO | None = None) -> Recipe:
    """`recipe`, changed to learn from the pairs that `prepare --pairs` wrote."""
    return replace(recipe, feed=PairFeed, objective=objective or DPO(), adapt=partial(_adapt, recipe.adapt))


def _adapt(first: Adapt | None, model: Model) -> None:
    """The MTP layer gets no gradient here, and must not wither under weight decay."""
    if first:
        first(model)
    model.freeze(model.head.mtp.parameters() if model.head.mtp else ())


class _Scores(NamedTuple):
    seq_len: int
    """Longer pairs have none."""
    log_probs: np.ndarray
    """[pairs, 2] float64."""


class PairFeed(TextFeed):
    """No second model is ever held. New adapters are switched off to get the reference, batch by batch.

    Any other run scores all its pairs before its first step, and keeps the result in its checkpoints.
    """

    def __init__(self, recipe: Recipe, model: Model) -> None:
        if not recipe.data.train:
            raise ConfigError("DPO needs --data.train PREFIX, with pairs from `megak3 prepare --pairs`")
        super().__init__(recipe, model, pairs=True)
        self.recipe, self.model = recipe, model
        warn_of_dropout(model)
        self.identity |= {f"DPO's {name}": value for name, value in vars(recipe.objective).items()}
        longest: dict[str, int] = {}
        for _, data, *_ in periods(recipe.data, recipe.curriculum):  # also those after `stop_at`
            for prefix in (*(x for _, x, _ in training_corpora(data)), *validation_corpora(data).values()):
                longest[prefix] = max(longest.get(prefix, 0), data.seq_len)
        corpora = open_corpora(longest, model.config.vocab_size, model.config.vision, pairs=True)
        self._wanted = [(corpora[x], n) for x, n in sorted(longest.items(), key=lambda item: -item[1])]
        self._begun = False
        self._scores: dict[int, _Scores] | None = None  # by `content_key`; none if the base is the reference

    def train(self, step: int) -> list[Batch]:
        return self._with_reference(super().train(step))

    def valid(self) -> Iterator[list[Batch]]:
        return map(self._with_reference, super().valid())

    def valid_sets(self) -> dict[str, Iterator[list[Batch]]]:
        return {name: map(self._with_reference, rounds) for name, rounds in super().valid_sets().items()}

    def state(self) -> dict[str, Any]:
        scores = {
            str(key): [seq_len, base64.b64encode(log_probs.astype("<f8").tobytes()).decode()]
            for key, (seq_len, log_probs) in (self._scores or {}).items()
        }
        return super().state() | {"reference": {"version": _VERSION, "scores": scores or None}}

    def restore(self, state: dict[str, Any] | None) -> None:
        super().restore(state)
        reference = (state or {}).get("reference", {})
        if reference.get("version") != _VERSION:
            raise CheckpointError("the checkpoint holds no reference that this megak3 can read; upgrade it")
        self._begun = True
        if reference["scores"] is None:
            return
        self._scores = {
            int(key): _Scores(seq_len, np.frombuffer(base64.b64decode(text), "<f8").reshape(-1, 2))
            for key, (seq_len, text) in reference["scores"].items()
        }
        for corpus, seq_len in self._wanted:
            if (scores := self._scores.get(content_key(corpus))) is None or scores.seq_len < seq_len:
                raise ConfigError(
                    f"cannot resume: {corpus.prefix}, at seq_len={seq_len}, was not among the pairs that the "
                    "reference scored before step 1. Change that back, or start again in another --out"
                )

    def _with_reference(self, batches: list[Batch]) -> list[Batch]:
        if not self._begun:
            self._begun, self._scores = True, None if self._base_is_the_start() else self._score_all()
        if self._scores is not None:
            return [_given(batch, self._look_up(batch)) for batch in batches]
        with base_alone(self.model):
            found = self._log_probs(batches)
        return list(map(_given, batches, found)) if found else batches  # only the head reads them

    def _base_is_the_start(self) -> bool:
        """Not so for a run that goes on with an adapter, say from SFT."""
        lora, source = self.recipe.lora, self.recipe.init_from
        return bool(lora.rank) and not (
            source and isinstance(open_weights(source, verify=False, base=lora.base), Merged)
        )

    def _look_up(self, batch: Batch) -> np.ndarray:
        assert self._scores is not None
        return np.array([self._scores[key].log_probs[number] for key, number in _pairs(batch)])

    def _score_all(self) -> dict[int, _Scores]:
        found: dict[int, _Scores] = {}
        for corpus, seq_len in self._wanted:
            if (key := content_key(corpus)) not in found:
                found[key] = _Scores(seq_len, self._score(corpus, replace(self.recipe.data, seq_len=seq_len)))
        return found

    def _score(self, corpus: Corpus, data: DataConfig) -> np.ndarray:
        mesh, table = self.model.mesh, np.zeros((corpus.documents, 2))
        rows = ChatRows(corpus, seq_len=data.seq_len, vocab_size=self.model.config.vocab_size)
        total, printed = -(-rows.rows // data.global_batch), -PLAIN_INTERVAL
        for done, batches in enumerate(validation_batches(rows, data, mesh.dp, None), 1):
            if mesh.rank == 0 and time.monotonic() - printed >= PLAIN_INTERVAL:
                logger.info("Scoring %s with the reference: batch %d/%d", corpus.prefix, done, total)
                printed = time.monotonic()
            for batch, log_probs in zip(batches, self._log_probs(batches), strict=False):
                table[[number for _, number in _pairs(batch)]] = log_probs * (mesh.sequence.index == 0)
        mesh.world.all_reduce(whole := upload(torch.from_numpy(table), mesh.device)).wait()
        return whole.cpu().numpy()

    def _log_probs(self, batches: list[Batch]) -> list[np.ndarray]:
        """On the ranks that hold the head; elsewhere nothing."""
        at_head, patches = partial(pair_log_probs, self.model.head), self.recipe.memory.vision_patches
        return [x.cpu().numpy() for x in forward_pass(self.model, batches, at_head, vision_patches=patches)]


def _starts(batch: Batch) -> list[int]:
    return [at for n, at in enumerate(batch.packing.bounds[:-1]) if n not in batch.packing.padding]


def _pairs(batch: Batch) -> list[tuple[int, int]]:
    """Each pair's corpus, and its number there."""
    return [divmod(x, 1 << 32) for x in batch.extras["pair"][_starts(batch)[::2]].tolist()]


def _given(batch: Batch, log_probs: np.ndarray) -> Batch:
    reference: Tensor = torch.zeros(batch.packing.tokens, dtype=torch.float64)
    reference[_starts(batch)] = torch.tensor(log_probs).flatten()
    return replace(batch, extras={"reference": reference})
