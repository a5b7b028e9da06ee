"""Plans the shards, and runs the passes over them. The result depends on no worker and on no kill."""

import gzip
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megak3.curation.classifier import downloaded
from megak3.curation.contamination import LEAST_WORDS
from megak3.curation.documents import read_documents
from megak3.curation.folder import REMOVED, REPORT, SPLITS, Folder
from megak3.curation.matching import match, row_starts
from megak3.curation.output import write
from megak3.curation.plan import digest, shards_of
from megak3.curation.report import Summary
from megak3.curation.scan import Shard, json_line, judge_for, scan
from megak3.curation.settings import Filters, Matching
from megak3.data.inputs import Input, find_files, find_inputs, split_warnings, stamp
from megak3.data.preview import printable
from megak3.data.records import Reader
from megak3.data.shards import Executor, durable, run_shards
from megak3.errors import ConfigError, DataError


def curate_corpus(
    inputs: Sequence[Path],
    out: Path,
    *,
    reader: Reader,
    glob: str,
    skip_bad: bool,
    filters: Filters,
    matching: Matching,
    workers: int,
    executor: Executor,
    on_progress: Callable[[str, int, int], None],
) -> dict[str, Any]:
    """Returns the report's `table` and `warnings`, and the counts for `train` and `valid`."""
    folder = Folder(out)
    folder.refuse_foreign_files()
    found, warnings = _inputs(inputs, glob, skip_bad, folder)
    evals = replace(filters.evals, files=tuple(find_files(filters.evals.files, "*")))
    filters = replace(filters, evals=evals, classifier=downloaded(filters.classifier))
    model = sorted(Path(filters.classifier.model).iterdir()) if filters.classifier.model else []
    reading = [reader.field, reader.unit, reader.format, reader.image_field, skip_bad]
    key = digest(_code(), reading, asdict(filters), [stamp(x) for x in (*evals.files, *model)])
    judge = judge_for(filters, key)
    shards = [
        Shard(group, folder.scans / digest(key, group, [x.path.absolute() for x in group]))
        for group in shards_of(found, reader)
    ]
    scans = [shard.folder for shard in shards]
    probe = replace(reader, on_bad=(lambda error: None) if skip_bad else None)
    next(read_documents(shards[0].sources[0], probe, {}), None)  # a wrong field shows before any work

    tried = [f"{step} {name}" for step, name, _ in judge.rules]
    tried += ["decontamination eval-item"] * bool(judge.evals) + ["classifier low-score"] * bool(judge.scorer)
    tried += ["deduplication exact-copy"] + ["deduplication near-copy"] * (matching.dedup == "near")
    warnings += reader.unused_flags(found)
    warnings += split_warnings(found) if matching.valid_fraction else []
    if judge.evals and (unused := " ".join(sorted(judge.evals.unused_fields))):
        warnings.append(f"--evals.fields {unused} was not used: no evaluation record has such a key")
    if judge.evals and judge.evals.too_short:
        warnings.append(
            f"{judge.evals.too_short:,} evaluation item(s) have fewer than {LEAST_WORDS} words, "
            "and remove only a document that says nothing else"
        )
    settings = json.loads(json.dumps(asdict(filters) | asdict(matching), default=str))
    passes = [
        ("Filtering", partial(scan, shards, reader, skip_bad, filters, key), len(shards)),
        ("Comparing", partial(_compare, scans, folder.run, matching), 1),
        ("Writing", partial(write, scans, folder.run), len(shards)),
        ("Reporting", partial(_report, len(shards), folder.run, settings, tried, warnings), 1),
        ("Publishing", partial(_publish, folder, scans, settings), 1),
    ]
    try:
        with folder.joined(digest(scans, asdict(matching), warnings), scans):
            for name, work, count in passes:
                run_shards(
                    work,
                    count,
                    folder.run / name.lower(),
                    workers=workers,
                    executor=executor if name in ("Filtering", "Comparing", "Writing") else Executor(),
                    on_progress=partial(on_progress, name, count),
                )
            outcome = json.loads((folder.run / "outcome.json").read_bytes())
    except OSError as error:
        raise DataError(f"cannot write {out}: {error}; finished shards are kept for the next try") from error
    if reader.image_field not in (None, "images") and not any((x / "frames").stat().st_size for x in scans):
        outcome["warnings"].append(f"--image-field {reader.image_field} gave no image")
    if not outcome["train"]:
        report = f"{folder.run / REPORT}; the earlier result stays" if folder.marker() else out / REPORT
        raise DataError(
            f"no document is left: {'; '.join(outcome['why']) or 'the input holds none'}. See {report}"
        )
    return outcome


