"""A sweep's picture: the loss's law, the best rate and the best batch, each against compute."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megak3.scaling.findings import Choice, Laws
from megak3.scaling.record import Record
from megak3.scaling.tuning import LEVEL

_COLOURS = {"cosine": "tab:blue", "wsd": "tab:orange"}


def plot(record: Record, fits: Sequence[Laws], choice: Choice | None, path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(11, 8), layout="constrained")
    axes: Any = figure.subplot_mosaic([[x.schedule for x in (fits[0], fits[-1])], ["lr", "batch"]])
    predicted = [check.trials[0] for check in record.checks] + ([choice.trial] if choice else [])
    end = max(*map(record.space.flops, record.space.cells), *map(record.space.flops, predicted))
    for laws in fits:
        _losses(axes[laws.schedule], record, laws, choice, colormaps["viridis"])
        for name in ("lr", "batch"):
            _optimum(axes[name], record, laws, name, end)
    axes["lr"].set(title=f"Best learning rate, with its {LEVEL:.0%} interval", ylabel="Peak rate")
    axes["batch"].set(title="Best batch", ylabel=f"Sequences of {record.space.seq_len} tokens")
    if len(fits) > 1:
        axes[fits[1].schedule].sharey(axes[fits[0].schedule])
        axes[fits[0].schedule].autoscale()
    for name, panel in axes.items():
        panel.set(xscale="log", xlabel="Training FLOPs")
        if name in ("lr", "batch"):
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            panel.yaxis.set_minor_formatter(NullFormatter())
        panel.grid(alpha=0.2)
        handles, labels = panel.get_legend_handles_labels()
        once = dict(zip(labels, handles, strict=True))
        panel.legend(once.values(), once.keys(), fontsize=8)
    figure.savefig(path, dpi=110)


def _losses(panel: Any, record: Record, laws: Laws, choice: Choice | None, colours: Any) -> None:
    space, widths = record.space, sorted({cell.width for cell in laws.cells})
    for place, width in enumerate(widths):
        rung, colour = space.rung(width), colours(0.85 * place / (len(widths) - 1))
        trials = [trial for cell, trials in laws.cells.items() if cell.width == width for trial in trials]
        flops = list(map(space.flops, trials))
        label = f"width {width}: {rung.active / 1e6:.3g}M active"
        panel.plot(flops, [record.losses[x] for x in trials], "o", color=colour, markersize=4, label=label)
        line = np.geomspace(min(flops) / 1.2, max(flops) * 1.2, 24)
        middle, low, high = np.array([laws.loss.predict(rung.active, x / rung.flops) for x in line]).T
        panel.plot(line, middle, color=colour, linewidth=1)
        panel.fill_between(line, low, high, color=colour, alpha=0.15, linewidth=0)

    predictions = {x.trials[0]: x.predicted for x in record.checks if x.trials[0].schedule == laws.schedule}
    if choice and choice.laws is laws:
        predictions.setdefault(choice.trial, choice.loss)
    for trial, (value, least, most) in predictions.items():
        errors, label = [[value - least], [most - value]], f"predicted, width {trial.width}"
        panel.errorbar(space.flops(trial), value, errors, fmt="_", color="black", capsize=5, label=label)
    for trial in (x for check in record.checks for x in check.trials if x.schedule == laws.schedule):
        if math.isfinite(loss := record.losses.get(trial, math.inf)):
            panel.plot(space.flops(trial), loss, "*", color="tab:red", markersize=10, label="held-out run")
    title = f"{laws.schedule}: runs, and the law's {LEVEL:.0%} prediction interval"
    panel.set(title=title, ylabel="Validation loss")


def _optimum(panel: Any, record: Record, laws: Laws, name: str, end: float) -> None:
    space, law, colour = record.space, getattr(laws.rule, name), _COLOURS[laws.schedule]
    shift = 1.04 if laws.schedule == "wsd" else 1 / 1.04  # or one schedule's marks would hide the other's
    for walk in laws.walks:
        for trial in walk.trials:
            if trial == walk.best:
                style: dict[str, Any] = {"marker": "o", "label": f"{laws.schedule}: best run"}
            elif math.isinf(record.losses[trial]):
                style = {"marker": "x", "label": f"{laws.schedule}: diverged"}
            else:
                style = {"marker": ".", "alpha": 0.3}
            panel.plot(space.flops(trial) * shift, getattr(trial, name), linestyle="", color=colour, **style)
    line = np.geomspace(space.flops(laws.walks[0].cell), end, 32)
    middle, (low, high) = np.array(list(map(law.at, line))), np.array(list(map(law.interval, line))).T
    located = bool(np.isfinite(high).all())
    label = f"{laws.schedule}: FLOPs^{law.exponent:.2f}" + ("" if located else ", not located")
    panel.plot(line, middle, "-" if located else ":", color=colour, label=label)
    if located:
        low, high = np.maximum(low, middle / 30), np.minimum(high, middle * 30)
        panel.fill_between(line, low, high, color=colour, alpha=0.15, linewidth=0)
