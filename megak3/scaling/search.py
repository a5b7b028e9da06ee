"""Which runs a sweep wants. That is a pure function of the losses so far, so it has no state to lose.

For each schedule, a walk finds the best rate and batch on each rung, and a `Rule` is fitted to those walks.
Every cell is then trained by that rule, from new seeds. Only these runs enter the loss's law: they were not
picked for their luck, and they are made as the final recipe is.
"""

import math
import zlib
from dataclasses import dataclass, field

from megak3.scaling.space import FEWEST_STEPS, Cell, Losses, Schedule, Space, Trial, round_bits
from megak3.scaling.tuning import Rule, Walk, fit_rule

# In doublings of the rate and the batch. Their optima rise together, so the valley runs along that diagonal.
NEIGHBOURS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (1, 1))
NEW_PER_MOVE = 3


@dataclass
class Progress:
    schedule: Schedule
    walks: list[Walk] = field(default_factory=list)
    rule: Rule | None = None
    cells: dict[Cell, list[Trial]] = field(default_factory=dict)
    wanted: list[Trial] = field(default_factory=list)
    """What must end before the search can go on."""
    dead_end: str | None = None


def progress(space: Space, schedule: Schedule, losses: Losses) -> Progress:
    found = Progress(schedule)
    start = 0, max(0, round(math.log2(space.batch / space.min_batch)))
    for cell in space.tuned:
        walk, start = _walk(space, schedule, cell, start, losses)
        if wanted := [trial for trial in walk.trials if trial not in losses]:
            found.wanted = wanted
            return found
        if math.isinf(losses[walk.best]):
            found.dead_end = (
                f"every {schedule} run of width {cell.width} diverged, down to a rate of "
                f"{min(trial.lr for trial in walk.trials):g}; lower --optimizer.lr or --min-lr"
            )
            return found
        found.walks.append(walk)
    found.rule = rule = fit_rule(space, found.walks, losses)
    for cell in space.cells:
        sequences = space.sequences(cell)
        found.cells[cell] = by_rule(space, rule, schedule, cell.width, sequences, space.seeds)
    found.wanted = [trial for trials in found.cells.values() for trial in trials if trial not in losses]
    return found


def by_rule(
    space: Space, rule: Rule, schedule: Schedule, width: int, sequences: float, seeds: int, use: str = "law"
) -> list[Trial]:
    """Settings are rounded to quarters of a doubling, so a rule that barely changes keeps its runs."""
    flops = space.rung(width).flops * sequences * space.seq_len
    lr = float(f"{2 ** (round(4 * math.log2(rule.lr.at(flops))) / 4):.3g}")
    batch = min(rule.batch.at(flops), sequences / FEWEST_STEPS)
    batch = max(space.min_batch, space.replicas * round_bits(batch / space.replicas, 3))
    steps = max(1, round(sequences / batch))
    # Cells that shared a seed would share their luck, and the law's intervals would be too narrow.
    first = zlib.crc32(f"{space.seed} {use} {schedule} {width} {steps * batch}".encode()) % 10**6
    return [Trial(schedule, width, max(lr, space.min_lr), batch, steps, first + n) for n in range(seeds)]


def probes(space: Space) -> list[Trial]:
    """Two steps on each rung. They show what does not fit before the long runs do, and fill the caches."""
    batch = space.min_batch * 2 ** max(0, round(math.log2(space.batch / space.min_batch)))
    widths = dict.fromkeys(cell.width for cell in space.cells)
    return [Trial("cosine", width, space.lr, batch, 2, space.seed) for width in widths]


def _walk(
    space: Space, schedule: Schedule, cell: Cell, start: tuple[int, int], losses: Losses
) -> tuple[Walk, tuple[int, int]]:
    """Try a point's neighbours, and move to the best of all so far. Also returns where that is."""
    sequences = space.sequences(cell)
    top = int(math.log2(sequences // space.min_batch // FEWEST_STEPS))
    bottom = math.floor(math.log2(space.min_lr / space.lr)) + 1 if space.min_lr else -math.inf
    tried: dict[tuple[int, int], Trial] = {}
    centre = best = start[0], min(start[1], top)
    for _ in range(space.moves + 1):
        for x, y in ((centre[0] + dx, centre[1] + dy) for dx, dy in NEIGHBOURS):
            if x >= bottom and 0 <= y <= top:
                lr, batch = float(f"{space.lr * 2**x:.4g}"), space.min_batch << y
                tried[x, y] = Trial(schedule, cell.width, lr, batch, sequences // batch, space.seed)
        if any(trial not in losses for trial in tried.values()):
            break
        best = min(tried, key=lambda point: losses[tried[point]])
        if math.isinf(losses[tried[best]]):
            centre = int(max(bottom, centre[0] - 3)), centre[1]
        elif best == centre:
            break
        else:
            centre = best
    (x, y), more = best, "raise --moves"
    sides = {
        (x - 1, y): f"the lowest rate tried; {'lower --min-lr' if x == bottom else more}",
        (x + 1, y): f"the highest rate tried; {more}",
        (x, y - 1): f"the smallest batch tried; {more if y else 'lower --min-batch or --data.seq-len'}",
        (x, y + 1): f"the largest batch tried; {'raise --tune-at' if y == top else more}",
    }
    edges = tuple(text for point, text in sides.items() if point not in tried)
    return Walk(cell, tuple(tried.values()), tried[best], edges), best
