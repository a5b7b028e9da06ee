"""Draw the held-out curves of the digits, lookup and compress recipes. Needs the `plot` extra."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

# For each picture, its panels: the title, the axis, and the curves as (label, run, metric).
PICTURES = {
    "rl.png": [
        (
            "RL raises the reward",
            "reward",
            [(x, f"digits-{x}", "reward") for x in ("sort", "reverse", "brief")],
        ),
        (
            "A tighter budget shortens responses",
            "tokens per response",
            [("sort: 21 allowed", "digits-sort", "length"), ("brief: 7 allowed", "digits-brief", "length")],
        ),
        (
            "One student, two teachers (dashed)",
            "reward",
            [(x, "digits-student", f"reward_{x}") for x in ("sort", "reverse")],
        ),
    ],
    "lookup.png": [("A tiny model learns to use its tool", "reward", [("lookup", "lookup-rl", "reward")])],
    "compress.png": [
        ("Fine-tuning", "loss", [("plain", "compress-plain", "loss"), ("QAT", "compress-qat", "loss")]),
        ("Draft training", "acceptance", [("draft", "compress-draft", "acceptance")]),
    ],
}


def curve(run: Path, metric: str) -> tuple[list[int], list[float]]:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    known = [line for line in lines if f"valid_{metric}" in line]
    if (before := run.with_name(f"{run.name}-before")).is_dir():  # at rate zero
        known.insert(0, {"step": 0, f"valid_{metric}": curve(before, metric)[1][-1]})
    return [line["step"] for line in known], [line[f"valid_{metric}"] for line in known]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    parser.add_argument("--pictures", nargs="+", choices=PICTURES, default=list(PICTURES))
    args = parser.parse_args()
    for name in args.pictures:
        panels = PICTURES[name]
        figure = Figure(figsize=(3.7 * len(panels), 3.2), layout="constrained")
        row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, quantity, curves) in zip(row, panels, strict=True):
            for index, (label, run, metric) in enumerate(curves):
                axes.plot(*curve(args.runs / run, metric), ".-", color=f"C{index}", label=label)
                if run == "digits-student":
                    teacher = curve(args.runs / f"digits-{label}", metric)[1][-1]
                    axes.axhline(teacher, color=f"C{index}", linestyle="--", linewidth=1)
            axes.set(title=title, xlabel="step", ylabel=f"held-out {quantity}", xlim=(0, None))
            axes.grid(alpha=0.3)
            axes.legend()
        figure.savefig(args.out / name, dpi=100)


if __name__ == "__main__":
    main()
