"""K3-shaped models of many sizes. One number, the width, decides each."""

from dataclasses import dataclass, replace

from megak3.engine.recipe import Recipe
from megak3.model import K3Config
from megak3.parallel import Mesh

FUSED = 128  # the narrowest rung whose heads and matrices suit the GPU's fastest kernels
WIDTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096)


@dataclass(frozen=True)
class Rung:
    width: int
    layers: int
    parameters: int
    active: int
    """The N of the laws, and of tokens per parameter."""
    flops: float
    """Of training on one token, where each sequence is one document."""


def shaped(base: K3Config, width: int) -> K3Config:
    """K3's proportions, at `base`'s vocabulary and number of experts, and so at its sparsity."""
    layers = 4 * max(1, round(width / 320))
    heads, dim = max(2, width // 64), min(128, width)
    half = width // 2
    odd = half % 64 if width >= FUSED else 0  # the experts' kernels need multiples of 64
    mla = replace(base.mla, num_heads=heads, q_rank=min(half, 1536), kv_rank=min(half, 512))
    if indexer := base.indexer:
        share = max(1, round(heads * indexer.num_heads / base.mla.num_heads))
        indexer = replace(indexer, num_heads=share, head_dim=min(indexer.head_dim, dim), layers=None)
    return replace(
        base,
        hidden_size=width,
        num_layers=layers,
        mla_layers=None,
        dense_width=4 * width,
        attn_res_block=max(2, -(-layers // 8)),
        kda=replace(base.kda, num_heads=heads, head_dim=dim),
        mla=replace(mla, key_dim=dim, shared_key_dim=dim // 2, value_dim=dim),
        moe=replace(base.moe, expert_width=half - odd, latent_size=half + odd),
        indexer=indexer,
    )


def measure(base: Recipe, width: int) -> Rung:
    model, length = shaped(base.model, width), base.data.seq_len
    size = replace(base, model=model).build_model(Mesh()).size
    return Rung(width, model.num_layers, size.parameters, size.active, size.training_flops([length]) / length)
