"""The rollouts that RL leaves in the run directory, to be read."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megak3.posttrain.episode import Group

logger = logging.getLogger("megak3")

VERSION = 1
ROLLOUTS = "rollouts"


def write_rollouts(out: Path, kind: str, batch: int, copy: int, groups: Sequence[Group]) -> None:
    """One line for each episode: a chat record, with the rest under `rollout`."""
    path = out / ROLLOUTS / f"{kind}-{batch:08d}-{copy:04d}.jsonl"
    lines = [json.dumps(x) + "\n" for group in groups for x in _records(group, kind, batch)]
    try:
        path.parent.mkdir(exist_ok=True)
        if lines:
            path.with_suffix(".partial").write_text("".join(lines))
            path.with_suffix(".partial").replace(path)
    except OSError as error:
        logger.warning("Could not write %s: %s", path, error.strerror)


def forget_rollouts(out: Path, after: int) -> None:
    """Those of the steps that a resume or a rollback does again, perhaps with fewer copies."""
    for path in (out / ROLLOUTS).glob("*-*-*.*"):
        if (batch := path.stem.split("-")[-2]).isdigit() and int(batch) > after:
            path.unlink(missing_ok=True)


def _records(group: Group, kind: str, batch: int) -> list[dict[str, Any]]:
    prompt, given, records = group.rules.prompt, group.rules.dialogue.given(), []
    for index, (episode, advantage) in enumerate(zip(group.episodes, group.advantages(), strict=True)):
        facts = {"version": VERSION, "kind": kind, "step": batch, "group": group.number, "index": index}
        facts |= {"domain": prompt.domain, "budget": prompt.budget, "advantage": advantage}
        names = ("reward", "ending", "error", "length", "turns", "calls", "tool_errors")
        facts |= {name: getattr(episode, name) for name in names} | {"contexts": len(episode.segments)}
        facts |= {"chat": not group.rules.dialogue.plain and not episode.outside}
        settings = {"tools": episode.tools, "reasoning_effort": prompt.effort}
        record = {"messages": [*given, *episode.messages]} | {key: x for key, x in settings.items() if x}
        records.append(record | {"rollout": facts})
    return records
