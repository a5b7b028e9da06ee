"""DIR/run.json: a run's resolved settings, its command and the versions that it ran with."""

import dataclasses
import json
import math
import os
import platform
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from megak3.checkpoint.files import patiently, replace_durably, write_error
from megak3.data.config import PACKING
from megak3.engine.launch import world_size
from megak3.engine.recipe import Recipe
from megak3.errors import CheckpointError

VERSION = 1
NAME = "run.json"
OF_OBJECTIVE = "the objective's "
_MOST_VALUES = 64

Record = dict[str, Any]


def describe_launch(recipe: Recipe) -> Record:
    return {
        "version": VERSION,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "ended": None,
        "command": sys.orig_argv,
        "directory": str(Path.cwd()),
        "ranks": world_size(),
        "versions": _versions(),
        "settings": settings_of(recipe),
    }


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """As strict JSON. Code goes by its name."""
    settings = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}
    del settings["tokenizer_dir"], settings["base_dir"]
    settings["objective"] = type(recipe.objective)
    settings |= {
        OF_OBJECTIVE + name: x
        for name, x in getattr(recipe.objective, "__dict__", {}).items()
        if _is_setting(name, x) and name not in settings
    }
    settings["indexer"] = recipe.indexer or "train"  # naming the default changes nothing
    settings["feed"] = name_of(recipe.feed)
    settings["curriculum"] = [  # a list is compared whole, and older records lack these fields
        {name: x for name, x in vars(stage).items() if x is not None or name not in PACKING}
        for stage in recipe.curriculum
    ]
    return _plain(settings)


def _is_setting(name: str, value: Any) -> bool:
    """Small values only: an objective's other fields may hold a whole data set."""
    values = value if isinstance(value, tuple | list) and len(value) <= _MOST_VALUES else [value]
    return not name.startswith("_") and all(isinstance(x, Real | str | None) for x in values)


def changes(saved: Any, now: Any, name: str = "") -> Iterator[str]:
    """Only what was recorded is compared, so that a later release may add settings."""
    if isinstance(saved, dict) and isinstance(now, dict):
        for key in saved:
            yield from changes(saved[key], now.get(key), f"{name}.{key}" if name else key)
    elif saved != now:
        flag = f" (--{name.replace('_', '-')})" if "_" in name and " " not in name else ""
        yield f"{name} was {_short(saved, now)} and is now {_short(now, saved)}{flag}"


def read_record(run: Path) -> Record | None:
    """None for a new run, and for one that the first release began."""
    path = run / NAME
    try:
        record = json.loads(patiently(path, path.read_bytes))
        if record["version"] > VERSION:
            raise CheckpointError(f"{path} has version {record['version']}; upgrade megak3")
        if not isinstance(record["settings"]["recovery"]["skip"], list) or not isinstance(
            record["launches"], list
        ):
            raise TypeError("a list is expected")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"cannot read {path} ({error!r}). Mend it, or delete it and repeat any --recovery.skip"
        ) from error
    return record


def write_record(run: Path, record: Record) -> None:
    try:
        replace_durably(run / NAME, json.dumps(record, indent=1).encode() + b"\n")
    except OSError as error:
        raise write_error(run / NAME, error) from error


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not callable(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    match value:
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case float() if not math.isfinite(value):
            return str(value)
        case None | str() | int() | float():
            return value
        case os.PathLike():
            return os.fspath(value)
    return name_of(value) if callable(value) else str(value)


def name_of(code: Any) -> str:
    code = getattr(code, "func", code)  # a partial
    return getattr(code, "__qualname__", type(code).__qualname__)


def _short(value: Any, other: Any) -> str:
    """A long list is shown by the entries that the other one lacks."""
    if isinstance(value, list) and isinstance(other, list) and max(len(value), len(other)) > 5:
        own = [item for item in value if item not in other]
        return f"{len(value):,} entries" + (f", among them {own[:3]}" if own else "")
    return str(value)


def _versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    versions = {name: installed(name) for name in ("megak3", "triton", "numpy", "tokenizers")}
    versions |= {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    if torch.cuda.is_initialized():
        versions |= {
            "nccl": ".".join(map(str, torch.cuda.nccl.version())),
            "gpu": torch.cuda.get_device_name(),
        }
    return versions
