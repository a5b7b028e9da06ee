"""Refusals and warnings for indexer settings that would not do what they say."""

from collections.abc import Iterator
from pathlib import Path

from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError
from megak3.model import K3Config, Model
from megak3.model.indexers import sparse_layers


def check_mode(recipe: Recipe, model: K3Config, name: str) -> None:
    if recipe.indexer in ("train", "frozen") and not model.indexer:
        raise ConfigError(
            f"indexer={recipe.indexer} needs sparse attention, but {name} is dense. Start from a sparse "
            "model with --init-from; --indexer warm-up makes one. To stay dense, give --indexer None"
        )


def check_indexer(recipe: Recipe, stored: K3Config, path: Path, *, resumes: bool = False) -> None:
    """The recipe's `model.indexer`, if it has one, must be the stored model's, or a new one that warms up."""
    if not (wanted := recipe.model.indexer):
        check_mode(recipe, stored, str(path))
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
    layers, changed = tuple(filter(stored.is_sparse, range(stored.num_layers))), []
    for name, value in vars(wanted).items():
        own = getattr(stored.indexer, name)
        if name == "layers" and value is not None:
            own = layers
        if value is not None and value is not False and value != own:  # those two ask for nothing
            changed.append(f"model.indexer.{name} is {value} here, and {own} there")
    if changed:
        raise ConfigError(
            f"{path} is sparse already, and its indexer cannot change: {'; '.join(changed)}. Give its "
            "values as flags, or leave model.indexer out of both the flags and the recipe"
        )


def indexer_warnings(recipe: Recipe, model: Model, source: K3Config | None, *, begins: bool) -> Iterator[str]:
    """`source` is the config of the weights that the run begins with, if any."""
    top_k, mode = recipe.model.indexer.top_k, "frozen" if recipe.lora.rank else recipe.indexer or "train"
    learns = any(x.requires_grad for layer in sparse_layers(model) for x in layer.indexer.parameters())
    if recipe.indexer == "train" and not learns:
        yield "indexer=train does nothing, since freeze or the recipe's adapt freezes every indexer"
    if recipe.indexer_weight != Recipe.indexer_weight and not learns:
        yield "indexer_weight does nothing, since this run trains no indexer"
    if not top_k:
        return
    if (longest := recipe.longest_row) <= top_k:
        yield (
            f"data.seq_len={longest} is no more than model.indexer.top_k={top_k}, so every query keeps all "
            "its keys: attention is dense in this run, and there is no attention_kept"
        )
    if top_k == 1 and mode == "train":
        yield "With model.indexer.top_k=1, the indexers' loss is always 0, so they learn nothing; raise it"
    if begins and not source and mode != "train":
        result = "they choose keys at random" if mode == "frozen" else "they follow an untrained model"
        yield f"indexer={mode} with no --init-from leaves the indexers useless: {result}"
    if begins and source and source.indexer and mode == "warm-up":
        yield f"{recipe.init_from} is sparse already, so the warm-up goes on from its indexers"
