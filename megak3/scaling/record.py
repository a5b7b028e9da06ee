"""DIR/sweep.json: all that the fit, the plot and the recipes need."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

from megak3.checkpoint.files import replace_durably, write_error
from megak3.errors import ConfigError
from megak3.scaling.ladder import Rung
from megak3.scaling.space import Schedule, Space, Trial

VERSION = 1  # The fit replays the search on the stored losses, so another search needs another version.
NAME = "sweep.json"

Settings = dict[str, Any]
"""A recipe's fields as JSON, under dotted names."""


@dataclass
class Check:
    """Held-out runs, and what was predicted for each before they started."""

    trials: list[Trial]
    predicted: tuple[float, float, float]


@dataclass
class Record:
    recipe: str
    """The base, as `train` takes it."""
    changes: Settings
    """To the base, for every run."""
    models: dict[int, Settings]
    """Further changes, by width."""
    micro_batch: int
    valid_rows: int
    identity: Settings
    """What no run of this folder may differ in."""
    space: Space
    losses: dict[Trial, float] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)

    def save(self, out: Path) -> None:
        runs = [
            asdict(x) | {"loss": loss if math.isfinite(loss) else None} for x, loss in self.losses.items()
        ]
        nested = {"space": asdict(self.space), "losses": runs, "checks": list(map(asdict, self.checks))}
        write(out / NAME, json.dumps({"version": VERSION} | vars(self) | nested, indent=1))


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_durably(path, text.encode() + b"\n")
    except OSError as error:
        raise write_error(path, error) from error


def read(path: Path) -> Record:
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored.pop("version")) == VERSION:
            return _parsed(stored)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; name a sweep's folder or {NAME}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{path} is damaged, or no sweep's record ({error!r}). Restore it, or delete it and repeat the "
            "sweep's command, which reads the finished runs again"
        ) from error
    raise ConfigError(f"{path} has version {version!r}, and this megak3 reads {VERSION}; upgrade megak3")


def _parsed(stored: dict[str, Any]) -> Record:
    space: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in stored["space"].items()}
    losses = [(run.pop("loss"), Trial(**run)) for run in stored["losses"]]
    nested: Any = {
        "space": Space(**space | {"ladder": tuple(Rung(**rung) for rung in space["ladder"])}),
        "models": {int(width): changes for width, changes in stored["models"].items()},
        "losses": {trial: math.inf if loss is None else float(loss) for loss, trial in losses},
        "checks": [Check([Trial(**x) for x in c["trials"]], tuple(c["predicted"])) for c in stored["checks"]],
    }
    record = Record(**stored | nested)
    # These become source code and file names.
    for name in (name for changes in (record.changes, *record.models.values()) for name in changes):
        if not re.fullmatch(r"[a-z]\w*(\.[a-z]\w*)*", name):
            raise ValueError(f"{name!r} is not a setting")
    if not set(record.space.schedules) <= set(get_args(Schedule)):
        raise ValueError("unknown schedule")
    if not all(loss > 0 for loss in record.losses.values()):
        raise ValueError("a loss is not positive")
    record.space.check()
    return record
