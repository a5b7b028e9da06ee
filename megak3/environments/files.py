"""The records of a file of problems."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from megak3.data.agreement import warn
from megak3.data.records import read_objects
from megak3.errors import DataError


def records(path: Path, keys: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each after its place. Other keys than `keys` are named, since they may have been meant to count."""
    unread: dict[str, None] = {}
    for place, record in read_objects(path):
        unread |= {key: None for key, value in record.items() if key not in keys and value is not None}
        for key in keys:
            if isinstance(text := record.get(key), str) and text.encode(errors="replace").decode() != text:
                raise DataError(f"{place}: `{key}` has half a surrogate pair, as from an emoji cut in two")
        yield place, record
    if unread:
        warn(f"{path}: the keys {list(unread)[:12]} are left out; only {', '.join(keys)} are read")
