"""Says where a shard's sequences and pictures lie in its files, and divides them for validation.

A side of the split is one more index into the same files, so no token is copied until the shards are joined.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megak3.data.images import ROW
from megak3.errors import DataError

# `source` counts in the shard's files, and `start`, `end` and `offset` within the index.
TABLES = {
    "sequences": np.dtype([("source", "<i8"), ("start", "<i8"), ("length", "<i4"), ("trained", "<i4")]),
    "documents": np.dtype([("end", "<i8"), ("hash", "<u8")]),
    "frames": np.dtype([*ROW.descr, ("source", "<i8")]),
}
SIZES = np.dtype([(x, "<i8") for x in (*TABLES, "tokens", "frame_bytes", "trained", "longest")])
EXACT = 1_000_000  # up to this many documents, the split is chosen with all of them in view
_BLOCK = 1 << 16  # documents handled at a time

Append = Callable[[str, Any], None]


@contextmanager
def appending(prefix: Path) -> Iterator[Append]:
    """A function that adds bytes to PREFIX.NAME. No bytes make no file."""
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}

        def append(name: str, data: Any) -> None:
            if len(data):
                if name not in files:
                    files[name] = stack.enter_context(open(f"{prefix}.{name}", "wb"))
                files[name].write(data)

        yield append
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())


def read_runs(path: str, starts: Sequence[int], stops: Sequence[int]) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        data = b"".join(os.pread(file.fileno(), b - a, a) for a, b in zip(starts, stops, strict=True))
        if len(data) == sum(stops) - sum(starts):
            return data
    raise DataError(
        f"{path} is missing or cut short; delete its folder and the job-* folder, and repeat the command"
    )


class IndexWriter:
    """Its user appends `sizes` in the end, under that name."""

    def __init__(self, append: Append) -> None:
        self._append, self.sizes = append, np.zeros(1, SIZES)

    def add(self, sequences: np.ndarray, documents: np.ndarray, frames: np.ndarray) -> None:
        """Documents' ends and frames' tokens count from the first of these sequences. All are changed."""
        sizes, lengths = self.sizes[0], sequences["length"].astype(np.int64)
        ends = lengths.cumsum()
        longest = np.diff(ends[documents["end"] - 1], prepend=0).max(initial=0)
        sequences["start"] = sizes["tokens"] + ends - lengths
        documents["end"] += sizes["sequences"]
        frames["start"] += sizes["tokens"]
        frames["stop"] += sizes["tokens"]
        frames["offset"] = sizes["frame_bytes"] + frames["size"].cumsum() - frames["size"]
        for name, table in zip(TABLES, (sequences, documents, frames), strict=True):
            self._append(name, table.tobytes())
            sizes[name] += len(table)
        sizes["tokens"] += lengths.sum()
        sizes["frame_bytes"] += frames["size"].sum()
        sizes["trained"] += sequences["trained"].sum()
        sizes["longest"] = max(sizes["longest"], longest)


class Index:
    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        self.sizes = np.frombuffer(read_runs(f"{prefix}.sizes", [0], [SIZES.itemsize]), SIZES)[0]

    def rows(self, table: str, start: int, stop: int) -> np.ndarray:
        dtype = TABLES[table]
        if start >= stop:
            return np.zeros(0, dtype)
        data = read_runs(f"{self._prefix}.{table}", [start * dtype.itemsize], [stop * dtype.itemsize])
        return np.frombuffer(data, dtype)

    def hashes(self) -> np.ndarray:
        return self.rows("documents", 0, int(self.sizes["documents"]))["hash"]

    def below(self, table: str, column: str, value: int) -> int:
        """How many rows have less than `value` there."""
        return bisect_left(
            range(self.sizes[table]), value, key=lambda n: self.rows(table, n, n + 1)[column][0]
        )

    def gather(self, path: str, width: int, table: str, start: int, stop: int) -> bytes:
        """Elements [start, stop) of what the sequences or the frames take from `path`."""
        place, size = ("start", "length") if table == "sequences" else ("offset", "size")
        rows = self.rows(table, self.below(table, place, start + 1) - 1, self.below(table, place, stop))
        starts, stops = rows["source"].copy(), rows["source"] + rows[size]
        starts[0] += start - rows[place][0]
        stops[-1] = rows["source"][-1] + stop - rows[place][-1]
        apart = starts[1:] != stops[:-1]
        starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
        return read_runs(path, (starts * width).tolist(), (stops * width).tolist())


def choose_exactly(hashes: np.ndarray, count: int) -> tuple[np.ndarray, bool]:
    """Which `count` documents to hold out, and whether copies had to be parted for that.

    Those with the smallest hashes, less any whose copies are too many. So a large input makes nearly the same
    choice with a threshold.
    """
    _, group, copies = np.unique(hashes, return_inverse=True, return_counts=True)
    taken, room = np.zeros(len(copies), bool), count
    for number in np.flatnonzero(copies <= count).tolist():
        if not room:
            break
        if copies[number] <= room:
            taken[number], room = True, room - copies[number]
    if 2 * room <= count:
        return taken[group], False
    if (near := (copies > count) & (copies <= min(2 * count, len(hashes) - 1))).any():
        return group == np.argmax(near), False
    places = np.random.PCG64(0).random_raw(len(hashes)).argsort(kind="stable")
    return np.isin(np.arange(len(hashes)), places[:count]), True


def divide(whole: Index, sides: Sequence[Path], held_out: Callable[[int, np.ndarray], np.ndarray]) -> None:
    """Write the indexes for training and validation. `held_out` gets a document's number, and hashes."""
    with appending(sides[0]) as to_train, appending(sides[1]) as to_valid:
        writers, first, count = [IndexWriter(to_train), IndexWriter(to_valid)], 0, whole.sizes["documents"]
        for at in range(0, count, _BLOCK):
            documents = whole.rows("documents", at, min(at + _BLOCK, count))
            sequences = whole.rows("sequences", first, documents["end"][-1])
            tokens = sequences["start"][0], sequences["start"][-1] + sequences["length"][-1]
            frames = whole.rows("frames", *(whole.below("frames", "start", x) for x in tokens))
            owners = np.searchsorted(sequences["start"], frames["start"], "right") - 1
            counts, first = np.diff(documents["end"], prepend=first), documents["end"][-1]
            valid = held_out(at, documents["hash"])
            for writer, chosen in zip(writers, (~valid, valid), strict=True):
                kept, own = np.repeat(chosen, counts), documents[chosen]
                own["end"] = counts[chosen].cumsum()
                left_out = tokens[0] + np.where(kept, 0, sequences["length"]).cumsum(dtype=np.int64)
                shown = frames[kept[owners]]
                for column in ("start", "stop"):
                    shown[column] -= left_out[owners[kept[owners]]]
                writer.add(sequences[kept], own, shown)
        for append, writer in zip((to_train, to_valid), writers, strict=True):
            append("sizes", writer.sizes.tobytes())
