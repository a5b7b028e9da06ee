"""A job's folder. Only accepted texts have visible names, since `prepare` and `curate` read all of those."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from megak3.data.inputs import REPHRASING, UNFINISHED
from megak3.data.pictures import IMAGE_MARK
from megak3.data.records import Reader
from megak3.data.shards import durable
from megak3.errors import ConfigError, DataError
from megak3.rephrasing.rewrite import Settings

_BAD_SHOWN = 10
VERSION = 1
"""Of the files, and of the chunks, prompts and checks behind them."""


@dataclass(frozen=True)
class Store:
    out: Path

    @property
    def state(self) -> Path:
        return self.out / REPHRASING

    @property
    def unfinished(self) -> Path:
        """There until every version is accepted or given up, so that readers of the folder can say so."""
        return self.state / UNFINISHED

    @property
    def job(self) -> Path:
        return self.state / "job.json"

    def texts(self, shard: int) -> Path:
        return self.out / f"part-{shard:06}.jsonl"

    def file(self, kind: str, shard: int) -> Path:
        return self.state / f"{kind}-{shard:06}.jsonl"

    def require_own(self) -> None:
        visible = sorted(self.out.glob("[!.]*"))
        if self.out.is_file() or (visible and not self.job.exists()):
            raise ConfigError(
                f"--out {self.out} is a file, or holds other files, which `prepare` would take for "
                "rephrasings; name a new folder"
            )

    def stage(
        self, paths: Sequence[Path], reader: Reader, identity: dict[str, Any], shard_size: int, _: int
    ) -> None:
        """Reads all input into shards, so that a bad record shows before any request is paid for."""
        size, counts = 0, {"documents": 0, "empty": 0, "bad": 0, "marked": 0, "shards": 0}

        def shard_of(record: dict[str, Any]) -> int:
            nonlocal size
            if size >= shard_size or not counts["shards"]:
                size, counts["shards"] = 0, counts["shards"] + 1
            size, counts["documents"] = size + len(record["text"]), counts["documents"] + 1
            return counts["shards"] - 1

        for shard, records in groupby(_documents(paths, reader, counts), shard_of):
            write(self.file("input", shard), records)
        if not counts["documents"]:
            raise DataError("the files hold no document to rephrase")
        write(self.unfinished, [])
        write(self.job, [identity | counts])

    def resume(self, identity: dict[str, Any]) -> dict[str, Any]:
        """What `stage` wrote, if it had the same input and settings."""
        job = next(read(self.job))
        if job.get("version") != VERSION:
            raise ConfigError(f"{self.out} is from another version of megak3; name a new --out")
        changed = [key for key, value in json.loads(json.dumps(identity)).items() if job[key] != value]
        if changed:
            was = json.dumps(job[changed[0]])
            what = f"--{changed[0].replace('_', '-')}{f' ({was})' * (len(was) < 80)}"
            what = {"files": "set of input files", "styles": "--kind or --styles"}.get(changed[0], what)
            raise ConfigError(
                f"{self.out} was begun with another {what}; see {self.job}. "
                "Give the same to resume it, or name a new --out"
            )
        return job


def identity_of(paths: Sequence[Path], reader: Reader, settings: Settings) -> dict[str, Any]:
    """The files count by their bytes, so that they may move, or lie elsewhere on another node."""
    files = []
    for path in paths:
        with path.open("rb") as file:
            files.append([path.name, hashlib.file_digest(file, "sha256").hexdigest()])
    reading = {"field": reader.field, "document": reader.unit, "format": reader.format}
    return {"version": VERSION, **asdict(settings), **reading, "files": files}


def write(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    with durable(partial) as file:
        # Half a surrogate pair, in a rejected reply or a file's name, becomes its JSON escape.
        lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        file.writelines(line.encode(errors="backslashreplace") for line in lines)
    partial.replace(path)


def read(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield json.loads(line)
            except ValueError:
                raise DataError(f"{path}, line {number} is damaged; name a new --out") from None


def _documents(paths: Sequence[Path], reader: Reader, counts: dict[str, int]) -> Iterator[dict[str, Any]]:
    number = 0

    def skip(error: DataError) -> None:
        nonlocal number
        number, counts["bad"] = number + 1, counts["bad"] + 1  # the others keep their numbers
        if counts["bad"] <= _BAD_SHOWN and on_bad:
            on_bad(error)

    if on_bad := reader.on_bad:
        reader = replace(reader, on_bad=skip)
    for path in paths:
        number, pieces = 0, []
        with path.open("rb") as file:
            for piece in reader.pieces(path, file):
                pieces.append(piece.text)
                if piece.closes:
                    number, text, pieces = number + 1, "".join(pieces).replace("\r\n", "\n"), []
                    counts["marked"] += IMAGE_MARK in text
                    if text.strip():
                        yield {"text": text, "source": str(path), "document": number}
                    else:
                        counts["empty"] += 1
