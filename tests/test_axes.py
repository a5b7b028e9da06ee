"""Places where two axes meet, and where a wrong gradient would leave the loss looking normal."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from megak3 import Layout
from megak3.engine.launch import join_job
from megak3.engine.trainer import Trainer
from megak3.layers import KDA, Batch
from megak3.parallel import Mesh
from megak3.parallel.sharding import sharding_of
from tests.equivalence import RECIPE, RaggedFeed, difference_from_one_process, one_process, row
from tests.ranks import run_ranks


def started(mesh, recipe=RECIPE):
    trainer = Trainer(replace(recipe, layout=mesh.layout), mesh)
    trainer.initialize()
    return trainer


def hidden_states_with_slow_decay(layout):
    """For documents of 37, 51 and 40 tokens, and then with the second one edited."""
    with join_job(layout, "cpu") as mesh:
        trainer = started(mesh)
        for unit in trainer.model.own_units:
            trainer.zero.await_values(unit)
        for layer in trainer.model.modules():
            if isinstance(layer, KDA):
                layer.dt_bias.data.fill_(-9.0)
        batch = row([37, 51, 40], seed=0)
        edited = replace(batch, tokens=batch.tokens.index_fill(0, torch.arange(37, 88), 1))
        with torch.no_grad():
            return torch.stack([trainer.model.hidden(each) for each in (batch, edited)]).numpy()


@pytest.mark.parametrize("cp", [2, 4])
def test_documents_across_context_ranks(cp):
    expected = torch.from_numpy(hidden_states_with_slow_decay(Layout()))
    pieces = run_ranks(cp, hidden_states_with_slow_decay, Layout(cp=cp))
    plain, edited = actual = torch.cat([torch.from_numpy(piece) for piece in pieces], dim=1)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(edited[88:], plain[88:], rtol=0, atol=1e-13)
    assert (edited[37:88] - plain[37:88]).abs().max() > 0.1


class UnevenFeed(RaggedFeed):
    def row(self, index):
        return row([8], seed=index, targets=[5, 1, 0, 0][index % 4])


UNEVEN = replace(RECIPE, feed=UnevenFeed, steps=1)


def test_uneven_targets_are_divided_by_their_total():
    trainer = started(Mesh(), UNEVEN)
    batch = Batch.join(trainer.feed.train(1))
    logits = trainer.model(batch.tokens.view(4, 8)).flatten(0, 1)
    loss = F.cross_entropy(logits, batch.targets, reduction="sum") / 6
    loss.backward()  # a new trainer has no gradient sinks yet, so this is plain autograd
    actual = one_process(UNEVEN)
    torch.testing.assert_close(actual["step 1 loss"], loss.detach())
    for parameter in (p for p in trainer.model.parameters() if p.grad is not None):
        for piece in sharding_of(parameter).pieces(parameter.grad.flatten()):
            torch.testing.assert_close(
                actual[f"step 1 grad {piece.part.name}"], piece.data, rtol=1e-9, atol=1e-12
            )


@pytest.mark.parametrize(("layout", "world_size"), [(Layout(ep=2), 4), (Layout(cp=2), 2)], ids=["dp", "cp"])
def test_uneven_targets_across_ranks(layout, world_size):
    error, name = difference_from_one_process(replace(UNEVEN, layout=layout), world_size)
    assert error < 1e-8, name


def norm_of_lopsided_gradients(layout):
    """Every gradient is 1, except that the upper half of the experts have 10."""
    with join_job(layout, "cpu") as mesh:
        trainer = started(mesh)
        for piece in trainer.zero.pieces("grad"):
            piece.data.fill_(10 if any(f".experts.{e}." in piece.part.name for e in (4, 5, 6, 7)) else 1)
        return trainer.optimizer.step(1, 0.0)["grad_norm"].item()


@pytest.mark.parametrize("layout", [Layout(ep=2), Layout(ep=2, tp=2), Layout(ep=2, pp=2)], ids=Layout.flags)
def test_each_parameter_counts_once_in_the_gradient_norm(layout):
    biases, upper_experts = 4 * 8, 4 * 4 * 3 * 6 * 12
    expected = (RECIPE.build_model(Mesh()).size.parameters - biases + 99 * upper_experts) ** 0.5
    assert run_ranks(4, norm_of_lopsided_gradients, layout) == pytest.approx([expected] * 4, rel=1e-12)


def output_norms_after_training(layout):
    with join_job(layout, "cpu") as mesh:
        trainer = started(mesh)
        trainer.step(1)
        trainer.validate()
        return [x for layer in trainer.model.modules() if isinstance(layer, KDA) for x in layer.norm.tolist()]


def test_a_weight_that_all_heads_share_stays_equal_on_tensor_ranks():
    first, second = run_ranks(2, output_norms_after_training, Layout(tp=2))
    assert first == second
    assert first == pytest.approx(output_norms_after_training(Layout()), rel=1e-10)
    assert 1.0 not in first


def matrices_cut_by_a_shard_boundary():
    with join_job(Layout(), "cpu") as mesh:
        shares = started(mesh).optimizer.orthogonalizers[-1].shares
        return sum(
            0 < size < share.form.rows * share.form.columns for share in shares for size in share.sizes
        )


def test_the_layout_tests_put_shard_boundaries_inside_matrices():
    assert sum(run_ranks(2, matrices_cut_by_a_shard_boundary)) > 0
