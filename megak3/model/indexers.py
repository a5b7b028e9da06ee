"""How the indexers of a sparse model train."""

from typing import Literal

from megak3.errors import ConfigError
from megak3.layers.sparse_mla import SparseMLA
from megak3.model.model import Model

IndexerMode = Literal["train", "frozen", "warm-up"]


def sparse_layers(model: Model) -> list[SparseMLA]:
    """Those of all pipeline ranks."""
    return [x for unit in model.units for x in unit.modules() if isinstance(x, SparseMLA)]


def set_indexer_mode(model: Model, mode: IndexerMode, loss_weight: float) -> None:
    """Call this while the model is on the meta device."""
    layers = sparse_layers(model)
    own = {parameter for layer in layers for parameter in layer.indexer.parameters()}
    if mode == "warm-up" and not layers:
        raise ConfigError("indexer=warm-up needs sparse attention; add --model.indexer.top-k 2048")
    for layer in layers:
        layer.loss_weight, layer.warming_up = loss_weight, mode == "warm-up"
    if layers and mode != "train":
        model.freeze(x for x in model.all_parameters() if (x in own) == (mode == "frozen"))
    if mode == "warm-up":  # each indexer's gradient begins and ends in its own unit
        model.forward_only = {n for n, unit in enumerate(model.units) if own.isdisjoint(unit.parameters())}
