"""Rows of whole documents, epoch after epoch."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Self

from megak3.data.best_fit import Packed, Rule, Unshown
from megak3.data.corpus import Corpus
from megak3.data.order import draw, shuffled
from megak3.data.source import text_row

if TYPE_CHECKING:
    from megak3.layers.batch import Batch


class PackedRows:
    """The documents are packed once. With a `seed`, each epoch reorders the rows; else there is one."""

    def __init__(
        self,
        corpus: Corpus,
        *,
        seq_len: int,
        vocab_size: int,
        seed: int | None = None,
        long_weight: float = 1.0,
        long_from: int = 0,
    ) -> None:
        self.corpus, self._vocab_size, self._seed = corpus, vocab_size, seed
        self.tokenizer_dir = corpus.tokenizer_dir
        self._pack(Rule(seq_len, float(long_weight), long_from))

    def _pack(self, rule: Rule) -> None:
        self.fingerprint: dict[str, Any] = {"seq_len": rule.seq_len, **self.corpus.fingerprint}
        self._all, self._seq_len = Packed(self.corpus, rule), rule.seq_len
        self.rows, self.facts = self._all.rows, self._all.facts
        self._rest: Packed | None = None  # of an epoch begun under another rule; it comes first
        self._next_epoch = self._skipped = 0

    def after(
        self,
        corpus: Corpus,
        rows: int,
        seq_len: int,
        new_epoch: bool,
        long_weight: float = 1.0,
        long_from: int = 0,
    ) -> Self:
        """What follows the first `rows` rows. `corpus` may be a copy of this one."""
        later, rule = copy.copy(self), Rule(seq_len, float(long_weight), long_from)
        later.corpus, later._skipped = corpus, self._skipped + rows
        if new_epoch or rule != self._all.rule:
            later._pack(rule)
            next_epoch, unshown = self.place(rows)
            later.go_on(next_epoch, None if new_epoch else unshown)
        return later

    def place(self, rows: int) -> tuple[int, Unshown | None]:
        """After `rows` rows: the first epoch that has not begun, and what is left of the one before it."""
        number, packed, index = self._locate(rows)
        if not index and packed is not self._rest:
            return number, None
        return number + 1, packed.unshown(index, self._key(number))

    def go_on(self, next_epoch: int, unshown: Unshown | None) -> None:
        """Begin at another source's `place`."""
        self._next_epoch, self._rest = next_epoch, unshown and Packed(self.corpus, self._all.rule, unshown)

    def row(self, index: int) -> Batch:
        spans = [(start, size) for start, size, _ in self._members(index)]
        return text_row(self.corpus, spans, self._seq_len, self._vocab_size, packed=True)

    def _members(self, index: int) -> list[tuple[int, int, int]]:
        if self._seed is None:
            return self._all.members(index)
        number, packed, index = self._locate(index)
        return packed.members(shuffled(index, packed.rows, self._key(number)))

    def _locate(self, index: int) -> tuple[int, Packed, int]:
        """The number of a row's epoch, that epoch's rows, and the row's place in their order."""
        index += self._skipped
        if self._rest and index < self._rest.rows:
            return self._next_epoch - 1, self._rest, index
        number, index = divmod(index - (self._rest.rows if self._rest else 0), self.rows)
        return self._next_epoch + number, self._all, index

    def _key(self, epoch: int) -> int:
        assert self._seed is not None
        return draw(self._seed, epoch)
