"""Runs a `prepare` job: tokenise the shards, split them, join them, and publish the corpus."""

import json
import logging
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from megak3.data.agreement import warn
from megak3.data.prepare.parts import Part, cut, digest, shard_key, shard_size
from megak3.data.prepare.publish import publish, published, require_replaceable, unchanged
from megak3.data.prepare.shard_index import appending
from megak3.data.prepare.steps import Job, Summary, read_plan
from megak3.data.prepare.workspace import Workspace
from megak3.data.records import Reader
from megak3.data.shards import Executor, run_shards
from megak3.data.tokenizer import Tokenizer
from megak3.errors import ConfigError, DataError
from megak3.paths import sync_directory

logger = logging.getLogger("megak3")

_VERSION = 1  # of the work folder
_PROBED = 1000  # files
_TRIFLE = 1 << 16  # bytes of input whose shard is not worth keeping after an error
_FEW_SHARDS, _FEW_RANGES = 64, 16  # one process splits or joins these sooner than it could start others
_UNDIVIDED = 64  # shards' worth of one file that is worth a warning

Progress = Callable[[str, int, int], None]
"""Is given a step's name, and how many of how many pieces are finished."""


class Prepared(NamedTuple):
    prefixes: list[Path]
    summary: Summary
    up_to_date: bool
    """The files were there already."""


class _Found(Exception):
    """Ends the look at a file's first record."""


def run_job(
    files: Sequence[Part],
    out: Path,
    *,
    reader: Reader,
    tokenizer: Tokenizer,
    valid_fraction: float = 0.0,
    workers: int = 1,
    executor: Executor = Executor(),  # noqa: B008
    on_progress: Progress = lambda step, done, count: None,
    on_start: Callable[[], None] = lambda: None,
    on_summary: Callable[[Summary], None] = lambda summary: None,
) -> Prepared:
    """Write `out`, and `out`.valid if there is a split. After an error, earlier files are as they were.

    `reader.on_bad` only says whether to skip bad records: the summary names them. `on_start` is called
    once the arguments have passed their checks, and `on_summary` before any file is replaced.
    """
    prefixes = _prefixes(files, out, reader, valid_fraction, workers)
    _probe(files, reader.using(tokenizer))
    on_start()
    settings = _settings(reader, tokenizer)
    # A caller's own class may not encode as its saved files do, so nothing says that earlier work holds.
    own = workers == 1 and executor.kind == "local" and type(tokenizer).__module__ != Tokenizer.__module__
    settings += uuid.uuid4().hex if own else ""
    name = digest([shard_key(files, settings), files, valid_fraction, bool(reader.on_bad)])
    space = Workspace(out.with_name(f".{out.name}.prepare"))
    folder, summary, job = space.folder / f"job-{name}", None, None
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with space.arriving() as alone:
                if summary := published(folder.name, prefixes):
                    on_summary(summary)
                    return Prepared(prefixes, summary, True)
                if alone:
                    _set_up(space, folder, files, reader, tokenizer, settings)
                elif not folder.exists() or (folder / "published").exists():
                    raise DataError(
                        f"another `megak3 prepare` is writing {out}, from other input or with other flags; "
                        "wait for it, or choose another --out"
                    )
                space.stay()
                job = Job.planned(folder, reader, tokenizer.vocab_size, valid_fraction, len(prefixes))
            _run(replace(job, tokenizer=tokenizer) if own else job, workers, executor, on_progress)
            on_summary(job.summary())
            with space.gate():
                if not (folder / "published").exists():
                    publish(job, prefixes)
            return Prepared(prefixes, summary := job.summary(), False)
        finally:
            with space.leaving() as last:
                if last and summary and folder.exists():
                    space.discard(space.folder / "shards", folder)
                elif last and job and len(job) == 1 and sum(x.size for x in files) < _TRIFLE:
                    space.discard(folder, *job.shard_folders())
    except OSError as error:
        raise DataError(f"cannot write {out}: {error}; make room, or choose another --out") from error


def _prefixes(files: Sequence[Part], out: Path, reader: Reader, fraction: float, workers: int) -> list[Path]:
    """Refuses what cannot work."""
    if not 0 <= fraction < 1:
        raise ConfigError(f"--valid-fraction {fraction} must be at least 0 and below 1; try 0.01")
    if workers < 1:
        raise ConfigError(f"--workers {workers} must be at least 1")
    if reader.max_patches < 1:
        raise ConfigError(f"--max-patches {reader.max_patches} must be at least 1")
    if not out.name or out.name == "..":
        raise ConfigError(f"--out {out} must end in a name for the files, as in {out / 'corpus'}")
    if fraction and files[-1].valid:
        raise ConfigError(
            f"`curate` has held out {files[-1].path} already, and kept its near copies out of training; "
            "a second split would not. Leave out --valid-fraction"
        )
    prefixes = [out, Path(f"{out}.valid")] if fraction or files[-1].valid else [out]
    require_replaceable(prefixes)
    return prefixes


