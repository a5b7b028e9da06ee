"""Sparse attention against a naive implementation: in the layer, through a step, and in each indexer mode."""

from dataclasses import replace

import pytest
import torch

from megak3 import LoraConfig, MemoryConfig
from megak3.engine.trainer import Trainer
from megak3.kernels.packing import Packing
from megak3.layers import IGNORE, GatedMLA, IndexerConfig
from megak3.layers.terms import Terms
from megak3.model import k3_block
from megak3.model.indexers import sparse_layers
from megak3.parallel import Mesh
from megak3.parallel.sharding import sharding_of
from tests import sparse_oracle
from tests.equivalence import MICRO, RECIPE, RaggedFeed, row

INDEXER = IndexerConfig(top_k=5, num_heads=3, head_dim=4)
MODEL = replace(MICRO, num_layers=3, mla_layers=(0, 2), indexer=INDEXER, init_std=0.5)
WITH_MTP = replace(MODEL, mtp=True, indexer=replace(INDEXER, mtp=True))
SPARSE = replace(RECIPE, model=MODEL, steps=2)


def padded(lengths, seed, padding):
    batch = row([*lengths, padding], seed)
    batch.targets[-padding:] = IGNORE
    return replace(batch, packing=Packing.padded(lengths, batch.packing.tokens))


BATCHES = [padded([17, 1, 5, 6], 0, 11), row([3, 21], 1)]


def trainer_of(recipe, mesh=None):
    """With no weight left at a value, such as 0 or 1, that would hide its place in a formula."""
    trainer = Trainer(recipe, mesh or Mesh())
    trainer.initialize()
    generator = torch.Generator().manual_seed(0)
    for piece in trainer.zero.pieces("weight"):
        if "norm" in piece.part.name or "lora_B" in piece.part.name:
            piece.data.add_(0.3 * torch.randn(piece.data.shape, generator=generator, dtype=piece.data.dtype))
    trainer.zero.load_masters()
    return trainer


def tensors(trainer, kind):
    return {piece.part.name: piece.data.clone() for piece in trainer.zero.pieces(kind)}


def weights_of(layer, lora=None):
    """Under the oracle's names, with adapters multiplied out."""
    found = {sharding_of(x).parts[0].name.partition("self_attn.")[2]: x for x in layer.parameters()}
    for name in [name for name in found if "lora_A" in name]:
        change = found[name.replace("lora_A", "lora_B")] @ found[name] * lora.alpha / lora.rank
        found[name.replace(".lora_A", "")] = found[name.replace(".lora_A", "")] + change
    return found


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("mode", ["train", "warm-up"])
@pytest.mark.parametrize("ties", [False, True])
def test_the_layer_and_all_its_gradients(mode, ties, monkeypatch):
    monkeypatch.setattr("megak3.kernels.sparse.reference.ROWS", 7)
    layer, batch = sparse_layers(trainer_of(replace(SPARSE, indexer=mode)).model)[1], BATCHES[0]
    if ties:
        layer.indexer.head_weights.data.zero_()
    generator, real = torch.Generator().manual_seed(1), batch.packing.real
    x, grad = torch.randn(2, len(real), 24, generator=generator, dtype=torch.float64)
    x[~real] *= 4  # so that it would set the peak
    inputs = [x.requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]
    own = torch.tensor([p is not x and ".indexer." in sharding_of(p).parts[0].name for p in inputs])

    def grads(loss):
        return torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)

    def run(scale):
        terms = Terms(layer.loss_terms(), x.new_zeros(2), x.new_tensor([scale, 0]))
        return layer(x, replace(batch, terms=terms))[real], terms.sums

    lengths, dense = batch.packing.real_lengths, mode == "warm-up"
    expected = sparse_oracle.layer(weights_of(layer), x[real], lengths, MODEL, dense=dense)
    y, sums = run(0.7)
    assert_close((y, sums), (expected.y, torch.stack([expected.kl.sum(), expected.kept.sum()])))
    assert_close(layer.take_peak(), expected.peak)
    assert len(expected.kept) == layer.loss_counts(batch.packing)["attention_kept"] == 13
    assert 0.1 < expected.kept.mean() < 0.8 and expected.peak.min() > 3
    of_indexer = grads((y * 0).sum())
    assert_close(of_indexer, grads(0.7 * expected.kl.sum()))
    assert not any(g.any() for g, mine in zip(of_indexer, own, strict=True) if not mine)
    if not dense:
        of_language = grads((run(0)[0] * grad[real]).sum())
        assert_close(of_language, grads((expected.y * grad[real]).sum()))
        assert [bool(g.any()) for g in of_language] == (~own).tolist()


