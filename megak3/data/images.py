"""PREFIX.images: a corpus's picture files as they came, and where their placeholders lie in its tokens.

A header, then the files end to end, then a table with a row for each frame, in the order of the tokens.
"""

from __future__ import annotations

import os
import shutil
import struct
import tempfile
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from megak3.data.files import DataFile, FileArray
from megak3.data.pictures import Picture, patches
from megak3.errors import DataError

if TYPE_CHECKING:
    from megak3.layers.image import Image

_HEADER = struct.Struct("<8sQQQQ")  # magic, version, the corpus's tokens, frames, the table's offset
_MAGIC, _VERSION = b"MK3IMAGE", 1
ROW = np.dtype([(name, "<i8") for name in ("start", "stop", "width", "height", "offset", "size", "crc")])


class ImageFile:
    """`tokens` is the length of its corpus."""

    def __init__(self, data: DataFile, tokens: int) -> None:
        self.path, self._data, header = data.path, data, data[: _HEADER.size]
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise self._error("is truncated, or is not an image file of megak3's")
        _, version, own_tokens, frames, offset = _HEADER.unpack(header)
        if version != _VERSION:
            raise DataError(
                f"{self.path} has version {version}, and this megak3 reads {_VERSION}; upgrade it"
            )
        if not frames or len(data) != offset + frames * ROW.itemsize:
            raise self._error("is truncated or damaged")
        self._table = FileArray(data, ROW, frames, offset)
        self.first_placeholder = int(self._table[0]["start"])
        if own_tokens != tokens or not 0 <= self.first_placeholder < tokens:
            raise self._error("belongs to other token files")
        self.frames = frames

    @property
    def crc(self) -> int:
        return zlib.crc32(self._table[:256].tobytes() + self._table[-256:].tobytes())

    def spans(self, start: int, stop: int) -> Iterator[range]:
        """The placeholders that lie in tokens [start, stop), counted from `start`."""
        for row in self._rows(start, stop):
            yield range(max(row["start"], start) - start, min(row["stop"], stop) - start)

    def images(self, start: int, stop: int, position: int = 0) -> Iterator[Image]:
        """Decode the images that tokens [start, stop) show, for a row that has those from `position` on."""
        import torch

        from megak3.layers.image import Grid, Image, Window, in_cells

        for first, group in groupby(self._rows(start, stop), lambda row: int(row["start"])):
            rows = list(group)
            pixels = patches(
                [self._file(row) for row in rows], (int(rows[0]["width"]), int(rows[0]["height"]))
            )
            grid = Grid(*pixels.shape[:3])
            shown = Window(grid, range(max(start - first, 0), min(stop - first, grid.cells)))
            yield Image(in_cells(torch.from_numpy(pixels), grid), shown, position + max(first - start, 0))

    def _rows(self, start: int, stop: int) -> np.ndarray:
        first = bisect_right(self._table, start, key=itemgetter("stop"))
        return self._table[first : bisect_left(self._table, stop, key=itemgetter("start"))]

    def _file(self, row: np.void) -> bytes:
        data = self._data[row["offset"] : row["offset"] + row["size"]]
        if _checksum(data, *row.item()[:4]) != row["crc"]:
            raise self._error(f"is damaged: the image at token {row['start']:,} does not match its checksum")
        return data

    def _error(self, problem: str) -> DataError:
        return DataError(f"{self.path} {problem}; copy the file again, or rerun `megak3 prepare`")


class ImageWriter:
    """Writes in constant memory. Call `finish` inside the `with` block. No pictures make no file."""

    def __init__(self, path: Path) -> None:
        self._path, self._frames = path, 0

    def __enter__(self) -> Self:
        with ExitStack() as files:
            self._file = files.enter_context(self._path.open("wb"))
            self._table = files.enter_context(tempfile.TemporaryFile(dir=self._path.parent))
            self._files = files.pop_all()
        self._file.seek(_HEADER.size)
        return self

    def add(self, start: int, picture: Picture) -> None:
        """`start` is the index of its first placeholder in the corpus, and must ascend."""
        place = (start, start + picture.tokens, *picture.size)
        for data in picture.frames:
            row = (*place, self._file.tell(), len(data), _checksum(data, *place))
            self._table.write(np.array(row, ROW).tobytes())
            self._file.write(data)
            self._frames += 1

    def finish(self, tokens: int) -> None:
        if not self._frames:
            self._path.unlink()
            return
        offset = self._file.tell()
        self._table.seek(0)
        shutil.copyfileobj(self._table, self._file)
        self._file.seek(0)
        self._file.write(_HEADER.pack(_MAGIC, _VERSION, tokens, self._frames, offset))
        self._file.flush()
        os.fsync(self._file.fileno())

    def __exit__(self, *_: Any) -> None:
        self._files.close()


def images_header(tokens: int, frames: int, frame_bytes: int) -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, tokens, frames, _HEADER.size + frame_bytes)


def placed_rows(frames: np.ndarray, tokens_before: int, bytes_before: int) -> np.ndarray:
    """The table's rows for `frames`, which count from their shard's start, with the CRC of their bytes."""
    rows = np.zeros(len(frames), ROW)
    shifts = {"start": tokens_before, "stop": tokens_before, "offset": _HEADER.size + bytes_before}
    for name in ROW.names or ():
        rows[name] = frames[name] + shifts.get(name, 0)
    for row in rows:
        zeros = bytes(int(row["size"]))  # a CRC is linear, so the file need not be read again
        row["crc"] ^= _checksum(zeros, *row.item()[:4]) ^ zlib.crc32(zeros)
    return rows


def _checksum(data: bytes, *place: int) -> int:
    return zlib.crc32(data, zlib.crc32(struct.pack("<4q", *place)))
