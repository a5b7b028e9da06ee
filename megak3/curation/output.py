"""The third pass: writes a shard's kept documents, and its part of the list of removed ones."""

import gzip
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from megak3.curation.matching import EXACT, IMAGES, NEAR, TRAIN, VALID
from megak3.curation.report import Summary
from megak3.curation.scan import ROW, json_line
from megak3.data.shards import durable

_SPLITS = {TRAIN: "train", VALID: "valid"}
_COPIES = {EXACT: "exact-copy", NEAR: "near-copy", IMAGES: "repeated-images"}


def write(folders: Sequence[Path], run: Path, index: int) -> None:
    starts = np.load(run / "starts.npy")
    fates = iter(np.load(run / "fates.npy", mmap_mode="r")[starts[index] : starts[index + 1]].tolist())
    summary = Summary()

    def note_of(document: int) -> dict[str, Any]:
        shard = int(starts.searchsorted(document, "right")) - 1
        row = np.fromfile(folders[shard] / "rows", ROW, 1, offset=(document - starts[shard]) * ROW.itemsize)
        with (folders[shard] / "notes").open("rb") as notes:
            notes.seek(row["note"][0])
            return json.loads(notes.readline())

    with ExitStack() as stack:

        @cache
        def stream(part: str) -> gzip.GzipFile:
            (run / part).mkdir(exist_ok=True)
            file = stack.enter_context(durable(run / part / f"{index:06}.jsonl.gz"))
            return stack.enter_context(gzip.GzipFile("", "wb", 4, file, mtime=0))

        records = stack.enter_context(gzip.open(folders[index] / "records"))
        for note in map(json.loads, stack.enter_context((folders[index] / "notes").open("rb"))):
            if "rule" not in note:
                (kind, of, similarity, reuses, crowded), line = next(fates), records.readline()
                if kind in _SPLITS:
                    stream(_SPLITS[kind]).write(line)
                    summary.kept += Counter({_SPLITS[kind]: 1, "reuses": reuses, "crowded": crowded})
                    summary.kept["characters"] += note["characters"]
                    continue
                detail = "" if kind == EXACT else f"similarity {similarity:.3f}"
                note |= {
                    "step": "deduplication",
                    "rule": _COPIES[kind],
                    "detail": detail,
                    "kept": note_of(of),
                }
            stream("removed").write(json_line(note))
            summary.add(note)
    with durable(run / f"summary-{index}.json") as file:
        file.write(json_line(vars(summary)))
