"""Train k3-small dense, make it sparse with recipes/sparsify.py, and compare it with going on dense.

Each seed's two branches start from the same weights, and then see the same batches at the same rates.
The first seed has a third, whose indexer stays as it was initialised. Finished runs are not repeated.
--copying takes a two-layer model, on the CPU, and documents that say one random string twice.
"""

import argparse
import json
import random
import statistics
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WARM_UP, SPARSE = (f"{ROOT}/recipes/sparsify.py:{stage}" for stage in ("warm_up", "sparse"))
BRANCHES = {"dense": "dense", "sparse": "sparse", "random": "sparse, with a random indexer"}


class Study(NamedTuple):
    dense: str
    """The first run's recipe and flags."""
    every: str
    """Flags for all runs."""
    indexer: str
    steps: tuple[int, int, int]
    """Dense, warming up, and in the second stage."""


TEXT = Study(
    "k3-small --cuda-graphs",
    "--data.seq-len 2048 --data.global-batch 4 --data.micro-batch 4",
    "--model.indexer.top-k 128 --model.indexer.num-heads 4 --model.indexer.head-dim 64",
    (400, 60, 100),
)
COPYING = Study(
    "k3-tiny --model.num-layers 2 --model.num-dense-layers 2 --model.init-std 0.08",
    "--data.seq-len 96 --data.global-batch 16 --data.micro-batch 16 --data.whole-documents --dtype float32",
    "--model.indexer.top-k 8 --model.indexer.num-heads 4 --model.indexer.head-dim 16",
    (1200, 200, 100),
)


def megak3(log: Path, *words: object) -> None:
    with log.open("w") as file:
        subprocess.run(
            [sys.executable, "-m", "megak3", *map(str, words)], stdout=file, stderr=file, check=True
        )


def copying_corpus(out: Path) -> list[object]:
    """Its flags. The strings' lengths vary, so that no fixed distance finds the original."""
    draw, text, corpus = random.Random(0), out / "copying.txt", out / "copying"
    strings = ("".join(draw.choices(string.ascii_lowercase, k=draw.randint(33, 46))) for _ in range(20_000))
    if not text.exists():
        text.write_text("".join(f"{x} {x}\n\n" for x in strings))
        flags = ["--tokenizer", "bytes", "--document", "paragraph", "--valid-fraction", 0.02]
        megak3(out / "prepare.log", "prepare", text, "--out", corpus, *flags)
    return ["--data.train", corpus, "--data.valid", f"{corpus}.valid"]


def run_seed(study: Study, folder: Path, data: list[object], seed: int) -> None:
    def train(name: str, recipe: list[str], source: str | None, steps: int, *flags: object) -> None:
        out, words = folder / f"{name}-{seed}", [*recipe, *study.every.split(), *data, *flags]
        words += ["--out", out, "--steps", steps, "--seed", seed + 1000 * bool(source)]
        words += ["--init-from", folder / f"{source}-{seed}"] if source else []
        words += ["--eval.batches", 16, "--eval.every", study.steps[2] // 5 if source else steps]
        if len(metrics(out)) < steps:
            megak3(out.with_suffix(".log"), "train", *words)

    def branch(name: str) -> None:
        source = {"dense": "base", "sparse": "warm-up", "random": "untrained"}[name]
        if name != "dense":
            steps, rate = (study.steps[1], 5e-3) if name == "sparse" else (1, 0)
            train(source, [WARM_UP], "base", steps, "--optimizer.lr", rate, *study.indexer.split())
        mode = {"dense": None, "sparse": "train", "random": "frozen"}[name]
        train(name, [SPARSE], source, study.steps[2], "--optimizer.lr", 2e-4, "--indexer", mode)

    train("base", study.dense.split(), None, study.steps[0])
    with ThreadPoolExecutor() as pool:
        list(pool.map(branch, [*BRANCHES][: 2 if seed else 3]))


def metrics(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def plot(study: Study, args: argparse.Namespace) -> None:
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
            draw(axes, f"warm-up-{seed}", name, -study.steps[1], color="C1", linestyle=":")
            draw(axes, f"sparse-{seed}", name, 0, color="C1")
            draw(axes, f"random-{seed}", name, 0, color="C2")
    losses.set(title="Validation loss, nats per byte", xlabel="step of the second stage")
    divergence.set(title="The indexer's loss", xlabel="step; the warm-up is dotted", yscale="log")
    kept.set(title="Share of attention kept", xlabel="step; the warm-up is dotted", ylim=(0, 1))
    figure.legend(fontsize=9, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(args.plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the runs")
    add("--copying", action="store_true")
    add("--seeds", type=int, default=3)
    add("--plot", type=Path, metavar="PNG")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    study, data = (COPYING, copying_corpus(args.out)) if args.copying else (TEXT, [])
    with ThreadPoolExecutor(args.seeds) as pool:
        list(pool.map(partial(run_seed, study, args.out, data), range(args.seeds)))
    for name, label in BRANCHES.items():
        ends = [run[-1] for seed in range(args.seeds) if (run := metrics(args.out / f"{name}-{seed}"))]
        losses = [end["valid_loss"] for end in ends]
        kept = statistics.mean(end.get("attention_kept", 1) for end in ends)
        print(f"{label}: {', '.join(f'{x:.4f}' for x in losses)}; keeps {kept:.1%} of the attention")
    if args.plot:
        plot(study, args)


if __name__ == "__main__":
    main()
