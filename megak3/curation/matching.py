"""The second pass: finds copies over all shards, and divides what is kept into train and validation."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from megak3.curation.frames import FRAME, frame_bands, seen_in
from megak3.curation.scan import ROW
from megak3.curation.settings import Matching
from megak3.curation.words import HASHES, MIX
from megak3.errors import DataError

TRAIN, VALID, EXACT, NEAR, IMAGES = range(5)
# `of` is the kept document that a copy repeats. `reuses` marks a kept record whose images came before.
FATE = np.dtype([("kind", "u1"), ("of", "<i8"), ("similarity", "<f4"), ("reuses", "?"), ("crowded", "?")])

DEPTH = 64  # documents met in one bucket. Without a limit, a shared template takes quadratic time
_MISSED = 1e-3  # the chance that a pair right at the threshold shares no band
_SLACK = 0.15  # four standard deviations of a signature's estimate
_PROMPT = 50  # shingles. A shorter text beside images, such as "Describe this.", ties no records together
_NO_FRAMES = np.zeros(0, FRAME)


class Buckets:
    """For each band, every row points to the one before it that has the same key."""

    def __init__(self, bands: Iterable[np.ndarray], count: int, used: np.ndarray) -> None:
        self.end = len(used)
        self.before = np.full((self.end + 1, count), self.end, np.min_scalar_type(self.end))
        self.gone = np.zeros(self.end + 1, bool)
        self.bands, rows = np.arange(count), np.flatnonzero(used)
        for band, columns in enumerate(bands):
            keys = np.zeros(len(rows), np.uint64)
            for column in columns.T:
                keys = keys * MIX + column[rows]
            order = np.argsort(keys, kind="stable")
            same = np.diff(keys[order]) == 0
            self.before[rows[order[1:][same]], band] = rows[order[:-1][same]]
        self.shared = self.before[:-1].min(axis=1) < self.end

    def earlier(self, row: int) -> tuple[np.ndarray, bool]:
        """The earlier rows of its buckets that are not gone, and whether DEPTH hid some. Ask in order."""
        at, found = self.before[row], list[np.ndarray]()
        while (gone := self.gone[at]).any():
            at[gone] = self.before[at[gone], self.bands[gone]]  # in place, so that later rows skip them too
        while at.min() < self.end and len(found) < DEPTH:
            found.append(at)
            at = self.before[at, self.bands]
        return np.unique(np.array([[self.end] * len(at), *found]))[:-1], bool(at.min() < self.end)


def band_width(similarity: float) -> int:
    """The most hashes in a band, and so the fewest false candidates, that miss few enough pairs."""
    return max(n for n in range(1, 17) if (1 - similarity**n) ** (HASHES // n) <= _MISSED)


def row_starts(folders: Sequence[Path]) -> np.ndarray:
    """The number of each shard's first document, and then of all."""
    return np.cumsum([0] + [(folder / "rows").stat().st_size // ROW.itemsize for folder in folders])


class _Matcher:
    """A document goes only for its likeness to one that stays, so a chain of edits is not cut to one link."""

    def __init__(self, folders: Sequence[Path], settings: Matching) -> None:
        self.settings = settings
        self.starts = row_starts(folders)
        self.rows = np.empty(self.starts[-1], ROW)
        for folder, start, end in zip(folders, self.starts, self.starts[1:], strict=False):
            self.rows[start:end] = np.fromfile(folder / "rows", ROW)
        self.sizes, self.counts, self.signatures = (self.rows[x] for x in ("shingles", "frames", "signature"))
        self.frame_starts = np.append(0, self.counts.cumsum())
        self.mapped = lru_cache(128)(
            lambda i, name, kind: np.asarray(np.memmap(folders[i] / name, kind, "r"))
        )
        self.fates = np.zeros(len(self.rows), FATE)
        self.parents = np.arange(len(self.rows))

    def run(self) -> None:
        settings, fates = self.settings, self.fates
        _, firsts, inverse = np.unique(self.rows["digest"], return_index=True, return_inverse=True)
        first = firsts[inverse]
        fresh = first == np.arange(len(first))
        width = band_width(settings.valid_similarity if settings.valid_fraction else settings.similarity)
        bands = [self.signatures[:, at : at + width] for at in range(0, HASHES - width + 1, width)]
        compared = settings.dedup == "near" or settings.valid_fraction > 0
        texts = Buckets(bands, len(bands), fresh & (self.sizes > 0) & compared)
        owners = np.repeat(np.arange(len(first)), self.counts)
        pictured = np.flatnonzero(np.diff(self.frame_starts[self.starts]))
        hashes = [self.mapped(shard, "frames", FRAME)["bits"].copy() for shard in pictured]
        bands = frame_bands(np.concatenate([_NO_FRAMES["bits"], *hashes]))
        pictures = Buckets(bands, len(bands), fresh[owners])
        suspects = texts.shared.copy()
        suspects[owners[pictures.shared]] = True

        for index in map(int, np.flatnonzero(suspects)):
            by_text, fates["crowded"][index] = texts.earlier(index)
            own = range(self.frame_starts[index], self.frame_starts[index + 1])
            by_image = np.unique(np.concatenate([owners[:0], *(owners[pictures.earlier(x)[0]] for x in own)]))
            if self._is_a_copy(index, by_text, by_image[by_image != index]):
                texts.gone[index] = pictures.gone[own.start : own.stop] = True

        repeats = np.flatnonzero(~fresh)
        fates[repeats] = fates[first[repeats]]  # a repeat of a near-copy is a near-copy of the same one
        exact = repeats[fates["kind"][repeats] == TRAIN]
        fates["kind"][exact], fates["of"][exact], fates["similarity"][exact] = EXACT, first[exact], 1

    def _is_a_copy(self, index: int, by_text: np.ndarray, by_image: np.ndarray) -> bool:
        """If it is not, it joins the groups of those that it resembles."""
        settings, frames = self.settings, self._frames(index)
        estimates = (self.signatures[by_text] == self.signatures[index]).mean(axis=1)
        if settings.dedup == "near":
            likely = by_text[estimates >= settings.similarity - _SLACK]
            for other in np.union1d(likely, by_image) if len(by_image) else likely:
                similarity = self._similarity(index, other)
                if similarity >= settings.similarity and self._same_pictures(index, other):
                    self.fates[index] = NEAR, other, similarity, False, False
                    return True
        linked, reused = [], np.zeros(len(frames), bool)
        for other in by_image:
            if (seen := seen_in(frames, self._frames(other))).any():
                linked.append(other)
                reused |= seen
        if linked and reused.all():
            if settings.repeated_images == "remove":
                self.fates[index] = IMAGES, linked[0], self._similarity(index, linked[0]), False, False
                return True
            self.fates["reuses"][index] = True
        if settings.valid_fraction:
            for other in linked:
                self._join(index, other)
            if not len(frames) or self.sizes[index] >= _PROMPT:
                for other in by_text[estimates >= settings.valid_similarity - _SLACK]:
                    apart = self._root(other) != self._root(index)
                    if apart and self._similarity(index, other) >= settings.valid_similarity:
                        self._join(index, other)
        return False

    def _similarity(self, one: int, other: int) -> float:
        """Jaccard's, from the shingles themselves."""
        if not (self.sizes[one] and self.sizes[other]):
            return float(self.sizes[one] == self.sizes[other])
        both = np.sort(np.concatenate([self._shingles(one), self._shingles(other)]))
        shared = np.count_nonzero(both[1:] == both[:-1])
        return float(shared / (len(both) - shared))

    def _shingles(self, index: int) -> np.ndarray:
        shard, start = int(self.starts.searchsorted(index, "right")) - 1, self.rows["start"][index]
        return self.mapped(shard, "shingles", "<u4")[start : start + self.sizes[index]]

    def _frames(self, index: int) -> np.ndarray:
        if not self.counts[index]:
            return _NO_FRAMES
        shard = int(self.starts.searchsorted(index, "right")) - 1
        start = self.frame_starts[index] - self.frame_starts[self.starts[shard]]
        return self.mapped(shard, "frames", FRAME)[start : start + self.counts[index]]

    def _same_pictures(self, one: int, other: int) -> bool:
        ours, theirs = self._frames(one), self._frames(other)
        if not (len(ours) and len(theirs)):
            return len(ours) == len(theirs)
        return all(
            seen_in(a, b).mean() >= self.settings.similarity for a, b in ((ours, theirs), (theirs, ours))
        )

    def _root(self, index: int) -> int:
        while (parent := self.parents[index]) != index:
            self.parents[index] = self.parents[parent]
            index = parent
        return index

    def _join(self, one: int, other: int) -> None:
        low, high = sorted((self._root(one), self._root(other)))
        self.parents[high] = low

    def hold_out(self) -> None:
        """Whole groups, in the order of their first documents' digests, as long as they fit."""
        kept, fraction = np.flatnonzero(self.fates["kind"] == TRAIN), self.settings.valid_fraction
        while (self.parents != (higher := self.parents[self.parents])).any():
            self.parents = higher
        roots, sizes = np.unique(self.parents[kept], return_counts=True)
        if len(roots) == 1:
            raise DataError(
                f"--valid-fraction {fraction}: the {len(kept):,} document(s) left are one group of similar "
                "ones; raise --valid-similarity, or divide text files with --document paragraph"
            )

        def fitting(room: int) -> Iterator[int]:
            for group in np.argsort(self.rows["digest"][roots]):
                if sizes[group] <= room:
                    yield roots[group]
                    if not (room := room - sizes[group]):
                        return

        chosen = list(fitting(min(round(fraction * len(kept)), len(kept) - 1))) or [roots[sizes.argmin()]]
        self.fates["kind"][kept[np.isin(self.parents[kept], chosen)]] = VALID


def match(folders: Sequence[Path], settings: Matching) -> np.ndarray:
    """The fate of each document that passed the filters, in input order."""
    matcher = _Matcher(folders, settings)
    matcher.run()
    if settings.valid_fraction and len(matcher.rows):
        matcher.hold_out()
    return matcher.fates