def _probe(files: Sequence[Part], reader: Reader) -> None:
    """A wrong format or field in the last file shows now, and not hours later."""

    def stop(error: DataError) -> None:
        raise _Found

    reader = replace(reader, on_bad=stop if reader.on_bad else None)
    for part in files[:: -max(1, len(files) // _PROBED)][::-1]:
        with part.open() as file, suppress(_Found):
            next(part.reader(reader).pieces(Path(part.path), file), None)


def _settings(reader: Reader, tokenizer: Tokenizer) -> str:
    """All but the input that a shard depends on. One with no bad record is the same with --skip-bad."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save(scratch)
        # Our own code counts too, since another release may read a record in another way.
        files = [*sorted(Path(scratch).iterdir()), *sorted(Path(__file__).parents[1].rglob("*.py"))]
        saved = [(x.name, blake2b(x.read_bytes()).hexdigest()) for x in files]
    flags = {key: x for key, x in vars(reader).items() if key not in ("on_bad", "on_note", "form", "said")}
    return digest([_VERSION, flags, saved, tokenizer.eos_id])


def _set_up(
    space: Workspace, folder: Path, files: Sequence[Part], reader: Reader, tokenizer: Tokenizer, settings: str
) -> None:
    """With nobody else inside: plan the job, or see that an earlier start of it still holds."""
    (shards := space.folder / "shards").mkdir(exist_ok=True)
    if (folder / "job.size").exists():
        stale = _stale(shards, folder)
        if not stale and not (folder / "publishing").exists():
            return
        space.discard(folder, *stale)
    sizes = [int(path.read_bytes() or 0) for path in space.folder.glob("job-*/job.size")]
    space.discard(*space.folder.glob("job-*"))
    size, staged = shard_size(files, *sizes[:1]), space.folder / "job-planned"
    tokenizer.save(staged / "tokenizer")
    with appending(staged / "job") as append:
        for parts in cut(files, reader, size):
            append("plan", json.dumps([shard_key(parts, settings), parts]).encode() + b"\n")
        append("size", b"%d" % size)
    space.discard(*_stale(shards, staged))
    staged.rename(folder)
    sync_directory(space.folder)


def _stale(shards: Path, folder: Path) -> list[Path]:
    """The job's shards whose picture files have changed. Any other change gives a shard another key."""
    stale = []
    for key, _ in read_plan(folder):
        with suppress(FileNotFoundError), (shards / key / "shard.stamps").open("rb") as stamps:
            stale += [] if unchanged(stamps) else [shards / key]
    return stale


def _run(job: Job, workers: int, executor: Executor, on_progress: Progress) -> None:
    def step(name: str, work: Callable[[int], None], count: int, few: int) -> None:
        run_shards(
            work,
            count,
            job.folder / name.lower(),
            workers=workers if count > few else 1,
            executor=executor if count > few else Executor(),
            on_progress=lambda done: on_progress(name, done, count),
        )

    if finished := sum(x.exists() for x in job.shard_folders()):
        logger.warning(
            "Going on from %s of %s shards in %s", f"{finished:,}", f"{len(job):,}", job.folder.parent
        )
    largest = max((part for _, parts in read_plan(job.folder) for part in parts), key=lambda part: part.size)
    if largest.size > _UNDIVIDED * job.shard_bytes:
        warn(
            f"one worker reads {largest.size / 1e6:,.0f} MB of {largest.path}, and a kill loses that work: "
            "only uncompressed JSONL and Parquet's row groups can be divided"
        )
    step("Tokenising", job.tokenise, len(job), few=len(job) if finished == len(job) else 0)
    if job.fraction:
        step("Choosing", job.choose, 1, few=1)
        step("Splitting", job.divide, len(job), few=_FEW_SHARDS)
    step("Counting", job.lay_out, 1, few=1)
    _require_documents(job)
    ranges = job.ranges()
    step("Joining", partial(job.join, ranges), len(ranges), few=_FEW_RANGES)
    step("Finishing", job.finish, job.sides, few=job.sides)


def _require_documents(job: Job) -> None:
    summary = job.summary()
    counts = [sizes["documents"] for sizes in summary.corpora]
    if all(counts):
        return
    if not any(counts):
        first = (
            f": {summary.bad:,} record(s) are bad, the first at {summary.skipped[0]}" if summary.bad else ""
        )
        why = "".join(f"\n{place}: {note}" for note, place in islice(summary.notes.items(), 3))
        raise DataError(f"the input holds no text{first}{why}")
    if not job.fraction:
        raise DataError(f"the curated files for {'validation' if counts[0] else 'training'} hold no text")
    raise DataError(
        f"--valid-fraction {job.fraction} of {sum(counts):,} document(s) is "
        f"{'none; raise' if counts[0] else 'all; lower'} it, "
        "or divide text files into more documents with --document paragraph"
    )
