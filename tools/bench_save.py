"""Time whole training steps on one GPU, and how long a background save holds them up."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

import torch

from megak3.checkpoint import RunDirectory
from megak3.engine.trainer import Trainer
from megak3.parallel import Mesh
from megak3.recipes import load_recipe


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", default="k3-3b")
    parser.add_argument("--folder", type=Path, help="where to write the checkpoint, which is then deleted")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and torch finds none")
    recipe, mesh = load_recipe(args.recipe), Mesh(device="cuda")
    trainer, results = Trainer(recipe, mesh), []
    trainer.initialize()
    state = trainer.state()

    def step() -> float:
        return seconds(lambda: results.append(trainer.step(len(results) + 1)))

    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        RunDirectory(folder, mesh.world, keep=1) as run,
    ):
        run.reserve(state)
        print(f"first step, with any compiling: {step():.1f} s", flush=True)
        run.wait()
        usual = [step() for _ in range(4)]
        tokens, flops = (sum(result[name].item() for result in results[1:]) for name in ("tokens", "flops"))
        rates = f"{tokens / sum(usual):,.0f} tokens/s, {flops / sum(usual) / 1e12:.0f} model TFLOP/s"
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"step: {statistics.median(usual):.3f} s, {rates}, peak {peak:.1f} GiB")

        shards = [shard for bucket in trainer.zero.buckets for shard in bucket.state.values()]
        host = torch.empty(max(map(len, shards)), pin_memory=True)
        plain = seconds(lambda: [host[: len(shard)].copy_(shard, non_blocking=True) for shard in shards])
        size = sum(shard.nbytes for shard in shards)
        print(f"plain copy of {size / 1e9:.1f} GB to pinned memory: {plain:.3f} s")
        held = seconds(
            lambda: run.save(len(results), state, config=recipe.model, meta={}, tokenizer_dir=None)
        )
        print(f"save holds training up for {held:.3f} s", flush=True)
        during = [step() for _ in range(3)]
        print(f"step while it is written: {statistics.median(during):.3f} s", flush=True)
        print(f"the write ends after {sum(during) + seconds(run.wait):.1f} s")


if __name__ == "__main__":
    main()
