"""Documents to token files, with a list of where their evidence lies."""

import json
import logging
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from megak3.data.corpus import Corpus, CorpusWriter
from megak3.data.evidence import EVIDENCE, is_synthetic
from megak3.data.images import ImageWriter
from megak3.data.records import Reader
from megak3.data.tokenizer import Tokenizer, holds_only_a_tokenizer
from megak3.errors import ConfigError, DataError
from megak3.synthesis.document import evidence_room, make_document
from megak3.synthesis.kinds import KINDS
from megak3.synthesis.pieces import Speller
from megak3.synthesis.pool import Pool

logger = logging.getLogger("megak3")
T = TypeVar("T")

_VERSION = 1
_SUFFIXES = (EVIDENCE, ".tokenizer", ".images", ".mask", ".checksums", ".bin", ".idx")
_LIMITS = {"length": (64, 1 << 26), "count": (1, 1 << 40), "questions": (1, 256)}
_INTERVAL = 10.0  # seconds between progress lines


@dataclass(frozen=True)
class Synthesis:
    length: int
    count: int
    kinds: Sequence[str] = ()
    """Documents share these equally. None named: all that the input allows."""
    questions: int = 8
    seed: int | None = None
    """None: the input and `length` make one. Corpora with one seed share their keys and answers."""
    answers_only: bool = False

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            if not least <= getattr(self, name) <= most:
                raise ConfigError(f"--{name} {getattr(self, name)} must be from {least} to {most:,}")
        if unknown := set(self.kinds) - set(KINDS):
            raise ConfigError(f"--kinds {min(unknown)} is none of {', '.join(KINDS)}")


@dataclass
class Summary:
    long_tasks: int
    documents: Counter[str] = field(default_factory=Counter)
    questions: Counter[str] = field(default_factory=Counter)
    lengths: set[int] = field(default_factory=set)


def synthesize_corpus(
    files: Sequence[Path],
    tasks: Sequence[Path],
    out: Path,
    plan: Synthesis,
    *,
    reader: Reader,
    tokenizer: Tokenizer,
) -> Summary:
    """After an error, nothing has changed."""
    if plan.kinds and bool(tasks) != ("tasks" in plan.kinds):
        raise ConfigError("--tasks FILES and the kind `tasks` in --kinds go together")
    if reader.max_patches < 1:
        raise ConfigError(f"--max-patches {reader.max_patches} must be at least 1")
    _check_out(out, [*files, *tasks])
    try:
        quiet = replace(reader, on_bad=(lambda error: None) if reader.on_bad else None)
        for path in files:  # a wrong format or field in the last file shows now
            with path.open("rb") as source:
                next(quiet.pieces(path, source), None)
        out.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=f".{out.name}.partial-", dir=out.parent) as scratch,
            tempfile.TemporaryFile(dir=scratch) as file,
        ):
            pool, staged = Pool(file, Speller(tokenizer)), Path(scratch, out.name)
            for path in tasks:
                pool.add_tasks(path, reader, evidence_room(plan.length))
            for path in _with_progress(files, "file"):
                pool.add_texts(path, reader, plan.length // 4)
            kinds = plan.kinds or [
                *("keys", "chains", "order", "quotes"),
                *["images"] * (len(pool.pictured) > 1),
                *["tasks"] * bool(tasks),
            ]
            summary = _write(pool, kinds, plan, staged)
            _publish(staged, out)
    except OSError as error:
        if error.filename in map(str, files):
            raise DataError(f"cannot read {error.filename}: {error.strerror}") from error
        raise DataError(f"cannot write {out}: {error}; make room, or choose another --out") from error
    return summary


def _check_out(out: Path, inputs: Sequence[Path]) -> None:
    if not out.name or out.name == "..":
        raise ConfigError(f"--out {out} must end in a name for the files, as in {out / 'long'}")
    outputs = [Path(f"{out}{suffix}") for suffix in _SUFFIXES]
    resolved = {path.resolve() for path in outputs}
    for path in inputs:
        if resolved & {path.resolve(), *path.resolve().parents}:
            raise ConfigError(f"--out {out} would overwrite the input {path}; choose another --out")
    for path in filter(Path.exists, outputs):
        ours = holds_only_a_tokenizer(path) if path.suffix == ".tokenizer" else path.is_file()
        if not (ours and _describes(outputs[0], out)):
            raise ConfigError(
                f"{path} would be replaced, but `synthesize` did not write it; choose another --out"
            )


def _describes(evidence: Path, out: Path) -> bool:
    with suppress(DataError):  # a kill may have left no corpus that opens
        return is_synthetic(Corpus(out))
    return evidence.is_file()


def _write(pool: Pool, kinds: Sequence[str], plan: Synthesis, prefix: Path) -> Summary:
    summary, tokenizer = Summary(pool.long_tasks), pool.speller.tokenizer
    seed = f"{pool.crc} at {plan.length}" if plan.seed is None else plan.seed
    tokenizer.save(f"{prefix}.tokenizer")
    with (
        CorpusWriter(prefix, tokenizer.vocab_size) as writer,
        ImageWriter(Path(f"{prefix}.images")) as album,
        open(f"{prefix}{EVIDENCE}", "w", encoding="utf-8") as evidence,
    ):
        for number in _with_progress(range(plan.count), "document"):
            turn, place = divmod(number, len(kinds))  # in a fixed order, `eval --batches` might see one kind
            kind = random.Random(f"kinds {turn} of {seed}").sample(kinds, len(kinds))[place]
            rng = random.Random(f"document {number} of {seed}")
            document, questions = make_document(pool, kind, plan.length, plan.questions, rng)
            record = {"version": _VERSION, "kind": kind, "start": writer.tokens, "tokens": len(document)}
            print(json.dumps(record | {"questions": questions}), file=evidence)
            for _, stop, picture in document.pictures:
                album.add(writer.tokens + stop - 1 - picture.tokens, picture)
            writer.add(document.tokens, np.array([len(document)]), np.array([True]))
            if plan.answers_only:
                writer.add_mask(_answers(document.tokens, questions, tokenizer))
            summary.documents[kind] += 1
            summary.questions[kind] += len(questions)
            summary.lengths.add(len(document))
        album.finish(writer.tokens)
    return summary


def _answers(tokens: np.ndarray, questions: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> np.ndarray:
    """With the line's end, or an answer would never stop. Kimi's tokenizer joins that to a `]` before it."""
    trained = np.zeros(len(tokens), bool)
    for start, stop in (question["answer_at"] for question in questions):
        ended = tokenizer.token_bytes(int(tokens[stop - 1])).endswith(b"\n")
        trained[start : stop if ended else stop + 1] = True
    return trained


def _publish(staged: Path, out: Path) -> None:
    """The index leaves first and returns last, so that old and new files can never be opened together."""
    Path(f"{out}.idx").unlink(missing_ok=True)
    shutil.rmtree(f"{out}.tokenizer", ignore_errors=True)
    for suffix in _SUFFIXES:
        if Path(f"{staged}{suffix}").exists():
            os.replace(f"{staged}{suffix}", f"{out}{suffix}")
        else:
            Path(f"{out}{suffix}").unlink(missing_ok=True)


def _with_progress(items: Sequence[T], unit: str) -> Iterator[T]:
    printed = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - printed >= _INTERVAL:
            logger.info("%s %s of %s", unit, f"{done + 1:,}", f"{len(items):,}")
            printed = time.monotonic()
        yield item
