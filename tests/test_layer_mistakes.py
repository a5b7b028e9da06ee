"""What PyTorch lets a layer do, and the engine must get right or refuse."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import megak3
from megak3 import Layout
from megak3.engine.chance import seeded
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.kernels.linear import linear
from megak3.kernels.weight import operand
from megak3.layers import Layer, Scope, rebuildable
from megak3.model import Block, k3_block
from megak3.model.lora import LoraConfig
from megak3.parallel import Mesh
from megak3.parallel.sharding import sharding_of
from tests.equivalence import RECIPE

SMALL = replace(
    RECIPE,
    model=replace(RECIPE.model, num_layers=1, mla_layers=()),
    data=replace(RECIPE.data, seq_len=8, global_batch=2),
)


def scope_on(layout):
    return Scope(Mesh(layout, layout.cp * layout.tp), torch.float64, 8, 1e-5, 0.1)


@pytest.mark.parametrize("group", ["tp", "heads", "sequence", "single", "ep"])
def test_each_rank_has_a_slice_or_a_copy_of_a_split_weight(group):
    scope = scope_on(Layout(tp=2, cp=2))
    record = sharding_of(scope.matrix("w", (8, 8), split=getattr(scope.mesh, group)))
    assert record.split.size * record.replicas.size == 4


@pytest.mark.parametrize(
    ("group", "rows", "complaint"),
    [
        ("cp", 8, "split=mesh.cp; choose mesh.tp"),
        ("tp", 7, "layout.tp=2 must divide dimension 0 of w.weight"),
    ],
)
def test_a_split_that_would_lose_values_or_gradients_is_refused(group, rows, complaint):
    scope = scope_on(Layout(tp=2, cp=2))
    with pytest.raises(ConfigError, match=complaint):
        scope.matrix("w", (rows, 8), split=getattr(scope.mesh, group))


class Mine(Layer):
    kind = "mlp"

    def __init__(self, scope, compute):
        super().__init__()
        self.weight, self.compute = scope.matrix("proj", (scope.hidden_size,) * 2), compute

    def forward(self, x, batch):
        return self.compute(x, self.weight)


def with_ffn(compute=linear, change=lambda layer, scope: None, **fields):
    def block(config, index, scope):
        change(layer := Mine(scope / "mlp", compute), scope)
        return Block(k3_block(config, index, scope).mixer, layer)

    return replace(SMALL, block=block, **fields)


def tie_the_head(model):
    model.head.weight = model.units[0].weight


def holding(unit):
    return with_ffn(adapt=lambda model: setattr(model.units[2].body, "tied", [model.units[unit].weight]))


@pytest.mark.parametrize(
    ("recipe", "complaint"),
    [
        (replace(SMALL, adapt=tie_the_head), "Head.weight in head is also a parameter of embedding"),
        (holding(-1), "Mine.tied in layers.0.ffn holds a parameter of head"),
        (
            with_ffn(change=lambda layer, scope: setattr(layer, "gains", [scope.norm("gain", 2)])),
            "Mine.gains in layers.0.ffn hides model.layers.0.gain.weight.*nn.ParameterList",
        ),
    ],
)
def test_a_weight_without_one_owner_is_refused_before_any_work(recipe, complaint, tmp_path):
    with pytest.raises(ConfigError, match=complaint):
        megak3.train(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_earlier_layers_weight_can_be_read_unless_there_is_a_pipeline():
    holding(0).build_model(Mesh())
    with pytest.raises(ConfigError, match="holds a parameter of embedding"):
        holding(0).build_model(Mesh(Layout(pp=2), 2))


def started(recipe):
    trainer = Trainer(recipe, Mesh())
    trainer.initialize()
    return trainer


def gradients(recipe, step=1, **memory):
    trainer = started(replace(recipe, memory=replace(recipe.memory, **memory)))
    trainer.step(step)
    return torch.cat([bucket.grad for bucket in trainer.zero.trained])


def input_changed_later(x, weight):
    y = rebuildable(torch.neg, inner := 2 * x)
    return inner.add_(1) + linear(y, weight)


@pytest.mark.parametrize("compute", [lambda x, weight: linear(x.mul_(2), weight), input_changed_later])
def test_what_was_changed_in_place_is_not_rebuilt(compute):
    recipe = with_ffn(compute)
    torch.testing.assert_close(gradients(recipe), gradients(recipe, rebuild=False), rtol=0, atol=1e-12)


def test_changing_what_backward_needs_is_refused():
    with pytest.raises(ConfigError, match=r"Mine, in layers\.0\.ffn, changes a tensor .* in place"):
        gradients(with_ffn(lambda x, weight: linear(x, weight).sigmoid().mul_(2)))


def test_dropout_follows_the_step_and_the_micro_batch_and_recomputation_repeats_it():
    masks = []

    def dropped(x, weight):
        masks.append(F.dropout(torch.ones_like(x)))
        return linear(x * masks[-1], weight)

    recipe, state = with_ffn(dropped), torch.get_rng_state()
    expected = gradients(recipe)
    gradients(recipe, step=2)
    assert len({tuple(mask[0].tolist()) for mask in masks}) == 4
    assert torch.get_rng_state().equal(state)
    torch.testing.assert_close(gradients(recipe, recompute=("mlp",)), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_pytorch_would_store_gets_a_warning(persistent, caplog):
    def change(layer, scope):
        layer.register_buffer("mean", torch.zeros(2), persistent=persistent)

    Trainer(with_ffn(change=change), Mesh())
    assert ("Mine.mean in layers.0.ffn is a buffer" in caplog.text) == persistent


@pytest.mark.parametrize(("seed", "alike"), [(0, True), (2**60, False)])
def test_ranks_draw_alike_only_if_the_recipe_seeds_them_alike(seed, alike):
    def drawn(rank):
        with seeded(Mesh(Layout(), 2, rank), 1)():
            return torch.rand(4)

    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        assert drawn(0).equal(drawn(1)) == alike


@pytest.mark.parametrize("compute", [F.linear, lambda x, weight: linear(linear(x, weight), weight.T)])
def test_lora_refuses_a_layer_that_would_leave_its_adapter_out(compute):
    with pytest.raises(ConfigError, match=r"line \d+, reads model.layers.0.mlp.proj.weight without its LoRA"):
        gradients(with_ffn(compute, lora=LoraConfig(2)))


def test_lora_takes_a_layer_that_reads_the_operand():
    def merged(x, weight):
        return x.to(weight) @ operand(weight).T + weight.new_zeros(weight.shape[0])

    actual, expected = (gradients(with_ffn(compute, lora=LoraConfig(2))) for compute in (merged, linear))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
