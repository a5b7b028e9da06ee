"""The first pass: judges each document of a shard by itself, and keeps what the comparison needs."""

import gzip
import hashlib
import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from megak3.curation.classifier import Scorer
from megak3.curation.contamination import EvalIndex
from megak3.curation.documents import Document, Source, read_documents
from megak3.curation.frames import frame_hash
from megak3.curation.quality import chosen_rules
from megak3.curation.settings import Filters, Removal
from megak3.curation.words import HASHES, Text, distinct, signature
from megak3.data.formats import Damaged
from megak3.data.inputs import stamp
from megak3.data.records import Reader
from megak3.data.shards import durable
from megak3.errors import DataError

_EXCERPT = 120
# One for each document that passed. `note` is a byte offset, and `start` is where its shingles begin.
ROW = np.dtype(
    [
        ("digest", "S16"),
        ("note", "<i8"),
        ("start", "<i8"),
        ("shingles", "<i4"),
        ("frames", "<i4"),
        ("signature", "<u2", HASHES),
    ]
)


class Shard(NamedTuple):
    sources: list[Source]
    folder: Path
    """Is named after the sources and the filters, and exists only when it is whole."""


class Judge:
    def __init__(self, filters: Filters) -> None:
        self.rules = chosen_rules(filters.rules, filters.skip_rules)
        self.evals = EvalIndex(filters.evals) if filters.evals.files else None
        self.scorer = Scorer(filters.classifier) if filters.classifier.model else None

    def __call__(self, text: Text, pictured: bool) -> dict[str, Any]:
        """Why the document must go, if it must. Quality rules would misjudge a caption."""
        if not text.raw.strip():
            return {} if pictured else Removal("input", "empty")._asdict()
        for step, name, rule in self.rules:
            if not (pictured and step == "quality") and (detail := rule(text)):
                return Removal(step, name, detail)._asdict()
        if self.evals and (found := self.evals.judge(text)):
            return found[0]._asdict() | {"item": found[1]._asdict()}
        if self.scorer and not pictured and (removal := self.scorer.judge(text.raw)):
            return removal._asdict()
        return {}


@lru_cache(1)
def judge_for(filters: Filters, key: str) -> Judge:
    """Once in a process. `key` changes with the files that `filters` names."""
    return Judge(filters)


def json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def scan(shards: list[Shard], reader: Reader, skip_bad: bool, filters: Filters, key: str, index: int) -> None:
    sources, folder = shards[index]
    if folder.exists():
        return
    judge, scratch = judge_for(filters, key), folder.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    with ExitStack() as stack:
        names = ("records", "notes", "rows", "shingles", "frames", "images")
        files = {name: stack.enter_context(durable(scratch / name)) for name in names}
        records = stack.enter_context(gzip.GzipFile("", "wb", 1, files["records"]))
        images: dict[str, list[int]] = {}
        for source in sources:

            def skip(error: DataError, path: Path = source.path) -> None:
                bad = Removal(
                    "input", "damaged" if isinstance(error, Damaged) else "bad", str(error)
                )._asdict()
                files["notes"].write(json_line({"file": str(path), "characters": 0, **bad}))

            careful = replace(reader, on_bad=skip if skip_bad else None)
            for document in read_documents(source, careful, images):
                text = Text(document.text)
                note = document.place._asdict() | {"characters": len(text.raw)}
                note["excerpt"] = " ".join(text.raw.lstrip()[: 4 * _EXCERPT].split())[:_EXCERPT]
                if not (removal := judge(text, bool(document.frames))):
                    records.write(document.line)
                    _add(document, text, files)
                files["notes"].write(json_line(note | removal))
            if stamp(source.path) != source.stamp:
                raise DataError(f"{source.path} changed while it was read; run the command again")
        files["images"].write(json_line(images))
    scratch.rename(folder)


def _add(document: Document, text: Text, files: dict[str, BinaryIO]) -> None:
    digest = hashlib.sha256(text.raw.replace("\r\n", "\n").strip().encode())
    for frame in document.frames:
        digest.update(b"\xff" + hashlib.sha256(frame).digest())
        files["frames"].write(frame_hash(frame).tobytes())
    shingles = distinct((text.shingles >> np.uint64(32)).astype("<u4"))
    places = files["notes"].tell(), files["shingles"].tell() // 4
    row = digest.digest()[:16], *places, len(shingles), len(document.frames), signature(text.shingles)
    files["rows"].write(np.array(row, ROW).tobytes())
    files["shingles"].write(shingles.tobytes())


def images_changed(folder: Path) -> bool:
    return any(stamp(x) != state for x, state in json.loads((folder / "images").read_bytes()).items())
