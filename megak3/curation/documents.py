"""Reads what `prepare` reads, but keeps each document's place and its other fields."""

import base64
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from megak3.data.formats import line_start, parquet_rows
from megak3.data.inputs import stamp
from megak3.data.records import MAX_RECORD, Passage, Reader
from megak3.errors import DataError

_BLOCK = 1 << 22


class Place(NamedTuple):
    file: str
    unit: str
    """`line`, Parquet's `row`, or the `record` of a JSON array."""
    number: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class Document(NamedTuple):
    place: Place
    text: str
    frames: list[bytes]
    """The files of its images, and of its clips' frames."""
    line: bytes
    """The record to write, with the text under `text` and the images under `images`."""


class Source(NamedTuple):
    """A file, or a part of a large one."""

    path: Path
    stamp: list[int]
    field: str | None
    """As an `Input`'s."""
    part: range | None = None


@dataclass(frozen=True)
class _WholeReader(Reader):
    """Notes the record behind the passage that it has just given."""

    part: range | None = None
    images: dict[str, list[int]] = field(default_factory=dict)
    """The stamp of each image file that a record has named."""
    last: dict[str, Any] = field(default_factory=dict)

    def _documents(self, path: Path, unit: str, records: Iterable[tuple[int, Any]]) -> Iterator[Passage]:
        def noted(records: Iterable[tuple[int, Any]], before: int) -> Iterator[tuple[int, Any]]:
            for number, record in records:
                self.last.update(unit=unit, number=before + number)
                yield before + number, record

        with path.open("rb") as file:
            before = 0
            if unit == "row":
                columns = [self.field] * bool(self.field) + pq.read_schema(file).names
                records = parquet_rows(path, file, columns, (), self.part)
            elif self.part:
                end = line_start(file, self.part.start)
                for at in range(file.seek(0), end, _BLOCK):
                    before += file.read(min(_BLOCK, end - at)).count(b"\n")
            yield from super()._documents(path, unit, noted(records, before))

    def _document(self, record: dict[str, Any], folder: Path, notes: list[str]) -> Passage:
        if not self.field:
            self.last["record"] = record
            return Passage("", True)
        kept = {"text": record.get(self.field)}
        if self.image_field and (items := record.get(self.image_field)):
            kept["images"] = self._anchored(items if isinstance(items, list) else [items], folder)
        passage = super()._document(record, folder, notes)
        for key, value in record.items():
            if key not in (self.field, self.image_field):
                while key in ("text", "images") or key in kept:
                    key = f"original_{key}"
                kept[key] = value
        self.last["line"] = _line(kept)
        return passage

    def _anchored(self, item: Any, folder: Path) -> Any:
        """With absolute paths, which hold wherever the output is."""
        if isinstance(item, list):
            return [self._anchored(x, folder) for x in item]
        if isinstance(item, bytes):
            return {"bytes": item}
        if isinstance(item, dict):
            key = next((key for key in ("bytes", "url", "path") if item.get(key)), None)
            return item | {key: self._anchored(item[key], folder)} if isinstance(item.get(key), str) else item
        if not isinstance(item, str) or item.startswith("data:"):
            return item
        path = str(folder.absolute() / item)
        self.images[path] = stamp(path)
        return path


def _line(record: dict[str, Any]) -> bytes:
    def plain(value: Any) -> str:
        return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else str(value)

    if len(line := json.dumps(record, ensure_ascii=False, default=plain) + "\n") > MAX_RECORD:
        raise DataError(f"as a record, it is longer than {MAX_RECORD:,} characters; split it")
    return line.encode(errors="backslashreplace")  # which is also JSON's spelling of a lone surrogate


def read_documents(source: Source, reader: Reader, images: dict[str, list[int]]) -> Iterator[Document]:
    """`images` gets the stamps of the image files."""
    flags = vars(reader.for_input(source.field))
    whole = _WholeReader(**flags, part=source.part, images=images)
    for place, text, passage in _passages(source.path, whole):
        try:
            line = whole.last.get("line") or _line({"text": text, "source": str(place)})
        except DataError as problem:
            error = DataError(f"{place}: {problem}, as --document paragraph does; --skip-bad skips it")
            if reader.on_bad is None:
                raise error from None
            reader.on_bad(error)
        else:
            yield Document(place, text, [x for _, picture in passage.pictures for x in picture.frames], line)


def read_values(path: Path) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Records with any fields. A line of a text file is one whose key is empty."""
    reader = _WholeReader("", "line", image_field=None)
    try:
        for place, text, _ in _passages(path, reader):
            yield place, reader.last.get("record", {"": text})
    except DataError as error:
        raise DataError(f"in --evals.files: {error}".partition("; --skip-bad")[0]) from None


def _passages(path: Path, reader: _WholeReader) -> Iterator[tuple[Place, str, Passage]]:
    """Whole documents, though one that is too long for a record is not held whole."""
    with opened(path) as file:
        text, filled = "", _filled_lines(path, reader)
        for passage in reader.pieces(path, file, reader.part):
            text += passage.text if len(text) <= MAX_RECORD else ""
            if not passage.closes:
                continue
            if reader.last:
                yield Place(str(path), reader.last["unit"], reader.last["number"]), text, passage
            else:
                lines = [1] if reader.unit == "file" else list(islice(filled, text.count("\n")))
                yield Place(str(path), "line", min(lines, default=0)), text, passage
            text = ""


def opened(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def _filled_lines(path: Path, reader: Reader) -> Iterator[int]:
    """The numbers of a text file's lines that are not blank. It is for the reader to report damage."""
    with opened(path) as file, suppress(OSError):
        stream = pa.CompressedInputStream(file, codec) if (codec := reader.format_of(path, file)[1]) else file
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
            yield from (number for number, line in enumerate(text, 1) if not line.isspace())
