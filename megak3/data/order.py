"""Sample order as arithmetic: nothing is stored, so any sample of any epoch costs the same."""

from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate

import numpy as np

from megak3.progress import advance


def draw(*key: int) -> int:
    """64 random bits that depend on the key alone, on every machine and library version."""
    return int.from_bytes(blake2b(b"%d," * len(key) % key, digest_size=8).digest(), "little")


def shuffled(index: int, size: int, key: int) -> int:
    """Entry `index` of a random permutation of range(size).

    A Feistel network permutes the next power of four, and is repeated until the result is in range.
    """
    half = ((size - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(4):
            left, right = right, left ^ draw(key, turn, right) % (1 << half)
        index = left << half | right
        if index < size:
            return index


def shuffled_first(count: int, size: int, key: int) -> np.ndarray:
    """`shuffled` for each index below `count`, from a table of each turn's draws."""
    half = ((size - 1).bit_length() + 1) // 2
    tables = [np.array([draw(key, turn, x) % (1 << half) for x in range(1 << half)]) for turn in range(4)]
    found = np.arange(count)
    for at in range(0, count, 1 << 20):
        pending = np.arange(at, min(count, at + (1 << 20)))
        while len(pending):
            left, right = np.divmod(found[pending], 1 << half)
            for table in tables:
                left, right = right, left ^ table[right]
            found[pending] = left << half | right
            pending = pending[found[pending] >= size]
        advance()
    return found


class Interleaving:
    """Deals samples to sources so that every stretch of them holds each source's share, nearly exactly."""

    def __init__(self, weights: Sequence[float]) -> None:
        total = sum(weights)
        self.parts = [max(1, round(weight / total * 10**12)) for weight in weights]
        self._sums = [0, *accumulate(self.parts)]

    def __getitem__(self, index: int) -> tuple[int, int]:
        """The source of sample `index`, and how many earlier samples came from it."""
        low, high = 0, len(self.parts)
        while high - low > 1:  # halve the sources; of n samples, round(n * share) go to the first half
            middle = (low + high) // 2
            before, after = (self._first_half(n, low, middle, high) for n in (index, index + 1))
            low, high, index = (low, middle, before) if after > before else (middle, high, index - before)
        return low, index

    def counts(self, samples: int, low: int = 0, high: int | None = None) -> list[int]:
        """How many of the first `samples` come from each source."""
        high = high or len(self.parts)
        if high - low == 1:
            return [samples]
        middle = (low + high) // 2
        first = self._first_half(samples, low, middle, high)
        return self.counts(first, low, middle) + self.counts(samples - first, middle, high)

    def _first_half(self, samples: int, low: int, middle: int, high: int) -> int:
        part, whole = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        return (samples * part + whole // 2) // whole
