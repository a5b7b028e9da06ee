"""The full K3 at 64K tokens, on 2,048 H100s.

`megak3 plan recipes/k3_64k.py --gpus 2048` predicts that it fits.
Give it --data.train, prepared with K3's tokenizer, and --init-from the run at the shorter length.
Add --data.long-weight and --data.long-from to upsample long documents and keep them whole.
"""

from dataclasses import replace

from megak3 import DataConfig, Layout, MemoryConfig, Recipe
from megak3.recipes import k3


def recipe() -> Recipe:
    return replace(
        k3(),
        data=DataConfig(seq_len=65536, global_batch=1024),
        layout=Layout(pp=16, vp=4, tp=4, cp=4, ep=32, balance_tolerance=0.05),
        memory=MemoryConfig(offload=("all",), offload_window=4, offload_optimizer=True),
    )
