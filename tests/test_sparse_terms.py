"""A layer of a user's own adds a term to the loss, as the indexer does."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from megak3 import Layout, MemoryConfig
from megak3.errors import ConfigError
from megak3.kernels.linear import linear
from megak3.layers import Layer
from megak3.model import Block, k3_block
from megak3.parallel.collectives import own_share
from tests.equivalence import MICRO, RECIPE, difference_from_one_process
from tests.test_sparse import BATCHES, assert_close, tensors, trainer_of


class Linear(Layer):
    def __init__(self, scope):
        super().__init__()
        self.sequence, self.weight = scope.mesh.sequence, scope.matrix("proj", (24, 24))

    def forward(self, x, batch):
        y = linear(x, self.weight)
        return self.penalised(y, y[own_share(batch.packing.real, self.sequence)].square().sum(), batch)

    def penalised(self, y, total, batch):
        return batch.add_term("size", total, y)


class Penalised(Linear):
    def loss_terms(self):
        return {"size": 0.25}

    def loss_counts(self, row):
        return {"size": sum(row.real_lengths)}


def block(kind, config, index, scope):
    return Block(k3_block(config, index, scope).mixer, kind(scope / "mlp"))


def recipe_with(kind):
    return replace(RECIPE, model=replace(MICRO, num_layers=2, mla_layers=(0, 1)), block=partial(block, kind))


def test_the_term_is_a_mean_over_tokens_and_layers_and_trains_what_comes_before():
    trainer, model, outputs = trainer_of(recipe_with(Penalised)), trainer_of(recipe_with(Penalised)).model, []
    trainer.zero.clear_grads()
    metrics, grads = trainer.backprop(BATCHES), tensors(trainer, "grad")
    for layer in model.layers_with_terms():
        layer.register_forward_hook(lambda _, inputs, y: outputs.append(y[inputs[1].packing.real]))
    loss = sum(RECIPE.objective.sums(model.head, model.sources(x), x)[0] for x in BATCHES)
    size = torch.cat(outputs).square().sum(1).mean()
    (loss / sum(RECIPE.objective.counts(x)[0] for x in BATCHES) + 0.25 * size).backward()
    assert_close(metrics["size"], size)
    assert_close(grads["model.layers.0.mlp.proj.weight"], model.units[2].body.weight.grad)
    assert_close(grads["model.embed_tokens.weight"], model.units[0].weight.grad)


def test_it_is_the_same_when_split_and_recomputed():
    memory = MemoryConfig(recompute=("all",))
    error, name = difference_from_one_process(
        replace(recipe_with(Penalised), steps=1, layout=Layout(cp=2), memory=memory), 2
    )
    assert error < 1e-8, name


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (Linear, {}, "'size', which no layer declares"),
        (Penalised, {"penalised": lambda _, y, x, batch: batch.add_term("sise", x, y)}, "'sise', which no"),
        (Penalised, {"penalised": lambda _, y, x, batch: (batch.add_term("size", x, y), y)[1]}, "go on with"),
        (Penalised, {"penalised": lambda _, y, x, batch: batch.add_term("size", y, y)}, "sum it"),
        (Penalised, {"loss_counts": lambda *_: {}}, "lacks its loss term 'size'"),
        (Penalised, {"loss_terms": lambda _: {"loss": 1.0}}, "also the objective's"),
    ],
    ids=["none declared", "misspelt", "unused", "no sum", "no count", "taken"],
)
def test_mistakes_are_named(base, members, message):
    with pytest.raises(ConfigError, match=message):
        trainer_of(recipe_with(type("Mine", (base,), members))).step(1)