def test_short_documents_get_dense_attention():
    sparse, dense = (trainer_of(replace(SPARSE, model=x)).model for x in (MODEL, MICRO))
    layer, plain = sparse_layers(sparse)[0], next(x for x in dense.modules() if isinstance(x, GatedMLA))
    plain.load_state_dict(layer.state_dict(), strict=False)
    batch = row([5, 1, 4, 9], 0)
    x = torch.randn(19, 24, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    apart = (layer(x, batch) - plain(x, batch)).abs().amax(1)
    assert apart[:15].max() < 1e-12 and apart[15:].min() > 1e-4
    assert_close(layer(x[:10], row([5, 1, 4], 0)), plain(x[:10], row([5, 1, 4], 0)))


def naive_step(recipe):
    """The step's metrics and gradients from one autograd graph, with the oracle in place of each layer."""
    model, results = trainer_of(recipe).model, []

    def oracle(layer):
        def forward(x, batch):
            real, dense = batch.packing.real, recipe.indexer == "warm-up"
            weights, lengths = weights_of(layer, recipe.lora), batch.packing.real_lengths
            results.append(sparse_oracle.layer(weights, x[real], lengths, recipe.model, dense=dense))
            return torch.cat([results[-1].y, x[~real]])

        return forward

    for layer in sparse_layers(model):
        layer.forward = oracle(layer)
    objective = recipe.objective
    sums = sum(torch.stack(objective.sums(model.head, model.sources(x), x)) for x in BATCHES)
    counts = sum(torch.tensor(objective.counts(x)) for x in BATCHES)
    metrics = dict(zip(objective.terms, sums / counts, strict=True))
    if recipe.indexer != "frozen" and not recipe.lora.rank:
        metrics["indexer_loss"] = torch.cat([x.kl for x in results]).mean()
    weights = {**objective.terms, "indexer_loss": recipe.indexer_weight}
    sum(weights[name] * value for name, value in metrics.items()).backward()
    metrics["attention_kept"] = torch.cat([x.kept for x in results]).mean()
    trained = [
        (sharding_of(x), 0 * x if x.grad is None else x.grad) for x in model.parameters() if x.requires_grad
    ]
    pieces = [piece for record, grad in trained for piece in record.pieces(grad.flatten())]
    return metrics, {piece.part.name: piece.data for piece in pieces}


@pytest.mark.parametrize(
    "changes",
    [
        {"indexer_weight": 0.3},
        {"model": WITH_MTP, "memory": MemoryConfig(recompute=("all",))},
        {"model": replace(MODEL, mtp=True, indexer=replace(INDEXER, layers=(2,)))},
        {"model": WITH_MTP, "indexer": "warm-up"},
        {"indexer": "frozen"},
        {"lora": LoraConfig(rank=2, alpha=3, targets=("attention",))},
    ],
    ids=["train", "sparse mtp", "one layer", "warm-up", "frozen", "lora"],
)
def test_a_whole_step(changes):
    recipe = replace(SPARSE, **changes)
    trainer = trainer_of(recipe)
    trainer.zero.clear_grads()
    metrics, grads = trainer.backprop(BATCHES), tensors(trainer, "grad")
    del metrics["tokens"], metrics["flops"]
    assert_close((metrics, grads), naive_step(recipe))
    of_indexer = {".indexer." in name for name, grad in grads.items() if grad.any()}
    expected = {"train": {False, True}, "warm-up": {True}, "frozen": {False}}
    assert of_indexer == expected["frozen" if recipe.lora.rank else recipe.indexer or "train"]
    if recipe.lora.rank:
        assert all(grads[f"model.layers.2.self_attn.kv_b_proj.lora_{x}.weight"].any() for x in "AB")


@pytest.mark.parametrize("mode", ["warm-up", "frozen"])
def test_a_mode_changes_only_what_it_trains(mode):
    """With a limit that QK-clip would act on, weight decay, and routers out of balance."""
    optimizer = replace(SPARSE.optimizer, qk_clip=1.0, weight_decay=0.5)
    trainer = trainer_of(replace(SPARSE, model=WITH_MTP, indexer=mode, optimizer=optimizer))
    before = tensors(trainer, "weight")
    trainer.step(1)
    changed = {name for name, x in tensors(trainer, "weight").items() if not x.equal(before[name])}
    indexers = {name for name in before if ".indexer." in name}
    assert changed == indexers if mode == "warm-up" else changed and not changed & indexers


class OneBatch(RaggedFeed):
    def train(self, step):
        return BATCHES


def test_warm_up_teaches_the_indexer_with_no_backward_pass_through_other_layers():
    trainer, graphs = trainer_of(replace(SPARSE, indexer="warm-up", feed=OneBatch, steps=12)), []
    for unit in (trainer.model.units[3], trainer.model.head):
        unit.register_forward_hook(lambda unit, inputs, output: graphs.append(output.requires_grad))
    first, *_, last = (trainer.step(step) for step in range(1, 13))
    assert last["indexer_loss"] < 0.9 * first["indexer_loss"] and last["loss"] == first["loss"]
    assert last["attention_kept"] > first["attention_kept"]
    assert graphs and not any(graphs)


def test_validation_in_a_warm_up_is_that_of_the_model_that_is_saved():
    warming, sparse = (trainer_of(replace(SPARSE, indexer=x)).validate() for x in ("warm-up", "train"))
    assert warming == sparse


def test_qk_clip_scales_each_heads_logits_and_leaves_the_selection():
    """At a rate too small to matter, the second step sees the first one's inputs in its first layer."""
    model = replace(MODEL, mla_layers=(0,), mla=replace(MODEL.mla, num_heads=8))
    optimizer = replace(SPARSE.optimizer, lr=1e-14, qk_clip=6.0, bias_momentum=1)
    trainer = trainer_of(replace(SPARSE, model=model, optimizer=optimizer, feed=OneBatch))
    (layer,), peaks = sparse_layers(trainer.model), []

    def note(layer, inputs):
        x, packing = inputs[0].detach(), inputs[1].packing
        peaks.append(
            sparse_oracle.layer(weights_of(layer), x[packing.real], packing.real_lengths, model).peak
        )

    layer.register_forward_pre_hook(note)
    before, logged = tensors(trainer, "weight"), trainer.step(1)["max_attention_logit"]
    peak, after = torch.stack(peaks).amax(0), tensors(trainer, "weight")
    assert_close(logged, peak.max())
    assert peak.min() < 6.0 < peak.max()
    name = "model.layers.0.self_attn.q_b_proj.weight"
    assert_close((after[name] / before[name]).view(8, 8, -1)[:, -1, 0], (6.0 / peak).clamp_max(1))
    assert_close(*({name: x[name] for name in x if ".indexer." in name} for x in (before, after)))


def test_a_block_that_ignores_the_indexer_gets_a_warning(caplog):
    def block(config, index, scope):
        return k3_block(replace(config, indexer=IndexerConfig()), index, scope)

    Trainer(replace(SPARSE, block=block), Mesh())
    assert "builds no SparseMLA" in caplog.text


def test_a_step_with_only_short_documents_logs_no_kept_share():
    assert trainer_of(SPARSE).backprop([row([5, 3], 0)])["attention_kept"] == -torch.inf
