"""Train k3-small dense, make it sparse with recipes/sparsify.py, and compare it with going on dense.

Each seed's two branches start from the same weights, and then see the same batches at the same rates.
The first seed has a third, whose indexer stays as it was initialised. Finished runs are not repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WARM_UP, SPARSE = (f"{ROOT}/recipes/sparsify.py:{stage}" for stage in ("warm_up", "sparse"))
BRANCHES = {"dense": "dense", "sparse": "sparse", "random": "sparse, with a random indexer"}


def run_seed(seed: int, args: argparse.Namespace) -> None:
    def train(name: str, recipe: str, source: str | None, steps: int, *flags: object) -> None:
        out = args.out / f"{name}-{seed}"
        words = [recipe, "--out", out, "--steps", steps, "--seed", seed + 1000 * bool(source), *flags]
        words += ["--init-from", args.out / f"{source}-{seed}"] if source else []
        words += ["--data.seq-len", args.seq_len, "--data.global-batch", 4, "--data.micro-batch", 4]
        words += ["--eval.batches", 16, "--eval.every", args.steps[2] // 5 if source else steps]
        if len(metrics(out)) < steps:
            with (args.out / f"{name}-{seed}.log").open("w") as log:
                command = [sys.executable, "-m", "megak3", "train", *map(str, words)]
                subprocess.run(command, stdout=log, stderr=log, check=True)

    def branch(name: str) -> None:
        source = {"dense": "base", "sparse": "warm-up", "random": "untrained"}[name]
        if name != "dense":
            steps, rate = (args.steps[1], 5e-3) if name == "sparse" else (1, 0)
            indexer = "--model.indexer.top-k", args.top_k, "--model.indexer.num-heads", 4
            train(
                source,
                WARM_UP,
                "base",
                steps,
                "--optimizer.lr",
                rate,
                *indexer,
                "--model.indexer.head-dim",
                64,
            )
        mode = "frozen" if name == "random" else "train"
        train(name, SPARSE, source, args.steps[2], "--optimizer.lr", 2e-4, "--indexer", mode)

    train("base", args.recipe, None, args.steps[0], *["--cuda-graphs"] * (args.recipe == "k3-small"))
    with ThreadPoolExecutor() as pool:
        list(pool.map(branch, [*BRANCHES][: 2 if seed else 3]))


def metrics(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def plot(args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    losses, divergence, kept = figure.subplots(1, 3)

    def draw(axes: Any, run: str, name: str, before: int, **style: Any) -> None:
        lines = [line for line in metrics(args.out / run) if line.get(name) is not None]
        axes.plot([before + x["step"] for x in lines], [x[name] for x in lines], linewidth=1, **style)

    for seed in range(args.seeds):
        for number, (name, label) in enumerate(BRANCHES.items()):
            style = {"color": f"C{number}", "label": None if seed else label}
            draw(losses, f"{name}-{seed}", "valid_loss", 0, marker="o", markersize=3, **style)
        for axes, name in (divergence, "indexer_loss"), (kept, "attention_kept"):
            draw(axes, f"warm-up-{seed}", name, -args.steps[1], color="C1", linestyle=":")
            draw(axes, f"sparse-{seed}", name, 0, color="C1")
            draw(axes, f"random-{seed}", name, 0, color="C2")
    losses.set(title="Validation loss, nats per byte", xlabel="step of the second stage")
    divergence.set(title="The indexer's loss", xlabel="step; the warm-up is dotted", yscale="log")
    kept.set(title="Share of attention kept", xlabel="step; the warm-up is dotted", ylim=(0, 1))
    losses.legend(fontsize=8)
    figure.savefig(args.plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the runs")
    add("--recipe", default="k3-small")
    add("--seeds", type=int, default=3)
    add("--steps", type=int, nargs=3, default=[400, 60, 100], metavar=("DENSE", "WARM_UP", "SECOND"))
    add("--seq-len", type=int, default=2048)
    add("--top-k", type=int, default=128)
    add("--plot", type=Path, metavar="PNG")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.seeds) as pool:
        list(pool.map(run_seed, range(args.seeds), [args] * args.seeds))
    for name, label in BRANCHES.items():
        ends = [run[-1] for seed in range(args.seeds) if (run := metrics(args.out / f"{name}-{seed}"))]
        losses = [end["valid_loss"] for end in ends]
        kept = statistics.mean(end.get("attention_kept", 1) for end in ends)
        print(f"{label}: {', '.join(f'{x:.4f}' for x in losses)}; keeps {kept:.1%} of the attention")
    if args.plot:
        plot(args)


if __name__ == "__main__":
    main()
