"""The full K3 at 1M tokens, on 2,048 H100s.

`megak3 plan recipes/k3_1m.py --gpus 2048` predicts that it fits.
Give it --data.train, prepared with K3's tokenizer, and --init-from the run at the shorter length.
Add --data.long-weight and --data.long-from to upsample long documents and keep them whole.
"""

from dataclasses import replace

from megak3 import CheckpointConfig, DataConfig, Layout, MemoryConfig, Recipe
from megak3.recipes import k3


def recipe() -> Recipe:
    return replace(
        k3(),
        data=DataConfig(seq_len=1048576, global_batch=256),
        checkpoint=CheckpointConfig(every=1),  # a step is predicted to take 24 minutes
        layout=Layout(pp=8, tp=4, cp=8, ep=128, zero=2),
        memory=MemoryConfig(recompute=("all",), offload=("all",), offload_grads=True, offload_optimizer=True),
    )
