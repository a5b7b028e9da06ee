"""The built-in recipes, and recipes in files."""

import runpy
from dataclasses import replace
from pathlib import Path

from megak3.data import DataConfig
from megak3.engine.recipe import CheckpointConfig, EvalConfig, Recipe
from megak3.errors import ConfigError
from megak3.model import K3, K3_1_PRO, K3_3B, K3_SLICE, K3_SMALL, K3_TINY
from megak3.model.architecture import Adapt
from megak3.model.k3 import BlockBuilder, k3_block
from megak3.optim import OptimizerConfig

__all__ = ["k3", "k3_1_pro", "k3_3b", "k3_slice", "k3_small", "k3_tiny", "load_recipe"]


def k3_tiny() -> Recipe:
    """Every kind of text layer, small enough for a laptop."""
    return Recipe(
        model=K3_TINY,
        data=DataConfig(seq_len=128, global_batch=16, micro_batch=4),
        optimizer=OptimizerConfig(lr=5e-3),
        checkpoint=CheckpointConfig(every=50),
        eval=EvalConfig(every=50, batches=4),
        steps=100,
        dtype="float32",
    )


def k3_small() -> Recipe:
    """292M parameters: a couple of minutes on one GPU."""
    return Recipe(
        model=K3_SMALL,
        data=DataConfig(seq_len=2048, global_batch=16, micro_batch=16),
        optimizer=OptimizerConfig(lr=2e-3),
        eval=EvalConfig(every=50, batches=4),
        steps=400,
    )


def k3_3b() -> Recipe:
    """3.3B parameters, which train on one 80 GB GPU."""
    return Recipe(model=K3_3B, data=DataConfig(seq_len=8192, global_batch=16, micro_batch=2))


def k3_slice() -> Recipe:
    """Four layers at K3's width, with one expert-parallel rank's experts: a benchmark."""
    return Recipe(model=K3_SLICE, data=DataConfig(seq_len=8192, global_batch=8, micro_batch=1))


def k3() -> Recipe:
    """The released 2.78T model. It needs a layout, and data from its own tokenizer."""
    return Recipe(
        model=K3,
        data=DataConfig(seq_len=8192, global_batch=8192, micro_batch=1),
        optimizer=OptimizerConfig(lr=2e-4),
        steps=100_000,
    )


def k3_1_pro() -> Recipe:
    """Kimi K3.1 Pro: K3 with sparse attention."""
    return replace(k3(), model=K3_1_PRO)


BUILT_IN = {
    "k3-tiny": k3_tiny,
    "k3-small": k3_small,
    "k3-3b": k3_3b,
    "k3-slice": k3_slice,
    "k3": k3,
    "k3.1-pro": k3_1_pro,
}


def load_recipe(name: str) -> Recipe:
    """A built-in name, FILE.py for its `recipe()`, or FILE.py:FUNCTION. The file is run, like a script."""
    if name in BUILT_IN:
        return BUILT_IN[name]()
    path, _, function = (name if ".py:" in name else f"{name}:recipe").rpartition(":")
    if not (path.endswith(".py") and Path(path).is_file()):
        raise ConfigError(f"the recipe {name!r} is neither a .py file nor one of {', '.join(BUILT_IN)}")
    make = runpy.run_path(path).get(function)
    if not (callable(make) and isinstance(recipe := make(), Recipe)):
        raise ConfigError(f"{path} must define a function `{function}()` that returns a megak3.Recipe")
    return recipe


def load_composition(name: str | None) -> tuple[BlockBuilder, Adapt | None]:
    """What `--recipe` adds to stored weights, which bring their own config: its `block` and `adapt`."""
    if name is None:
        return k3_block, None
    recipe = load_recipe(name)
    return recipe.block, recipe.adapt
