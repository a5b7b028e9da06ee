"""Rows that test retrieval: keys that no training document has, at known depths in a corpus's text."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch

from megak3.data import Corpus, Tokenizer
from megak3.data.agreement import warn
from megak3.errors import ConfigError, DataError
from megak3.kernels.packing import Packing
from megak3.layers import IGNORE, Batch
from megak3.synthesis.names import VALUES_HEADING, Names
from megak3.synthesis.pieces import Speller

_AT_ONCE = 1 << 16


class _Pair(NamedTuple):
    needle: np.ndarray
    question: np.ndarray
    answer: range


class Probes:
    """`rows` documents of `length` tokens, padded to `seq_len`. Only the answers are targets.

    Each of a document's `depths` equal stretches holds two keys, of which one is asked for at the end.
    `extras["depth"]` is that stretch's number at the positions that predict its answer, and −1 elsewhere.
    """

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, *, length: int, seq_len: int, depths: int, rows: int
    ) -> None:
        self.length, self.seq_len, self.depths, self.rows = length, seq_len, depths, rows
        self._corpus, self._speller = corpus, Speller(tokenizer)
        self.tokenizer_dir = corpus.tokenizer_dir
        self.fingerprint: dict[str, Any] = {"length": length, "depths": depths, **corpus.fingerprint}
        self._heading = self._speller.text(VALUES_HEADING).tokens
        if (least := max(self._least(self._pairs(index)) for index in range(rows))) > length:
            raise ConfigError(
                f"--retrieval {length} is too short for --depths {depths}, whose keys and questions take "
                f"{least} tokens; raise it, or lower --depths"
            )
        if len(corpus) < length:
            warn(f"{corpus.prefix} has {len(corpus):,} tokens, so probes of {length:,} repeat its text")
        self._haystack(1, random.Random(0))

    @property
    def chance(self) -> float:
        """Over all depths, of the best guess without the key: a value from a depth yet to be asked."""
        return sum(1 / (2 * (self.depths - given)) for given in range(self.depths)) / self.depths

    def row(self, index: int) -> Batch:
        tokens, depth = np.zeros(self.seq_len, np.int64), np.full(self.seq_len, -1)
        if index < self.rows:
            rng, pairs = random.Random(f"places of probe {index} of {self.length}"), self._pairs(index)
            at = body = self.length - len(self._heading) - sum(len(asked.question) for asked, _ in pairs)
            text, parts = self._haystack(body, rng), []
            for number, both in enumerate(pairs):
                first, second = (pair.needle for pair in rng.sample(both, 2))
                size = body * (number + 1) // self.depths - body * number // self.depths
                own, text = np.split(text, [size - len(first) - len(second)])
                before, between, after = np.split(own, sorted(rng.randint(0, len(own)) for _ in both))
                parts += [before, first, between, second, after]
            parts.append(self._heading)
            at += len(self._heading)
            for number in rng.sample(range(self.depths), self.depths):
                _, question, answer = pairs[number][0]
                depth[at + answer.start - 1 : at + answer.stop - 1] = number
                parts.append(question)
                at += len(question)
            tokens[: self.length] = np.concatenate(parts)
        targets = np.where(depth >= 0, np.roll(tokens, -1), IGNORE)
        packing = Packing.padded([self.length], self.seq_len)
        return Batch(torch.tensor(tokens), torch.tensor(targets), packing, {"depth": torch.tensor(depth)})

    def _pairs(self, index: int) -> list[tuple[_Pair, _Pair]]:
        names = Names(random.Random(f"keys of probe {index} of {self.length}"), held_out=True)

        def pair() -> _Pair:
            key, value = names.name(), names.value()
            question, answer = self._speller.line(f"{key}=", value)
            return _Pair(self._speller.text(f"\n{key}={value}\n").tokens, question.tokens, answer)

        return [(pair(), pair()) for _ in range(self.depths)]

    def _least(self, pairs: list[tuple[_Pair, _Pair]]) -> int:
        needles = max(len(asked.needle) + len(decoy.needle) for asked, decoy in pairs)
        return self.depths * needles + len(self._heading) + sum(len(asked.question) for asked, _ in pairs)

    def _haystack(self, size: int, rng: random.Random) -> np.ndarray:
        """The corpus from a random place on, without its special tokens: it must be one document of text."""
        corpus, tokenizer = self._corpus, self._speller.tokenizer
        start, special, parts = rng.randrange(len(corpus)), list(tokenizer.special_ids), []
        read = found = 0
        while found < size:
            if read >= len(corpus) and not found:
                raise DataError(f"{corpus.prefix} has no text to hide keys in; choose another --data")
            ids = corpus.read(start, min(start + min(size + 64, _AT_ONCE), len(corpus)), tokenizer.vocab_size)
            parts.append(ids[~np.isin(ids, special)])
            start, read, found = (start + len(ids)) % len(corpus), read + len(ids), found + len(parts[-1])
        return np.concatenate(parts)[:size]
