"""What a sweep's runs show: each schedule's laws, which schedule is better, and what a budget should buy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megak3.errors import ConfigError, TrainingError
from megak3.scaling.law import Estimate, LossLaw, fit_law
from megak3.scaling.search import by_rule, progress
from megak3.scaling.space import (
    FEWEST_CELLS,
    FEWEST_RUNGS,
    FEWEST_STEPS,
    Cell,
    Losses,
    Schedule,
    Space,
    Trial,
)
from megak3.scaling.tuning import DRAWS, LEVEL, Rule, Walk, interval


@dataclass(frozen=True)
class Laws:
    schedule: Schedule
    walks: list[Walk]
    rule: Rule
    cells: dict[Cell, list[Trial]]
    """The runs in the loss's law: those that did not diverge."""
    diverged: list[Trial]
    loss: LossLaw


@dataclass(frozen=True)
class Choice:
    """The run that a budget should buy."""

    laws: Laws
    trial: Trial
    loss: Estimate
    rivals: list[int]
    """Other widths that the data cannot tell from the chosen one."""
    edge: str | None


def fit(space: Space, schedule: Schedule, losses: Losses) -> Laws:
    found = progress(space, schedule, losses)
    if found.wanted or not found.rule:
        raise TrainingError(found.dead_end or f"the {schedule} search has not ended; the same sweep goes on")
    diverged = [x for trials in found.cells.values() for x in trials if math.isinf(losses[x])]
    kept = {cell: [x for x in trials if x not in diverged] for cell, trials in found.cells.items()}
    cells = {cell: trials for cell, trials in kept.items() if trials}
    if (
        len(cells) < FEWEST_CELLS
        or len({cell.width for cell in cells}) < FEWEST_RUNGS
        or max(map(len, cells.values())) < 2
    ):
        raise TrainingError(
            f"{len(diverged)} of the {schedule} runs at the tuned settings diverged, and the rest cannot "
            "determine a law; raise --seeds or --optimizer.warmup, or add to --tokens-per-parameter"
        )
    points = [
        (space.rung(cell.width).active, space.tokens(trials[0]), [losses[x] for x in trials])
        for cell, trials in cells.items()
    ]
    return Laws(schedule, found.walks, found.rule, cells, diverged, fit_law(points))


def compare(first: Laws, second: Laws, losses: Losses) -> Estimate:
    """By what fraction the second's loss is above the first's: Student's interval, paired by cell."""

    def level(trials: list[Trial]) -> float:
        return float(np.log([losses[trial] for trial in trials]).mean())

    gaps = np.array(
        [level(second.cells[x]) - level(first.cells[x]) for x in first.cells if x in second.cells]
    )
    if len(gaps) < 2:
        return 0.0, -math.inf, math.inf
    student = np.random.default_rng(0).standard_t(len(gaps) - 1, 10 * DRAWS)
    draws = gaps.mean() + student * gaps.std(ddof=1) / math.sqrt(len(gaps))
    return math.expm1(gaps.mean()), *interval(np.expm1(draws))


def better(fits: Sequence[Laws], losses: Losses) -> Laws:
    return fits[1] if len(fits) > 1 and compare(fits[0], fits[1], losses)[0] < 0 else fits[0]


def choose(space: Space, laws: Laws, budget: float) -> Choice:
    """The rung of least predicted loss, among those whose tokens per parameter are like the sweep's."""
    ratios = {rung: budget / rung.flops / rung.active for rung in space.ladder}
    least, most = min(cell.ratio for cell in laws.cells), max(cell.ratio for cell in laws.cells)
    outside = {rung: max(least / ratio, ratio / most) for rung, ratio in ratios.items()}
    rungs = [rung for rung in ratios if outside[rung] <= 1.25] or [min(ratios, key=outside.__getitem__)]
    draws = np.stack([laws.loss.mean(rung.active, budget / rung.flops) for rung in rungs])
    place = int(np.median(draws, 1).argmin())
    rung, sequences = rungs[place], budget / rungs[place].flops / space.seq_len
    if sequences < FEWEST_STEPS * space.min_batch:
        raise ConfigError(
            f"a budget of {budget:.3g} FLOPs buys less than {FEWEST_STEPS} steps; raise --budget"
        )

    edge, index = None, space.ladder.index(rung)
    if outside[rung] > 1.25:
        edge = f"no rung spends this budget at {least:g} to {most:g} tokens per parameter, as the sweep did"
    for other in (x for x in space.ladder[max(0, index - 1) : index + 2] if x not in rungs):
        if np.median(laws.loss.mean(other.active, budget / other.flops)) < np.median(draws[place]):
            side = "higher" if other.width < rung.width else "lower"
            edge = edge or (
                f"the best tokens per parameter lie at the edge of the search, and the law prefers width "
                f"{other.width}, at {ratios[other]:.3g}; add {side} values to --tokens-per-parameter"
            )
    wins = (draws < draws[place]).mean(1)
    rivals = [other.width for other, share in zip(rungs, wins, strict=True) if share > (1 - LEVEL) / 2]
    trial = by_rule(space, laws.rule, laws.schedule, rung.width, sequences, 1, "budget")[0]
    return Choice(laws, trial, laws.loss.predict(rung.active, space.tokens(trial)), rivals, edge)


def reach(space: Space, laws: Laws, trial: Trial) -> dict[str, float]:
    """A run's size, as multiples of the largest that the law was fitted to."""

    def sizes(run: Trial) -> np.ndarray:
        return np.array([space.flops(run), space.rung(run.width).active, space.tokens(run)])

    largest = np.max([sizes(trials[0]) for trials in laws.cells.values()], 0)
    return dict(zip(("compute", "parameters", "tokens"), (sizes(trial) / largest).tolist(), strict=True))
