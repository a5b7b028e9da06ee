"""All of K3's pre-training: the text model, the vision tower, the MTP layer, and a context that grows to 1M.

The step counts, batches and mixes are examples, and the corpora are yours to prepare with K3's tokenizer.
Run each stage as a job of its own, with `--stop-at` and a layout to suit its length.
"""

from dataclasses import replace

from megak3 import Recipe, Stage
from megak3.layers import VisionConfig
from megak3.recipes import k3


def recipe() -> Recipe:
    base = k3()
    long = ("data/text:0.4", "data/long:0.5", "data/interleaved:0.1")
    return replace(
        base,
        model=replace(base.model, vision=VisionConfig(), mtp=True),
        data=replace(base.data, train=("data/text:0.85", "data/interleaved:0.15")),
        curriculum=(
            Stage(after=80_000, seq_len=65_536, global_batch=1024),
            Stage(after=95_000, seq_len=262_144, global_batch=256, train=long),
            Stage(after=99_000, seq_len=1_048_576, global_batch=64),
        ),
    )
