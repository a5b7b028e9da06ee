"""The steps of a `prepare` job. Any process on any node can do any piece of one, and do it again."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from megak3.data import checksums
from megak3.data.prepare import shard_index
from megak3.data.prepare.join import Join
from megak3.data.prepare.parts import Lines, Part
from megak3.data.prepare.shard_index import Index, appending, choose_exactly, divide
from megak3.data.prepare.tokenise import BAD_SHOWN, Report, tokenise_shard
from megak3.data.records import MOST_NOTES, Reader
from megak3.data.shards import durable
from megak3.data.tokenizer import Tokenizer, load_tokenizer
from megak3.errors import DataError
from megak3.paths import sync_directory

SIDES = ("train", "valid")
_DAMAGED_SHOWN = 1000
_RANGE = 8  # shards' worth of bytes that a worker joins at a time

_load_once = lru_cache(maxsize=1)(load_tokenizer)


@dataclass
class Summary:
    """What the command says in the end."""

    corpora: list[dict[str, int]] = field(default_factory=list)
    """The sizes of each."""
    formats: dict[str, int] = field(default_factory=Counter)
    empty: int = 0
    bad: int = 0
    skipped: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    """The first place of each warning."""
    parted_copies: bool = False
    leaked: int = 0
    """Training documents that are copies of ones that `curate` held out."""


@dataclass(frozen=True)
class Job:
    """`folder` belongs to one input and one set of flags. Shards lie beside it, and outlast it."""

    folder: Path
    lines: np.ndarray
    """Where each shard's line of the plan begins. A worker reads only the lines that it needs."""
    reader: Reader
    vocab_size: int
    fraction: float
    sides: int
    shard_bytes: int
    tokenizer: Tokenizer | None = None
    """For work in this process. None: the one saved in `folder`."""

    @classmethod
    def planned(cls, folder: Path, reader: Reader, vocab_size: int, fraction: float, sides: int) -> "Job":
        with (folder / "job.plan").open("rb") as plan:
            lines = np.cumsum([0, *map(len, plan)])[:-1]
        reader = replace(reader, on_bad=_skip if reader.on_bad else None, said=set())  # so that it pickles
        return cls(
            folder, lines, reader, vocab_size, fraction, sides, int((folder / "job.size").read_bytes())
        )

    def __len__(self) -> int:
        return len(self.lines)

    def shard_folder(self, key: str) -> Path:
        return self.folder.parent / "shards" / key

    def shard_folders(self) -> Iterator[Path]:
        return (self.shard_folder(key) for key, _ in read_plan(self.folder))

    def tokenise(self, number: int) -> None:
        key, parts = self._shard(number)
        if self.shard_folder(key).exists():
            if not self.reader.on_bad and (skipped := self._report(key).skipped):
                message = Lines().locate(skipped[0][1], parts[skipped[0][0]])
                raise DataError(f"without --skip-bad, this cannot be skipped: {message}")
            return
        staged = self.folder / "partial" / key
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        tokenizer = self.tokenizer or _load_once(self.folder / "tokenizer")
        tokenise_shard(parts, staged / "shard", self.reader, tokenizer)
        sync_directory(staged)
        staged.rename(self.shard_folder(key))
        sync_directory(self.shard_folder(key).parent)

    def choose(self, _: int) -> None:
        """Among few documents, a threshold on their hashes would miss the fraction by far."""
        indexes = [Index(folder / "shard") for folder in self.shard_folders()]
        counts = [int(index.sizes["documents"]) for index in indexes]
        held, parted = np.zeros(0, bool), False
        if 0 < sum(counts) <= shard_index.EXACT:
            hashes = np.concatenate([index.hashes() for index in indexes])
            held, parted = choose_exactly(hashes, int(sum(counts) * self.fraction))
        with durable(self.folder / "choice") as file:
            np.savez(file, held=held, parted=parted, firsts=np.cumsum([0, *counts]))

    def divide(self, number: int) -> None:
        with np.load(self.folder / "choice") as choice:
            held = choice["held"]
            first = choice["firsts"][number] if len(held) else 0

        def held_out(at: int, hashes: np.ndarray) -> np.ndarray:
            if len(held):
                return held[first + at : first + at + len(hashes)]
            return hashes < np.uint64(self.fraction * 2**64)

        key = self._shard(number)[0]
        sides = [self._places(side, number, key)[1] for side in SIDES]
        sides[0].parent.mkdir(parents=True, exist_ok=True)
        divide(Index(self.shard_folder(key) / "shard"), sides, held_out)
        sync_directory(sides[0].parent)

    def lay_out(self, _: int) -> None:
        summary, lines = Summary(), Lines()
        members: list[list[tuple[int, str]]] = [[] for _ in range(self.sides)]
        for number, (key, parts) in enumerate(read_plan(self.folder)):
            for side in (0, 1) if self.fraction else (parts[0].valid,):
                members[side].append((number, key))
            Index(self.shard_folder(key) / "shard")  # says what to do if the shard is gone
            report = self._report(key)
            for form, count in report.formats.items():
                summary.formats[form] += count
            summary.empty, summary.bad = summary.empty + report.empty, summary.bad + report.bad
            for part, message, damaged in report.skipped:
                if len(summary.skipped) < (_DAMAGED_SHOWN if damaged else BAD_SHOWN):
                    summary.skipped.append(lines.locate(message, parts[part]))
            for note, (part, place) in report.notes.items():
                if note not in summary.notes and len(summary.notes) < MOST_NOTES:
                    summary.notes[note] = lines.locate(place, parts[part])
        if self.fraction:
            with np.load(self.folder / "choice") as choice:
                summary.parted_copies = bool(choice["parted"])
        elif self.sides == 2:
            summary.leaked = self._leaked(*members)
        for join, shards in zip(self.joins, members, strict=True):
            join.prefix.parent.mkdir(exist_ok=True)
            summary.corpora.append(join.lay_out(shards))
            sync_directory(join.prefix.parent)
        with appending(self.folder / "job") as append:
            append("summary", json.dumps(vars(summary)).encode())
        sync_directory(self.folder)

    def summary(self) -> Summary:
        return Summary(**json.loads((self.folder / "job.summary").read_bytes()))

    @property
    def joins(self) -> list[Join]:
        chat, pairs = self.reader.chat or self.reader.pairs, self.reader.pairs
        span = max(1, _RANGE * self.shard_bytes // checksums.CHUNK)
        return [
            Join(self.folder / x / "corpus", partial(self._places, x), self.vocab_size, chat, pairs, span)
            for x in SIDES[: self.sides]
        ]

    def ranges(self) -> list[tuple[int, str, int]]:
        return [(side, *each) for side, join in enumerate(self.joins) for each in join.ranges()]

    def join(self, ranges: Sequence[tuple[int, str, int]], number: int) -> None:
        side, suffix, start = ranges[number]
        self.joins[side].write(suffix, start)

    def finish(self, side: int) -> None:
        join = self.joins[side]
        join.finish()
        shutil.copytree(self.folder / "tokenizer", f"{join.prefix}.tokenizer", dirs_exist_ok=True)

    def _places(self, side: str, number: int, key: str) -> tuple[Path, Path]:
        whole = self.shard_folder(key) / "shard"
        return whole, self.folder / "split" / str(number) / side if self.fraction else whole

    def _leaked(self, *sides: Sequence[tuple[int, str]]) -> int:
        """`curate` kept its own training side clear of them, but has not seen the other inputs."""
        train, valid = ((Index(self.shard_folder(key) / "shard").hashes() for _, key in x) for x in sides)
        if not len(held := np.unique(np.concatenate(list(valid)))):
            return 0
        return sum(int((held.take(held.searchsorted(x), mode="clip") == x).sum()) for x in train)

    def _report(self, key: str) -> Report:
        return Report(**json.loads((self.shard_folder(key) / "shard.report").read_bytes()))

    def _shard(self, number: int) -> tuple[str, list[Part]]:
        with (self.folder / "job.plan").open("rb") as plan:
            plan.seek(self.lines[number])
            return _planned(plan.readline())


def read_plan(folder: Path) -> Iterator[tuple[str, list[Part]]]:
    """Each shard's key and parts."""
    with (folder / "job.plan").open("rb") as plan:
        yield from map(_planned, plan)


def _planned(line: bytes) -> tuple[str, list[Part]]:
    key, parts = json.loads(line)
    return key, [Part(*part) for part in parts]


def _skip(error: DataError) -> None:
    """The shard's report takes this one's place."""
