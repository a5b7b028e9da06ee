"""Reads the files that people have: text, JSONL, JSON, CSV and Parquet, all but the last also compressed."""

import io
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from dataclasses import field as attribute
from itertools import accumulate, chain, count
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from megak3.data.agreement import warn
from megak3.data.chat import Markup, Segment
from megak3.data.chat_format import ChatFormat, chat_format
from megak3.data.conversation import HISTORY, RecordReader
from megak3.data.formats import (
    Damaged,
    LineRange,
    Misread,
    csv_rows,
    detect,
    is_damage,
    parquet_rows,
    refuse_unreadable,
    row_groups,
)
from megak3.data.formats import Format as Format
from megak3.data.inputs import Input, find_inputs
from megak3.data.inputs import find_files as find_files
from megak3.data.pairs import read_pair
from megak3.data.pictures import IMAGE_MARK, MAX_PATCHES, Picture, picture_of, read_pictures
from megak3.data.tokenizer import Tokenizer
from megak3.errors import ConfigError, DataError

MAX_RECORD = 32_000_000  # characters in a JSONL line or a Parquet value, which is tokenised whole
PIECE = 1_000_000  # characters of a text file that are tokenised at a time
MOST_NOTES = 100
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")  # the objects of a JSON file

TextUnit = Literal["file", "paragraph", "line"]


class Passage(NamedTuple):
    text: str
    closes: bool
    """The document ends here. Only long documents in text files come in several pieces."""
    pictures: Sequence[tuple[int, Picture]] = ()
    """Each with the number of characters before it."""
    conversations: Sequence[Sequence[Segment]] = ()
    """One, or a chosen and a rejected one. Then `text` and `pictures` only tell the size."""


def training_files(
    paths: Sequence[Path], pattern: str, reader: "Reader", made: str
) -> tuple[list[Path], "Reader"]:
    """For a command whose output is trained on, with one reader. `made` is what it makes of a document."""
    inputs = find_inputs(paths, pattern)
    if held := next((x.path.parent for x in inputs if x.valid), None):
        raise ConfigError(
            f"{held} is held out, and its {made} would leak into training; "
            f"give {held.with_name('train')} as the input"
        )
    first, *others = (reader.for_input(field) for field in dict.fromkeys(x.field for x in inputs))
    if any(other != first for other in others):
        raise ConfigError(
            "--field, --format and --image-field fit the raw files, but not the curated ones; "
            "give the two kinds to separate commands"
        )
    for message in reader.unused_flags(inputs):
        warn(message)
    return [x.path for x in inputs], first


