"""What one forward pass sees of the pool. All of it is on the device, and nothing is read back."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.inference.pool import Geometry, Key, Pool
from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing
from megak3.kernels.paged import Paged
from megak3.layers import Batch, Cached
from megak3.layers.cache import Step


class Row(NamedTuple):
    """One sequence of a pass, on the host."""

    start: int
    deferred: int
    """So many of the tokens before `start` wait for their replay."""
    pages: Sequence[int]
    """Its state's, and then its tokens'."""

    @staticmethod
    def padding(geometry: Geometry, start: int) -> "Row":
        return Row(start, 0, range(1, geometry.scratch_pages))


def page_table(rows: Sequence[Row], geometry: Geometry, longest: int) -> np.ndarray:
    """A line of int64 for each row, with its fields in order. Places without a page name the scratch page."""
    width = geometry.state_pages + geometry.token_pages(longest)
    table = np.zeros((len(rows), 2 + width), np.int64)
    table[:, 0], table[:, 1], pages = zip(*rows, strict=True)
    lists = [own[:width] for own in pages]
    known = np.arange(width) < np.array([len(own) for own in lists])[:, None]
    table[:, 2:][known] = np.fromiter(chain.from_iterable(lists), np.int64)
    return table


@dataclass
class Pass:
    """`table` is `page_table`'s, and no sequence ends after `longest` tokens."""

    pool: Pool
    packing: Packing
    table: Tensor
    longest: int
    prefill: bool = False
    tentative: bool = False
    shift: int = 0
    """Added to each sequence's start."""
    counts: Tensor | None = None
    """How many of each sequence's new tokens are real, if the others only pad the pass to a fixed shape."""
    written: set[Key] = field(default_factory=set, init=False)
    again: list[Callable[[Tensor], None]] = field(default_factory=list, init=False)
    routes: dict[int, Tensor] = field(default_factory=dict, init=False)

    @staticmethod
    def over(
        pool: Pool, rows: Sequence[Row], packing: Packing, *, prefill: bool = False, tentative: bool = False
    ) -> "Pass":
        longest = max(row.start + count for row, count in zip(rows, packing.lengths, strict=True))
        table = upload(torch.from_numpy(page_table(rows, pool.geometry, longest)), pool.device)
        return Pass(pool, packing, table, longest, prefill, tentative)

    def moved(self, shift: int, packing: Packing | None = None) -> "Pass":
        """Another pass over the same sequences, which begins `shift` tokens later."""
        return replace(self, packing=packing or self.packing, tentative=False, shift=self.shift + shift)

    def batch(self, tokens: Tensor) -> Batch:
        return Batch(tokens, tokens, self.packing, cache=self)

    def of(self, layer: Hashable) -> "_LayerCache":
        if layer not in self.pool.geometry.specs:
            raise ConfigError(
                f"{type(layer).__name__} asks for its cache, so it must be a Mixer with a cache_spec()"
            )
        return _LayerCache(self, layer)

    def routed(self, number: int, ids: Tensor) -> None:
        self.routes[number] = ids

    def settle(self, counts: Tensor) -> None:
        """After a tentative pass: each sequence keeps its first `counts` tokens."""
        while self.again:
            self.again.pop()(counts)

    def unwritten(self, layer: Hashable) -> list[str]:
        """The declared tensors that this pass has not updated."""
        spec = self.pool.geometry.specs[layer]
        return [name for name in (*spec.per_sequence, *spec.per_token) if (layer, name) not in self.written]

    def state(self, key: Key) -> tuple[Tensor, Tensor]:
        """A per-sequence tensor in all pages, and each sequence's page."""
        return self.pool.views[key], self.table[:, 2 + self.pool.geometry.places[key].group]

    @cached_property
    def count(self) -> int:
        return self.packing.lengths[0] * (len(set(self.packing.lengths)) == 1)

    @cached_property
    def starts(self) -> Tensor:
        return self.table[:, 0] + self.shift

    @cached_property
    def pages(self) -> Tensor:
        return self.table[:, 2 + self.pool.geometry.state_pages :]

    @cached_property
    def positions(self) -> Tensor:
        sequence, within = self._tokens
        return self.starts[sequence] + within

    @cached_property
    def padding(self) -> Tensor | None:
        return None if self.counts is None else self._tokens[1] >= self.counts[self._tokens[0]]

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's page, and its row there."""
        size = self.pool.geometry.page_tokens
        return self.pages[self._tokens[0], self.positions // size], self.positions % size

    @property
    def _tokens(self) -> Tensor:
        """[2, tokens]: each one's sequence, and how many of that sequence's new tokens come before it."""

        def build() -> Tensor:
            sequence = torch.repeat_interleave(torch.tensor(self.packing.lengths))
            within = torch.arange(self.packing.tokens) - torch.tensor(self.packing.bounds)[sequence]
            return upload(torch.stack([sequence, within]), self.packing.device)

        return self.packing.derived("sequence and place", build)


class _LayerCache:
    """See `megak3.layers.LayerCache`."""

    def __init__(self, now: Pass, layer: Hashable) -> None:
        self.now, self.layer, self.name = now, layer, type(layer).__name__
        self.spec, self.sequences = now.pool.geometry.specs[layer], len(now.packing.lengths)
        self.prefill, self.count, self.tentative = now.prefill, now.count, now.tentative

    @property
    def positions(self) -> Tensor:
        return self.now.positions

    @property
    def padding(self) -> Tensor | None:
        return self.now.padding

    def append(self, name: str, rows: Tensor) -> None:
        rows = self._checked("per_token", name, rows, self.now.packing.tokens)
        self.now.pool.views[self._claim(name)][self.now.places] = rows

    def read(self, name: str) -> tuple[Tensor, Tensor]:
        paged = self.pages(name)
        if not self.count:
            raise ConfigError(f"{self.name} is ragged, so it must use cache.pages({name!r}), not cache.read")
        return paged.gather(self.count)

    def pages(self, name: str) -> Paged:
        now = self.now
        if self.prefill or name not in self.spec.per_token or (self.layer, name) not in now.written:
            raise ConfigError(f"{self.name} may read {name!r} only when it decodes, after cache.append")
        return Paged(now.pool.views[self.layer, name], now.pages, now.starts, now.longest)

    def start(self, name: str, state: Tensor) -> None:
        if not self.prefill:
            raise ConfigError(f"{self.name} must update {name!r} with cache.advance unless cache.prefill")
        state = self._checked("per_sequence", name, state, self.sequences)
        pool, pages = self.now.state(self._claim(name))
        pool[pages] = state

    def advance(self, name: str, step: Step) -> Tensor:
        pool, pages = self.in_place(name)

        def store(state: Tensor) -> None:
            pool[pages] = self._checked("per_sequence", name, state, self.sequences)

        output, after = step(before := pool[pages], self.now.counts)
        if self.tentative:  # the step's inputs are far smaller than a state for each token
            self.later(lambda counts: store(step(before, counts)[1]))
        else:
            store(after)
        return output

    def in_place(self, name: str) -> tuple[Tensor, Tensor]:
        if self.prefill:
            raise ConfigError(f"{self.name} must set {name!r} with cache.start if cache.prefill")
        self._declared("per_sequence", name)
        return self.now.state(self._claim(name))

    def later(self, keep: Callable[[Tensor], None]) -> None:
        self.now.again.append(keep)

    def defer(self, name: str, rows: Tensor) -> None:
        rows = self._checked("per_draft", name, rows, self.now.packing.tokens)
        pool, pages = self.now.state(self._claim(name))
        pool[pages] = rows.unflatten(0, (self.sequences, -1))

    def replay(self, name: str) -> tuple[Tensor, Tensor] | None:
        if self.prefill or not self.now.pool.geometry.window:
            return None
        self._declared("per_draft", name)
        pool, pages = self.now.state((self.layer, name))
        return pool[pages], self.now.table[:, 1]

    def _declared(self, kind: str, name: str) -> Cached:
        if name not in getattr(self.spec, kind):
            raise ConfigError(
                f"{self.name} caches {name!r}, but its cache_spec().{kind} declares no such tensor"
            )
        return getattr(self.spec, kind)[name]

    def _checked(self, kind: str, name: str, tensor: Tensor, rows: int) -> Tensor:
        shape, dtype = self._declared(kind, name)
        if tensor.shape != (rows, *shape):
            raise ConfigError(
                f"{self.name} caches {name!r} as {tuple(tensor.shape)}, but for each of {rows} rows its "
                f"cache_spec().{kind} declares {shape}"
            )
        return tensor.to(dtype)

    def _claim(self, name: str) -> Key:
        if (key := (self.layer, name)) in self.now.written:
            raise ConfigError(
                f"{self.name} updates its cached {name!r} twice in one pass; each use needs its own layer"
            )
        self.now.written.add(key)
        return key
