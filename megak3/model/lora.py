"""Puts low-rank adapters (LoRA) on a model, and freezes all that it had."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from megak3.errors import ConfigError
from megak3.kernels.lora import has_adapter
from megak3.kernels.mxfp4 import BLOCK
from megak3.kernels.weight import WeightFormat, format_of
from megak3.layers.config import LARGEST_SIZE, require, require_positive
from megak3.layers.lora import AdaptedExperts, Adapter
from megak3.layers.moe import RoutedExperts
from megak3.model.model import Model
from megak3.parallel.sharding import sharding_of

Target = Literal["attention", "mlp", "latent", "experts"]
_TARGETS: dict[Target, str] = {
    "attention": r"self_attn\.(?!indexer\.).+",
    "mlp": r"(mlp|block_sparse_moe\.shared_experts)\..+",
    "latent": r"block_sparse_moe\.routed_expert_(up|down)_proj",
    "experts": r"block_sparse_moe\.experts\.(\d+\.)?w[123]",
}


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 0
    """Train adapters of this rank over the frozen --init-from model. 0 trains the model itself."""
    alpha: float = 32.0
    """An adapter adds alpha / rank × B A to its matrix."""
    targets: tuple[Target, ...] = tuple(_TARGETS)
    """KDA and MLA; dense and shared MLPs; the projections to and from the experts' latent; routed experts."""
    expert_rank: int | None = None
    """The routed experts' rank, if it is not the same."""
    share_latent: bool = False
    """All routed experts of a layer share the factor on the latent's side, which halves their adapters."""
    optimizer: Literal["muon", "adamw"] = "adamw"
    packed: bool = False
    """The routed experts are MXFP4, and stay so. --init-from decides this; set it to plan without weights."""
    base: Path | None = None
    """Where the base is now, if it has moved since this run or the --init-from adapter was trained."""

    def __post_init__(self) -> None:
        require_positive(self, "lora.", may_be_zero=("rank",))
        for name in ("rank", "expert_rank"):
            require(
                self, "lora.", name, (getattr(self, name) or 0) <= LARGEST_SIZE, f"at most {LARGEST_SIZE:,}"
            )
        if not 0 < self.alpha < math.inf:
            raise ConfigError(f"lora.alpha={self.alpha} must be positive and finite")
        if not self.targets or not set(self.targets) <= set(_TARGETS):
            raise ConfigError(
                f"lora.targets={self.targets!r} must be a tuple of some of {', '.join(_TARGETS)}"
            )

    def rank_of(self, target: Target | None) -> int:
        """0 for what has no adapter."""
        if target not in self.targets:
            return 0
        return self.expert_rank or self.rank if target == "experts" else self.rank


def target_of(name: str) -> Target | None:
    """Which kind of matrix has this released name."""
    found = (
        x for x, pattern in _TARGETS.items() if re.fullmatch(rf"model\.layers\.\d+\.{pattern}\.weight", name)
    )
    return next(found, None)


def add_adapters(model: Model, config: LoraConfig) -> None:
    """Call this while the model is on the meta device. A matrix that is frozen already gets no adapter."""
    base = model.all_parameters()
    adapt_experts(model, config)
    for layer in _layers(model):
        for name, weight in [*layer.named_parameters(recurse=False)]:
            record = sharding_of(weight)
            rank = config.rank_of(target_of(record.parts[0].name))
            if rank and weight.ndim == 2 and record.rule == "muon" and not has_adapter(weight):  # if shared
                layer.add_module(
                    f"{name}_adapter", Adapter(weight, rank, config.alpha, config.optimizer, model.mesh)
                )
    if not any(parameter.requires_grad for parameter in set(model.all_parameters()) - set(base)):
        raise ConfigError(
            f"lora.targets={' '.join(config.targets)} names nothing that this model could train"
        )
    model.freeze(base)
    # A frozen matrix costs two of training's three GEMMs.
    model.size = replace(model.size, per_token=model.size.per_token * 2 // 3)


def adapt_experts(model: Model, config: LoraConfig) -> None:
    """The routed experts' part of `add_adapters`. At rank 0, this only packs them."""
    adapted = cache(partial(_adapted, config=config))  # two layers may share their experts
    for layer in _layers(model):
        for name, child in [*layer.named_children()]:
            if isinstance(child, RoutedExperts):
                setattr(layer, name, adapted(child))


def _layers(model: Model) -> list[nn.Module]:
    return [*dict.fromkeys(module for unit in model.units for module in unit.modules())]


def _adapted(experts: RoutedExperts, config: LoraConfig) -> nn.Module:
    trains = experts.gate_up.requires_grad and experts.down.requires_grad
    rank = config.rank_of("experts") * trains
    stock = type(experts) is RoutedExperts and experts.runs(RoutedExperts)
    stock &= type(format_of(experts.down)) is WeightFormat
    if not (rank or (config.packed and stock)):
        return experts
    if not stock:
        raise ConfigError(
            f"LoRA takes the place of the routed experts' own code, so it would ignore what this recipe's "
            f"{type(experts).__name__}, its hooks or its QAT do; leave experts out of lora.targets"
        )
    if config.packed and any(width % BLOCK for width in experts.down.shape[1:]):
        raise ConfigError(f"lora.packed needs model.moe.latent_size and expert_width in multiples of {BLOCK}")
    return AdaptedExperts(
        experts, rank, config.alpha, config.optimizer, share=config.share_latent, packed=config.packed
    )


@contextmanager
def base_alone(model: Model) -> Iterator[None]:
    """Forward passes leave the adapters out meanwhile, and keep nothing for a backward pass."""
    adapters = [x for x in model.modules() if isinstance(x, Adapter | AdaptedExperts)]
    try:
        for adapter in adapters:
            adapter.enable(False)
        with torch.no_grad():
            yield
    finally:
        for adapter in adapters:
            adapter.enable(True)
