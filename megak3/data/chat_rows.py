"""Rows of whole conversations or preference pairs, with targets only where the assistant writes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from megak3.data.agreement import warn
from megak3.data.best_fit import Rule
from megak3.data.corpus import Corpus
from megak3.data.order import draw
from megak3.data.packed_rows import PackedRows
from megak3.errors import DataError

if TYPE_CHECKING:
    from megak3.layers.batch import Batch


class ChatRows(PackedRows):
    """A conversation is never cut: one that is longer than a row is left out."""

    def _pack(self, rule: Rule) -> None:
        super()._pack(rule)
        self.too_long = self.facts.too_long
        problem = (
            f"{self.corpus.prefix}: {self.too_long:,} of {self.facts.documents:,} "
            f"{'pair' if self.corpus.has_pairs else 'conversation'}(s) are longer than "
            f"data.seq_len={rule.seq_len} and are left out; the longest needs {self.facts.longest}"
        )
        if not self.rows:
            raise DataError(problem)
        if self.too_long:
            warn(problem)

    def row(self, index: int) -> Batch:
        import torch

        from megak3.kernels.packing import Packing
        from megak3.layers.batch import IGNORE, Batch

        corpus, members = self.corpus, self._members(index)
        tokens, targets = np.zeros(self._seq_len, np.int64), np.full(self._seq_len, IGNORE, np.int64)
        bounds, images, numbers = [0], [], np.full(self._seq_len, -1)
        for member, start, stop in self._sequences(members):
            at, end = bounds[-1], bounds[-1] + stop - start
            tokens[at:end] = corpus.read(start, stop, self._vocab_size)
            targets[at : end - 1] = np.where(corpus.trained(start + 1, stop), tokens[at + 1 : end], IGNORE)
            images += list(corpus.images.images(start, stop, at)) if corpus.images else []
            numbers[at:end] = member
            bounds.append(end)
        packing = Packing.padded(np.diff(bounds).tolist(), self._seq_len)
        extras = {"pair": torch.from_numpy(numbers + (content_key(corpus) << 32))} if corpus.has_pairs else {}
        return Batch(torch.from_numpy(tokens), torch.from_numpy(targets), packing, extras, images=images)

    def _sequences(self, members: list[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
        for start, size, member in members:
            middle = [start + self.corpus.pair_lengths(member)[0]] if self.corpus.has_pairs else []
            yield from ((member, a, b) for a, b in pairwise([start, *middle, start + size]))


def content_key(corpus: Corpus) -> int:
    """31 bits that stand for the content. In a row's `pair` they lie above the 32 of the pair's number."""
    return draw(*corpus.fingerprint.values(), *(x.digest or 0 for x in corpus.files.values())) >> 33
