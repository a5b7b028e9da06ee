"""What watching costs: whole steps of one process, bare, watched, and with the statistics by layer.

The three kinds of step take turns on one trainer. "Watched" has the watchdog, the gauges and the timing for
slow ranks. One rank waits for no peer, so the cost of a wait is measured by itself.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice, permutations
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

import torch

from megak3 import LogConfig
from megak3.engine.launch import join_job
from megak3.engine.monitor import Monitor
from megak3.engine.standin import RandomFeed
from megak3.engine.stopwatch import device_name
from megak3.engine.trainer import Trainer
from megak3.engine.watchdog import DEFAULT_TIMEOUT, watched
from megak3.parallel.group import Meter
from megak3.recipes import load_recipe

EVERY = LogConfig.layers_every
WAITS = 200  # few enough that they fit the GPU's queue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", default="k3-3b")
    parser.add_argument("--micro-batches", type=int, help="default: the recipe's")
    parser.add_argument("--repeats", type=int, default=6)
    args = parser.parse_args()
    recipe = load_recipe(args.recipe)
    data = recipe.data
    if args.micro_batches:
        data = replace(data, global_batch=args.micro_batches * data.micro_batch)
    recipe = replace(recipe, data=data, feed=RandomFeed, steps=100 * EVERY)

    with (
        tempfile.TemporaryDirectory() as out,
        watched(out, DEFAULT_TIMEOUT) as tracker,
        join_job(recipe.layout, recipe.device, meter=tracker) as mesh,
    ):
        (trainer := Trainer(recipe, mesh)).initialize()
        monitor = Monitor(trainer)

        def seconds(meter: Meter, work: Callable[[], object]) -> float:
            mesh.meter, start = meter, time.perf_counter()
            work()
            if mesh.device.type == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter() - start

        def waits() -> None:
            for _ in range(WAITS):
                with mesh.meter.span("wait", "dp", group="dp"):
                    pass

        kinds = {
            "bare": (Meter(), lambda: torch.stack([*trainer.step(EVERY + 1).values()]).tolist()),
            "watched": (tracker, lambda: monitor.step(EVERY + 1, list)),
            "statistics": (tracker, lambda: monitor.step(EVERY, list)),
        }
        for kind in kinds.values():  # compiles, and lets the allocator and the clock settle
            seconds(*kind)
        orders = islice(cycle(permutations(kinds)), args.repeats)  # a GPU that has rested runs faster
        rounds = [{name: seconds(*kinds[name]) for name in order} for order in orders]
        wait = 1e3 * min(seconds(tracker, waits) for _ in range(3))

    def extra(name: str, base: str) -> tuple[float, float]:
        differences = [1e3 * (times[name] - times[base]) for times in rounds]
        return statistics.mean(differences), statistics.stdev(differences) / len(rounds) ** 0.5

    bare = 1e3 * statistics.median(times["bare"] for times in rounds)
    (watching, error), (layers, layers_error) = extra("watched", "bare"), extra("statistics", "watched")
    print(f"{args.recipe} on {device_name(mesh.device)}: a bare step takes {bare:.1f} ms")
    print(f"watching adds {watching:.2f} ± {error:.2f} ms ({watching / bare:.2%})")
    print(
        f"statistics add {layers:.1f} ± {layers_error:.1f} ms ({layers / EVERY / bare:.3%} at every {EVERY})"
    )
    print(f"each wait for a peer adds {1e3 * wait / WAITS:.1f} µs")


if __name__ == "__main__":
    main()
