"""QAT and a draft model, for a model small enough for one CPU core, on the built-in corpus.

    megak3 train recipes/compress.py:base     and then :plain, :qat and :draft

Its routed experts are its only feed-forward layers, so that rounding them shows.
"""

from dataclasses import replace
from pathlib import Path

from megak3 import DataConfig, EvalConfig, K3Config, OptimizerConfig, Recipe
from megak3.layers import KDAConfig, MLAConfig, MoEConfig
from megak3.posttrain import draft_training

MODEL = K3Config(
    vocab_size=288,
    hidden_size=64,
    num_layers=2,
    num_dense_layers=0,
    attn_res_block=1,
    kda=KDAConfig(num_heads=2, head_dim=16),
    mla=MLAConfig(num_heads=2, q_rank=None, kv_rank=32, key_dim=16, shared_key_dim=0, value_dim=16),
    moe=MoEConfig(num_experts=4, top_k=1, expert_width=64, num_shared=0, latent_size=32),
    mtp=True,
)


def base() -> Recipe:
    return Recipe(
        model=MODEL,
        data=DataConfig(seq_len=128, global_batch=12, micro_batch=12),
        optimizer=OptimizerConfig(lr=1e-2),
        eval=EvalConfig(every=50),
        steps=500,
        dtype="float32",
        device="cpu",
    )


def plain() -> Recipe:
    """Fine-tuning with no QAT, to compare with."""
    optimizer = OptimizerConfig(lr=1e-3, final_lr=0.0)
    return replace(base(), init_from=Path("runs/compress-base"), optimizer=optimizer, steps=200, seed=1)


def qat() -> Recipe:
    return replace(plain(), qat=True)


def draft() -> Recipe:
    data = DataConfig(seq_len=128, global_batch=4, micro_batch=4)
    settings = replace(plain(), data=data, optimizer=OptimizerConfig(lr=5e-3), eval=EvalConfig(every=25))
    return draft_training(settings)
