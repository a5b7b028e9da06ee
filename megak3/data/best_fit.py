"""Best-fit packing: which documents, and which pieces of longer ones, share a row."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from megak3.data.corpus import Corpus
from megak3.data.order import shuffled_first
from megak3.data.packing_file import StoredWords
from megak3.progress import advance

STORED_FROM = 10_000  # pieces; fewer are packed in a few milliseconds, and leave no file
_OPEN_ROWS = 256
_AT_ONCE = 1 << 16
_ROW_BITS = 40
_PIECE = np.dtype([("start", "<i8"), ("size", "<u4"), ("document", "<u4")])


class Rule(NamedTuple):
    """Documents of at least `long_from` tokens are packed `long_weight` times."""

    seq_len: int
    long_weight: float = 1.0
    long_from: int = 0

    def weights(self, lengths: np.ndarray) -> np.ndarray:
        return np.where(lengths >= self.long_from, self.long_weight, 1.0)


class Unshown(NamedTuple):
    """What is left of an epoch that was begun under `rule`."""

    key: str
    """Tells it from every other such rest of the corpus."""
    rule: Rule
    documents: Callable[[np.ndarray], np.ndarray]
    """From the documents' bounds, the numbers of those that are left: ascending, and once for each copy."""


class Facts(NamedTuple):
    rows: int
    pieces: int
    documents: int
    too_long: int
    """Documents longer than a row. Text is cut, and conversations are left out."""
    longest: int
    long_tokens: int
    """In documents of at least `long_from` tokens, each counted once."""
    packed_tokens: int
    packed_long_tokens: int


