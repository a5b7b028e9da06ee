"""The model that a run begins with."""

import math
from dataclasses import replace

from megak3.data.agreement import warn
from megak3.engine import lora
from megak3.engine.indexers import check_indexer, check_mode
from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError
from megak3.hf import Weights, open_weights
from megak3.layers.moe import Router
from megak3.model import Architecture, Model
from megak3.model.label import Label
from megak3.parallel import Mesh
from megak3.parallel.sharding import Part, sharding_of


def with_initial_weights(recipe: Recipe) -> tuple[Recipe, Weights | None]:
    """The recipe with the model of its `init_from`, and those weights, checked against each other."""
    if not recipe.init_from:
        check_mode(recipe, recipe.model, "the recipe's model")
        return recipe, None
    weights = open_weights(recipe.init_from, verify=False, base=recipe.lora.base)
    if recipe.lora.rank:  # a tower that the base lacks could not learn
        recipe = replace(recipe, model=replace(recipe.model, vision=None))
    check_indexer(recipe, weights.config, weights.path)
    if weights.config.draft and recipe.model.mtp and not recipe.model.draft:
        warn(
            f"model.draft is off, but the MTP layer of {weights.path} has fc_delta, and keeps it. For a "
            "layer without, start from a `megak3 export` that leaves out --mtp"
        )
    recipe = replace(
        recipe, model=weights.config.with_extras_of(recipe.model), tokenizer_dir=weights.tokenizer_dir
    )
    longest = recipe.longest_row
    if longest > recipe.model.max_positions and not recipe.lora.rank:  # servers take it as their limit
        recipe = replace(recipe, model=replace(recipe.model, max_positions=longest))
    label, parts = describe(recipe)
    # The weights may be from before or after `adapt`. What it adds, like a new MTP layer, may be missing.
    names, before = {part.name for part in parts}, Architecture(weights.config, recipe.block).build().parts()
    expected = [part for part in before if part.name in names or part.name in weights.tensors]
    weights.compare(label)
    weights.check(expected + [part for part in parts if part.name in weights.tensors])
    return lora.begun(recipe, weights, parts) if recipe.lora.rank else (recipe, weights)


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
