"""Makes the dense model that `--init-from` names sparse, in DeepSeek-V3.2's two stages.

megak3 train recipes/sparsify.py:warm_up --init-from DENSE --data.train corpus --out runs/warm-up
megak3 train recipes/sparsify.py:sparse --init-from runs/warm-up --data.train corpus --out runs/sparse

The rates and sizes are examples. Give `--model.indexer` flags to the first stage only.
"""

from megak3 import DataConfig, OptimizerConfig, Recipe
from megak3.model import K3, K3_1_PRO


def warm_up() -> Recipe:
    """Attention stays dense, and new indexers learn to follow it. Nothing else changes."""
    data, optimizer = DataConfig(seq_len=16384, global_batch=128), OptimizerConfig(lr=1e-3)
    return Recipe(model=K3_1_PRO, data=data, optimizer=optimizer, indexer="warm-up", steps=1000)


def sparse() -> Recipe:
    """Queries attend to the keys that the indexers choose, and everything trains."""
    data, optimizer = (
        DataConfig(seq_len=65536, global_batch=256),
        OptimizerConfig(lr=1e-5, bias_momentum=0.99),
    )
    return Recipe(model=K3, data=data, optimizer=optimizer, indexer="train", steps=10_000)
