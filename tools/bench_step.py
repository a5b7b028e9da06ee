"""Time one micro-batch, forward and backward, on one GPU, beside NeMo Automodel if that is installed.

Ours routes for real and accumulates gradients in float32. There is no optimizer step. All rows start from
the same weights. "host" is the time until Python has queued all
work; with --seq-len 256 it never waits for room in the queue.
"differs" is the distance from the first row's embedding gradient, which every layer shapes.
It comes from one more pass with the routes pinned, since rounding flips routes and flips compound with depth.
"""

import argparse
import gc
import importlib.util
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

import torch
from torch import Tensor

from megak3.engine.backprop import Backprop
from megak3.engine.graphs import MicroBatchGraphs, check_graphs
from megak3.engine.recipe import Recipe
from megak3.engine.store import MemoryConfig
from megak3.kernels.ahead import compiling_only
from megak3.kernels.fp8 import weights_changed
from megak3.kernels.packing import Packing
from megak3.layers import IGNORE, Batch
from megak3.layers.moe import Router
from megak3.parallel import Mesh
from megak3.parallel.group import Meter
from megak3.parallel.init import initialize
from megak3.parallel.sharding import pieces_of
from megak3.recipes import load_recipe

ALL = ("all",)
POLICIES = {
    "default": MemoryConfig(),
    "keep": MemoryConfig(rebuild=False),
    "fp8": MemoryConfig(fp8=ALL),
    "offload": MemoryConfig(offload=ALL),
    "fp8+offload": MemoryConfig(fp8=ALL, offload=ALL),
    "recompute": MemoryConfig(recompute=ALL),
    "recompute+offload": MemoryConfig(recompute=ALL, offload=ALL),
}
Row = dict[str, object]


class Turning(Meter):
    """Notes the memory in use when forward turns into backward."""

    allocated = 0

    def span(self, category: str, name: str, **where: Any) -> AbstractContextManager[object]:
        if (category, name) == ("backward", "head"):
            self.allocated = torch.cuda.memory_allocated()
        return super().span(category, name, **where)


