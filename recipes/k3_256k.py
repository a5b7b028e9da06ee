"""The full K3 at 256K tokens, on 2,048 H100s.

`megak3 plan recipes/k3_256k.py --gpus 2048` predicts that it fits.
Give it --data.train, prepared with K3's tokenizer, and --init-from the run at the shorter length.
Add --data.long-weight and --data.long-from to upsample long documents and keep them whole.
"""

from dataclasses import replace

from megak3 import DataConfig, Layout, MemoryConfig, Recipe
from megak3.recipes import k3


def recipe() -> Recipe:
    return replace(
        k3(),
        data=DataConfig(seq_len=262144, global_batch=256),
        layout=Layout(pp=8, vp=3, tp=2, cp=16, ep=32, zero=2, balance_tolerance=0.05),
        memory=MemoryConfig(
            recompute=("all:11@0-5", "all:7@6", "all:4@7"),  # later ranks hold fewer micro-batches
            offload=("all",),
            offload_window=4,
            offload_grads=True,
            offload_optimizer=True,
        ),
    )
