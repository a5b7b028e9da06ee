"""Cuts the input into shards: parts of large files, and runs of small ones."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megak3.data.formats import line_start
from megak3.data.inputs import Input, stamp
from megak3.data.records import Reader
from megak3.errors import DataError

SMALLEST, LARGEST = 1 << 21, 1 << 28  # bytes of input in a shard
_SHARDS = 1024  # aimed at, between those sizes
_FILE_COST = 4096  # what a file weighs beyond its bytes


class Part(NamedTuple):
    path: str
    field: str | None
    valid: bool
    stamp: list[int]
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> range | None:
        """None for a whole file."""
        return None if self.size == self.stamp[0] else range(self.start, self.stop)

    def reader(self, reader: Reader) -> Reader:
        return reader.for_input(self.field)

    def open(self) -> BinaryIO:
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise DataError(f"cannot read {self.path}: {error.strerror}") from error


def whole_files(inputs: Sequence[Input]) -> list[Part]:
    """Those for training come first."""
    parts = []
    for path, field, valid in sorted(inputs, key=lambda x: x.valid):
        if not (found := stamp(path)):
            raise DataError(f"{path} does not exist")
        parts.append(Part(str(path), field, valid, found, 0, found[0]))
    return parts


def shard_size(files: Sequence[Part], earlier: int = 0) -> int:
    """An unfinished job's size is kept if it is near, so that removing a file does not cut all anew."""
    size = min(max(SMALLEST, 1 << (sum(map(_weight, files)) // _SHARDS).bit_length()), LARGEST)
    return earlier if size / 8 <= earlier <= size * 8 else size


def cut(files: Sequence[Part], reader: Reader, size: int) -> Iterator[list[Part]]:
    """Whether a shard ends after a small file depends on that file alone, so a change stays local."""
    run: list[Part] = []
    few = sum(map(_weight, files)) < size
    for file in files:
        large = not few and 4 * _weight(file) >= size
        if run and (large or run[-1].valid != file.valid):
            yield run
            run = []
        if file.size > 2 * size:
            with file.open() as opened:
                cuts = file.reader(reader).cuts(Path(file.path), opened, size)
            yield from ([file._replace(start=a, stop=b)] for a, b in pairwise([*cuts, file.size]))
            continue
        run.append(file)
        if large or (not few and int(digest(os.path.abspath(file.path)), 16) % size < _weight(file)):
            yield run
            run = []
    if run:
        yield run


def shard_key(parts: Sequence[Part], settings: str) -> str:
    """Names the tokens that these parts give, wherever the command is run and whatever else it reads."""
    return digest([settings, [(os.path.abspath(x.path), x.field, x.stamp, x.start, x.stop) for x in parts]])


def digest(value: Any) -> str:
    return blake2b(json.dumps(value).encode(), digest_size=16).hexdigest()


def _weight(file: Part) -> int:
    return file.size + _FILE_COST


class Lines:
    """Turns a part's line numbers into its file's. They are counted only for a message that is shown."""

    def __init__(self) -> None:
        self._counted: dict[str, tuple[int, int]] = {}

    def locate(self, message: str, part: Part) -> str:
        found = re.match(rf"({re.escape(part.path)}, line )(\d+)", message)
        if not found or not part.start:
            return message
        return f"{found[1]}{int(found[2]) + self._before(part)}{message[found.end() :]}"

    def _before(self, part: Part) -> int:
        with part.open() as file:
            stop, known = line_start(file, part.start), self._counted.get(part.path, (0, 0))
            at, lines = known if known[0] <= stop else (0, 0)
            file.seek(at)
            last = b""
            while block := file.read(min(1 << 20, stop - file.tell())):
                lines += block.count(b"\n") + block.count(b"\r") - (last + block).count(b"\r\n")
                last = block[-1:]
        self._counted[part.path] = stop, lines
        return lines
