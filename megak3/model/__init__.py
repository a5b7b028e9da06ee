"""K3, composed from the layers."""

from megak3.model.architecture import Architecture
from megak3.model.config import K3, K3_1_PRO, K3_3B, K3_SLICE, K3_SMALL, K3_TINY, K3Config
from megak3.model.k3 import Block, build_model, k3_block
from megak3.model.lora import LoraConfig, base_alone
from megak3.model.model import Model

__all__ = [
    "K3",
    "K3_1_PRO",
    "K3_3B",
    "K3_SLICE",
    "K3_SMALL",
    "K3_TINY",
    "Architecture",
    "Block",
    "K3Config",
    "LoraConfig",
    "Model",
    "base_alone",
    "build_model",
    "k3_block",
]
