"""A choice among a run's recorded episodes, and what they come to. Only one is in memory at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from megak3.posttrain.journal import File, Record, read_rollouts

COLUMNS = ("kind", "steps", "episodes", "reward", "cut off", "failed", "tokens", "turns", "tool errors")


@dataclass(frozen=True)
class Filter:
    """What is empty or None lets all through."""

    steps: Sequence[int] = ()
    """One, or the first and the last."""
    kinds: Collection[str] = ()
    domains: Collection[str] = ()
    endings: Collection[str] = ()
    min_reward: float | None = None
    max_reward: float | None = None

    def opens(self, file: File) -> bool:
        within = not self.steps or self.steps[0] <= file.step <= self.steps[-1]
        return within and file.kind in (self.kinds or [file.kind])

    def episodes(self, path: Path) -> Iterator[tuple[Record, int]]:
        return ((record, size) for record, size in read_rollouts(path) if self._takes(record["rollout"]))

    def _takes(self, facts: Record) -> bool:
        reward = math.nan if facts["reward"] is None else facts["reward"]  # which meets no bound
        return (
            (not self.domains or facts["domain"] in self.domains)
            and (not self.endings or facts["ending"] in self.endings)
            and (self.min_reward is None or reward >= self.min_reward)
            and (self.max_reward is None or reward <= self.max_reward)
        )


class Place(NamedTuple):
    """Of a group."""

    step: int
    kind: str
    group: int
    path: Path


class Row(NamedTuple):
    cells: tuple[str, ...]
    reward: float | None


class Digest:
    def __init__(
        self, files: Sequence[File], chosen: Filter, each: Callable[[Record], Any] | None = None
    ) -> None:
        self.chosen, self.sizes, self.episodes = chosen, Counter[Place](), 0
        self.reasons, self.first_failed = Counter[str](), dict[str, int]()
        self._sums: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        for file in filter(chosen.opens, files):
            for record, size in chosen.episodes(file.path):
                self._add(file, record["rollout"], size)
                if each:
                    each(record)

    def rows(self, most: int) -> list[Row]:
        """For each kind at most so many, so those of a long run span several steps."""
        rows = []
        for kind, keys in groupby(sorted(self._sums), lambda key: key[0]):
            steps = [step for _, step in keys]
            for start in range(0, len(steps), width := math.ceil(len(steps) / most)):
                span, sums = steps[start : start + width], Counter[str]()
                for step in span:
                    sums.update(self._sums[kind, step])
                rows.append(_row(kind, f"{span[0]}" + f"-{span[-1]}" * (len(span) > 1), sums))
        return rows

    def spread(self, most: int, room: int) -> list[Place]:
        """Groups from the first to the last, evenly: at most so many, in about `room` bytes."""
        train, valid = ([x for x in sorted(self.sizes) if x.kind == kind] for kind in ("train", "valid"))
        count = min(most, len(self.sizes))
        while count > 1:
            # Each held-out prompt is a group of its own, and so they would crowd out the others.
            held_out = _evenly(valid, max(count // 4, count - len(train)))
            taken = sorted(held_out + _evenly(train, count - len(held_out)))
            if (size := sum(self.sizes[place] for place in taken)) <= room:
                return taken
            count = count * room // size
        return (train or valid)[-1:]

    def groups(self, places: Sequence[Place]) -> Iterator[tuple[Place, list[Record]]]:
        found: dict[Place, list[Record]] = {place: [] for place in places}
        for step, kind, path in sorted({(x.step, x.kind, x.path) for x in places}):
            for record, _ in self.chosen.episodes(path):
                found.get(Place(step, kind, record["rollout"]["group"], path), []).append(record)
        return ((place, records) for place, records in found.items() if records)

    def _add(self, file: File, facts: Record, size: int) -> None:
        self.episodes += 1
        self.sizes[Place(file.step, file.kind, facts["group"], file.path)] += size
        sums, ending = self._sums[file.kind, file.step], facts["ending"]
        sums.update(
            {name: facts[name] or 0 for name in ("reward", "length", "turns", "calls", "tool_errors")}
        )
        sums.update(episodes=1, rewarded=facts["reward"] is not None, failed=ending == "error")
        sums.update(cut_off=ending in ("length", "turns"))
        if ending == "error":
            self.reasons[facts["error"]] += 1
            self.first_failed.setdefault(facts["error"], file.step)


def _evenly(places: list[Place], most: int) -> list[Place]:
    count = min(most, len(places))
    return [places[n * (len(places) - 1) // max(1, count - 1)] for n in range(count)]


def _row(kind: str, steps: str, sums: Counter[str]) -> Row:
    count, reward = sums["episodes"], sums["reward"] / sums["rewarded"] if sums["rewarded"] else None
    cells = [kind, steps, f"{count:,}", "-" if reward is None else f"{reward:.3f}"]
    cells += [f"{sums['cut_off'] / count:.1%}", f"{sums['failed'] / count:.1%}"]
    cells += [f"{sums['length'] / count:,.1f}", f"{sums['turns'] / count:.1f}"]
    return Row((*cells, f"{sums['tool_errors'] / sums['calls']:.1%}" if sums["calls"] else "-"), reward)