def measure(
    name: str,
    step: Callable[[], int],
    clear: Callable[[], None],
    args: argparse.Namespace,
    weights: Sequence[Tensor] = (),
) -> Row:
    """`step` runs forward and backward, and returns the memory in use between them. `clear` is not timed."""

    def timed() -> tuple[float, float]:
        """Until the GPU has finished, and until the host has."""
        clear()
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        queued = time.perf_counter()
        torch.cuda.synchronize()
        return time.perf_counter() - start, queued - start

    start = time.perf_counter()
    if weights:  # as `train` warms up
        with compiling_only(torch.device("cuda")):
            step()
        for weight in weights:  # their FP8 copies are void too
            weights_changed(weight)
    timed()
    first, _ = time.perf_counter() - start, timed()
    seconds, host = map(statistics.median, zip(*(timed() for _ in range(args.repeats)), strict=True))
    clear()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = step() - before
    row = {"name": name, "ms": seconds * 1e3, "host_ms": host * 1e3, "first_s": first}
    if "graphs" not in name:  # a replay allocates nothing
        row |= {"kept_gib": kept / 2**30, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}
    row["reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
    print(row, flush=True)
    if args.profile:
        clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
        print(f"{sum(event.device_time_total for event in events) / 1e3:8.2f} ms in kernels")
        for event in events[: args.profile]:
            print(f"{event.device_time_total / 1e3:8.2f} ms {event.count:5d}x  {event.key[:130]}", flush=True)
    return row


def with_pinned_routes(biases: list[Tensor], top_k: int, *calls: Callable[[], object]) -> None:
    for bias in biases:
        bias[:top_k] = 2  # more than any score
    for call in calls:
        call()
    torch._foreach_zero_(biases)


def ours(recipe: Recipe, batch: Batch, args: argparse.Namespace) -> Iterator[tuple[Row, Tensor | None]]:
    meter = Turning()
    model = recipe.build_model(Mesh(device="cuda", meter=meter))
    backprop = Backprop(recipe, model)
    initialize((piece for p in model.parameters() for piece in pieces_of(p)), recipe.seed, model.mesh.device)
    embedding = model.units[0].weight
    bucket = backprop.zero.bucket_of(embedding)
    biases = [layer.bias for layer in model.modules() if isinstance(layer, Router)]

    def step() -> int:
        backprop([batch])
        return meter.allocated

    policies = ["default"] if recipe.fp8 else args.memory
    for policy, graphs in product(policies, [False, True][: 1 + (args.cuda_graphs and not recipe.fp8)]):
        backprop.memory, backprop.graphs = POLICIES[policy], None
        if graphs:
            check_graphs(replace(recipe, memory=backprop.memory), model)
            backprop.graphs = MicroBatchGraphs(model)
        name = "megak3, FP8 GEMMs" if recipe.fp8 else "megak3" if policy == "default" else f"megak3, {policy}"
        name += ", blocks" * (recipe.fp8_scaling == "block") + ", graphs" * graphs
        row = measure(name, step, backprop.zero.clear_grads, args, [] if graphs else [*model.parameters()])
        with_pinned_routes(biases, recipe.model.moe.top_k, backprop.zero.clear_grads, step)
        yield row, bucket.view(bucket.whole_grad, embedding)


def nemo(recipe: Recipe, batch: Batch, args: argparse.Namespace) -> Iterator[tuple[Row, Tensor | None]]:
    from nemo_peer import NemoPeer

    peer = NemoPeer(recipe, batch, torch.device("cuda"))

    def step() -> int:
        loss, allocated = peer.forward(), torch.cuda.memory_allocated()
        loss.backward()
        return allocated

    row = measure("NeMo", step, peer.model.zero_grad, args)
    with_pinned_routes(peer.router_biases(), recipe.model.moe.top_k, peer.model.zero_grad, step)
    yield row, peer.embedding_grad()
    peer.force_balance()
    yield measure("NeMo, forced balance", step, peer.model.zero_grad, args), None


def random_batch(recipe: Recipe) -> Batch:
    rows, length = recipe.data.micro_batch, recipe.data.seq_len
    tokens = torch.randint(
        3, recipe.model.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0)
    )
    targets = tokens.roll(-1, 1)
    targets[:, -1] = IGNORE
    return Batch(tokens.flatten(), targets.flatten(), Packing([length] * rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", choices=["k3-slice", "k3-3b", "k3-small"])
    add("--fp8", action="store_true", help="also time FP8 GEMMs, with each scaling")
    add("--cuda-graphs", action="store_true", help="also time a replay from CUDA graphs")
    add("--memory", nargs="*", choices=POLICIES, default=["default"], help="activation policies to time")
    add("--seq-len", type=int, help="one sequence of this length, in place of the model's micro-batch")
    add("--no-peer", action="store_true")
    add("--profile", type=int, default=0, metavar="N", help="list the N dearest kernels")
    add("--repeats", type=int, default=8)
    add("--json", type=Path, metavar="PATH")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and torch finds none")
    recipe = load_recipe(args.model)
    if args.seq_len:
        recipe = replace(recipe, data=replace(recipe.data, seq_len=args.seq_len, micro_batch=1))
    batch = random_batch(recipe)

    jobs = [ours(recipe, batch, args)] if args.memory else []
    if args.fp8:
        jobs += [ours(replace(recipe, fp8=True, fp8_scaling=x), batch, args) for x in ("tensor", "block")]
    if not args.no_peer and importlib.util.find_spec("nemo_automodel"):
        jobs.append(nemo(recipe, batch, args))
    rows: list[Row] = []
    expected = None
    for job in jobs:
        for row, grad in job:
            if grad is not None:
                grad = grad.float().cpu()
                expected = grad if expected is None else expected
                row["differs"] = ((grad - expected).norm() / expected.norm()).item()
            rows.append(row)
        gc.collect()
        torch.cuda.empty_cache()

    flops = recipe.build_model(Mesh()).size.training_flops(batch.packing.lengths)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    if args.json:
        result = {"version": 1, "model": args.model, "tokens": len(batch.tokens), "flops": flops}
        args.json.write_text(json.dumps(result | machine | {"rows": rows}, indent=1))
    print(f"\n{args.model}, {len(batch.tokens):,} tokens, {machine['gpu']}, torch {machine['torch']}\n")
    print(f"| {'':26} |     ms |   host | tokens/s | TFLOP/s | kept GiB | peak GiB | differs |")
    print(f"|{'---|' * 8}")
    for row in rows:
        rates = f"{len(batch.tokens) / row['ms'] * 1e3:8,.0f} | {flops / row['ms'] / 1e9:7.0f}"
        differs = f"{row['differs']:.1%}" if "differs" in row else ""
        memory = (
            f"{row['kept_gib']:8.2f} | {row['peak_gib']:8.1f}" if "kept_gib" in row else f"{'':8} | {'':8}"
        )
        times = f"{row['ms']:6.1f} | {row['host_ms']:6.1f}"
        print(f"| {row['name']:26} | {times} | {rates} | {memory} | {differs:>7} |")


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # a normal exit would wait for the peer's abandoned autotuning candidates to compile
