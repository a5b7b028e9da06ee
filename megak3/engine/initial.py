"""The model that a run begins with."""

import math
from dataclasses import replace
from pathlib import Path

from megak3.engine import lora
from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError
from megak3.hf import Weights, open_weights
from megak3.layers.moe import Router
from megak3.model import Architecture, K3Config, Model
from megak3.model.label import Label
from megak3.parallel import Mesh
from megak3.parallel.sharding import Part, sharding_of


def with_initial_weights(recipe: Recipe) -> tuple[Recipe, Weights | None]:
    """The recipe with the model of its `init_from`, and those weights, checked against each other."""
    if not recipe.init_from:
        return recipe, None
    weights = open_weights(recipe.init_from, verify=False, base=recipe.lora.base)
    if recipe.lora.rank:  # a tower that the base lacks could not learn
        recipe = replace(recipe, model=replace(recipe.model, vision=None))
    check_indexer(recipe, weights.config, weights.path)
    recipe = replace(
        recipe, model=weights.config.with_extras_of(recipe.model), tokenizer_dir=weights.tokenizer_dir
    )
    longest = max(recipe.data.seq_len, *(stage.seq_len or 0 for stage in recipe.curriculum), 0)
    if longest > recipe.model.max_positions and not recipe.lora.rank:  # servers take it as their limit
        recipe = replace(recipe, model=replace(recipe.model, max_positions=longest))
    label, parts = describe(recipe)
    # The weights may be from before or after `adapt`. What it adds, like a new MTP layer, may be missing.
    names, before = {part.name for part in parts}, Architecture(weights.config, recipe.block).build().parts()
    expected = [part for part in before if part.name in names or part.name in weights.tensors]
    weights.compare(label)
    weights.check(expected + [part for part in parts if part.name in weights.tensors])
    return lora.begun(recipe, weights, parts) if recipe.lora.rank else (recipe, weights)


def check_indexer(recipe: Recipe, stored: K3Config, path: Path, *, resumes: bool = False) -> None:
    """The recipe's `model.indexer`, if it has one, must be the stored model's, or a new one that warms up."""
    if not (wanted := recipe.model.indexer):
        return
    if wanted.mtp and not (stored.mtp or recipe.model.mtp):
        raise ConfigError(f"model.indexer.mtp does nothing, since {path} has no MTP layer; add --model.mtp")
    if not stored.indexer:
        if resumes:
            raise ConfigError(
                f"cannot resume {path}: it has dense attention. Leave out model.indexer, or make it sparse "
                f"in a new run, with --init-from {path} --indexer warm-up and another --out"
            )
        if recipe.indexer != "warm-up":
            raise ConfigError(
                f"{path} has dense attention, and a new indexer would choose its keys at random. Train "
                "the indexer first, with --indexer warm-up, or leave out model.indexer"
            )
        return
    layers = tuple(filter(stored.is_sparse, range(stored.num_layers)))
    for name, value in vars(wanted).items():
        own = getattr(stored.indexer, name)
        if name == "layers" and value is not None:
            value, own = tuple(sorted(set(value))), layers
        if value is not None and value is not False and value != own:  # those two ask for nothing
            raise ConfigError(
                f"model.indexer.{name} is {value}, but {path} has an indexer with {own}, and that cannot "
                "change; give that value, or leave out model.indexer"
            )


def bias_warning(recipe: Recipe, model: Model, weights: Weights) -> str | None:
    """A sentence, if the first step would throw away router biases that came with `weights`."""
    routers = [m for unit in model.units for m in unit.modules() if isinstance(m, Router) and m.balanced]
    biases = [sharding_of(x.bias).parts[0].name for x in routers if x.config.top_k < x.config.num_experts]
    if (
        recipe.optimizer.bias_momentum
        or not recipe.optimizer.lr
        or not any(x in weights.tensors for x in biases)
    ):
        return None
    return (
        f"With optimizer.bias_momentum=0, step 1 replaces the router biases of {weights.path} with one "
        "batch's quantiles. That suits further pre-training on large batches. To fine-tune, keep them with "
        "--optimizer.bias-momentum 1, or average with a value such as 0.99"
    )


def describe(recipe: Recipe) -> tuple[Label, list[Part]]:
    try:
        return recipe.architecture.describe()
    except ConfigError:  # `adapt` may refuse to run in one process
        layout = recipe.layout
        fewest = layout.pp * math.lcm(layout.tp * layout.cp, layout.ep)
        return recipe.architecture.describe(Mesh(layout, fewest))
