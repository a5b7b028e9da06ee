"""The cache's memory: pages of one size, which hold either tokens or a part of a sequence's state."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megak3.layers import Cached, CacheSpec

ALIGNMENT = 64  # bytes
GRAIN = 64  # tokens; a page holds a multiple of this, or of the hash block if that is smaller

Key = tuple[Hashable, str]
"""A tensor's owner, and its name."""


class Place(NamedTuple):
    group: int
    """Which of a state's pages has it."""
    offset: int
    tensor: Cached


class Geometry:
    """Where each declared tensor lies in a page. `stages` has the specs of every pipeline rank, by owner.

    A page is as small as it can be and still hold any one layer's state. All ranks agree on the counts of
    tokens and pages, so that they allocate alike. `window` is the most tokens in a tentative pass.
    """

    def __init__(
        self, stages: Sequence[Mapping[Hashable, CacheSpec]], own: int, window: int, grain: int = GRAIN
    ) -> None:
        self.window = window
        states = [[self._state(owner, spec) for owner, spec in stage.items()] for stage in stages]
        tokens = [{(o, n): x for o, spec in s.items() for n, x in spec.per_token.items()} for s in stages]
        largest = [max((_bytes(state) for state in stage), default=0) for stage in states]
        widths = [sum(math.prod(x.shape) * x.dtype.itemsize for x in each.values()) for each in tokens]
        needed = max(
            (-(-size // width) for size, width in zip(largest, widths, strict=True) if width), default=1
        )
        self.page_tokens, self.grows = max(1, -(-needed // grain)) * grain, any(widths)

        tokens = [{key: _times(self.page_tokens, x) for key, x in each.items()} for each in tokens]
        sizes = [max(size, _bytes(each), ALIGNMENT) for size, each in zip(largest, tokens, strict=True)]
        packed = [_pack(stage, size) for stage, size in zip(states, sizes, strict=True)]
        self.state_pages = max((place.group + 1 for places in packed for place in places.values()), default=0)
        self.page_bytes, self.largest_page_bytes, self.specs = sizes[own], max(sizes), stages[own]
        self.page_sizes = sizes
        """In bytes, on each pipeline rank."""
        self.places = packed[own] | _pack([tokens[own]], sizes[own])

    @property
    def scratch_pages(self) -> int:
        """The first pages take what padding writes: one for its tokens, and then its state."""
        return 1 + self.state_pages

    @property
    def spare_pages(self) -> int:
        """Beside the scratch pages and a text's tokens: its state, and what a hit copies that from."""
        return 2 * self.state_pages + 1

    def token_pages(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens) * self.grows

    def pages_for(self, tokens: int) -> int:
        """The smallest pool that can generate a text of this length."""
        return self.scratch_pages + self.spare_pages + -(-(tokens + self.window) // self.page_tokens)

    def tokens_in(self, pages: int) -> int:
        """The inverse of `pages_for`."""
        return (pages - self.scratch_pages - self.spare_pages) * self.page_tokens - self.window

    def _state(self, owner: Hashable, spec: CacheSpec) -> dict[Key, Cached]:
        drafts = {name: _times(self.window, x) for name, x in spec.per_draft.items() if self.window}
        return {(owner, name): x for name, x in {**spec.per_sequence, **drafts}.items()}


class Pool:
    """Pages are reused as they are, so a token's place may hold a state's bytes until it is written."""

    def __init__(self, geometry: Geometry, pages: int, device: torch.device) -> None:
        self.geometry, self.device = geometry, device
        self.resize(pages)

    def resize(self, pages: int) -> None:
        """All contents are lost."""
        geometry = self.geometry
        self.memory = torch.empty(pages, geometry.page_bytes, dtype=torch.uint8, device=self.device)
        self.memory[: geometry.scratch_pages] = 0
        self.views: dict[Key, Tensor] = {}
        """Each tensor in all pages, [pages, ...]."""
        for key, (_, offset, (shape, dtype)) in geometry.places.items():
            columns = self.memory[:, offset : offset + math.prod(shape) * dtype.itemsize]
            self.views[key] = columns.view(dtype).view(pages, *shape)

    # Copies share the stream of the model's kernels, so each lands before any later pass or copy begins.

    def copy(self, source: int, target: int) -> None:
        self.memory[target].copy_(self.memory[source])

    def clear(self, pages: Sequence[int]) -> None:
        for page in pages:
            self.memory[page].zero_()

    def save(self, page: int) -> Tensor:
        host = torch.empty(self.memory.shape[1], dtype=torch.uint8, pin_memory=self.memory.is_cuda)
        return host.copy_(self.memory[page], non_blocking=True)

    def load(self, host: Tensor, page: int) -> None:
        self.memory[page].copy_(host, non_blocking=True)


def _times(count: int, x: Cached) -> Cached:
    return Cached((count, *x.shape), x.dtype)


def _bytes(tensors: Mapping[Key, Cached]) -> int:
    return sum(-(-math.prod(x.shape) * x.dtype.itemsize // ALIGNMENT) * ALIGNMENT for x in tensors.values())


def _pack(owners: Sequence[Mapping[Key, Cached]], page_bytes: int) -> dict[Key, Place]:
    """Each owner's tensors go into the first page that has room for all of them."""
    used: list[int] = []
    places = {}
    for tensors in owners:
        group = next((n for n, taken in enumerate(used) if taken + _bytes(tensors) <= page_bytes), len(used))
        used += [0] * (group == len(used))
        for key, x in tensors.items():
            places[key] = Place(group, used[group], x)
            used[group] += _bytes({key: x})
    return places
