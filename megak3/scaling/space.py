"""What a sweep searches, and what one of its runs is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import Literal

from megak3.errors import ConfigError
from megak3.scaling.ladder import Rung

Schedule = Literal["cosine", "wsd"]

FEWEST_STEPS = 8
FEWEST_RUNGS, FEWEST_CELLS = 3, 7  # the law has five parameters, and its misfit must show


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    width: int
    lr: float
    batch: int
    steps: int
    seed: int

    @property
    def name(self) -> str:
        return f"{self.schedule}-w{self.width}-lr{self.lr:g}-b{self.batch}-n{self.steps}-s{self.seed}"


Losses = Mapping[Trial, float]
"""The final validation loss of each run that has ended. It is inf if the run diverged."""


@dataclass(frozen=True)
class Cell:
    """A model and a length of training."""

    width: int
    ratio: float
    """Tokens per active parameter."""


@dataclass(frozen=True)
class Space:
    ladder: tuple[Rung, ...]
    """All rungs, of which those in `widths` are trained."""
    widths: tuple[int, ...]
    ratios: tuple[float, ...]
    schedules: tuple[Schedule, ...]
    seq_len: int
    lr: float
    """Where the search starts, as it does at `batch`."""
    batch: int
    min_lr: float
    min_batch: int = 1
    replicas: int = 1
    """Every batch is a multiple of it."""
    tune_at: float | None = None
    max_flops: float | None = None
    seeds: int = 2
    moves: int = 4
    seed: int = 0

    def rung(self, width: int) -> Rung:
        return next(rung for rung in self.ladder if rung.width == width)

    def sequences(self, cell: Cell) -> int:
        """Rounded so that every batch of the search divides it: runs that are compared see as many tokens."""
        wanted = cell.ratio * self.rung(cell.width).active / self.seq_len
        return self.min_batch * round_bits(wanted / self.min_batch, 4)

    def tokens(self, trial: Trial) -> int:
        return trial.steps * trial.batch * self.seq_len

    def flops(self, what: Trial | Cell) -> float:
        tokens = self.tokens(what) if isinstance(what, Trial) else self.sequences(what) * self.seq_len
        return self.rung(what.width).flops * tokens

    @property
    def cells(self) -> list[Cell]:
        cells = (Cell(width, ratio) for width in self.widths for ratio in self.ratios)
        return [cell for cell in cells if self.flops(cell) <= (self.max_flops or math.inf)]

    @property
    def tuned(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.ratio == (self.tune_at or median_low(self.ratios))]

    def check(self) -> None:
        """Refuse a search whose runs could not determine the laws."""
        cells, within = self.cells, " within --max-flops" if self.max_flops else ""
        if self.tune_at is not None and self.tune_at not in self.ratios:
            raise ConfigError(f"--tune-at {self.tune_at:g} must be one of --tokens-per-parameter")
        if len(self.tuned) < FEWEST_RUNGS:
            raise ConfigError(
                f"a law needs {FEWEST_RUNGS} rungs to tune, and there are {len(self.tuned)}{within}; "
                "add to --widths"
            )
        if len(cells) < FEWEST_CELLS:
            raise ConfigError(
                f"a law needs {FEWEST_CELLS} pairs of a width and tokens per parameter, and there are "
                f"{len(cells)}{within}; add to --widths or --tokens-per-parameter"
            )
        if len({cell.ratio for cell in cells}) < 2:
            raise ConfigError(
                f"with one value of --tokens-per-parameter{within}, a law cannot tell what the parameters "
                "gain from what the tokens do; add another"
            )
        if self.min_batch % self.replicas:
            raise ConfigError(
                f"--min-batch {self.min_batch} must be a multiple of the {self.replicas} data-parallel ranks"
            )
        if not self.min_lr < self.lr:
            raise ConfigError(f"--optimizer.lr {self.lr:g} must be above --min-lr, {self.min_lr:g}")
        shortest = min(cells, key=self.sequences)
        if (steps := self.sequences(shortest) // self.min_batch) < FEWEST_STEPS:
            raise ConfigError(
                f"width {shortest.width} at {shortest.ratio:g} tokens per parameter has at most {steps} "
                f"step(s), and a run needs {FEWEST_STEPS}; raise --tokens-per-parameter, or lower "
                "--min-batch or --data.seq-len"
            )
        if len({(cell.width, self.sequences(cell)) for cell in cells}) < len(cells):
            raise ConfigError("two values of --tokens-per-parameter give the same run; spread them further")


def round_bits(value: float, bits: int) -> int:
    """The nearest positive whole number with no more than so many significant bits."""
    unit = 2 ** max(0, math.floor(math.log2(max(value, 1))) - bits + 1)
    return unit * max(1, round(value / unit))
