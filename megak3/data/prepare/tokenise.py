"""Documents to tokens: one shard's, in constant memory."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megak3.data.chat import Encoded
from megak3.data.chat_format import chat_format
from megak3.data.corpus import token_dtype
from megak3.data.formats import Damaged
from megak3.data.inputs import stamp
from megak3.data.pictures import Picture, before_reading, picture_ids
from megak3.data.prepare.parts import Lines, Part
from megak3.data.prepare.shard_index import TABLES, IndexWriter, appending
from megak3.data.records import MOST_NOTES, Passage, Reader
from megak3.data.tokenizer import Tokenizer
from megak3.errors import DataError

BAD_SHOWN = 10
_CHUNK = 500_000  # characters tokenised and written at a time
_PIECE_COST = 64  # what a piece weighs beyond its text, which bounds a chunk of tiny documents


class Sequences(NamedTuple):
    """The arguments of `CorpusWriter.add`, and the pictures, each with its first placeholder's index."""

    tokens: np.ndarray
    lengths: np.ndarray
    closes: np.ndarray
    pictures: Sequence[tuple[int, Picture]] = ()
    trained: np.ndarray | None = None
    """For conversations: which tokens are the assistant's."""


@dataclass
class Report:
    """What the reading met. A message comes after its part's number, and counts lines from that part."""

    formats: dict[str, int] = field(default_factory=Counter)
    empty: int = 0
    bad: int = 0
    skipped: list[tuple[int, str, bool]] = field(default_factory=list)
    """The first few, and all that lose more than one record, which are marked."""
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The first place of each warning."""


def tokenise_shard(parts: Sequence[Part], prefix: Path, reader: Reader, tokenizer: Tokenizer) -> None:
    """Write PREFIX.tokens, .mask and .pictures, their index, a `Report`, and the picture files' stamps."""
    report, dtype, running = Report(), token_dtype(tokenizer.vocab_size), blake2b(digest_size=8)
    with appending(prefix) as append:

        def note_stamp(path: Path) -> None:
            append("stamps", json.dumps([os.path.abspath(path), stamp(path)]).encode() + b"\n")

        index, watching = IndexWriter(append), before_reading.set(note_stamp)
        try:
            for chunk in _chunks(_passages(parts, reader.using(tokenizer), report)):
                hashes = []
                for piece in chunk:  # of the text, so that the split is the same for any tokenizer
                    running.update(piece.text.encode())
                    for frame in (x for _, picture in piece.pictures for x in picture.frames):
                        running.update(frame)
                    if piece.closes:
                        hashes.append(running.digest())
                        running = blake2b(digest_size=8)
                encoded = _encode(chunk, tokenizer)
                append("tokens", encoded.tokens.astype(dtype).tobytes())
                append("mask", b"" if encoded.trained is None else encoded.trained.astype(np.uint8).tobytes())
                append("pictures", b"".join(x for _, picture in encoded.pictures for x in picture.frames))
                _add(index, encoded, np.frombuffer(b"".join(hashes), "<u8"))
        finally:
            before_reading.reset(watching)
        append("sizes", index.sizes.tobytes())
        append("report", json.dumps(vars(report)).encode())


def first_records(files: Sequence[Part], reader: Reader, tokenizer: Tokenizer) -> Iterator[list[Encoded]]:
    """Each record's sequences, as they would be written. Skipped records are not reported."""
    quiet = replace(reader.using(tokenizer), on_bad=(lambda error: None) if reader.on_bad else None)
    for part in files:
        with part.open() as file:
            for piece in (
                x for x in part.reader(quiet).pieces(Path(part.path), file) if x.text or x.pictures
            ):
                if quiet.form:
                    yield [quiet.form.encode(segments) for segments in piece.conversations]
                else:
                    ids = _encode([piece], tokenizer).tokens.tolist()
                    yield [Encoded(ids, [False] * len(ids), [])]


