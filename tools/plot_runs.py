"""Draw one metric of some runs against the step. Needs the `plot` extra."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("runs", nargs="+", type=Path, help="run directories; their names are the labels")
    parser.add_argument("--metric", default="loss", help="its valid_ twin is drawn as dots")
    parser.add_argument("--title", default="")
    parser.add_argument("--top", type=float, help="the upper end of the axis")
    args = parser.parse_args()
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel=args.metric.replace("_", " "), title=args.title)
    for index, run in enumerate(args.runs):
        if not (log := run / "metrics.jsonl").is_file():
            parser.error(f"{log} does not exist")
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        for name, style, label in [(args.metric, "-", run.name), (f"valid_{args.metric}", "o", None)]:
            known = [line for line in lines if line.get(name) is not None]
            points = [line["step"] for line in known], [line[name] for line in known]
            axes.plot(*points, style, color=f"C{index}", label=label, linewidth=1, markersize=4)
    axes.set_ylim(top=args.top)
    axes.grid(alpha=0.3)
    axes.legend(title="lines: training; dots: validation")
    figure.savefig(args.picture, dpi=120)


if __name__ == "__main__":
    main()
