"""Compare bfloat16, FP8 with a scale for each tensor, and FP8 with block scales, on one Hopper GPU.

losses     The validation loss over several seeds. A seed's three runs start from the same weights.
gradients  Each tensor's gradient against float32 in plain torch, with that pass's routes. The weights are
           those that the first bfloat16 run ends with; without `losses`, those of --init-from if it is given.
           Outliers are planted without changing what the model computes: two channels of each layer's input
           grow, and the weights that read them shrink.
steps      Whole steps, with the optimizer and the weights' quantisation, on two layers of `k3-slice`.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.engine.backprop import Backprop
from megak3.engine.initial import with_initial_weights
from megak3.engine.recipe import Recipe
from megak3.engine.standin import RandomFeed
from megak3.engine.trainer import Trainer
from megak3.engine.warmup import ready_trainer
from megak3.kernels.backend import chip
from megak3.kernels.fp8 import weights_changed
from megak3.kernels.router import route_reference
from megak3.layers import Batch
from megak3.layers.moe import LatentMoE
from megak3.layers.residual import Sublayer
from megak3.model import Model
from megak3.parallel import Mesh
from megak3.planner.hardware import load_gpu
from megak3.planner.units import fp8_copies
from megak3.recipes import load_recipe

PRECISIONS: dict[str, dict[str, Any]] = {
    "bfloat16": {"fp8": False, "fp8_scaling": "tensor"},
    "tensor": {"fp8": True, "fp8_scaling": "tensor"},
    "block": {"fp8": True, "fp8_scaling": "block"},
}
PARTS = "losses", "gradients", "steps"
WRITERS = "out", "down", "from_latent"  # the matrices that do not read a layer's input
DEVICE = torch.device("cuda", 0)


@contextmanager
def started(recipe: Recipe) -> Iterator[Trainer]:
    gc.collect()
    recipe, weights = with_initial_weights(recipe)
    trainer = ready_trainer(recipe, Mesh(device=DEVICE))
    with closing(trainer.feed):
        trainer.initialize(weights)
        yield trainer


def final_loss(recipe: Recipe, then: Callable[[Trainer], object] = id) -> float:
    with started(recipe) as trainer:
        for step in range(1, recipe.steps + 1):
            trainer.step(step)
        loss = trainer.validate()["valid_loss"]
        print(
            f"seed {recipe.seed}, {recipe.fp8_scaling if recipe.fp8 else 'bfloat16'}: {loss:.4f}", flush=True
        )
        then(trainer)
    return loss


def report_losses(found: dict[str, list[float]]) -> None:
    rows = []
    for name, each in found.items():
        gaps = [a - b for a, b in zip(each, found["bfloat16"], strict=True)]
        gap = f"{statistics.mean(gaps):+.4f} ± {statistics.stdev(gaps) / len(gaps) ** 0.5:.4f}"
        rows.append([name, ", ".join(f"{x:.3f}" for x in each), f"{statistics.mean(each):.4f}", gap])
    print_table(["Precision", "Each seed", "Mean", "Above bfloat16, ± standard error"], rows)


class Routes:
    """Stands in for `route`. The first pass chooses; flipped routes would swamp all other error."""

    def __init__(self) -> None:
        self.chosen, self.calls = list[Tensor](), 0

    def __call__(
        self, logits: Tensor, bias: Tensor, top_k: int, *, renormalize: bool, scale: float, **_: object
    ) -> tuple[Tensor, Tensor]:
        if self.calls == len(self.chosen):
            self.chosen.append((logits.sigmoid() + bias).topk(top_k).indices)
        forcing = 2 * F.one_hot(self.chosen[self.calls], len(bias)).sum(1)
        self.calls += 1
        return route_reference(logits, forcing, top_k, renormalize and top_k > 1, scale, None)


def outlier_factors(model: Model, size: float) -> dict[Tensor, Tensor]:
    """What to multiply the parameters by. With a power of two, even bfloat16 rounds as it did before."""
    factors: dict[Tensor, Tensor] = defaultdict(lambda: torch.ones((), device=DEVICE))

    def channels(width: int) -> Tensor:
        grown = torch.ones(width, device=DEVICE)
        grown[[5, width - 5]] = size
        return grown

    for unit in (unit for unit in model.modules() if isinstance(unit, Sublayer)):
        factors[unit.mix.norm] = grown = channels(len(unit.mix.norm))
        for name, weight in unit.body.named_parameters():
            if weight.shape[1:] == grown.shape and name.split(".")[-1] not in WRITERS:
                factors[weight] = 1 / grown
        if isinstance(moe := unit.body, LatentMoE):
            latent = channels(moe.config.latent_size) if moe.config.latent_size else grown
            factors[moe.experts.gate_up] = 1 / latent
            if moe.config.latent_size:
                factors[moe.to_latent] = latent[:, None] / grown
    return factors


def gradients(
    recipe: Recipe, weights: dict[str, Tensor], batches: list[Batch], routes: Routes, sizes: Iterable[int]
) -> Iterator[tuple[float, dict[str, Tensor]]]:
    """For each size of outliers: the loss, and the gradients of the weights as they were without them."""
    backprop = Backprop(recipe, model := recipe.build_model(Mesh(device=DEVICE)))
    for size in sizes:
        factors, routes.calls, grads = outlier_factors(model, size), 0, {}
        for name, weight in model.named_parameters():
            weight.data.copy_(weights[name] * factors[weight])
            weights_changed(weight)
        backprop.zero.clear_grads()
        with mock.patch("megak3.layers.moe.route", routes):
            loss = backprop(batches)["loss"].item()
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                bucket = backprop.zero.bucket_of(weight)
                grads[name] = bucket.view(bucket.whole_grad, weight) * factors[weight]
        yield loss, grads


def gradient_errors(trainer: Trainer, sizes: Sequence[int]) -> dict[str, dict[str, float]]:
    """By case, then by tensor. The batch is the first of the validation set."""
    trainer.zero.await_all_values()
    recipe, routes, found = trainer.recipe, Routes(), {}
    weights = {name: weight.detach() for name, weight in trainer.model.named_parameters()}
    batches = next(trainer.feed.valid())
    with mock.patch.dict(os.environ, MEGAK3_KERNELS="reference"):
        ((_, exact),) = gradients(replace(recipe, dtype="float32"), weights, batches, routes, [1])
    exact = {name: grad for name, grad in exact.items() if grad.any()}
    for precision, settings in PRECISIONS.items():
        losses = []
        each = gradients(replace(recipe, **settings), weights, batches, routes, [1, *sizes])
        for size, (loss, grads) in zip([1, *sizes], each, strict=True):
            errors = torch.stack([(grads[name] - x).norm() / x.norm() for name, x in exact.items()])
            found[precision + f", ×{size}" * (size > 1)] = dict(zip(exact, errors.tolist(), strict=True))
            losses.append(loss)
        if precision == "bfloat16" and max(losses) - min(losses) > 1e-3:
            raise SystemExit(f"planting outliers changed what this model computes: its losses were {losses}")
    names = {name: trainer.model.get_submodule(unit_of(name)).kind for name in exact}
    return {case: {f"{names[name]} {name}": x for name, x in each.items()} for case, each in found.items()}


def unit_of(name: str) -> str:
    return ".".join(name.split(".")[:2])


def report_gradients(found: dict[str, dict[str, float]]) -> None:
    """A row has the largest error of that tensor in any layer."""
    groups = defaultdict(list)
    for label in found["bfloat16"]:
        kind, name = label.split(" ")
        groups[kind + name.removeprefix(unit_of(name)).replace(".body", "")].append(label)
    rows = [
        [row, *(f"{max(map(x.__getitem__, group)):.1%}" for x in found.values())]
        for row, group in groups.items()
    ]
    for name, summary in [("Median of all", statistics.median), ("Largest of all", max)]:
        rows.append([name, *(f"{summary(x.values()):.1%}" for x in found.values())])
    print_table(["Gradient error", *found], rows)


def time_steps(recipe: Recipe, repeats: int) -> dict[str, float]:
    def milliseconds(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    def quantise() -> None:
        for weight in trainer.model.parameters():
            weights_changed(weight)
        fp8_copies(trainer.model, load_gpu("h100"))

    with started(recipe) as trainer:
        torch.cuda.reset_peak_memory_stats()
        steps = [milliseconds(lambda n=n: trainer.step(n)) for n in range(1, repeats + 2)]
        found = {"Step, ms": statistics.median(steps[1:])}
        found["Of it, quantising weights"] = min(milliseconds(quantise) for _ in range(3)) * recipe.fp8
        return found | {"Peak GiB": torch.cuda.max_memory_allocated() / 2**30}


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(
        "",
        *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)),
        "",
        sep="\n",
        flush=True,
    )


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("recipe", nargs="?", default="k3-small")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--init-from", type=Path, help="trained weights, in place of random ones")
    add("--steps", type=int, help="of each run")
    add("--batch", type=int, nargs=2, metavar=("ROWS", "LENGTH"), help="in place of the recipe's")
    add("--lr", type=float)
    add("--warmup", type=float, help="as a fraction of the steps")
    add("--seeds", type=int, default=8)
    add("--jobs", type=int, default=1, help="further processes that share the GPU and the runs")
    add("--outliers", type=int, nargs="*", default=[2**10, 2**14], help="their sizes: powers of two")
    add("--micro-batches", type=int, default=8, help="in a timed step")
    add("--repeats", type=int, default=5, help="timed steps")
    add("--json", type=Path, metavar="PATH", help="also has every tensor's error")
    args = parser.parse_args()
    if any(size < 2 or size & size - 1 for size in args.outliers):
        parser.error(f"--outliers must be powers of two above 1, not {args.outliers}")
    if args.seeds < 2 or min(args.jobs, args.micro_batches, args.repeats) < 1:
        parser.error("--seeds must be at least 2, and --jobs, --micro-batches and --repeats at least 1")
    if not torch.cuda.is_available() or chip(DEVICE).architecture != "sm90":
        parser.error("the FP8 kernels need a Hopper GPU")
    return args


def main() -> None:
    args, results = arguments(), dict[str, Any]()
    recipe = replace(load_recipe(args.recipe), init_from=args.init_from, **PRECISIONS["bfloat16"])
    if args.batch:
        rows, length = args.batch
        recipe = replace(
            recipe, data=replace(recipe.data, seq_len=length, global_batch=rows, micro_batch=rows)
        )
    optimizer = replace(
        recipe.optimizer, **{x: v for x in ("lr", "warmup") if (v := vars(args)[x]) is not None}
    )
    recipe = replace(recipe, steps=args.steps or recipe.steps, optimizer=optimizer)

    def record(part: str, found: Any, report: Callable[[Any], None]) -> None:
        results[part] = found
        report(found)
        if args.json:
            machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
            args.json.write_text(
                json.dumps({"version": 1, "command": sys.argv} | machine | results, indent=1)
            )

    def study_gradients(trainer: Trainer) -> None:
        if "gradients" in args.parts:
            record("gradients", gradient_errors(trainer, args.outliers), report_gradients)

    if "losses" in args.parts:
        runs = [replace(recipe, seed=seed, **x) for seed in range(args.seeds) for x in PRECISIONS.values()]
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            others = pool.map(final_loss, runs[1:])
            losses = [final_loss(runs[0], study_gradients), *others]
        record(
            "losses", {name: losses[i :: len(PRECISIONS)] for i, name in enumerate(PRECISIONS)}, report_losses
        )
    elif "gradients" in args.parts and args.init_from:
        with started(recipe) as trainer:
            study_gradients(trainer)
    elif "gradients" in args.parts:
        final_loss(recipe, study_gradients)

    if "steps" in args.parts:
        wide = load_recipe("k3-slice")  # all four layers' optimizer state would not fit
        data = replace(wide.data, global_batch=args.micro_batches)
        wide = replace(wide, model=replace(wide.model, num_layers=2), data=data, feed=RandomFeed)
        timed = {name: time_steps(replace(wide, **x), args.repeats) for name, x in PRECISIONS.items()}
        rows = [[name, *(f"{x:.1f}" for x in found.values())] for name, found in timed.items()]
        record("steps", timed, lambda found: print_table(["Precision", *found["block"]], rows))


if __name__ == "__main__":
    main()