def _passages(parts: Sequence[Part], reader: Reader, report: Report) -> Iterator[Passage]:
    def on_bad(error: DataError) -> None:
        report.bad += 1
        if report.bad <= BAD_SHOWN or isinstance(error, Damaged):
            report.skipped.append((number, str(error), isinstance(error, Damaged)))

    def on_note(place: str, note: str) -> None:
        if len(report.notes) < MOST_NOTES:
            report.notes.setdefault(note, (number, place))

    reader = replace(reader, on_bad=on_bad if reader.on_bad else None, on_note=on_note)
    for number, part in enumerate(parts):  # noqa: B007
        own, path = part.reader(reader), Path(part.path)
        with part.open() as file:
            try:
                if not part.start:
                    report.formats[own.format_of(path, file)[0]] += 1
                for piece in own.pieces(path, file, part.span):
                    if piece.text or piece.pictures:
                        yield piece
                    else:
                        report.empty += 1
            except DataError as error:
                raise DataError(Lines().locate(str(error), part)) from error
            except OSError as error:
                raise DataError(f"cannot read {path}: {error.strerror}") from error
        if stamp(path) != part.stamp:
            raise DataError(f"{path} changed after the command began; repeat the command once it is complete")


def _chunks(pieces: Iterable[Passage]) -> Iterator[list[Passage]]:
    chunk, size = [], 0
    for piece in pieces:
        chunk.append(piece)
        size += len(piece.text) + _PIECE_COST
        size += sum(len(frame) for _, picture in piece.pictures for frame in picture.frames)
        if size >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _add(index: IndexWriter, encoded: Sequences, hashes: np.ndarray) -> None:
    sequences = np.zeros(len(encoded.lengths), TABLES["sequences"])
    starts = encoded.lengths.cumsum() - encoded.lengths
    sequences["source"], sequences["length"] = index.sizes["tokens"] + starts, encoded.lengths
    if encoded.trained is not None:
        sequences["trained"] = np.add.reduceat(encoded.trained, starts, dtype=np.int32)
    documents = np.zeros(len(hashes), TABLES["documents"])
    documents["end"], documents["hash"] = np.flatnonzero(encoded.closes) + 1, hashes
    rows = [
        (at, at + picture.tokens, *picture.size, 0, len(frame), zlib.crc32(frame), 0)
        for at, picture in encoded.pictures
        for frame in picture.frames
    ]
    frames = np.array(rows, TABLES["frames"])
    frames["source"] = index.sizes["frame_bytes"] + frames["size"].cumsum() - frames["size"]
    index.add(sequences, documents, frames)


def _encode(chunk: Sequence[Passage], tokenizer: Tokenizer) -> Sequences:
    if chunk[0].conversations:
        return _encode_conversations(chunk, tokenizer)
    arrays, pictures, total = [], [], 0
    for piece in chunk:
        ids, placed = encode_piece(piece, tokenizer)
        arrays.append(ids)
        pictures += [(total + at, picture) for at, picture in placed]
        total += len(ids) + piece.closes
    lengths, closes = np.array([len(array) for array in arrays]), np.array([piece.closes for piece in chunk])
    tokens = np.insert(np.concatenate(arrays, dtype=np.int32), lengths.cumsum()[closes], tokenizer.eos_id)
    return Sequences(tokens, lengths + closes, closes, pictures)


def _encode_conversations(chunk: Sequence[Passage], tokenizer: Tokenizer) -> Sequences:
    conversations = [segments for piece in chunk for segments in piece.conversations]
    ids, masks, placed = zip(*map(chat_format(tokenizer).encode, conversations), strict=True)
    closes = np.arange(1, len(ids) + 1) % len(chunk[0].conversations) == 0  # a pair is one document
    lengths = np.array([len(each) for each in ids])
    starts = (lengths.cumsum() - lengths).tolist()
    pictures = [(start + at, x) for start, own in zip(starts, placed, strict=True) for at, x in own]
    return Sequences(np.concatenate(ids), lengths, closes, pictures, np.concatenate(masks))


def encode_piece(piece: Passage, tokenizer: Tokenizer) -> tuple[np.ndarray, list[tuple[int, Picture]]]:
    """The ids of a text and its pictures, and each picture with the index of its first placeholder."""
    ids: list[int] = []
    placed, done = [], 0
    for at, picture in piece.pictures:
        ids += tokenizer.encode(piece.text[done:at])
        own, first = picture_ids(picture, tokenizer)
        placed.append((len(ids) + first, picture))
        ids += own
        done = at
    rest = tokenizer.encode_array(piece.text[done:])
    return np.concatenate([ids, rest], dtype=np.int32) if ids else rest, placed
