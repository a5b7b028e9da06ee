"""Divides the input into shards, which depend on the files alone."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from megak3.curation.documents import Source, opened
from megak3.data.inputs import Input, stamp
from megak3.data.records import Reader

SHARD_BYTES = 8_000_000
_FILE_BYTES = 2000  # what opening a file costs
_MOST_PARTS = 64  # of one file, since each counts the lines before it


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def shards_of(inputs: Sequence[Input], reader: Reader) -> Iterator[list[Source]]:
    """Each small file decides by itself whether it ends a shard, so mending one leaves the others alone."""
    group: list[Source] = []
    for found in inputs:
        source = Source(found.path, stamp(found.path), found.field)
        size, cuts = source.stamp[0] if source.stamp else 0, [0]
        if size > 2 * SHARD_BYTES:
            with opened(source.path) as file:
                step = max(SHARD_BYTES, size // _MOST_PARTS + 1)
                cuts = reader.for_input(source.field).cuts(source.path, file, step)
        parts = [range(*ends) for ends in pairwise([*cuts, size])] if len(cuts) > 1 else [None]
        for part in parts:
            group.append(source._replace(part=part))
            if part or int(digest(source.path.name, size), 16) % SHARD_BYTES < size + _FILE_BYTES:
                yield group
                group = []
    if group:
        yield group
