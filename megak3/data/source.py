"""Rows of packed documents, each a pure function of the seed and its global sample index."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from megak3.data.best_fit import Rule, Unshown
from megak3.data.corpus import Corpus
from megak3.data.epoch import Epoch, Span
from megak3.data.order import Interleaving, draw
from megak3.progress import advance

if TYPE_CHECKING:
    from megak3.layers.batch import Batch
    from megak3.layers.image import Image


class Source(Protocol):
    fingerprint: dict[str, Any]
    """Plain JSON that changes with the data, its weights or the row length, but not with the paths."""
    tokenizer_dir: Path | None
    """The saved tokenizer that made the tokens, if it is known."""

    def row(self, index: int) -> Batch:
        """Sample `index`: one sequence, on the host."""


class FiniteSource(Source, Protocol):
    rows: int
    """This many rows cover the data once. Later ones have no targets."""


def text_row(
    corpus: Corpus, spans: Sequence[Span], seq_len: int, vocab_size: int, *, packed: bool = False
) -> Batch:
    """A row of these spans, going round at the corpus's end, then padding. The model restarts at each.

    If they are `packed`, a span that is shorter than the row is the end of one document.
    """
    import torch  # `prepare` and its workers import this package, and have no use for torch

    from megak3.kernels.packing import Packing
    from megak3.layers.batch import IGNORE, Batch

    tokens, targets = np.zeros(seq_len, np.int64), np.full(seq_len, IGNORE, np.int64)
    bounds, filled, pieces = {0}, 0, []
    images: list[Image] = []
    for start, count in spans:
        while count:
            start %= len(corpus)
            pieces.append((start, size := min(count, len(corpus) - start)))
            start, count = start + size, count - size
    for start, size in pieces:
        piece = corpus.read(start, start + size + 1, vocab_size)  # one more, for the last target
        tokens[filled : filled + size] = piece[:size]
        targets[filled : filled + len(piece) - 1] = piece[1:]
        known = packed and size < seq_len  # which saves searching the index for each document
        ends = (np.array([size]) if known else corpus.document_ends(start, start + size) - start) + filled
        targets[ends - 1] = IGNORE
        bounds.update(ends.tolist())
        if corpus.images:
            images += corpus.images.images(start, start + size, filled)
            for span in corpus.images.spans(start + 1, start + size + 1):  # nothing predicts a visual token
                targets[filled + span.start : filled + span.stop] = IGNORE
        bounds.add(filled := filled + size)
    packing = Packing.padded(np.diff(sorted(bounds)).tolist(), seq_len)
    return Batch(torch.from_numpy(tokens), torch.from_numpy(targets), packing, images=images)


class ShuffledRows:
    """A corpus, epoch after epoch. Each epoch cuts it into rows at new places, and reorders those rows.

    What an epoch has yet to show is kept in runs of `longest` tokens, for later stages.
    """

    def __init__(
        self, corpus: Corpus, *, seq_len: int, vocab_size: int, seed: int, longest: int = 0, epoch: int = 0
    ) -> None:
        self.corpus, self._seq_len, self._vocab_size, self._seed = corpus, seq_len, vocab_size, seed
        self.tokenizer_dir, self._longest = corpus.tokenizer_dir, longest
        self.fingerprint: dict[str, Any] = {"seq_len": seq_len, **corpus.fingerprint}
        self._rest: Epoch | None = None  # of an epoch begun at another length; it comes first
        self._next_epoch, self._skipped = epoch, 0
        self._history = f"{seed} {longest} {epoch} {seq_len}"  # all that decides its order

    @property
    def stitched_from(self) -> int | None:
        """The length of the pieces that its first rows are made of, if that is less than a row."""
        rest = self._rest
        return rest.block if rest and self._skipped < rest.rows and rest.block < self._seq_len else None

    def row(self, index: int) -> Batch:
        _, epoch, index = self._locate(index)
        return text_row(self.corpus, epoch.spans(index), self._seq_len, self._vocab_size)

    def after(self, corpus: Corpus, rows: int, seq_len: int, new_epoch: bool) -> ShuffledRows:
        """What follows the first `rows` rows. `corpus` may be a copy of this one."""
        later = copy.copy(self)
        later.corpus, later._seq_len, later._skipped = corpus, seq_len, self._skipped + rows
        later.fingerprint = self.fingerprint | {"seq_len": seq_len}
        if new_epoch or seq_len != self._seq_len:
            number, epoch, index = self._locate(rows)
            begun = bool(index) or epoch is self._rest
            later._rest = epoch.rest(index, seq_len) if begun and not new_epoch else None
            later._next_epoch, later._skipped = number + begun, 0
            later._history += f", {self._skipped + rows} {seq_len} {new_epoch}"
        return later

    def place(self, rows: int) -> tuple[int, Unshown | None]:
        """After `rows` rows: the first epoch that has not begun, and what is left of the one before it."""
        number, epoch, index = self._locate(rows)
        if not index and epoch is not self._rest:
            return number, None
        key, rule = f"{self._history}, {self._skipped + rows}", Rule(self._seq_len)
        return number + 1, Unshown(key, rule, lambda bounds: _starting_in(epoch.unshown(index), bounds))

    def _locate(self, index: int) -> tuple[int, Epoch, int]:
        """The number of a row's epoch, that epoch, and the row's place in it."""
        index += self._skipped
        if self._rest and index < self._rest.rows:
            return self._next_epoch - 1, self._rest, index
        index -= self._rest.rows if self._rest else 0
        number, index = divmod(index, -(-len(self.corpus) // self._seq_len))
        key = draw(self._seed, number := self._next_epoch + number)
        return number, Epoch.whole(len(self.corpus), self._seq_len, self._longest, key), index


def _starting_in(spans: Iterator[Span], bounds: np.ndarray) -> np.ndarray:
    """The documents whose first token lies in one of the spans, which go round at the corpus's end."""
    tokens, edges = int(bounds[-1]), np.zeros(len(bounds), np.int32)
    while some := [(start % tokens, min(count, tokens)) for start, count in islice(spans, 1 << 14)]:
        starts, stops = np.cumsum(some, axis=1).T
        for first, stop in ((starts, stops), (0 * starts, stops - tokens)):
            np.add.at(edges, np.searchsorted(bounds[:-1], first), 1)
            np.add.at(edges, np.searchsorted(bounds[:-1], stop), -1)
        advance()
    return np.flatnonzero(edges.cumsum()[:-1])


class OrderedRows:
    """A corpus once, in order."""

    def __init__(self, corpus: Corpus, *, seq_len: int, vocab_size: int) -> None:
        self.corpus, self._seq_len, self._vocab_size = corpus, seq_len, vocab_size
        self.fingerprint: dict[str, Any] = {"seq_len": seq_len, **corpus.fingerprint}
        self.tokenizer_dir = corpus.tokenizer_dir
        self.rows = -(-len(corpus) // seq_len)

    def row(self, index: int) -> Batch:
        start = index * self._seq_len
        count = min(self._seq_len, max(0, len(self.corpus) - start))
        return text_row(self.corpus, [(start, count)], self._seq_len, self._vocab_size)


class Mix:
    """Rows from several sources, in proportion to their weights."""

    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        self.sources, self.order = sources, Interleaving(weights)
        self.fingerprint: dict[str, Any] = {
            "sources": [source.fingerprint for source in sources],
            "weights": [part / 10**12 for part in self.order.parts],
        }
        self.tokenizer_dir = next((source.tokenizer_dir for source in sources if source.tokenizer_dir), None)

    def row(self, index: int) -> Batch:
        which, index = self.order[index]
        return self.sources[which].row(index)