def read_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Those of a JSONL or JSON file, each after its place, as a message would name it."""
    try:
        with path.open("rb") as file:
            form, codec = detect(path, file, "auto", "")
            refuse_unreadable(path, file)
            if form == "parquet":
                raise DataError(f"{path} is a Parquet file; save its rows as JSONL")
            text = _decoded(pa.CompressedInputStream(file, codec) if codec else file)
            unit, records = _json_records(path, text)
            for number, record in records:
                try:
                    _require_unicode(record)
                    parsed = _parse(record)
                except DataError as problem:
                    raise DataError(f"{path}, {unit} {number}: {problem}") from None
                yield f"{path}, {unit} {number}", parsed
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None


@dataclass(frozen=True)
class Reader:
    field: str
    """The key or column that holds the text."""
    unit: TextUnit
    """What counts as a document in a text file."""
    format: Format = "auto"
    """`auto` goes by each file's name, or else by its first bytes."""
    on_bad: Callable[[DataError], None] | None = None
    """Is told of each bad record, or rest of a damaged file, which is then skipped. None: it is raised."""
    image_field: str | None = "images"
    """The key or column that lists a record's images and clips, where it has any."""
    max_patches: int = MAX_PATCHES
    chat: bool = False
    """Each record is a conversation, and no file is plain text."""
    pairs: bool = False
    """Each record is a chosen and a rejected conversation."""
    ignore: Sequence[str] = ()
    """The keys of records and messages to leave out."""
    form: ChatFormat | None = None
    said: set[str] = attribute(default_factory=set)
    on_note: Callable[[str, str], None] | None = None
    """Is given each warning's place and text, where the default is to log them."""

    def using(self, tokenizer: Tokenizer) -> "Reader":
        """Conversations are rendered as they are read, so that an error can name its line."""
        return replace(self, form=chat_format(tokenizer) if self.chat or self.pairs else None)

    def for_input(self, field: str | None) -> "Reader":
        """`field` is an `Input`'s. The flags that fit the raw files do not fit what `curate` made of them."""
        if field is None:
            return self
        return replace(self, field=field, format="auto", image_field=self.image_field and "images")

    def format_of(self, path: Path, file: BinaryIO) -> tuple[Format, str | None]:
        """The format that it is read in, and its compression."""
        form, codec = detect(path, file, self.format, self.field)
        return "jsonl" if form == "text" and (self.chat or self.pairs) else form, codec

    def unused_flags(self, inputs: Sequence[Input]) -> Iterator[str]:
        """A message for each that fits none of the files. They are opened only until one fits."""

        def formats() -> Iterator[str]:
            for found in inputs:
                with found.path.open("rb") as file:
                    yield self.for_input(found.field).format_of(found.path, file)[0]

        with suppress(OSError):  # reading it will say what is wrong
            yield from self.unused_for(formats)

    def unused_for(self, formats: Callable[[], Iterable[str]]) -> Iterator[str]:
        if self.field != "text" and all(x == "text" for x in formats()):
            yield f"--field {self.field} was not used. If the files hold records, give --format jsonl or csv"
        if self.unit != "file" and "text" not in formats():
            yield f"--document {self.unit} was not used: it divides text files, and a record is one document"

    def cuts(self, path: Path, file: BinaryIO, step: int) -> list[int]:
        """Where its parts of about `step` bytes begin. Only plain JSONL and Parquet have more than one."""
        size = path.stat().st_size
        with suppress(OSError, pa.ArrowException):  # reading it will say what is wrong
            form, codec = self.format_of(path, file)
            if form == "parquet":
                places = [place for _, place in row_groups(pq.ParquetFile(file), size)]
                return sorted({0, *{place // step: place for place in reversed(places)}.values()})
            if form == "jsonl" and not codec:
                with _decoded(file) as text:
                    return list(range(0, size, step)) if _json_records(path, text)[0] == "line" else [0]
        return [0]

    def pieces(self, path: Path, file: BinaryIO, part: range | None = None) -> Iterator[Passage]:
        """The documents of `file`, which is `path` opened.

        `part` runs from one of its `cuts` to the next. Lines are then counted from the part's first.
        """
        closed, advice = True, ""
        try:
            for piece in self._pieces(path, file, part):
                closed = piece.closes
                yield piece
            return
        except (OSError, UnicodeError, pa.ArrowException) as error:
            if not is_damage(error):
                raise DataError(f"cannot read {path}: {error}; repeat the command once it can be") from error
            problem = f"{path} is damaged, cut short or in another format: {error}"
            advice = "; --skip-bad keeps what can be read of it"
        except DataError as error:
            if self.on_bad is None or isinstance(error, Misread):
                raise
            problem = str(error)
        if self.on_bad is None:
            raise DataError(problem + advice)
        self.on_bad(Damaged(f"the end of a file, with the document in which it breaks: {problem}"))
        if not closed:
            yield Passage("\n", closes=True)

    def _pieces(self, path: Path, file: BinaryIO, part: range | None) -> Iterator[Passage]:
        form, codec = self.format_of(path, file)
        refuse_unreadable(path, file)
        if form == "parquet":
            columns = () if self.form else (self.field, self.image_field)
            for note in self._unread_images(pq.read_schema(file).names):
                (self.on_note or self.say)(str(path), note)
            yield from self._documents(path, "row", parquet_rows(path, file, columns, self.ignore, part))
            return
        stream = pa.CompressedInputStream(file, codec) if codec else file
        with _decoded(stream if part is None else LineRange(file, part), not (part and part.start)) as text:
            if part is not None:
                lines = iter(lambda: text.readline(MAX_RECORD + 1), "")
                yield from self._documents(path, "line", _jsonl_lines(lines))
            elif form == "jsonl":
                yield from self._documents(path, *_json_records(path, text))
            elif form == "csv":
                rows = csv_rows(path, text, None if self.form else self.field, MAX_RECORD)
                yield from self._documents(path, "line", rows)
            else:
                yield from _text_pieces(_text_lines(path, text), self.unit)

    def _documents(
        self, path: Path, unit: str, records: Iterable[tuple[int, str | dict[str, Any] | DataError]]
    ) -> Iterator[Passage]:
        place, folder = f"{path}, {unit}", path.parent
        for number, record in records:
            notes: list[str] = []
            try:
                if isinstance(record, DataError):
                    raise record
                parsed = _parse(record) if isinstance(record, str) else record
                piece = self._document(parsed, folder, notes)
            except DataError as problem:
                if self.on_bad is None:
                    raise DataError(f"{place} {number}: {problem}; --skip-bad skips such records") from None
                self.on_bad(type(problem)(f"{place} {number}: {problem}"))
            else:
                for note in notes:
                    (self.on_note or self.say)(f"{place} {number}", note)
                yield piece

    def say(self, place: str, note: str) -> None:
        """At its first record only."""
        if note not in self.said and len(self.said) < MOST_NOTES:
            self.said.add(note)
            warn(f"{place}: {note}".encode(errors="backslashreplace").decode())
            if len(self.said) == MOST_NOTES:
                warn("further warnings are not shown; pass --ignore for the keys above to see them")

    def _document(self, record: dict[str, Any], folder: Path, notes: list[str]) -> Passage:
        if self.form:
            if self.image_field in record and self.image_field != "image":
                record["images"] = record.pop(self.image_field)
            if "rollout" not in self.ignore and (reason := _unfit_episode(record)):
                notes.append(f"{reason} counts as empty; --ignore rollout would learn it as a chat")
                return _conversations([])
            reader = RecordReader(record, folder, self.max_patches, self.ignore)
            piece = _conversations(_rendered(self.form, reader, self.pairs))
            notes += reader.notes
            return piece
        text = self._text(record)
        if not (items := self.image_field and record.get(self.image_field)):
            notes += self._unread_images(record)
            return Passage(text, closes=True)
        return interleave(text, read_items(items, folder, self.max_patches))

    def _unread_images(self, keys: Container[str]) -> list[str]:
        if self.form or not self.image_field or self.image_field in keys:
            return []
        return [
            f"its {key!r} is not read as images. Give --image-field {key} to the command that reads the raw "
            "files, or `--image-field None` to go without"
            for key in ("image", "images")
            if key in keys
        ]

    def _text(self, record: dict[str, Any]) -> str:
        if self.field not in record:
            raise DataError(
                f"there is no field {self.field!r}; choose one of {list(record)[:12]} with --field"
                + (
                    ", or read conversations with `prepare --chat`"
                    if {*HISTORY, "instruction"} & {*record}
                    else ""
                )
                + (", or read preferences with `prepare --pairs`" if "chosen" in record else "")
                + ", or read the file whole with --format text"
            )
        text = record[self.field]
        if not isinstance(text, str):
            raise DataError(
                f"field {self.field!r} must be a string, not {json.dumps(text, default=str)[:40]}"
            )
        _require_size(text)
        _require_unicode(text)
        return text


def _unfit_episode(record: dict[str, Any]) -> str | None:
    """Takes out what RL says about an episode of its own, and gives the reason not to learn from it."""
    facts = record.get("rollout")
    if not (isinstance(facts, dict) and {"version", "kind", "ending", "chat"} <= set(facts)):
        return None
    del record["rollout"]
    if not facts["chat"]:
        return "an episode of plain text, or of an outside harness,"
    if facts["kind"] != "train":
        return "an episode of a held-out prompt"
    return None if facts["ending"] == "stop" else "an episode that failed or was cut off"


def _rendered(chat: ChatFormat, reader: RecordReader, pairs: bool) -> list[list[Segment]]:
    """Nothing, if there is nothing to learn."""
    if not pairs:
        found = [chat.render(reader.conversation(), reader.notes)]
    elif isinstance(pair := read_pair(reader), tuple):
        end = Segment(Markup(chat.tokenizer.decode([chat.tokenizer.eos_id])), True)
        found = [[Segment(pair[0]), Segment(text, True), end] for text in pair[1:]]
    else:
        found = [chat.render(conversation, reader.notes) for conversation in chat.alike(pair)]
    if not found:
        reader.notes.append("a pair with a `weight` of 0 counts as empty")
    elif pairs and found[0] == found[1]:
        reader.notes.append("a pair whose two sides are the same counts as empty")
    elif not any(segment.trained for segment in found[0]):
        reader.notes.append("a conversation in which no reply is to be learned counts as empty")
    else:
        return found
    return []


def _conversations(rendered: list[list[Segment]]) -> Passage:
    contents = [content for segments in rendered for content, _ in segments]
    _require_unicode(text := "".join(x for x in contents if isinstance(x, str)))
    return Passage(text, True, [(0, x) for x in contents if isinstance(x, Picture)], rendered)


def read_items(items: Any, folder: Path, max_patches: int = MAX_PATCHES) -> list[list[Picture]]:
    """Each item's pictures. A path from `folder` is an image, and a list of them is a clip."""
    found = []
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item, str):
            found.append(read_pictures(folder / item, max_patches))
        elif isinstance(item, bytes) or (isinstance(item, dict) and {"bytes", "path"} & set(item)):
            found.append([picture_of(item, folder, max_patches)])
        elif isinstance(item, list) and item and all(isinstance(frame, str) for frame in item):
            found.append(read_pictures([folder / frame for frame in item], max_patches))
        else:
            raise DataError(
                f"an image must be a path, and a clip a list of paths, "
                f"not {json.dumps(item, default=str)[:40]}; `--image-field None` ignores images"
            )
    return found


def interleave(text: str, items: Sequence[Sequence[Picture]]) -> Passage:
    """Each item takes the place of a mark in `text`. If there are no marks, the items come first."""
    parts = text.split(IMAGE_MARK) if IMAGE_MARK in text else [""] * len(items) + [text]
    if len(parts) - 1 != len(items):
        raise DataError(
            f"its text has {len(parts) - 1} {IMAGE_MARK} mark(s) for {len(items)} image(s) or clip(s)"
        )
    places = accumulate(map(len, parts))
    return Passage(
        "".join(parts), True, [(at, x) for item, at in zip(items, places, strict=False) for x in item]
    )


def _require_size(text: str) -> None:
    if len(text) > MAX_RECORD:
        raise DataError(
            f"the record is longer than {MAX_RECORD:,} characters; split it, or make it a text file"
        )


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = f" after {text[: error.start][-20:]!r}" if error.start else ""
        raise DataError(f"it is not valid UTF-8{near}; save the file as UTF-8") from None


def _parse(line: str) -> dict[str, Any]:
    _require_size(line)
    try:
        record = json.loads(line.removeprefix("\ufeff"), strict=False)  # `cat` leaves marks mid-file
    except (ValueError, RecursionError) as error:
        _require_unicode(line)
        reason = (
            f"{error.msg}, at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise DataError(f"it is not JSON ({reason}); write one UTF-8 object per line") from None
    if not isinstance(record, dict):
        raise DataError('it is not a JSON object; write one per line, such as {"text": "..."}')
    return record


def _decoded(stream: Any, from_start: bool = True) -> TextIO:
    """Bytes that are not UTF-8 are let through here, so that they can be reported with their line."""
    return io.TextIOWrapper(stream, "utf-8-sig" if from_start else "utf-8", "surrogateescape")


def _json_records(path: Path, text: TextIO) -> tuple[str, Iterator[tuple[int, str]]]:
    """Whatever the file's name, it holds an object on each line, an array of objects, or indented ones."""
    parts = iter(lambda: text.readline(MAX_RECORD + 1), "")
    head, filled = list[str](), list[str]()
    while len(filled) < 2 and (line := next(parts, "")):
        head.append(line)
        filled += [] if line.isspace() else [line]
    first, second = (*(x.strip() for x in filled), "", "")[:2]
    array = first.startswith("[") and not (second and filled[0].endswith("\n") and first.endswith("]"))
    if array or (first.startswith("{") and not first.endswith("}") and second.startswith('"')):
        return "record", _json_objects(path, chain(head, iter(lambda: text.read(PIECE), "")))
    return "line", _jsonl_lines(chain(head, parts))


def _json_objects(path: Path, parts: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Each one's text, without reading the whole file."""
    decode, text, at, lines, depth = json.JSONDecoder(strict=False).raw_decode, "", 0, 1, 0
    for number in count(1):
        while True:
            gap = _BETWEEN.match(text, at)[0]  # type: ignore[index]
            at, depth = at + len(gap), depth + gap.count("[") - gap.count("]")
            try:
                end = decode(text, at)[1]
                break
            except (ValueError, RecursionError) as error:
                if len(text) - at <= MAX_RECORD and (more := next(parts, "")):
                    text, at, lines = text[at:] + more, 0, lines + text.count("\n", 0, at)
                elif at == len(text) and not depth:
                    return
                else:
                    line = lines + text.count("\n", 0, getattr(error, "pos", at))
                    reason = "it is cut short" if at == len(text) else getattr(error, "msg", error)
                    raise DataError(
                        f"{path}, line {line}: it is not JSON ({reason}); mend the file"
                    ) from None
        yield number, text[at:end]
        at = end


def _jsonl_lines(parts: Iterator[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(parts, 1):
        if not line.isspace():
            yield number, line
        while line and not line.endswith("\n"):  # the rest of a line that was too long
            line = next(parts, "")


def _text_lines(path: Path, text: TextIO) -> Iterator[str]:
    """Lines, or parts of very long ones."""
    number = 1
    while line := text.readline(PIECE):
        try:
            if "\0" in line:
                raise DataError("it is binary or UTF-16; save the file as UTF-8")
            _require_unicode(line)
        except DataError as problem:
            raise DataError(f"{path}, line {number}: {problem}, or leave it out with --glob") from None
        number += line[-1] == "\n"
        yield line


def _text_pieces(lines: Iterable[str], unit: TextUnit) -> Iterator[Passage]:
    """However the file was saved, a document has no blank lines around it, and ends with one newline."""
    kept: list[str] = []
    size = filled = 0  # characters kept, and lines up to the last one that is not blank

    def close() -> Passage:
        text = "".join(kept[:filled])
        kept.clear()
        return Passage(text.removesuffix("\n") + "\n", closes=True)

    for line in lines:
        blank = line.isspace()
        if not blank and size >= PIECE:
            yield Passage("".join(kept), closes=False)
            kept.clear()
            size = 0
        if kept or not blank:
            kept.append(line)
            size, filled = size + len(line), filled if blank else len(kept)
        if kept and ((unit == "paragraph" and blank) or (unit == "line" and line[-1] == "\n")):
            yield close()
            size = 0
    if kept:
        yield close()