def _code() -> list[str]:
    """Another release may read or judge a document in another way."""
    package = Path(__file__).parents[1]
    return [
        x.read_text("utf-8") for name in ("curation", "data") for x in sorted(package.glob(f"{name}/*.py"))
    ]


def _inputs(
    paths: Sequence[Path], glob: str, skip_bad: bool, folder: Folder
) -> tuple[list[Input], list[str]]:
    """The files to read, and warnings about them."""
    for path in paths:
        if folder.path.is_relative_to(path.resolve()):
            raise ConfigError(f"--out {folder.name} is within the input {path}; choose a folder outside it")
    bad: list[DataError] = []
    inputs = find_inputs(paths, glob, bad.append if skip_bad else None)
    ours = {folder.path / name for name in folder.ours()}
    if own := next((x.path for x in inputs if x.path.resolve() in ours), None):
        raise ConfigError(f"--out {folder.name} would replace the input {own}; choose another --out")
    warnings = [f"{len(bad):,} path(s) are no files, and were skipped: {bad[0]}"] if bad else []
    if any(x.valid for x in inputs):
        warnings.append("the validation files of a curated input were read too, and are no longer held out")
    return inputs, warnings


def _compare(scans: Sequence[Path], run: Path, matching: Matching, _: int) -> None:
    for name, array in (("starts", row_starts(scans)), ("fates", match(scans, matching))):
        with durable(run / f"{name}.npy") as file:
            np.save(file, array)


def _report(
    count: int, run: Path, settings: dict[str, Any], tried: Sequence[str], warnings: list[str], _: int
) -> None:
    summary = Summary()
    for index in range(count):
        summary.merge(json.loads((run / f"summary-{index}.json").read_bytes()))
    table, why = summary.table(tried), summary.heavy_steps()
    warnings = [*why, *warnings, *summary.remarks(settings["valid_fraction"])]
    train, valid = (summary.kept[split] for split in SPLITS)
    lines = [
        f"Of {summary.read:,} document(s), {train:,} are kept for training and {valid:,} for validation."
    ]
    lines += [f"Warning: {warning}" for warning in warnings]
    lines += [
        "",
        *table,
        "",
        f"A document counts for the first rule that removed it. {REMOVED} lists them all.",
    ]
    lines += [*summary.details(), "", f"Settings: {json.dumps(settings)}"]
    with durable(run / REPORT) as file:
        file.write("".join(printable(line) + "\n" for line in lines).encode())
    with durable(run / REMOVED) as file:
        file.write(gzip.compress(b"", mtime=0))
        for path in sorted((run / "removed").glob("*")):
            with path.open("rb") as part:
                shutil.copyfileobj(part, file)
    names = {x: sorted(f"{x}/{path.name}" for path in (run / x).glob("*")) for x in SPLITS}
    outcome = {
        "table": table,
        "warnings": list(map(printable, warnings)),
        "why": why,
        "train": train,
        "valid": valid,
    }
    with durable(run / "outcome.json") as file:
        file.write(json_line(outcome | {"files": names}))


def _publish(folder: Folder, scans: Sequence[Path], settings: dict[str, Any], _: int) -> None:
    """A run that leaves nothing does not replace an earlier result."""
    files = json.loads((folder.run / "outcome.json").read_bytes())["files"]
    if files["train"]:
        marker = {"field": "text", **files, "settings": settings}
        folder.publish([*files["train"], *files["valid"], REMOVED, REPORT], marker)
        for name in set(os.listdir(folder.scans)) - {x.name for x in scans}:
            folder.discard(folder.scans / name)
    elif not folder.marker():
        folder.publish([REMOVED, REPORT], None)
