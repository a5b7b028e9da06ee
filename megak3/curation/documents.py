"""Reads what `prepare` reads, but keeps each document's place and its other fields."""

import base64
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from megak3.data.records import MAX_RECORD, Passage, Reader, _parquet_rows
from megak3.errors import DataError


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


def file_state(path: str | Path) -> list[int] | None:
    """What changes when a file does. Unlike the modification time, the change time cannot be set back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True)
class _WholeReader(Reader):
    """Notes the record behind the passage that it has just given."""

    last: dict[str, Any] = field(default_factory=dict)
    images: dict[str, list[int] | None] = field(default_factory=dict)
    """The state of each image file that a record has named."""

    def _documents(
        self, path: Path, unit: str, records: Iterable[tuple[int, str | dict[str, Any]]]
    ) -> Iterator[Passage]:
        def noted(records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
            for number, record in records:
                self.last.update(unit=unit, number=number)
                yield number, record

        with path.open("rb") as file:
            whole = _parquet_rows(path, file, (), ()) if unit == "row" else records
            yield from super()._documents(path, unit, noted(whole))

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
        path = str(folder / item)
        self.images[path] = file_state(path)
        return path


def _line(record: dict[str, Any]) -> bytes:
    def plain(value: Any) -> str:
        return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else str(value)

    if len(line := json.dumps(record, ensure_ascii=False, default=plain) + "\n") > MAX_RECORD:
        raise DataError(f"as a record, it is longer than {MAX_RECORD:,} characters; split it")
    return line.encode(errors="backslashreplace")  # which is also JSON's spelling of a lone surrogate


def read_documents(
    path: Path, name: str, reader: Reader, images: dict[str, list[int] | None]
) -> Iterator[Document]:
    """`name` is what places call the file. `images` gets the state of the image files."""
    whole = _WholeReader(**{x.name: getattr(reader, x.name) for x in fields(reader)}, images=images)
    for place, text, passage in _passages(path, name, whole):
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
    reader = _WholeReader("", "line")
    try:
        for place, text, _ in _passages(path, str(path), reader):
            yield place, reader.last.get("record", {"": text})
    except DataError as error:
        raise DataError(f"in --evals.files: {error}".partition("; --skip-bad")[0]) from None


def _passages(path: Path, name: str, reader: _WholeReader) -> Iterator[tuple[Place, str, Passage]]:
    """Whole documents, though one that is too long for a record is not held whole."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}") from None
    with file:
        text, starts = "", _filled_lines(path)
        for passage in reader.pieces(path, file):
            text += passage.text if len(text) <= MAX_RECORD else ""
            if not passage.closes:
                continue
            if reader.last:
                yield Place(name, reader.last["unit"], reader.last["number"]), text, passage
            elif reader.unit == "file":
                yield Place(name, "line", 1), text, passage
            else:
                lines = list(islice(starts, text.count("\n") or 1))
                yield Place(name, "line", lines[0]), text, passage
            text = ""


def _filled_lines(path: Path) -> Iterator[int]:
    """The numbers of the lines that are not blank."""
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig", errors="replace") as text:
        yield from (number for number, line in enumerate(text, 1) if not line.isspace())
