"""The prefix cache: who holds which page, on the device or on the host. It decides by counts alone."""

from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b, shake_256
from typing import Any

import numpy as np
from torch import Tensor

from megak3.inference.pool import Pool
from megak3.layers.image import Image


def ids_of(tokens: Iterable[int]) -> np.ndarray:
    """Twice NumPy's speed, and a TypeError or OverflowError for what is no integer of 64 bits."""
    return np.frombuffer(array("q", list(tokens)), np.int64)


class Text:
    """Tokens with chained hashes: each block's covers the block and all before it, images included."""

    def __init__(self, tokens: Sequence[int], images: Iterable[Image], block: int, salt: str = "") -> None:
        root = blake2b(salt.encode(errors="surrogatepass"), digest_size=32, person=b"salt").digest()
        self._prompt, self.block, self._chain = ids_of(tokens), block, [root]
        self.tokens: list[int] = self._prompt.tolist()
        """It only grows."""
        self._shown: list[tuple[int, np.ndarray]] = []
        for image in images:  # no token is negative, so no text can pass for an image
            cells, stream = image.shown.cells, shake_256(repr(tuple(image.shown.grid)).encode())
            stream.update(image.patches.contiguous().numpy().data)
            keys = np.frombuffer(stream.digest(8 * cells.stop), np.int64)[cells.start :] | -(2**63)
            self._shown.append((image.start, keys))

    def __len__(self) -> int:
        return len(self.tokens)

    def ids(self, start: int, count: int) -> np.ndarray:
        if start + count <= len(self._prompt):
            return self._prompt[start : start + count].copy()
        return ids_of(self.tokens[start : start + count])

    def digest(self, length: int) -> bytes:
        """Of the first `length` tokens."""
        blocks, rest = divmod(length, self.block)
        while len(self._chain) <= blocks:
            self._chain.append(self._hash(len(self._chain) - 1, self.block))
        return self._hash(blocks, rest) if rest else self._chain[blocks]

    def boundaries(self, length: int) -> range:
        """The ends of the whole blocks within `length` tokens, last first."""
        return range(length - length % self.block, 0, -self.block)

    def _hash(self, blocks: int, count: int) -> bytes:
        keys = self.ids(first := blocks * self.block, count)
        for start, shown in self._shown:
            if (low := max(start, first)) < (high := min(start + len(shown), first + count)):
                keys[low - first : high - first] = shown[low - start : high - start]
        return blake2b(self._chain[blocks] + keys.tobytes(), digest_size=32).digest()


@dataclass(eq=False)
class Page:
    """On the device while it is pinned or `resident`, and otherwise on the host while it is `stored`."""

    slot: int | None = None
    """Its place in the pool."""
    host: Tensor | None = None
    pins: int = 0
    """By running requests."""
    resident: int = 0
    stored: int = 0
    """By how many prefixes on the device, and on the host."""


@dataclass(eq=False)
class Prefix:
    """All that it takes to go on after `length` tokens. Nothing writes to its state."""

    length: int
    digest: bytes
    blocks: list[bytes]
    """The hashes at its boundaries, last first, and then the empty text's."""
    pages: list[Page]
    state: list[Page]
    deferred: int
    hits: int = 0

    @property
    def held(self) -> list[Page]:
        return self.pages + self.state


