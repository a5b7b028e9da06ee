"""The rollouts that RL leaves in the run directory: a file for each step and model copy."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from megak3.errors import DataError
from megak3.posttrain.dialogue import from_array
from megak3.posttrain.episode import Group

logger = logging.getLogger("megak3")

VERSION = 1
ROLLOUTS = "rollouts"

_NAME = re.compile(r"(train|valid)-(\d+)-(\d+)\.jsonl")
_NUMBER = (int, float, type(None))
_FACTS: dict[str, Any] = {"reward": _NUMBER, "advantage": _NUMBER, "chat": bool}
_FACTS |= dict.fromkeys(["kind", "domain", "ending", "error"], str)
_FACTS |= dict.fromkeys(["step", "group", "index", "length", "turns", "calls", "tool_errors"], int)

Record = dict[str, Any]


class File(NamedTuple):
    step: int
    kind: str
    path: Path


def write_rollouts(out: Path, kind: str, batch: int, copy: int, groups: Sequence[Group]) -> None:
    """One line for each episode: a chat record, with the rest under `rollout`."""
    path = out / ROLLOUTS / f"{kind}-{batch:08d}-{copy:04d}.jsonl"
    partial = path.with_name(f".{path.name}.partial")  # hidden, so that `prepare` passes it by
    try:
        path.parent.mkdir(exist_ok=True)
        if groups:
            with partial.open("w") as file:
                file.writelines(
                    json.dumps(x, default=from_array) + "\n"
                    for group in groups
                    for x in _records(group, kind, batch)
                )
            partial.replace(path)
    except OSError as error:
        logger.warning("Could not write %s: %s", path, error.strerror)
        with suppress(OSError):
            partial.unlink()


def forget_rollouts(out: Path, after: int) -> None:
    """Those of the steps that a resume or a rollback does again, perhaps with fewer copies."""
    again = [file.path for file in files_in(out / ROLLOUTS) if file.step > after]
    _delete([*again, *(out / ROLLOUTS).glob(".*.partial")])


def prune_rollouts(out: Path, kind: str, batch: int, kept: int) -> None:
    """Keep so many steps of this kind, of which `batch` is the last, whether it is written yet or not."""
    earlier = [file for file in files_in(out / ROLLOUTS) if file.kind == kind and file.step < batch]
    staying = sorted({file.step for file in earlier}, reverse=True)[: kept - 1]
    _delete([file.path for file in earlier if file.step < min(staying, default=batch)])


def files_in(folder: Path) -> list[File]:
    named = [(_NAME.fullmatch(path.name), path) for path in folder.glob("*.jsonl")]
    return sorted(File(int(name[2]), name[1], path) for name, path in named if name)


def read_rollouts(path: Path) -> Iterator[tuple[Record, int]]:
    """Each episode with its size in bytes. Nothing, if the run has pruned the file meanwhile."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                facts = (record := json.loads(line))["rollout"]
                if (version := facts["version"]) <= VERSION:
                    _check(record)
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                raise DataError(
                    f"{path}, line {number}, is no episode ({error!r}); delete that line"
                ) from None
            if version > VERSION:
                raise DataError(f"{path} has version {version}; upgrade megak3")
            yield record, len(line)


def _check(record: Record) -> None:
    for name, kind in _FACTS.items():
        if not isinstance(record["rollout"][name], kind):
            raise TypeError(f"its `{name}` has another type")
    if not all(
        isinstance(x["role"], str) and isinstance(x["content"], str | list) for x in record["messages"]
    ):
        raise TypeError("a message's `role` or `content` has another type")


def _delete(paths: Sequence[Path]) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("Could not delete %s: %s", path, error.strerror)


def _records(group: Group, kind: str, batch: int) -> list[dict[str, Any]]:
    prompt, records = group.rules.prompt, []
    # The prompt's own replies are not the model's, and were not learned.
    given = [{**x, "weight": 0} if x["role"] == "assistant" else x for x in group.rules.dialogue.given()]
    for index, (episode, advantage) in enumerate(zip(group.episodes, group.advantages(), strict=True)):
        facts = {"version": VERSION, "kind": kind, "step": batch, "group": group.number, "index": index}
        facts |= {"domain": prompt.domain_name, "budget": prompt.budget, "advantage": advantage}
        names = ("reward", "ending", "error", "length", "turns", "calls", "tool_errors")
        facts |= {name: getattr(episode, name) for name in names} | {"contexts": len(episode.segments)}
        facts |= {"chat": not group.rules.dialogue.plain and not episode.outside}
        settings = {"tools": episode.tools, "reasoning_effort": prompt.effort}
        record = {"messages": [*given, *episode.messages]} | {key: x for key, x in settings.items() if x}
        records.append(record | {"rollout": facts})
    return records
