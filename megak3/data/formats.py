"""Tells a file's format from its name or its first bytes, and reads the rows of tables."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, BinaryIO, Literal, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from megak3.errors import DataError

Format = Literal["auto", "text", "jsonl", "parquet", "csv"]
Rows = Iterator[tuple[int, dict[str, Any] | DataError]]
"""Each with its number. A bad one is its problem, so that the next can still be read."""

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<parquet>PAR1\x15)"
)
_UNREADABLE = {
    rb"version https://git-lfs\S+\r?\noid sha256:": "a Git LFS pointer; fetch its data with `git lfs pull`",
    rb"\xfd7zXZ\0": "compressed with xz; decompress it, or use gzip, zstd or bzip2",
    rb"PK\x03\x04": "a zip archive; unpack it",
}
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
_HEAD = 1 << 16  # bytes that decide a format
_BZ2_BLOCK = 1 << 20  # nothing comes out before a whole one is in
_DELIMITERS = ",\t;"
_OBJECT = re.compile(r'\{\s*"')


class Misread(DataError):
    """The flags do not fit the file, which skipping would only hide."""


class Damaged(DataError):
    """Skipping this loses more than one record."""


def detect(path: Path, file: BinaryIO, asked: Format, field: str) -> tuple[Format, str | None]:
    """Its format and its compression. `file` is left at its start."""
    magic = (found := _MAGIC.match(file.read(16))) and found.lastgroup
    codec = _CODECS.get(path.suffix.lower())
    named = _FORMATS.get((Path(path.stem) if codec else path).suffix.lower())
    codec = codec or (magic if magic in _CODECS.values() else None)
    form = asked if asked != "auto" else "parquet" if magic == "parquet" else named
    file.seek(0)
    if form is None:
        form = _by_content(_head(file, codec), field)
        file.seek(0)
    return form, codec


def refuse_unreadable(path: Path, file: BinaryIO) -> None:
    """Under any name. A pointer would pass for text, or for three bad records. `file` stays at its start."""
    head = file.read(128)
    file.seek(0)
    for start, problem in _UNREADABLE.items():
        if re.match(start, head):
            raise DataError(f"{path} is {problem}")


def is_damage(error: Exception) -> bool:
    """In the file's bytes, as opposed to a read that failed and may work later."""
    return not isinstance(error, MemoryError) and getattr(error, "errno", None) is None


def _head(file: BinaryIO, codec: str | None) -> bytes:
    if not codec:
        return file.read(_HEAD)
    head, stream = b"", pa.CompressedInputStream(pa.BufferReader(file.read(_BZ2_BLOCK)), codec)
    with suppress(OSError):  # reading it all will say what is wrong
        while len(head) < _HEAD and (more := stream.read(256)):
            head += more
    return head


def _by_content(head: bytes, field: str) -> Format:
    text, cut = head.decode("utf-8-sig", "replace").lstrip(), len(head) >= _HEAD
    lines = [line for x in islice(io.StringIO(text, None), 64) if (line := x.strip().lstrip("\ufeff"))]
    objects = [x for x in lines if _OBJECT.match(x) and (x[-1] == "}" or (cut and text.endswith(x)))]
    if objects and 2 * len(objects) >= len(lines):
        return "jsonl"
    if opening := re.match(r'(\[\s*)?(?=\{\s*")', text):  # without the field it is a notebook, or the like
        try:
            return "jsonl" if field in json.JSONDecoder().raw_decode(text, opening.end())[0] else "text"
        except (ValueError, RecursionError):
            return "jsonl" if opening[1] and f'"{field}"' in text else "text"
    for delimiter in (x for x in _DELIMITERS if lines and x in lines[0]):
        with suppress(csv.Error):
            header, *rows = islice(filter(None, csv.reader(io.StringIO(text, None), delimiter=delimiter)), 65)
            rows = rows[:-1] if cut else rows
            even = sum(len(row) == len(header) for row in rows)
            if field in header and len(header) > 1 and 2 * even >= max(len(rows), 1):
                return "csv"
            named = all(re.fullmatch(r"(?!\d)\w+", cell) for cell in header[not header[0] :])
            if named and len(header) > 1 and even == len(rows) > 1:
                return "csv"
    return "text"


