"""Parallel-aware layers. Each declares the sharding of its weights and owns its collectives."""

from megak3.kernels.activation import Activation
from megak3.layers.base import Layer, Size, rebuildable
from megak3.layers.batch import IGNORE, Batch
from megak3.layers.cache import Cached, CacheSpec, LayerCache
from megak3.layers.config import IndexerConfig, KDAConfig, MLAConfig, MoEConfig, VisionConfig
from megak3.layers.kda import KDA
from megak3.layers.mixer import Mixer, convolve
from megak3.layers.mla import GatedMLA
from megak3.layers.mlp import DenseMLP
from megak3.layers.moe import LatentMoE
from megak3.layers.scope import Scope
from megak3.layers.sparse_mla import SparseMLA

__all__ = [
    "IGNORE",
    "KDA",
    "Activation",
    "Batch",
    "CacheSpec",
    "Cached",
    "DenseMLP",
    "GatedMLA",
    "IndexerConfig",
    "KDAConfig",
    "LatentMoE",
    "Layer",
    "LayerCache",
    "MLAConfig",
    "Mixer",
    "MoEConfig",
    "Scope",
    "Size",
    "SparseMLA",
    "VisionConfig",
    "convolve",
    "rebuildable",
]