class PrefixCache:
    """Prefixes leave the device least recently used first, whole, and for the host while that has room."""

    def __init__(self, pool: Pool, host_pages: int) -> None:
        self.pool, self.host_room = pool, host_pages
        self._empty = list(reversed(range(pool.geometry.scratch_pages, len(pool.memory))))
        self.size, self.pinned, self.on_host = len(self._empty), 0, 0
        self._resident: OrderedDict[bytes, Prefix] = OrderedDict()
        self._stored: OrderedDict[bytes, Prefix] = OrderedDict()
        self._lengths: defaultdict[bytes, Counter[int]] = defaultdict(Counter)  # by the last boundary's hash
        self._blocks: Counter[bytes] = Counter()

    @property
    def free(self) -> int:
        """Pages that `allocate` can give: those that are empty, or hold only prefixes."""
        return self.size - self.pinned

    @property
    def empty(self) -> int:
        return len(self._empty)

    def get(self, digest: bytes) -> Prefix | None:
        return self._resident.get(digest) or self._stored.get(digest)

    def find(self, text: Text, limit: int) -> Prefix | None:
        """The longest prefix of the first `limit` tokens."""
        for boundary in (*text.boundaries(limit), 0):
            for length in sorted(self._lengths.get(text.digest(boundary), ()), reverse=True):
                if length <= limit and (prefix := self.get(text.digest(length))):
                    return prefix
        return None

    def shared(self, text: Text, limit: int) -> int:
        """The last boundary up to which some prefix has the same tokens, with or without a state there."""
        return next((n for n in text.boundaries(limit) if text.digest(n) in self._blocks), 0)

    def allocate(self, count: int) -> list[Page]:
        """Pinned pages; at most `free`."""
        pages = [Page(self._slot()) for _ in range(count)]
        self._pin(pages)
        return pages

    def acquire(self, prefix: Prefix) -> None:
        """Pin all its pages, and only then find room for those on the host, which may evict."""
        self._pin(prefix.held)
        prefix.hits += 1
        if self._stored.pop(prefix.digest, None):
            for page in prefix.held:
                page.stored, page.resident = page.stored - 1, page.resident + 1
        self._resident[prefix.digest] = prefix
        self._resident.move_to_end(prefix.digest)
        arriving = [(page, page.host) for page in prefix.held if page.host is not None]
        self.on_host -= len(arriving)  # what they displace may take their room
        for page, host in arriving:
            page.slot, page.host = self._slot(), None
            self.pool.load(host, page.slot)

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.pins -= 1
            self.pinned -= not page.pins
            self._settle(page)

    def publish(self, text: Text, length: int, pages: list[Page], state: list[Page], deferred: int) -> Prefix:
        """Only pinned pages whose contents are complete, and only a prefix that is not there yet."""
        blocks = [text.digest(n) for n in (*text.boundaries(length), 0)]
        prefix = Prefix(length, text.digest(length), blocks, list(pages), list(state), deferred)
        for page in prefix.held:
            page.resident += 1
        self._resident[prefix.digest] = prefix
        self._lengths[blocks[0]][length] += 1
        self._blocks.update(blocks)
        return prefix

    def drop(self, prefix: Prefix) -> None:
        if self.get(prefix.digest) is not prefix:
            return
        resident = self._resident.pop(prefix.digest, None) is not None
        self._stored.pop(prefix.digest, None)
        _discount(self._blocks, prefix.blocks)
        _discount(self._lengths[prefix.blocks[0]], [prefix.length])
        if not self._lengths[prefix.blocks[0]]:
            del self._lengths[prefix.blocks[0]]
        for page in prefix.held:
            page.resident, page.stored = page.resident - resident, page.stored - (not resident)
        for page in prefix.held:
            (self._settle if resident else self._forget)(page)

    def clear(self) -> None:
        for prefix in [*self._stored.values(), *self._resident.values()]:
            self.drop(prefix)

    def _pin(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self.pinned += not page.pins
            page.pins += 1

    def _slot(self) -> int:
        while not self._empty:
            digest, prefix = self._resident.popitem(last=False)
            self._stored[digest] = prefix
            for page in prefix.held:
                page.resident, page.stored = page.resident - 1, page.stored + 1
            for page in prefix.held:
                self._settle(page)
        return self._empty.pop()

    def _settle(self, page: Page) -> None:
        """Write a page back when its last user on the device is gone, and no sooner."""
        if page.pins or page.resident or page.slot is None:
            return
        while page.stored and self.on_host >= self.host_room:
            self.drop(next(iter(self._stored.values())))
        if page.stored:
            page.host, self.on_host = self.pool.save(page.slot), self.on_host + 1
            self._empty.append(page.slot)
            page.slot = None
        self._forget(page)

    def _forget(self, page: Page) -> None:
        if not (page.pins or page.resident or page.stored):
            self.on_host -= page.host is not None
            self._empty += [] if page.slot is None else [page.slot]
            page.slot = page.host = None


def _discount(counter: Counter[Any], keys: Iterable[Any]) -> None:
    for key in keys:
        counter[key] -= 1
        if not counter[key]:
            del counter[key]
