"""A 21B model of K3's shape, with 3B active, on one node of 8 H100s. No node can hold the full K3.

`megak3 plan recipes/k3_node.py --gpus 8` predicts that it fits. Give it --data.train.
"""

from dataclasses import replace

from megak3 import DataConfig, Layout, OptimizerConfig, Recipe
from megak3.layers import KDAConfig, MLAConfig, MoEConfig
from megak3.model import K3


def recipe() -> Recipe:
    model = replace(
        K3,
        hidden_size=2560,
        num_layers=25,
        dense_width=10240,
        attn_res_block=4,
        kda=KDAConfig(num_heads=32),
        mla=MLAConfig(num_heads=32, q_rank=768),
        moe=MoEConfig(num_experts=192, top_k=8, expert_width=1024, latent_size=1280),
    )
    return Recipe(
        model=model,
        data=DataConfig(seq_len=8192, global_batch=256),
        optimizer=OptimizerConfig(lr=5e-4),
        layout=Layout(ep=8),
        steps=50_000,
    )
