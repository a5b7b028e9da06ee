"""The full K3 at 256K tokens, on 2,048 H100s.

`megak3 plan recipes/k3_256k.py --gpus 2048` predicts that it fits.
Give it --data.train, prepared with K3's tokenizer, and --init-from the run at the shorter length.
"""

from dataclasses import replace

from megak3 import DataConfig, Layout, MemoryConfig, Recipe
from megak3.recipes import k3


def recipe() -> Recipe:
    return replace(
        k3(),
        data=DataConfig(seq_len=262144, global_batch=256),
        layout=Layout(pp=4, vp=4, tp=4, cp=8, ep=128, zero=2),
        memory=MemoryConfig(recompute=("all",), offload=("all",)),
    )
