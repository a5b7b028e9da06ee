"""How a run ended, read from its folder. That is the same whoever started it, and on whatever node."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path

from megak3.data.preview import printable
from megak3.engine.record import changes, read_record
from megak3.errors import ConfigError
from megak3.scaling.base import flat, material
from megak3.scaling.record import Settings

LOG, RECIPE = "train.log", "recipe.py"
_TAIL = 1 << 18  # bytes
_DIVERGED = re.compile(r"megak3 train: .*(non-finite loss or gradient|have blown up|have overflowed)")


def final_loss(run: Path, expected: Settings) -> float | None:
    """inf if the run diverged, and None if it has not got to its end: a crash is no data point."""
    loss = math.inf if _DIVERGED.search(_tail(run / LOG)) else None
    with suppress(ValueError, IndexError, KeyError):
        last = json.loads(_tail(run / "metrics.jsonl").splitlines()[-1])
        if loss is None and last["step"] == expected["steps"]:
            found = last["valid_loss"]
            # No better than uniform guessing: it blew up without leaving the finite numbers.
            loss = math.inf if found is None or found >= math.log(expected["model.vocab_size"]) else found
    if loss is not None:
        _refuse_other_settings(run, material(expected))
    return loss


def last_words(run: Path, start: int) -> str:
    """The error in the log from that byte on, safe to print."""
    lines = [line.strip() for line in _tail(run / LOG, start).splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"megak3 train: |\w*Error|slurmstepd: ", line)]
    line = errors[0] if errors else "it left no message, as when it is killed or host memory runs out"
    return printable(line.removeprefix("megak3 train: ")[:400])


def _refuse_other_settings(run: Path, expected: Settings) -> None:
    record = read_record(run) or {"settings": {}, "launches": []}
    found = flat(record["settings"])
    changed = list(changes({name: x for name, x in expected.items() if name in found}, found))
    earlier = (text for launch in record["launches"] for text in launch["changed"])
    if changed := changed or [text for text in earlier if text.split()[0] in expected]:
        raise ConfigError(
            f"{run} was not trained with the sweep's settings: {'; '.join(changed)}. If the base recipe was "
            "edited, change it back. Then delete that folder, and repeat the command"
        )


def _tail(path: Path, start: int = 0) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - _TAIL))
        return file.read().decode(errors="replace")
    return ""