def csv_rows(path: Path, text: TextIO, field: str | None, longest: int) -> Rows:
    """The first row names the columns. `field` must be among them."""
    csv.field_size_limit(max(longest, csv.field_size_limit()))
    lines = iter(lambda: text.readline(longest), "")
    skipped, first = next(((n, x) for n, x in enumerate(lines) if x.strip(_DELIMITERS + " \n")), (0, ""))
    headers = {x: [cell.strip() for cell in next(csv.reader([first], delimiter=x), [])] for x in _DELIMITERS}
    preferred = "\t,;" if ".tsv" in path.name.lower() else _DELIMITERS
    delimiter = max(preferred, key=lambda x: (field in headers[x], len(headers[x])))
    header = headers[delimiter]
    if first and field and header.count(field) != 1:
        raise Misread(
            f"{path} is a table with {'more than one' if field in header else 'no'} column {field!r}; "
            f"choose one of {header[:12]} with --field, or read it whole with --format text"
        )
    if not field and (twice := [x for x in header if x and header.count(x) > 1]):
        raise Misread(f"{path} is a table with more than one column {twice[0]!r}; rename or remove one")
    # An evaluation set has no field, and all its columns count, also the unnamed ones under a title.
    keys = [x or f"column {n}" for n, x in enumerate(header, 1)] if field == "" else header
    spaced = 0 < first.count(delimiter) == first.count(delimiter + " ")  # as in `id, text`
    rest = chain(["\n"] * (skipped + 1), lines)
    rows = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=spaced)

    def bad(problem: str) -> DataError:
        if rows.line_num == number:
            return DataError(problem)
        return Damaged(f"{problem}. A quote makes this one record of all lines up to {rows.line_num:,}")

    while True:
        number = rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, bad(f"it is not CSV ({error}); put cells in quotes, and double their own")
            continue
        if not any(cell.strip() for cell in row):
            continue
        if len(header) > 1 and [cell.strip('\ufeff" ') for cell in row] == header:  # `cat` repeats it
            continue
        if len(row) != len(header):
            yield number, bad(f"it has {len(row)} cell(s), and the header {len(header)}")
        else:
            yield number, {key: x for key, x in zip(keys, row, strict=True) if x or key == field}


def row_groups(table: pq.ParquetFile, size: int) -> list[tuple[int, int]]:
    """Each one's first row, and about where in the file's `size` bytes it begins."""
    facts = table.metadata
    counts = [facts.row_group(n).num_rows for n in range(facts.num_row_groups)]
    return [(row, row * size // (facts.num_rows + 1)) for row in accumulate(counts, initial=0)][:-1]


def parquet_rows(
    path: Path, file: BinaryIO, wanted: Sequence[str | None], ignore: Sequence[str], part: range | None
) -> Rows:
    """The `wanted` columns, of which the first must be there; or else all."""
    size = file.seek(0, io.SEEK_END)
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    if wanted and wanted[0] not in names:
        raise Misread(
            f"{path} has no column {wanted[0]!r}; choose one of {names[:12]} with --field, "
            "or read conversations with `prepare --chat` or --pairs"
        )
    columns = [name for name in names if (name in wanted if wanted else name not in ignore)]
    for group, (first, place) in enumerate(row_groups(table, size)):
        if part is not None and place not in part:
            continue
        number, last = first, first + table.metadata.row_group(group).num_rows
        try:
            for batch in table.iter_batches(64, [group], columns, use_threads=False):
                for row in _rows(batch):
                    number += 1
                    yield number, row if wanted else _without_nulls(row)
        except (OSError, pa.ArrowException) as error:
            if not is_damage(error):
                raise
            yield number + 1, Damaged(f"the rows from here to {last:,} are damaged ({str(error).strip()})")


def _rows(batch: pa.RecordBatch) -> list[Any]:
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        if len(batch) == 1:
            return [DataError("it is not valid UTF-8")]
        return [row for at in range(len(batch)) for row in _rows(batch.slice(at, 1))]


def _without_nulls(value: Any) -> Any:
    """A struct has the fields of all its column's rows, and null in those that its own row lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    if isinstance(value, list) and value and all(isinstance(x, tuple) for x in value):  # a map
        return _without_nulls(dict(value))
    return [_without_nulls(x) for x in value] if isinstance(value, list) else value


class LineRange(io.RawIOBase):
    """The lines of `file` that begin in `part`."""

    def __init__(self, file: BinaryIO, part: range) -> None:
        self._file, stop = file, line_start(file, part.stop)
        self._left = stop - file.seek(line_start(file, part.start))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)


def line_start(file: BinaryIO, at: int) -> int:
    """Where the first line begins that does not begin before byte `at`."""
    file.seek(max(at - 1, 0))
    while at and (line := file.readline(_HEAD)) and not line.endswith(b"\n"):
        pass
    return file.tell()
