"""A known scaling law, to stand in for training."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from megak3.scaling.findings import choose, fit
from megak3.scaling.ladder import Rung
from megak3.scaling.search import progress
from megak3.scaling.space import Space

LADDER = tuple(
    Rung(w, 4, 200 * w * w, 80 * w * w, 500.0 * w * w) for w in (64, 96, 128, 192, 256, 384, 512, 768)
)
SPACE = Space(LADDER, (64, 96, 128, 192), (5, 20, 80), ("cosine",), 256, lr=2e-3, batch=16, min_lr=1e-5)
TERMS = {"E": 0.9, "A": 60.0, "B": 180.0, "alpha": 0.34, "beta": 0.36}
LR_EXPONENT, BATCH_EXPONENT = -0.15, 0.3


@dataclass(frozen=True)
class Planted:
    space: Space = SPACE
    noise: float = 0.01
    world: int = 0
    wsd: float = 1.0
    """Its loss over cosine's. Its best rate is half of cosine's."""
    wall: float = 8.0
    """Rates of so many times the best diverge."""
    misfit: float = 0.0
    """The deviation of an error that all runs of one width and length share."""

    def law(self, parameters, tokens):
        return TERMS["E"] + TERMS["A"] / parameters ** TERMS["alpha"] + TERMS["B"] / tokens ** TERMS["beta"]

    def best(self, flops, schedule="cosine"):
        lr = 6e-3 * (flops / 1e14) ** LR_EXPONENT
        return lr / (2 if schedule == "wsd" else 1), 40 * (flops / 1e14) ** BATCH_EXPONENT

    def __call__(self, trial):
        lr, batch = self.best(self.space.flops(trial), trial.schedule)
        if trial.lr > self.wall * lr:
            return math.inf
        x, y, tokens = math.log(trial.lr / lr), math.log(trial.batch / batch), self.space.tokens(trial)
        error = self.noise * self.normal(trial.name) + self.misfit * self.normal(f"{trial.width} {tokens}")
        loss = self.law(self.space.rung(trial.width).active, tokens)
        loss *= self.wsd if trial.schedule == "wsd" else 1
        return loss * math.exp(0.06 * x * x + 0.05 * y * y - 0.03 * x * y + error)

    def normal(self, key):
        return np.random.default_rng([self.world, zlib.crc32(key.encode())]).standard_normal()

    def sweep(self):
        losses = {}
        for schedule in self.space.schedules:
            while wanted := progress(self.space, schedule, losses).wanted:
                losses |= {trial: self(trial) for trial in wanted}
        return losses


def covered(planted):
    """Whether each interval of one sweep holds the truth. The held-out run is 4 times the largest."""
    space = planted.space
    laws = fit(space, "cosine", planted.sweep())
    budget = 4 * max(map(space.flops, space.cells))
    choice, (lr, batch), terms = choose(space, laws, budget), planted.best(budget), laws.loss.terms
    pairs = {
        "held-out run": (planted(choice.trial), choice.loss[1:]),
        "alpha": (TERMS["alpha"], terms["alpha"][1:]),
        "beta": (TERMS["beta"], terms["beta"][1:]),
        "seed noise": (planted.noise, terms["seed_noise"][1:]),
        "best rate": (lr, laws.rule.lr.interval(budget)),
        "best batch": (batch, laws.rule.batch.interval(budget)),
    }
    hits = {name: low <= truth <= high for name, (truth, (low, high)) in pairs.items()}
    return hits | {"(optimum located)": math.isfinite(laws.rule.batch.interval(budget)[1])}
