"""A small K3 and its vision tower learn from scratch to name the shapes in a picture.

python tools/render_shapes.py data/shapes
megak3 train recipes/captions.py --out runs/captions
megak3 eval runs/captions --data data/shapes/valid
megak3 eval runs/captions --data data/shapes/shuffled
"""

from dataclasses import replace

from megak3 import DataConfig, EvalConfig, OptimizerConfig, Recipe
from megak3.layers import VisionConfig
from megak3.model import K3_SMALL
from megak3.model.config import BYTE_PLACEHOLDER

TOWER = VisionConfig(
    num_layers=3,
    hidden_size=256,
    mlp_width=1024,
    num_heads=2,
    position_grid=(4, 12),
    placeholder_id=BYTE_PLACEHOLDER,
)


def recipe() -> Recipe:
    return Recipe(
        model=replace(K3_SMALL, num_layers=4, vision=TOWER),
        data=DataConfig(
            ("data/shapes/train",), "data/shapes/valid", seq_len=2048, global_batch=2, micro_batch=2
        ),
        optimizer=OptimizerConfig(lr=1e-3, warmup=0.05),
        eval=EvalConfig(every=50, batches=2),
        steps=300,
    )
