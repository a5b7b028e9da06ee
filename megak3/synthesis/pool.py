"""The user's texts and sub-tasks, tokenised once into a scratch file, from which documents draw at random."""

import json
import random
import zlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megak3.data.pictures import Picture
from megak3.data.records import Passage, Reader, interleave, read_items, read_objects
from megak3.errors import DataError
from megak3.synthesis.pieces import Piece, Speller


class Pool:
    """Memory holds only the entries' offsets in `file`."""

    def __init__(self, file: BinaryIO, speller: Speller) -> None:
        self._file, self.speller = file, speller
        self.texts, self.pictured, self.tasks = array("q"), array("q"), array("q")
        self.tokens = self.long_tasks = self.crc = 0

    def add_texts(self, path: Path, reader: Reader, longest: int) -> None:
        """Each is divided into entries of at most `longest` tokens."""
        with path.open("rb") as file:
            for passage in reader.pieces(path, file):
                if not passage.text.strip() and not passage.pictures:
                    continue
                rest = self.speller.passage(passage)
                self.tokens += len(rest)
                while rest:
                    piece, rest = self.speller.cut(rest, longest)
                    if not piece:
                        raise DataError(
                            f"{path} has an image of more than {longest:,} tokens, a quarter of --length; "
                            "lower --max-patches (four make a token), or raise --length"
                        )
                    self.texts.append(offset := self._write(piece))
                    if any(len(picture.frames) == 1 for _, _, picture in piece.pictures):
                        self.pictured.append(offset)

    def add_tasks(self, path: Path, reader: Reader, longest: int) -> None:
        """One of more than `longest` tokens is only counted: a shorter context might lack the answer."""
        for place, record in read_objects(path):
            try:
                context, question, answer = (_text(record, key) for key in ("context", "question", "answer"))
                passage = Passage(context, closes=True)
                if items := reader.image_field and record.get(reader.image_field):
                    passage = interleave(context, read_items(items, path.parent, reader.max_patches))
            except DataError as problem:
                if reader.on_bad is None:
                    raise DataError(f"{place}: {problem}; --skip-bad skips such records") from None
                reader.on_bad(DataError(f"{place}: {problem}"))
                continue
            piece = self.speller.passage(passage)
            if len(piece) + len(self.speller.text(question + answer)) > longest:
                self.long_tasks += 1
            else:
                self.tasks.append(self._write(piece, question.strip(), answer.strip()))

    def read(self, offset: int) -> tuple[Piece, list[str]]:
        """An entry, and a sub-task's question and answer."""
        self._file.seek(offset)
        size, notes, described = json.loads(self._file.readline())
        tokens = np.frombuffer(self._file.read(4 * size), np.int32)
        pictures = [
            (a, b, Picture(tuple(map(self._file.read, sizes)), tuple(original), tuple(shrunk)))
            for a, b, sizes, original, shrunk in described
        ]
        return Piece(tokens, pictures), notes

    def shuffled(self, offsets: Sequence[int], rng: random.Random) -> Iterator[tuple[Piece, list[str]]]:
        """Each entry once. Fisher and Yates's shuffle, keeping only what has moved."""
        moved: dict[int, int] = {}
        for last in reversed(range(len(offsets))):
            place = rng.randint(0, last)
            chosen, moved[place] = moved.get(place, place), moved.get(last, last)
            yield self.read(offsets[chosen])

    def _write(self, piece: Piece, *notes: str) -> int:
        offset = self._file.tell()
        described = [(a, b, [*map(len, x.frames)], x.original, x.size) for a, b, x in piece.pictures]
        self._file.write(json.dumps([len(piece), notes, described]).encode() + b"\n")
        self._file.write(tokens := piece.tokens.astype(np.int32).tobytes())
        self.crc = zlib.crc32(tokens, self.crc)
        self._file.writelines(frame for _, _, picture in piece.pictures for frame in picture.frames)
        return offset


def _text(record: dict[str, Any], key: str) -> str:
    if key not in record:
        raise DataError(f"a sub-task needs context, question and answer, and this has {list(record)[:12]}")
    if type(record[key]) not in (str, int, float) or not (text := str(record[key])).strip():
        raise DataError(f"its {key} must be some text or a number, not {json.dumps(record[key])[:40]}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise DataError(f"its {key} holds half of a surrogate pair") from None
    return text
