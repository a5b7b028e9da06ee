"""The composition of Kimi K3."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from megak3.errors import ConfigError
from megak3.layers import KDA, DenseMLP, GatedMLA, LatentMoE, Layer, Scope, SparseMLA
from megak3.layers.base import Unit
from megak3.layers.mtp import MTP
from megak3.layers.residual import Mix, Sublayer
from megak3.layers.vision import VisionTower
from megak3.layers.vocabulary import Embedding, Head
from megak3.model.config import K3Config
from megak3.model.model import Model
from megak3.parallel import Mesh


class Block(NamedTuple):
    mixer: Layer
    ffn: Layer


BlockBuilder = Callable[[K3Config, int, Scope], Block]


def k3_block(config: K3Config, index: int, scope: Scope) -> Block:
    """Decoder layer `index`. A recipe may pass its own function in place of this one."""
    attention = scope / "self_attn"
    mixer: Layer
    if config.is_sparse(index):
        mixer = SparseMLA(config.mla, config.indexer, attention)
    else:
        mixer = GatedMLA(config.mla, attention) if config.is_mla(index) else KDA(config.kda, attention)
    if config.is_moe(index):
        return Block(mixer, LatentMoE(config.moe, config.activation, scope / "block_sparse_moe"))
    return Block(mixer, DenseMLP(config.dense_width, config.activation, scope / "mlp"))


def build_model(
    config: K3Config,
    mesh: Mesh | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    block: BlockBuilder = k3_block,
    seq_len: int = 8192,
) -> Model:
    """Build on the meta device. `seq_len` only weighs attention when pipeline stages are balanced."""
    mesh = mesh or Mesh()
    root = Scope(mesh, dtype, config.hidden_size, config.norm_eps, config.init_std)
    trunk, period = root / "model", config.attn_res_block

    def mix(scope: Scope, norm: str, site: str) -> Mix:
        return Mix(scope, norm, site if period else None)

    def starts_block(index: int) -> bool:
        return period is not None and index % period == 0

    units: list[Unit] = [Embedding(config.vocab_size, config.pad_token_id, trunk, closes=starts_block(0))]
    for index in range(config.num_layers):
        scope = trunk / f"layers.{index}"
        mixer, ffn = block(config, index, scope)
        if strangers := [type(layer).__name__ for layer in (mixer, ffn) if not hasattr(layer, "kind")]:
            raise ConfigError(f"{strangers[0]}, in layer {index}, must be a subclass of megak3.layers.Layer")
        before_mixer = mix(scope, "input_layernorm", "self_attention_res")
        before_ffn = mix(scope, "post_attention_layernorm", "mlp_res")
        units.append(Sublayer(before_mixer, mixer, opens=starts_block(index), closes=False))
        units.append(Sublayer(before_ffn, ffn, opens=False, closes=starts_block(index + 1)))
    scope = trunk / f"layers.{config.num_layers}"
    mtp = None
    if config.mtp:
        mtp = MTP(
            *block(config, config.num_layers, scope), scope, draft=config.draft, normed=config.mtp_normed
        )
    units.append(Head(mix(trunk, "norm", "output_attn_res"), config.vocab_size, root, mtp))
    return Model(config, mesh, units, seq_len, VisionTower(config.vision, root) if config.vision else None)
