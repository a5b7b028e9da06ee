"""One training step on a single document of 1,048,576 tokens, after a short step that compiles the kernels.

The document is the built-in corpus with its ends of documents overlooked.
"""

import json
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import tyro

from megak3 import DataConfig, MemoryConfig, Recipe
from megak3.data import Corpus, builtin_corpus
from megak3.engine.feed import TextFeed
from megak3.engine.trainer import Trainer
from megak3.kernels.packing import Packing
from megak3.layers import Batch
from megak3.model import K3_SMALL, Model
from megak3.parallel import Mesh
from megak3.recipes import load_recipe

MODEL = replace(K3_SMALL, num_layers=4, attn_res_block=2, moe=replace(K3_SMALL.moe, num_experts=224))
MEMORY = MemoryConfig(recompute=("all",))


class OneDocument(TextFeed):
    def __init__(self, lengths: tuple[int, ...], recipe: Recipe, model: Model) -> None:
        super().__init__(recipe, model)
        self.lengths, self.text = lengths, Corpus(builtin_corpus("train")).tokens

    def train(self, step: int) -> list[Batch]:
        length = self.lengths[step - 1]
        tokens = torch.from_numpy(self.text[: length + 1].astype(np.int64))
        return [Batch(tokens[:-1], tokens[1:], Packing([length]))]


def main(
    lengths: tuple[int, ...] = (32768, 1048576), memory: MemoryConfig = MEMORY, model_of: str | None = None
) -> None:
    model = load_recipe(model_of).model if model_of else MODEL
    data = DataConfig(seq_len=max(lengths), global_batch=1)
    recipe = Recipe(model, data, memory=memory, feed=partial(OneDocument, lengths), steps=len(lengths))
    trainer = Trainer(recipe, Mesh(device="cuda:0"))
    trainer.initialize()
    size = trainer.model.size
    print(
        f"{torch.cuda.get_device_name()}: {size.parameters:,} parameters, {size.active:,} active", flush=True
    )
    for step in range(1, len(lengths) + 1):
        torch.cuda.empty_cache()
        start = time.perf_counter()
        metrics = {name: value.item() for name, value in trainer.step(step).items()}
        seconds = time.perf_counter() - start
        metrics |= {
            "seconds": seconds,
            "tflops": metrics.pop("flops") / seconds / 1e12,
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }
        print(json.dumps(metrics), flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__, config=(tyro.conf.AvoidSubcommands,))
