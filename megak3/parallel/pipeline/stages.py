"""Cuts a list of units into stages, and says what must cross each cut."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from megak3.errors import ConfigError


class Stages:
    """Stage s runs on pipeline rank s mod pp. A tensor is named by the index of the unit that made it."""

    def __init__(self, costs: Sequence[float], closes: Sequence[bool], pp: int, vp: int) -> None:
        if pp * vp > len(costs):
            raise ConfigError(
                f"layout.pp × vp = {pp} × {vp} is more stages than the model has units, {len(costs)} "
                "(two for each layer, the embedding and the head)"
            )
        self.pp, self.closes, self.last_unit = pp, tuple(closes), len(costs) - 1
        self.units = balanced_ranges(costs, pp * vp)
        self.costs = [sum(costs[unit] for unit in units) for units in self.units]

    def __len__(self) -> int:
        return len(self.units)

    def units_on(self, rank: int) -> list[int]:
        return [unit for units in self.units[rank :: self.pp] for unit in units]

    def reads(self, unit: int) -> list[int]:
        """The closed blocks, and then the open sum if there is one."""
        return [source for source in range(unit) if self.closes[source] or source == unit - 1]

    def hop(self, stage: int) -> list[int]:
        """What is sent to `stage`: all that it reads, less what its rank has from its previous stage."""
        seen = self.units[stage - self.pp].stop if stage >= self.pp else 0
        return [source for source in self.reads(self.units[stage].start) if source >= seen]


def balanced_ranges(costs: Sequence[float], count: int) -> list[range]:
    """`count` consecutive, non-empty ranges whose dearest is as cheap as can be, and the rest even."""
    total = np.array([0.0, *accumulate(costs)])
    positions = np.arange(len(total))
    cost = np.where(positions[:, None] < positions, total - total[:, None], np.inf)  # of [start, stop)
    dearest = cost[0]
    for _ in range(count - 1):
        dearest = np.maximum(dearest[:, None], cost).min(axis=0)
    squares = np.where(cost <= dearest[-1], cost**2, np.inf)
    best, starts = squares[0], []
    for _ in range(count - 1):
        candidates = best[:, None] + squares
        best = candidates.min(axis=0)
        starts.append(candidates.argmin(axis=0))
    cuts = [len(costs)]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return [range(start, stop) for start, stop in pairwise([0, *reversed(cuts)])]
