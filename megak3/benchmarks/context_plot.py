"""The picture of `megak3 eval --plot`. It needs the `plot` extra."""

import importlib.util
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megak3.errors import ConfigError

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path, *, writes: bool) -> None:
    """Only the rank that `writes` needs the folder."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ConfigError(f"--plot {path} must name a file that ends in one of {', '.join(_SUFFIXES)}")
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install 'megak3[plot]'")
    if writes:
        try:
            with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.resolve().parent):
                pass
        except OSError as error:
            raise ConfigError(f"--plot {path} cannot be written: {error.strerror}; name another") from None


def plot_context(report: Mapping[str, Any], path: Path) -> None:
    """A panel for each corpus's `positions`, and one for `retrieval`, from the JSON that eval prints."""
    from matplotlib.figure import Figure

    sets = {report.get("data", ""): report} | report.get("sets", {})
    curves = {name: x["positions"] for name, x in sets.items() if "positions" in x}
    panels = len(curves) + ("retrieval" in report)
    columns = min(panels, 2)
    rows = -(-panels // columns)
    figure = Figure(figsize=(5.6 * columns, 3.9 * rows), layout="constrained")
    for number, (name, positions) in enumerate(curves.items(), 1):
        draw_positions(figure.add_subplot(rows, columns, number), positions, os.path.basename(name))
    if "retrieval" in report:
        found = report["retrieval"]
        axes = figure.add_subplot(rows, columns, panels, ylabel="document length, tokens")
        draw_grid(axes, {f"{x['length']:,}": x["accuracy"] for x in found["lengths"]})
        axes.set_title(f"Retrieval, % of {found['probes']:,} probes; chance is {found['chance']:.0%}")
    figure.savefig(path, dpi=120)


def draw_positions(axes: Any, positions: Mapping[str, Any], name: str) -> None:
    for key, bins in positions.items():
        if bins and (key == "all" or bins != positions["all"]):
            label = f"all {max(x['documents'] for x in bins):,} documents"
            if key == "long":
                label = f"the {bins[-1]['documents']:,} of more than {bins[-1]['start']:,} tokens"
            middles, losses = [(x["start"] + x["stop"]) / 2 for x in bins], [x["loss"] for x in bins]
            errors = [2 * (x["stderr"] or 0) for x in bins]
            axes.errorbar(middles, losses, errors, marker="o", markersize=3, capsize=2, label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="position in the document, tokens", ylabel="loss, nats; ± 2 standard errors")
    axes.set_title(f"Loss by position: {name}", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()


def draw_grid(axes: Any, rows: Mapping[str, list[float]]) -> None:
    """Each row's accuracies by depth, after its label."""
    grid = list(rows.values())
    depths = len(grid[0])
    extent = (0, 100, -0.5, len(grid) - 0.5)
    axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto", extent=extent)
    for y, row in enumerate(grid if depths <= 20 else []):
        for x, share in enumerate(row):
            colour = "white" if share > 0.55 else "black"
            axes.text(100 * (x + 0.5) / depths, y, f"{100 * share:.0f}", ha="center", va="center", c=colour)
    axes.set_yticks(range(len(grid)), list(rows))
    axes.set_xlabel("depth of the key, % from the document's start")
