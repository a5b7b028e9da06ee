"""How the indexers of a sparse model train."""

from typing import Literal

from megak3.errors import ConfigError
from megak3.layers.sparse_mla import SparseMLA
from megak3.model.model import Model

IndexerMode = Literal["train", "frozen", "warm-up"]


def set_indexer_mode(model: Model, mode: IndexerMode, loss_weight: float) -> None:
    """Call this while the model is on the meta device."""
    layers = [x for unit in model.units for x in unit.modules() if isinstance(x, SparseMLA)]
    own = {parameter for layer in layers for parameter in layer.indexer.parameters()}
    if mode == "warm-up" and not layers:
        raise ConfigError("indexer=warm-up needs sparse attention; add --model.indexer.top-k 2048")
    for layer in layers:
        layer.loss_weight, layer.warming_up = loss_weight, mode == "warm-up"
    if layers and mode != "train":
        model.freeze(x for x in model.all_parameters() if (x in own) == (mode == "frozen"))
