"""What a stored model becomes when it is to score a recipe's tokens. Training and planning both ask here."""

import math

import torch

from megak3.engine.initial import describe
from megak3.engine.load import build_share
from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError
from megak3.hf import Weights, names
from megak3.hf.adapter import Merged, is_packed
from megak3.kernels import mxfp4
from megak3.model import Architecture, Model, k3_block
from megak3.model.label import differences, within
from megak3.parallel import Mesh


def open_scorer(weights: Weights, recipe: Recipe, mesh: Mesh) -> tuple[Model, Weights]:
    """This rank's part, on the meta device, and what fills it."""
    if (size := weights.config.vocab_size) != recipe.model.vocab_size:
        raise ConfigError(f"the teacher {weights.path} has {size} tokens, not {recipe.model.vocab_size}")
    weights.drop_mtp()
    # A stock teacher stays stock. Any other gets the student's block, and if need be its `adapt`.
    block = k3_block if weights.label == {} else recipe.block
    adapted = weights.label and weights.label != Architecture(weights.config, block).describe()[0]
    dtype, adapt = getattr(torch, recipe.dtype), recipe.adapt if adapted else None
    return build_share(weights, mesh, dtype, block, adapt, packed=True)


def scorer_bytes(weights: Weights, recipe: Recipe) -> int:
    """Over all ranks, about: from the tensors' shapes alone."""
    weights.drop_mtp()
    plain = getattr(torch, recipe.dtype).itemsize
    packed = is_packed(weights.base if isinstance(weights, Merged) else weights)
    expert = 1 / 2 + 1 / mxfp4.BLOCK if packed else plain
    sizes = (
        math.prod(x.shape) * (expert if names.is_routed_expert(name) else plain)
        for name, x in weights.tensors.items()
    )
    return round(sum(sizes))


def is_own_base(weights: Weights, recipe: Recipe) -> bool:
    """Whether the recipe's model without its adapters is just this one."""
    if not (recipe.lora.rank and recipe.base_dir and weights.path.samefile(recipe.base_dir)):
        return False
    return weights.label is None or not differences(
        weights.label, within(describe(recipe)[0], weights.config)
    )
