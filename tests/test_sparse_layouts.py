"""A sparse model gives one process's result under any layout, in training and in generation."""

from dataclasses import replace

import pytest
import torch

from megak3 import Layout, LoraConfig, MemoryConfig
from megak3.engine.launch import join_job
from megak3.inference.runner import Padded
from megak3.model import k3_block
from megak3.model.indexers import sparse_layers
from megak3.parallel.init import constant
from megak3.parallel.sharding import sharding_of
from megak3.planner.rehearsal import rehearse
from tests import equivalence
from tests.equivalence import RaggedFeed, difference_from_one_process, one_process
from tests.ranks import run_ranks
from tests.test_engine import SEEING, Replayed, assert_uncached, converse, engine_of, model_of, two_turns
from tests.test_generation import FEW_TOKENS, SMALL
from tests.test_parking import eagerly_parking
from tests.test_sparse import INDEXER, MODEL, SPARSE, WITH_MTP, padded, trainer_of
from tests.test_vision import TOWER, PictureFeed

ALL = ("all",)


def tied_block(config, index, scope):
    """In the first step, every key has the score 0."""
    block = k3_block(config, index, scope)
    if config.is_sparse(index):
        record = sharding_of(weights := block.mixer.indexer.head_weights)
        vars(weights)["sharding"] = replace(record, parts=(replace(record.parts[0], init=constant(0.0)),))
    return block


class PaddedFeed(RaggedFeed):
    """Of 20 tokens, so that four ranks have five each, and the last selects for nobody."""

    def row(self, index):
        return padded([[13], [2, 17], [6, 6], [9]][index % 4], index, [7, 1, 8, 11][index % 4])


CASES = {
    "ties": (4, Layout(cp=2, tp=2, ep=4, overlap=True), {"block": tied_block, "feed": PaddedFeed}),
    "cp does not divide the heads": (
        3,
        Layout(cp=3),
        {"model": WITH_MTP, "memory": MemoryConfig(recompute=ALL)},
    ),
    "deferred": (4, Layout(pp=2, vp=2, ep=2, zero=2, schedule="deferred", overlap=True), {"model": WITH_MTP}),
    "warm-up": (4, Layout(pp=2, vp=2, cp=2, zero=2), {"indexer": "warm-up"}),
    "frozen": (4, Layout(tp=2), {"indexer": "frozen", "memory": MemoryConfig(rebuild=False)}),
    "lora": (2, Layout(tp=2), {"lora": LoraConfig(rank=2, targets=("attention",))}),
    "images": (4, Layout(pp=2, cp=2), {"model": replace(MODEL, vision=TOWER), "feed": PictureFeed}),
    "all axes": (8, Layout(pp=2, tp=2, cp=2, ep=2, vp=2), {"steps": 1}),
}


@pytest.mark.parametrize(("ranks", "layout", "changes"), CASES.values(), ids=CASES)
def test_training_equals_one_process(ranks, layout, changes):
    error, name = difference_from_one_process(replace(SPARSE, layout=layout, **changes), ranks)
    assert error < 1e-8, name


def test_offloading_and_parking_change_nothing(monkeypatch):
    memory = MemoryConfig(offload=("mla@0",), offload_to_stages=True)
    one_process(SPARSE)
    monkeypatch.setattr(equivalence, "train_rank", eagerly_parking)
    error, name = difference_from_one_process(replace(SPARSE, layout=Layout(pp=2, cp=2), memory=memory), 4)
    assert error < 1e-8, name


def test_the_reference_run_clips_and_drops_keys():
    result = one_process(SPARSE)
    assert result["step 1 max_attention_logit"] > SPARSE.optimizer.qk_clip
    assert 0.1 < result["step 1 attention_kept"] < 0.8


def test_images_reach_a_sparse_model_and_train_its_tower():
    result = one_process(replace(SPARSE, **CASES["images"][2]))
    tower = [x for name, x in result.items() if name.startswith("step 1 grad vision_tower.")]
    assert tower and all(x.any() for x in tower)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_rank_without_peers_gets_keys_that_it_can_see(rank):
    recipe = replace(SPARSE, layout=Layout(cp=4), data=replace(SPARSE.data, global_batch=1))
    assert rehearse(recipe, 4, rank).compute_seconds > 0  # it refuses a gradient that is not finite


def sparse(config, **changes):
    return replace(config, indexer=replace(INDEXER, **changes), init_std=0.5)


@pytest.mark.parametrize(
    ("config", "draft", "graphs"),
    [(sparse(SMALL), 0, False), (sparse(FEW_TOKENS, mtp=True), 2, False), (sparse(FEW_TOKENS), 2, True)],
    ids=["plain", "sparse draft", "graphs"],
)
def test_cached_generation_equals_uncached(config, draft, graphs, monkeypatch):
    """With prompts in pieces, prefixes that are found again, and pages that go to the host."""
    monkeypatch.setattr("megak3.inference.runner.SHORTEST_BUCKET", 32)
    monkeypatch.setattr("megak3.inference.runner.SHORTEST_PIECE", 4)
    model = model_of(config)
    engine = engine_of(model, cache_tokens=330, host_tokens=10**4, max_length=120, draft=draft, piece=13)
    engine.runner.graphs = Replayed() if graphs else None
    turns = converse(engine, seed=1)
    for request, tokens, logprobs, _, _ in turns:
        assert_uncached(model, request, tokens, logprobs)
    assert engine.cache.on_host and max(hit for *_, hit in turns) > 4 * INDEXER.top_k
    assert not graphs or any(isinstance(shape, Padded) for shape in engine.runner.graphs.functions)


def test_generation_breaks_ties_as_training_does():
    model = trainer_of(replace(SPARSE, indexer="warm-up")).model.eval()
    for layer in sparse_layers(model):
        layer.indexer.head_weights.data.zero_()
    for request, tokens, logprobs, _, _ in converse(engine_of(model, piece=13), seed=0, people=2, turns=1):
        assert_uncached(model, request, tokens, logprobs)


GENERATING = [Layout(tp=2, cp=2, ep=4), Layout(pp=2, vp=2, cp=2, ep=2)]


def on_every_layout():
    found = []
    for layout in GENERATING:
        with join_job(layout, "cpu") as mesh:
            found.append(two_turns(model_of(sparse(SEEING, mtp=True), mesh), 2))
    return found


def test_generation_equals_one_process():
    expected = two_turns(model_of(sparse(SEEING, mtp=True)), 2)
    torch.testing.assert_close(run_ranks(4, on_every_layout), [[expected] * 2] * 4, rtol=0, atol=1e-9)
