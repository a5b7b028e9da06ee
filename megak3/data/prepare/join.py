"""Joins shards into one corpus. Any range of any of its files can be written alone, with its checksums.

The ranges are whole numbers of MiB, so no two nodes write to one page of a file, which NFS would garble.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megak3.data import checksums
from megak3.data.corpus import index_header, mask_header, token_dtype
from megak3.data.files import BLOCK, block_checksums
from megak3.data.images import ROW, images_header, placed_rows
from megak3.data.prepare.shard_index import SIZES, TABLES, Index, appending, read_runs

_STARTS = np.dtype([*SIZES.descr, ("number", "<i8"), ("key", "S32")])


class _Shard(NamedTuple):
    files: Path
    tables: Index
    before: np.void
    """The sizes of all the shards before it."""


class _Section(NamedTuple):
    """The part of a file that has `width` bytes for each of the corpus's `unit`."""

    unit: str
    width: int
    read: Callable[[_Shard, int, int], bytes]


@dataclass(frozen=True)
class Join:
    """One corpus. `places` gives, for a shard's number and key, the prefixes of its files and its index."""

    prefix: Path
    places: Callable[[int, str], tuple[Path, Path]]
    vocab_size: int
    chat: bool
    pairs: bool
    span: int
    """Chunks in a range."""

    def lay_out(self, shards: Sequence[tuple[int, str]]) -> dict[str, int]:
        """Work out where each shard goes, make the files at their full size, and give the totals."""
        starts = np.zeros(len(shards) + 1, _STARTS)
        sizes = np.array([Index(self.places(*shard)[1]).sizes for shard in shards], SIZES)
        for name in SIZES.names or ():
            starts[name][1:] = (np.maximum if name == "longest" else np.add).accumulate(sizes[name])
        starts["number"][:-1], starts["key"][:-1] = [x for x, _ in shards], [x for _, x in shards]
        with appending(self.prefix) as append:
            append("starts", starts.tobytes())
        for suffix, size in self._sizes().items():
            with open(f"{self.prefix}{suffix}", "wb") as file:
                file.truncate(size)
        return {name: int(starts[-1][name]) for name in SIZES.names or ()}

    def ranges(self) -> list[tuple[str, int]]:
        step = self.span * checksums.CHUNK
        return [(suffix, at) for suffix, size in self._sizes().items() for at in range(0, size, step)]

    def write(self, suffix: str, start: int) -> None:
        starts, chunk = self._starts(), checksums.CHUNK
        sections, stop = (
            self._sections(starts[-1])[suffix],
            min(start + self.span * chunk, self._sizes()[suffix]),
        )
        with open(f"{self.prefix}{suffix}", "r+b") as file, appending(self.prefix) as append:
            file.seek(start)
            for at in range(start, stop, chunk):
                file.write(data := b"".join(self._read(sections, starts, at, at + chunk)))
                append(f"sums{suffix}.{start}", np.array(block_checksums(data), "<u4").tobytes())
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> None:
        files = {suffix: (size, self._sums(suffix, size)) for suffix, size in self._sizes().items()}
        checksums.store_checksums(self.prefix, files)

    def _sums(self, suffix: str, size: int) -> Iterator[np.ndarray]:
        step, each = self.span * checksums.CHUNK, checksums.CHUNK // BLOCK
        for start in range(0, size, step):
            blocks = -(-min(step, size - start) // BLOCK)
            sums = np.frombuffer(read_runs(f"{self.prefix}.sums{suffix}.{start}", [0], [4 * blocks]), "<u4")
            yield from (sums[at : at + each] for at in range(0, blocks, each))

    def _starts(self) -> np.ndarray:
        return np.memmap(f"{self.prefix}.starts", _STARTS, "r")

    def _sizes(self) -> dict[str, int]:
        total = self._starts()[-1]
        return {suffix: sum(_size(x, total) for x in own) for suffix, own in self._sections(total).items()}

    def _sections(self, total: np.void) -> dict[str, list[bytes | _Section]]:
        width = token_dtype(self.vocab_size).itemsize
        files: dict[str, list[bytes | _Section]] = {
            ".bin": [_Section("tokens", width, partial(_gather, "tokens", width, "sequences"))],
            ".idx": [
                index_header(self.vocab_size, total["sequences"], total["documents"]),
                _Section("sequences", 4, _lengths),
                _Section("sequences", 8, partial(_offsets, width)),
                bytes(8),
                _Section("documents", 8, _marks),
            ],
        }
        if self.chat:
            mask = _Section("tokens", 1, partial(_gather, "mask", 1, "sequences"))
            files[".mask"] = [mask_header(self.pairs), mask]
        if total["frames"]:
            files[".images"] = [
                images_header(total["tokens"], total["frames"], total["frame_bytes"]),
                _Section("frame_bytes", 1, partial(_gather, "pictures", 1, "frames")),
                _Section("frames", ROW.itemsize, _frames),
            ]
        return files

    def _read(
        self, sections: Sequence[bytes | _Section], starts: np.ndarray, start: int, stop: int
    ) -> Iterator[bytes]:
        for section in sections:
            size = _size(section, starts[-1])
            low, high, start, stop = max(start, 0), min(stop, size), start - size, stop - size
            if low >= high:
                continue
            if isinstance(section, bytes):
                yield section[low:high]
                continue
            first, last, width = low // section.width, -(-high // section.width), section.width
            data = b"".join(self._elements(section, starts, first, last))
            yield data[low - first * width : high - first * width]

    def _elements(self, section: _Section, starts: np.ndarray, first: int, last: int) -> Iterator[bytes]:
        edges = starts[section.unit]
        most = checksums.CHUNK // TABLES[section.unit].itemsize if section.unit in TABLES else last
        while first < last:
            at = bisect_right(edges, first) - 1
            files, index = self.places(int(starts["number"][at]), starts["key"][at].decode())
            before, end = int(edges[at]), min(last, first + most, int(edges[at + 1]))
            yield section.read(_Shard(files, Index(index), starts[at]), first - before, end - before)
            first = end


def _size(section: bytes | _Section, total: np.void) -> int:
    return len(section) if isinstance(section, bytes) else section.width * int(total[section.unit])


def _gather(name: str, width: int, table: str, shard: _Shard, start: int, stop: int) -> bytes:
    return shard.tables.gather(f"{shard.files}.{name}", width, table, start, stop)


def _lengths(shard: _Shard, start: int, stop: int) -> bytes:
    return shard.tables.rows("sequences", start, stop)["length"].tobytes()


def _offsets(width: int, shard: _Shard, start: int, stop: int) -> bytes:
    return ((shard.tables.rows("sequences", start, stop)["start"] + shard.before["tokens"]) * width).tobytes()


def _marks(shard: _Shard, start: int, stop: int) -> bytes:
    return (shard.tables.rows("documents", start, stop)["end"] + shard.before["sequences"]).tobytes()


def _frames(shard: _Shard, start: int, stop: int) -> bytes:
    rows = shard.tables.rows("frames", start, stop)
    return placed_rows(rows, shard.before["tokens"], shard.before["frame_bytes"]).tobytes()
