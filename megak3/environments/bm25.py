"""Okapi BM25 over texts in memory."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

K1, B = 1.2, 0.75
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: each character is a term
_TERM = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def terms(text: str) -> list[str]:
    return _TERM.findall(plain(text))


class Index:
    def __init__(self, texts: Sequence[str]) -> None:
        postings, lengths = defaultdict(list), np.zeros(len(texts))
        for number, text in enumerate(texts):
            lengths[number] = (counts := Counter(terms(text))).total()
            for term, count in counts.items():
                postings[term].append((number, count))
        self._postings = {term: np.array(found).T for term, found in postings.items()}
        self._damping = K1 * (1 - B + B * lengths / (lengths.mean() or 1))

    def search(self, query: str, count: int) -> list[tuple[int, float]]:
        """The best texts that have any of its terms, by number, with their scores. Ties go to the first."""
        scores = np.zeros(size := len(self._damping))
        for term in sorted(self._postings.keys() & terms(query)):
            numbers, counts = self._postings[term]
            rarity = math.log(1 + (size - len(numbers) + 0.5) / (len(numbers) + 0.5))
            scores[numbers] += rarity * counts * (K1 + 1) / (counts + self._damping[numbers])
        found = np.flatnonzero(scores)
        best = found[np.argsort(-scores[found], kind="stable")[:count]]
        return [(int(number), float(scores[number])) for number in best]
