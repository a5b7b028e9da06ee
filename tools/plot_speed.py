"""Draw the speed-ups over the fastest peer, from bench_step.py's and bench_kernels.py's JSON files."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Bar = tuple[str, float, float, str]  # the work, our ms, the fastest peer's ms, that peer


def step_bars(result: dict[str, Any]) -> Iterator[Bar]:
    times = {row["name"]: row["ms"] for row in result["rows"]}
    peer = min(ms for name, ms in times.items() if name.startswith("NeMo"))
    for name, suffix in [("megak3", ""), ("megak3, FP8 GEMMs", ", FP8 against bf16")]:
        if name in times:
            yield f"Whole model: {result['model']}{suffix}", times[name], peer, "NeMo"


def kernel_bars(result: dict[str, Any]) -> Iterator[Bar]:
    cases: dict[str, dict[str, float]] = {}
    for row in (row for row in result["rows"] if row["forward_ms"]):
        cases.setdefault(row["case"], {})[row["implementation"]] = (
            row["forward_backward_ms"] or row["forward_ms"]
        )
    for case, times in cases.items():
        if (ours := times.pop("megak3", None)) and times:
            yield case, ours, min(times.values()), min(times, key=times.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--skip", nargs="*", default=[], help="leave out work whose name contains one of these"
    )
    args = parser.parse_args()
    results = [json.loads(path.read_text()) for path in args.results]
    bars = [bar for result in results for bar in (step_bars if "model" in result else kernel_bars)(result)]
    bars = [bar for bar in reversed(bars) if not any(word in bar[0] for word in args.skip)]

    figure = Figure(figsize=(9.5, 0.9 + 0.3 * len(bars)), layout="constrained")
    axes = figure.add_subplot(
        xlabel=f"Speed over the fastest peer, forward and backward ({results[0]['gpu']})"
    )
    ratios = [theirs / ours for _, ours, theirs, _ in bars]
    colors = ["#1f5fa8" if work.startswith("Whole") else "#86b3e0" for work, *_ in bars]
    drawn = axes.barh([work for work, *_ in bars], ratios, color=colors)
    notes = [f"{theirs / ours:.2f}×  {ours:.3g} ms; {peer} {theirs:.3g}" for _, ours, theirs, peer in bars]
    axes.bar_label(drawn, notes, padding=4, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, 1.5 * max(ratios))
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.picture, dpi=120)


if __name__ == "__main__":
    main()
