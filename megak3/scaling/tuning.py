"""The best learning rate and batch size against compute.

Near its optimum, the log of the loss is a bowl in the logs of the two. One regression over all walks fits a
bowl whose bottom moves with the log of the compute. So every run counts, and not only each rung's luckiest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement

import numpy as np

from megak3.scaling.space import Cell, Losses, Space, Trial

DRAWS = 4000
LEVEL = 0.9
NEAR = 4.1  # times the best run's rate or batch. Further off, the bowl is no parabola
WALL = 1.5  # times the best run's loss. Such a run blew up, even if its numbers stayed finite
# A slope fitted to a few noisy rungs can be anything, and would then be extrapolated.
EXPONENTS = {"lr": (-0.5, 0.1), "batch": (0.0, 0.6)}

Interval = tuple[float, float]


@dataclass(frozen=True)
class Walk:
    cell: Cell
    trials: tuple[Trial, ...]
    best: Trial
    edges: tuple[str, ...]
    """On which sides the best run has no neighbour, and what would give it one."""


@dataclass(frozen=True)
class PowerLaw:
    flops: float
    value: float
    """At `flops`."""
    exponent: float
    draws: np.ndarray | None = field(default=None, compare=False)
    """[draws, 2]: the log of the value, and the exponent. None if the runs do not locate the optimum."""
    held: bool = False
    """The fitted exponent lay outside EXPONENTS."""
    lowered: bool = False
    """The fitted value lay too near one that diverged."""

    def at(self, flops: float) -> float:
        return self.value * (flops / self.flops) ** self.exponent

    def interval(self, flops: float) -> Interval:
        if self.draws is None:
            return 0.0, math.inf
        with np.errstate(over="ignore"):
            return interval(np.exp(self.draws @ [1, math.log(flops / self.flops)]), floor=0.0)

    @property
    def exponents(self) -> Interval:
        return (-math.inf, math.inf) if self.draws is None else interval(self.draws[:, 1])


@dataclass(frozen=True)
class Rule:
    lr: PowerLaw
    batch: PowerLaw


def interval(draws: np.ndarray, floor: float = -math.inf) -> Interval:
    """The central LEVEL. A NaN is a draw that has no answer, and half of those count on each side."""
    tail = (1 - LEVEL) / 2 * len(draws) - np.isnan(draws).sum() / 2
    if tail < 1:
        return floor, math.inf
    known = np.sort(draws[~np.isnan(draws)])
    return float(known[int(tail)]), float(known[-1 - int(tail)])


def fit_rule(space: Space, walks: Sequence[Walk], losses: Losses) -> Rule:
    times = np.log([space.flops(walk.cell) for walk in walks])
    centre, times = math.exp(times.mean()), times - times.mean()
    fits = _bowl(walks, times, losses, ("lr", "batch")) or _bowl(walks, times, losses, ("lr",))
    laws = {}
    for name, (least, most) in EXPONENTS.items():
        if name in fits:
            (level, slope), draws = fits[name][0], fits[name][1:]
        else:
            (slope, level), draws = np.polyfit(times, np.log([getattr(x.best, name) for x in walks]), 1), None
        law = PowerLaw(centre, math.exp(level), round(float(slope), 9) + 0.0, draws)
        exponent = min(max(law.exponent, least), most)
        laws[name] = replace(law, exponent=exponent, held=exponent != law.exponent)
    return Rule(_clear_of_divergence(laws["lr"], space, walks, losses), laws["batch"])


def _clear_of_divergence(law: PowerLaw, space: Space, walks: Sequence[Walk], losses: Losses) -> PowerLaw:
    """The bowl knows nothing of the cliff beside it. A rate that diverged is kept a doubling away."""
    shares = [
        trial.lr / 2 / law.at(space.flops(walk.cell))
        for walk in walks
        for trial in walk.trials
        if math.isinf(losses[trial]) and trial.lr > walk.best.lr
    ]
    share = min(shares, default=1)
    return replace(law, value=law.value * share, lowered=True) if share < 0.99 else law


def _bowl(
    walks: Sequence[Walk], times: np.ndarray, losses: Losses, axes: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """For each axis, [1 + draws, 2]: the estimate, then its draws. Nothing if the runs show no bottom."""
    runs = [(n, x) for n, walk in enumerate(walks) for x in walk.trials if _is_near(x, walk, losses, axes)]
    rungs, k = np.array([n for n, _ in runs]), len(axes)
    points = np.log([[getattr(trial, axis) for axis in axes] for _, trial in runs])
    pairs = list(combinations_with_replacement(range(k), 2))
    squares = np.stack([points[:, i] * points[:, j] for i, j in pairs], 1)
    design = np.hstack([points, points * times[rungs, None], squares, np.eye(len(walks))[rungs]])
    values, spare = np.log([losses[trial] for _, trial in runs]), len(runs) - design.shape[1]
    if spare < 2 or np.linalg.matrix_rank(design) < design.shape[1]:
        return {}

    inverse, random = np.linalg.pinv(design), np.random.default_rng(0)
    best = inverse @ values
    scales = np.sqrt(np.square(values - design @ best).sum() / random.chisquare(spare, (DRAWS, 1)))
    terms = np.vstack([best, best + scales * random.standard_normal((DRAWS, len(runs))) @ inverse.T])
    hessians = np.zeros((len(terms), k, k))
    for place, (i, j) in enumerate(pairs, 2 * k):
        hessians[:, i, j] += terms[:, place]
        hessians[:, j, i] += terms[:, place]
    convex = np.linalg.eigvalsh(hessians)[:, 0] > 1e-9
    bottoms = np.full((len(terms), k, 2), np.nan)
    bottoms[convex] = -np.linalg.solve(
        hessians[convex], terms[convex, : 2 * k].reshape(-1, 2, k).swapaxes(1, 2)
    )

    for n, time in enumerate(times):
        bottom, seen, slack = bottoms[0] @ [1, time], points[rungs == n], math.log(2) / 2
        if not ((seen.min(0) - slack <= bottom) & (bottom <= seen.max(0) + slack)).all():
            return {}
    return {axis: bottoms[:, i] for i, axis in enumerate(axes)}


def _is_near(trial: Trial, walk: Walk, losses: Losses, axes: tuple[str, ...]) -> bool:
    best = walk.best
    reach = {"lr": NEAR, "batch": NEAR if "batch" in axes else 1}
    close = all(1 / far <= getattr(trial, axis) / getattr(best, axis) <= far for axis, far in reach.items())
    return close and losses[trial] <= WALL * losses[best]