class Packed:
    """An epoch's rows, or those of the rest of one.

    Its words are the facts, each row's first piece, and the pieces row by row, after any that fit no row.
    """

    def __init__(self, corpus: Corpus, rule: Rule, unshown: Unshown | None = None) -> None:
        self.rule, self._key = rule, f"{tuple(rule)} {corpus.is_chat} {unshown and unshown.key}"
        build = partial(_build, corpus, rule, unshown)
        rules = [rule, unshown.rule] if unshown else [rule]
        size = max((corpus.documents + len(corpus) // x.seq_len) * x.long_weight for x in rules)
        self._words = (
            StoredWords(corpus, self._key, build) if size >= STORED_FROM else np.concatenate(build())
        )
        self.facts = Facts(*self._words[: len(Facts._fields)].tolist())
        self.rows = self.facts.rows

    def members(self, row: int) -> list[tuple[int, int, int]]:
        """Each piece's first token, its size, and its document's number."""
        return self._pieces(*self._firsts(row, row + 2).tolist()).tolist() if row < self.rows else []

    def unshown(self, rows: int, key: int) -> Unshown:
        """After `rows` rows in the order of `key`. A document counts as shown once its first piece is."""

        def documents(bounds: np.ndarray) -> np.ndarray:
            left = np.ones(self.rows + 1, bool)  # the first entry is for those that fit no row
            left[1 + shuffled_first(rows, self.rows, key)] = False
            left = left.repeat(np.diff(self._firsts(0, self.rows + 1), prepend=0))
            found = []
            for at in range(0, len(left), _AT_ONCE):
                pieces = self._pieces(at, min(at + _AT_ONCE, len(left)))[left[at : at + _AT_ONCE]]
                found.append(pieces["document"][pieces["start"] == bounds[pieces["document"]]])
                advance()
            return np.sort(np.concatenate(found))

        return Unshown(f"({self._key}) {rows} {key}", self.rule, documents)

    def _firsts(self, start: int, stop: int) -> np.ndarray:
        return self._words[len(self.facts) + start : len(self.facts) + stop]

    def _pieces(self, start: int, stop: int) -> np.ndarray:
        at = len(self.facts) + self.rows + 1
        return self._words[at + 2 * start : at + 2 * stop].view(_PIECE)


def _build(corpus: Corpus, rule: Rule, unshown: Unshown | None) -> list[np.ndarray]:
    pieces, counts = _cut(corpus, rule, unshown)
    homes = pack(pieces["size"], rule.seq_len)
    firsts = np.bincount(homes + 1, minlength=1).cumsum()
    order = np.argsort(homes, kind="stable")
    del homes
    advance()
    facts = Facts(len(firsts) - 1, len(pieces), *counts)
    return [np.array(facts), firsts, pieces.take(order).view("<i8")]


def _cut(corpus: Corpus, rule: Rule, unshown: Unshown | None) -> tuple[np.ndarray, list[int]]:
    """The pieces to pack, in the corpus's order, and the facts from `documents` on."""
    bounds = _bounds(corpus)
    lengths = np.diff(bounds)
    counts = [len(lengths), (lengths > rule.seq_len).sum(), lengths.max()]
    counts.append(lengths.sum(where=lengths >= rule.long_from))
    chosen = unshown.documents(bounds) if unshown else np.arange(len(lengths), dtype=np.uint32)
    before = unshown.rule if unshown else Rule(rule.seq_len)
    if rule[1:] != before[1:]:
        lengths = lengths[chosen]
        chosen = chosen.repeat(_copies(rule.weights(lengths) / before.weights(lengths)))
    del lengths
    step, parts, packed = len(corpus) if corpus.is_chat else rule.seq_len, [np.empty(0, _PIECE)], [0, 0]
    for at in range(0, len(chosen), _AT_ONCE):
        numbers = chosen[at : at + _AT_ONCE]
        starts, stops = bounds[numbers], bounds[numbers + 1]
        cuts = -((starts - stops) // step)
        part = np.empty(cuts.sum(), _PIECE)
        part["start"] = starts.repeat(cuts) + step * (
            np.arange(len(part)) - (cuts.cumsum() - cuts).repeat(cuts)
        )
        part["size"] = np.minimum(stops.repeat(cuts) - part["start"], step)
        part["document"] = numbers.repeat(cuts)
        parts.append(part)
        sizes = (stops - starts)[stops - starts <= (rule.seq_len if corpus.is_chat else len(corpus))]
        packed = [packed[0] + sizes.sum(), packed[1] + sizes.sum(where=sizes >= rule.long_from)]
        advance()
    del bounds, chosen
    return np.concatenate(parts), [*map(int, counts + packed)]


def _bounds(corpus: Corpus) -> np.ndarray:
    """Where each document starts, and the last one ends. Empty ones are left out."""
    step, parts = -(-len(corpus) * _AT_ONCE // max(1, corpus.documents)), [np.zeros(1, np.int64)]
    for start in range(0, len(corpus), step):
        parts.append(corpus.document_ends(start, min(start + step, len(corpus))))
        advance()
    return np.concatenate(parts)


def _copies(weights: np.ndarray) -> np.ndarray:
    """Each weight rounded up or down, in a fixed random order, such that their sum is kept."""
    copies = weights.astype(np.int32)
    odd = np.random.RandomState(1).permutation(np.flatnonzero(copies != weights))
    copies[odd] += np.diff(((weights[odd] % 1).cumsum() + 0.5).astype(np.int64), prepend=0)
    return copies


def pack(lengths: np.ndarray, size: int) -> np.ndarray:
    """Each length's row, or −1 if it exceeds `size`. In a fixed random order, each takes the tightest gap."""
    homes, rows = np.full(len(lengths), -1), 0
    gaps: list[int] = []  # of the open rows, ascending: the free tokens, in the bits above the row's number
    empty, row_bits = size << _ROW_BITS, (1 << _ROW_BITS) - 1
    order = np.random.RandomState(0).permutation(len(lengths))  # NumPy keeps this stream frozen
    for at in range(0, len(order), _AT_ONCE):
        chosen, found = order[at : at + _AT_ONCE], []
        chosen = chosen[lengths[chosen] <= size]
        for length in lengths[chosen].tolist():
            place = bisect_left(gaps, needed := length << _ROW_BITS)
            if place < len(gaps):
                gap = gaps.pop(place)
                insort(gaps, gap - needed, 0, place)
            else:
                gap, rows = empty + rows, rows + 1
                insort(gaps, gap - needed)
                del gaps[:-_OPEN_ROWS]
            found.append(gap & row_bits)
        homes[chosen] = found
        advance()
    return homes
