"""Puts a finished corpus in the place of an older one, and leaves a receipt that says what it was made from.

The receipt lets a node that starts after the job has ended see that there is nothing to do. It is a line of
JSON, and then a line for each picture file that was read.
"""

import json
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from megak3.data.inputs import stamp
from megak3.data.prepare.steps import Job, Summary
from megak3.data.shards import durable
from megak3.data.tokenizer import holds_only_a_tokenizer
from megak3.errors import DataError
from megak3.paths import sync_directory

_VERSION = 1
_FILES = (".images", ".mask", ".checksums", ".bin", ".idx")


def receipt_of(out: Path) -> Path:
    return out.with_name(f".{out.name}.prepared")


def require_replaceable(prefixes: Sequence[Path]) -> None:
    for prefix in prefixes:
        if (folder := Path(f"{prefix}.tokenizer")).exists() and not holds_only_a_tokenizer(folder):
            raise DataError(
                f"{folder} would be replaced, but `prepare` did not write it; choose another --out"
            )
        if taken := next((x for suffix in _FILES if (x := Path(f"{prefix}{suffix}")).is_dir()), None):
            raise DataError(f"the folder {taken} has a name that `prepare` needs; choose another --out")


def unchanged(stamps: Iterable[bytes]) -> bool:
    return all(stamp(path) == earlier for path, earlier in map(json.loads, stamps))


def published(job: str, prefixes: Sequence[Path]) -> Summary | None:
    """If this job wrote the files that are there, and neither they nor its pictures have changed since."""
    try:
        with receipt_of(prefixes[0]).open("rb") as file:
            said = json.loads(file.readline())
            if said["made"] == _made(job, prefixes) and unchanged(file):
                return Summary(**said["summary"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # it only ever saves work
        pass
    return None


def publish(job: Job, prefixes: Sequence[Path]) -> None:
    """An index leaves first and returns last, so that old and new files can never be opened together.

    Whoever comes next can go on from any point.
    """
    summary = job.summary()
    require_replaceable(prefixes)
    (job.folder / "publishing").touch()
    waiting = [
        (join.prefix, prefix, sizes)
        for join, prefix, sizes in zip(job.joins, prefixes, summary.corpora, strict=True)
        if Path(f"{join.prefix}.idx").exists()
    ]
    for _, prefix, _ in waiting:
        Path(f"{prefix}.idx").unlink(missing_ok=True)
    for staged, prefix, sizes in waiting:
        if Path(f"{staged}.tokenizer").exists():
            shutil.rmtree(f"{prefix}.tokenizer", ignore_errors=True)
            os.replace(f"{staged}.tokenizer", f"{prefix}.tokenizer")
        absent = {".images": not sizes["frames"], ".mask": not job.joins[0].chat}
        for suffix in _FILES:
            if absent.get(suffix):
                Path(f"{prefix}{suffix}").unlink(missing_ok=True)
            elif Path(f"{staged}{suffix}").exists():
                os.replace(f"{staged}{suffix}", f"{prefix}{suffix}")
    with durable(staged := job.folder / "receipt.partial") as file:
        file.write(json.dumps({"made": _made(job.folder.name, prefixes), "summary": vars(summary)}).encode())
        file.write(b"\n")
        for stamps in filter(Path.exists, (x / "shard.stamps" for x in job.shard_folders())):
            with stamps.open("rb") as source:
                shutil.copyfileobj(source, file)
    staged.replace(receipt_of(prefixes[0]))
    sync_directory(prefixes[0].parent)
    (job.folder / "published").touch()


def _made(job: str, prefixes: Sequence[Path]) -> dict[str, Any]:
    files = [Path(f"{prefix}{suffix}") for prefix in prefixes for suffix in _FILES]
    files += [x for prefix in prefixes for x in sorted(Path(f"{prefix}.tokenizer").glob("*"))]
    return {"version": _VERSION, "job": job, "files": [stamp(x) for x in files]}
