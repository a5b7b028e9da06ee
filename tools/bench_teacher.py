"""Times a teacher that streams from the host against one on the GPU, and the optimizer state's way out.

python tools/bench_teacher.py [--dir /nvme]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from megak3 import DataConfig, MemoryConfig, Recipe
from megak3.engine.forward import forward_pass
from megak3.engine.spare import SpareMemory
from megak3.engine.standin import RandomFeed
from megak3.engine.streaming import StreamedModel
from megak3.engine.trainer import Trainer
from megak3.model import K3_SMALL
from megak3.parallel import Mesh
from megak3.parallel.init import initialize


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        work()
        torch.accelerator.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def log_probs(model: Any, sources: Any, batch: Any) -> torch.Tensor:
    return model.head.log_probs(model.head(sources, batch), batch.targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, help="also time a file in this directory")
    folder, mesh = parser.parse_args().dir, Mesh(device="cuda")
    recipe = Recipe(K3_SMALL, DataConfig(seq_len=4096, global_batch=4, micro_batch=4), feed=RandomFeed)
    trainer, teacher = Trainer(recipe, mesh), StreamedModel(recipe.build_model(mesh))
    trainer.initialize()
    seeded: Any = SimpleNamespace(read_share=lambda pieces, _: initialize(pieces, recipe.seed, mesh.device))
    teacher.read(seeded)
    print(f"{torch.cuda.get_device_name()}: a teacher of {teacher.host_bytes / 1e6:,.0f} MB", flush=True)
    with SpareMemory(mesh.device, recipe.memory, trainer.zero).buffers(2, teacher.unit_bytes) as buffers:
        for count in 1, 8:
            at_head = partial(log_probs, teacher.model)
            batches = trainer.feed.train(1) * count
            resident = partial(forward_pass, trainer.model, batches, partial(log_probs, trainer.model))
            streamed = partial(teacher.forward, batches, at_head, buffers, recipe.memory.vision_patches)
            print(
                f"{count} × {batches[0].packing.tokens:,} tokens: {milliseconds(resident, 4):.1f} ms on the "
                f"GPU, {milliseconds(streamed, 4):.1f} ms streamed; the same scores: "
                f"{torch.cat(resident()).equal(torch.cat(streamed()))}",
                flush=True,
            )
    del buffers, streamed
    leaving, freed = MemoryConfig(offload_for_generation=True), []
    for memory in [leaving, *[replace(leaving, offload_dir=folder)] * bool(folder)]:
        spare, before = SpareMemory(mesh.device, memory, trainer.zero), torch.cuda.memory_allocated()

        def out_and_back(spare: SpareMemory = spare, before: int = before) -> None:
            with spare.offloaded():
                freed.append(before - torch.cuda.memory_allocated())

        taken, place = (
            milliseconds(out_and_back, 1 if memory.offload_dir else 3),
            memory.offload_dir or "the host",
        )
        print(f"To {place} and back: {taken:.0f} ms, freeing {freed[-1] / 1e6:,.0f} MB", flush=True)
        spare.close()


if __name__ == "__main__":
    main()
