"""Which keys each query of a row attends to, and what the host knows of that from the lengths alone."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing


class Keys(NamedTuple):
    """Query i reads the rows `ids[begin[i] : begin[i] + counts[i]]`."""

    ids: Tensor
    begin: Tensor
    counts: Tensor
    width: int
    """No count is larger."""
    pages: tuple[Tensor, Tensor] | None = None
    """If the rows lie in pages: the page table, and each query's line of it."""

    def table(self, width: int) -> Tensor:
        """[queries, width], with -1 after each query's last."""
        slots = torch.arange(width, device=self.ids.device)
        used = slots < self.counts[:, None]
        return self.ids[(self.begin[:, None] + slots) * used].where(used, -1)


class Selection(NamedTuple):
    """The queries are the row's tokens from `first` to `stop`."""

    row: Packing
    first: int
    stop: int
    ids: Tensor | None = None
    """[queries, top_k] int32: rising places in the row, and then -1. None keeps all keys."""

    @property
    def top_k(self) -> int:
        return self.row.tokens if self.ids is None else self.ids.shape[1]

    def documents(self) -> Iterator[tuple[int, int, int]]:
        """For each that has queries here: its first token, and where those queries start and stop."""
        bounds = self.row.bounds
        for index in range(bisect_right(bounds, self.first) - 1, bisect_right(bounds, self.stop - 1)):
            yield bounds[index], max(bounds[index], self.first), min(bounds[index + 1], self.stop)

    def reach(self) -> int:
        """The most keys that a query keeps."""
        return min(self.top_k, max(stop - origin for origin, _, stop in self.documents()))

    def pairs(self) -> int:
        """Of a query and a key that it keeps."""
        return sum(
            kept_pairs(stop - origin, self.top_k) - kept_pairs(start - origin, self.top_k)
            for origin, start, stop in self.documents()
        )

    def within(self, whole: "Selection") -> slice:
        """Where these queries are among those of `whole`."""
        return slice(self.first - whole.first, self.stop - whole.first)

    def part(self, first: int, stop: int) -> "Selection":
        ids = None if self.ids is None else self.ids[first - self.first : stop - self.first]
        return Selection(self.row, first, stop, ids)

    def chunks(self, pairs: int, multiple: int = 1) -> Iterator["Selection"]:
        """Parts with room for so many pairs each, which bounds the memory that an op works in."""
        size = max(1, queries_at_once(pairs, self.reach()) // multiple) * multiple
        for first in range(self.first, self.stop, size):
            yield self.part(first, min(first + size, self.stop))

    def keys(self, queries: Tensor | slice = slice(None)) -> Keys:
        tokens, origins, counts = (x[self.first : self.stop] for x in token_places(self.row))
        if self.ids is None:
            return Keys(token_places(self.row)[0], origins[queries].long(), counts[queries], self.reach())
        begin = (tokens[queries].long() - self.first) * self.top_k
        return Keys(self.ids.flatten(), begin, counts[queries].clamp_max(self.top_k), self.reach())


def queries_at_once(pairs: int, keys: int) -> int:
    """A query's own tensors take about as much room as 512 pairs, however few keys it has."""
    return max(1, pairs // max(keys, 512))


def kept_pairs(length: int, top_k: int) -> int:
    """In one document."""
    dense = min(length, top_k)
    return dense * (dense + 1) // 2 + (length - dense) * top_k


def token_places(row: Packing) -> tuple[Tensor, ...]:
    """[tokens] int32 each: a token's place in the row, its document's, and how many keys it may see."""

    def build() -> tuple[Tensor, ...]:
        tokens = torch.arange(row.tokens)
        origins = torch.tensor(row.bounds[:-1]).repeat_interleave(torch.tensor(row.lengths))
        return tuple(upload(x.int(), row.device) for x in (tokens, origins, tokens - origins + 1))

    return row.derived("token places", build)
