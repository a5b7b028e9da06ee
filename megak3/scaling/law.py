"""Loss against parameters and tokens: L = E + A / N^alpha + B / D^beta, as draws from its posterior.

The log of a run's loss misses the law's by two normal errors: its seed's, and a misfit that all seeds of its
cell share. E, A and B are not negative, the exponents lie between 0 and 2, and the priors are otherwise flat.
A bootstrap would have too few cells to draw from, and would be sure of exponents that they do not determine.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from megak3.scaling.tuning import Interval, interval

LARGEST_EXPONENT = 2.0
_WALKERS, _STEPS, _KEPT_EVERY = 256, 600, 20
_LEAST_ERROR = 1e-5  # keeps the posterior proper if the losses have no noise at all

Estimate = tuple[float, float, float]
"""The median, and the ends of the interval."""


@dataclass(frozen=True)
class LossLaw:
    centre: tuple[float, float]
    """The cells' geometric means of N and D."""
    draws: np.ndarray
    """[draws, 7]. The log of the loss at the centre, and its two slopes there, which unlike E, A and B are
    nearly independent; alpha and beta; the logs of the seeds' deviation and of the misfit's."""

    def mean(self, parameters: float, tokens: float) -> np.ndarray:
        """Draws of the law's value."""
        return np.exp(_curve(self.draws, np.log([[parameters, tokens]]) - np.log(self.centre))[:, 0])

    def predict(self, parameters: float, tokens: float, seeds: int = 1) -> Estimate:
        """For the mean of so many new runs."""
        noise, misfit = np.exp(self.draws[:, 5:].T)
        errors = np.sqrt(noise**2 / seeds + misfit**2) * np.random.default_rng(1).standard_normal(len(noise))
        mean = self.mean(parameters, tokens)
        return float(np.median(mean)), *interval(mean * np.exp(errors))

    @property
    def terms(self) -> dict[str, Estimate]:
        level, by_n, by_d, alpha, beta, noise, misfit = self.draws.T
        loss, (n, d) = np.exp(level), self.centre
        draws = {
            "E": loss * (1 - by_n / alpha - by_d / beta),
            "A": loss * by_n / alpha * n**alpha,
            "B": loss * by_d / beta * d**beta,
            "alpha": alpha,
            "beta": beta,
            "seed_noise": np.exp(noise),
            "misfit": np.exp(misfit),
        }
        return {name: estimate(values) for name, values in draws.items()}

    @property
    def slopes(self) -> tuple[Interval, Interval]:
        """How fast the log of the loss falls with those of N and D, at the centre."""
        return interval(self.draws[:, 1]), interval(self.draws[:, 2])


def estimate(draws: np.ndarray) -> Estimate:
    return float(np.median(draws)), *interval(draws)


def fit_law(cells: Sequence[tuple[float, float, Sequence[float]]]) -> LossLaw:
    """Each cell is N, D and its seeds' losses. At least one has two seeds."""
    points, logs = np.log([cell[:2] for cell in cells]), [np.log(cell[2]) for cell in cells]
    centre, points = np.exp(points.mean(0)), points - points.mean(0)
    means, counts = np.array([x.mean() for x in logs]), np.array([len(x) for x in logs])
    spare = int((counts - 1).sum())
    scatter = sum(np.square(x - x.mean()).sum() for x in logs) + spare * _LEAST_ERROR**2

    def density(draws: np.ndarray) -> np.ndarray:
        slopes, exponents = draws[:, 1:3], draws[:, 3:5]
        legal = ((slopes >= 0) & (exponents > 0) & (exponents < LARGEST_EXPONENT)).all(1)
        legal &= (slopes / exponents).sum(1) <= 1
        noise, misfit = np.exp(2 * draws[:, 5:].T)
        variances = misfit[:, None] + noise[:, None] / counts
        between = (np.square(means - _curve(draws, points)) / variances + np.log(variances)).sum(1)
        within = scatter / noise + spare * np.log(noise)
        # Flat in the log of a cell's whole variance, since the misfit may well be zero.
        prior = np.log(misfit / variances.mean(1))
        return np.where(legal, prior - (between + within) / 2, -np.inf)

    random = np.random.default_rng(0)
    design = np.hstack([np.ones((len(points), 1)), -points])
    line = np.linalg.lstsq(design, means, rcond=None)[0]
    error = max(np.sqrt(scatter / spare), float((means - design @ line).std()))
    start = np.empty((_WALKERS, 7))
    start[:, :3] = line + error * random.standard_normal((_WALKERS, len(means))) @ np.linalg.pinv(design).T
    start[:, 1:3] = np.abs(start[:, 1:3])
    start[:, 1:3] /= np.maximum(1, start[:, 1:3].sum(1, keepdims=True))
    start[:, 3:5] = random.uniform(start[:, 1:3].sum(1, keepdims=True), 1.01, (_WALKERS, 2))
    start[:, 5:] = np.log([np.sqrt(scatter / spare), error]) + 0.3 * random.standard_normal((_WALKERS, 2))
    return LossLaw((float(centre[0]), float(centre[1])), _sample(density, start, random))


def _curve(draws: np.ndarray, points: np.ndarray) -> np.ndarray:
    """[draws, points]: the log of the loss, where `points` are the logs of N and D over the centre's."""
    level, by_n, by_d, alpha, beta = draws.T[:5, :, None]
    change = by_n / alpha * np.expm1(-alpha * points[:, 0]) + by_d / beta * np.expm1(-beta * points[:, 1])
    return level + np.log1p(change)


def _sample(
    density: Callable[[np.ndarray], np.ndarray], walkers: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Differential evolution MCMC: each half of the walkers steps along differences within the other half."""
    half, kept = len(walkers) // 2, []
    with np.errstate(all="ignore"):  # an illegal proposal may compute anything
        heights = density(walkers)
        for step in range(_STEPS):
            for own, others in ((slice(half), slice(half, None)), (slice(half, None), slice(half))):
                first, second = walkers[others][random.integers(half, size=(2, half))]
                moved = walkers[own] + random.uniform(0.05, 0.8, (half, 1)) * (first - second)
                found = density(moved)
                taken = np.log(random.random(half)) < found - heights[own]
                walkers[own][taken], heights[own][taken] = moved[taken], found[taken]
            if step < _STEPS // 3 and step % 20 == 0:  # early on, stragglers start again from the leaders
                order, few = np.argsort(heights), len(walkers) // 4
                walkers[order[:few]], heights[order[:few]] = walkers[order[-few:]], heights[order[-few:]]
            if step >= _STEPS // 2 and step % _KEPT_EVERY == 0:
                kept.append(walkers.copy())
    return np.concatenate(kept)
