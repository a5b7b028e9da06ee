"""A generative reward model: a group's episodes meet in pairs before a judge."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from itertools import combinations
from typing import Protocol

from megak3.endpoint import Completion, Messages
from megak3.errors import ConfigError, TrainingError
from megak3.posttrain.environment import Trajectory
from megak3.posttrain.problems import quoted
from megak3.posttrain.task import Prompt, Task
from megak3.posttrain.verdict import question

logger = logging.getLogger("megak3")

_COUNTS = ("verdicts", "unreadable", "cut_off", "refused", "flipped", "too_long")
_COUNTING = threading.Lock()

Pair = tuple[int, int]


class Judge(Protocol):
    """It may also have `check()`, which runs before training, and `on_training_thread`."""

    def complete(self, conversations: Sequence[Messages]) -> Sequence[Completion]: ...


@dataclass(frozen=True)
class Tournament:
    """A `group_reward`: the share of its rivals that an episode beats, where a draw counts half."""

    judge: Judge
    criteria: str | Callable[[Prompt], str] = ""
    """What the judge's rubric should weigh. A function can give it a reference answer."""
    _: KW_ONLY
    longest: float | None = None
    """An episode with more tokens than this multiple of its prompt's `budget` loses to all others."""
    opponents: int | None = None
    """Each meets only so many others, an even number. None is all."""
    weight: float = 1.0
    """The reward for beating all."""
    images: bool = True
    """Without, the judge is only told where an image was."""
    counts: Counter[str] = field(
        default_factory=lambda: Counter(dict.fromkeys(_COUNTS, 0)), init=False, compare=False
    )

    timeout = math.inf  # a group waits its turn behind all others, and each request has its own

    def __post_init__(self) -> None:
        if not hasattr(self.judge, "complete"):
            raise ConfigError("the tournament's judge must be an Endpoint or a StoredJudge")
        for name in ("longest", "weight"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ConfigError(f"the tournament's {name}={value} must be positive and finite")
        if self.opponents is not None and (self.opponents < 2 or self.opponents % 2):
            raise ConfigError(f"the tournament's opponents={self.opponents} must be even, and at least 2")

    @property
    def on_training_thread(self) -> bool:
        return getattr(self.judge, "on_training_thread", False)

    def check(self, task: Task) -> None:
        if self.longest and task.counted != "all":
            raise ConfigError("the tournament's longest needs budgets of all tokens; set counted='all'")
        for prompt in task.prompts:
            if not task.measures(prompt):
                self._limit(prompt)
        getattr(self.judge, "check", lambda: None)()

    def __call__(self, trajectories: Sequence[Trajectory]) -> list[float | None]:
        """None for one that had opponents, and no readable verdict both ways round against any."""
        fit = [n for n, x in enumerate(trajectories) if x.length <= self._limit(x.prompt)]
        outright, rivals = len(trajectories) - len(fit), len(trajectories) - 1
        self._count(["too_long"] * outright)
        points: dict[int, list[float]] = {n: [] for n in fit}
        for (a, b), margin in self._margins(trajectories, self._pairs(fit)).items():
            points[a].append(won := (1 + (margin > 0) - (margin < 0)) / 2)
            points[b].append(1 - won)
        rewards: list[float | None] = [0.0] * len(trajectories)
        for n, own in points.items():
            wins = outright + (len(fit) - 1) * sum(own) / max(1, len(own))
            share = wins / rivals if rivals else 0.5
            rewards[n] = self.weight * share if own or len(fit) == 1 else None
        return rewards

    def _limit(self, prompt: Prompt) -> float:
        if self.longest and prompt.budget is None:
            raise ConfigError(
                f"the tournament's longest needs a budget for the prompt {quoted(prompt)}; give it one, or "
                f"give the task `measure`, and `multiples` for effort={prompt.effort!r}"
            )
        return self.longest * prompt.budget if self.longest and prompt.budget else math.inf

    def _pairs(self, fit: Sequence[int]) -> list[Pair]:
        """Neighbours on a ring. A group's episodes are in random order already."""
        reach, places = (self.opponents or 2 * len(fit)) // 2, combinations(range(len(fit)), 2)
        return [(fit[a], fit[b]) for a, b in places if min(b - a, len(fit) - b + a) <= reach]

    def _margins(self, trajectories: Sequence[Trajectory], pairs: Sequence[Pair]) -> dict[Pair, Fraction]:
        """Summed over both orders, so that whatever the judge gives to a position cancels."""
        if not pairs:
            return {}
        prompt = trajectories[0].prompt
        criteria = self.criteria(prompt) if callable(self.criteria) else self.criteria
        asked = {
            (a, b): question(trajectories[a], trajectories[b], criteria, images=self.images)
            for pair in pairs
            for a, b in (pair, pair[::-1])
        }
        distinct = list({x.tag: x for x in asked.values() if x}.values())
        replies = self.judge.complete([x.messages for x in distinct])
        read, problem = {}, ""
        for each, (text, finish) in zip(distinct, replies, strict=True):
            if finish == "stop" and (margin := each.margin(text)) is not None:
                read[each.tag], kind = margin, "verdicts"
            else:
                kind = {"stop": "unreadable", "length": "cut_off", "refused": "refused"}[finish]
                detail = text if finish == "refused" else f"it ends in {text[-120:]!r}"
                problem = f"a reply of the judge's was {kind.replace('_', ' ')}: {detail}"
                if not self.counts[kind]:
                    logger.warning("Counted as judge_%s, and left out: %s", kind, problem)
            self._count([kind])
        if distinct and not read:
            raise TrainingError(f"no verdict could be read; {problem}")
        margins = {}
        for a, b in pairs:
            there, back = (read.get(x.tag) if x else Fraction() for x in (asked[a, b], asked[b, a]))
            if there is not None and back is not None:
                margins[a, b] = there - back
                self._count(["flipped"] * (there * back > 0))
        return margins

    def _count(self, names: Sequence[str]) -> None:
        with _COUNTING:
            self.counts.update(names)
