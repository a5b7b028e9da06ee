"""Does a tiny model answer synthetic questions, and only when its window covers the evidence?

Two models train on the same documents from `megak3 synthesize`: one sees them whole, and the other a third at
a time. Both get `megak3 eval --retrieval`, and the first is then shown only the end of each probe.
Needs the `plot` extra.
"""

import argparse
import contextlib
import io
import json
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from matplotlib.figure import Figure

import megak3
from megak3 import CheckpointConfig, DataConfig, EvalConfig, K3Config, OptimizerConfig, Recipe, Stage
from megak3.benchmarks.context_plot import draw_grid
from megak3.benchmarks.retrieval import score_retrieval
from megak3.cli.evaluate import evaluate
from megak3.cli.prepare import prepare
from megak3.cli.synthesize import synthesize
from megak3.data import Corpus, load_tokenizer
from megak3.engine.feed import TextFeed
from megak3.kernels.packing import Packing
from megak3.layers import Batch, KDAConfig, MLAConfig
from megak3.model import Model
from megak3.synthesis.probes import Probes

SHORT, LONG, DEPTHS, PROBES = 96, 192, 4, 100
QUESTIONS = 48  # the tokens of a probe's heading and questions
MODEL = K3Config(
    vocab_size=288,
    hidden_size=64,
    num_layers=2,
    num_dense_layers=2,
    dense_width=64,
    attn_res_block=None,
    kda=KDAConfig(num_heads=2, head_dim=32),
    mla=MLAConfig(num_heads=2, q_rank=None, kv_rank=64, key_dim=24, shared_key_dim=8, value_dim=32),
    init_std=0.1,
)


def make_data(out: Path, counts: dict[int, int], seed: int) -> None:
    """The text is Python's language reference. Every fifth topic is kept for the probes."""
    texts = [" ".join(text.split()) for _, text in sorted(topics.items())]
    for name, held_out in (("train", False), ("valid", True)):
        chosen = [text for number, text in enumerate(texts) if (number % 5 == 0) == held_out]
        (out / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in chosen))
    prepare([out / "valid.jsonl"], tokenizer="bytes", out=out / "valid")
    for length, count in counts.items():
        shape = {"length": length, "count": count, "questions": length // 48, "seed": seed + length}
        flags = {"tokenizer": "bytes", "kinds": ("keys",), "answers_only": True}
        synthesize([out / "train.jsonl"], out=out / f"keys{length}", **shape, **flags)


class InThirds(TextFeed):
    """The model restarts at each third of a row, so the questions never share a window with the evidence."""

    def __init__(self, recipe: Recipe, model: Model) -> None:
        super().__init__(recipe, model)
        self.recipe = recipe

    def train(self, step: int) -> list[Batch]:
        window = self.recipe.at(step).data.seq_len // 3
        return [
            replace(x, packing=Packing([window] * (len(x.tokens) // window))) for x in super().train(step)
        ]


def retrieval(out: Path, run: str) -> dict[str, Any]:
    flags = {"retrieval": (LONG, 2 * LONG, 4 * LONG), "depths": DEPTHS, "probes": PROBES, "micro_batch": 4}
    with contextlib.redirect_stdout(printed := io.StringIO()):
        evaluate(out / run, data=str(out / "valid"), seq_len=LONG, batches=1, device="cpu", **flags)
    return json.loads(printed.getvalue())["retrieval"]


def through_windows(out: Path) -> dict[int, list[float]]:
    """Each window holds the questions and one more stretch than the one before."""
    shape = {"length": LONG, "seq_len": LONG, "depths": DEPTHS, "rows": PROBES}
    rows = list(map(Probes(Corpus(out / "valid"), load_tokenizer("bytes"), **shape).row, range(PROBES)))
    model, found = megak3.load_model(out / "whole"), {}
    for window in range(QUESTIONS, LONG + 1, (LONG - QUESTIONS) // DEPTHS):
        ends = [
            Batch(x.tokens[-window:], x.targets[-window:], Packing([window]), {"depth": depth[-window:]})
            for x in rows
            for depth in x.extras.values()
        ]
        batches = [Batch.join(ends[first : first + 10]) for first in range(0, PROBES, 10)]
        found[window] = score_retrieval(model, [batches], DEPTHS, window)["accuracy"]
    return found


def draw(results: dict[str, Any], picture: Path) -> None:
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    figure.suptitle(f"Right answers, % of {PROBES} probes; chance is {results['whole']['chance']:.0%}")
    *runs, windows = figure.subplots(1, 3)
    titles = {"thirds": "Trained on a third of a document at a time", "whole": "Trained on whole documents"}
    for axes, (name, title) in zip(runs, titles.items(), strict=True):
        draw_grid(axes, {str(x["length"]): x["accuracy"] for x in results[name]["lengths"]})
        axes.set(title=title, ylabel="document length, tokens")
    draw_grid(windows, {str(window): row for window, row in results["windows"].items()})
    windows.set(title=f"That model, on the ends of {LONG} tokens", ylabel="window, tokens")
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder, for the data, the runs and results.json")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--steps", type=int, nargs=2, default=(600, 400), help="of the two stages")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists; name a new folder")
    args.out.mkdir(parents=True)
    (short, long), started = args.steps, time.monotonic()
    make_data(args.out, {SHORT: 16 * short, LONG: 8 * long}, args.seed)
    recipe = Recipe(
        MODEL,
        DataConfig(train=(str(args.out / f"keys{SHORT}"),), seq_len=SHORT, global_batch=16, micro_batch=16),
        OptimizerConfig(lr=7e-3, schedule="wsd", weight_decay=0.01),
        checkpoint=CheckpointConfig(every=0),
        eval=EvalConfig(every=0),
        curriculum=(
            Stage(
                after=short,
                seq_len=LONG,
                train=(str(args.out / f"keys{LONG}"),),
                global_batch=8,
                micro_batch=8,
            ),
        ),
        steps=short + long,
        seed=args.seed,
        dtype="float32",
        device="cpu",
    )
    results: dict[str, Any] = {}
    for name, feed in (("thirds", InThirds), ("whole", TextFeed)):
        megak3.train(replace(recipe, feed=feed), args.out / name)
        results[name] = retrieval(args.out, name)
    results["windows"] = through_windows(args.out)
    results |= {"seconds": round(time.monotonic() - started), "cpu_seconds": round(time.process_time())}
    (args.out / "results.json").write_text(json.dumps(results))
    print(json.dumps(results))
    draw(results, args.picture)


if __name__ == "__main__":
    main()
