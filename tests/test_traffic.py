"""What the layouts save, in counted bytes."""

from dataclasses import replace

from megak3.recipes import k3_tiny
from tests.byte_counts import ledgers
from tests.equivalence import MICRO, RECIPE


def test_a_block_reaches_each_pipeline_rank_once():
    """Twelve stages of one unit, closed blocks after units 0, 4 and 8, and one micro-batch."""
    ranks = ledgers(RECIPE, 2, seq_len=8, global_batch=1, pp=2, vp=6)
    tensor = 8 * MICRO.hidden_size * 8
    assert sum(rank.sent["pp"] for rank in ranks) == 2 * 11 * tensor  # one tensor a hop, and its gradient
    assert sum(rank.whole_stack for rank in ranks) == 2 * 29 * tensor


def test_kda_state_traffic_does_not_depend_on_the_length():
    recipe = replace(RECIPE, model=replace(MICRO, num_layers=2, mla_layers=()))
    short, long = (ledgers(recipe, 2, seq_len=n, global_batch=1, cp=2)[0].sent for n in (16, 256))
    assert short["state"] == long["state"] == 2 * 2 * (4 * 8 * 16 * 8)  # layers × passes × (M, S̃)
    assert short["cp"] == long["cp"]


def test_zero_2_memory_falls_as_one_over_dp_and_muon_sends_less_than_a_gather():
    two, four = (ledgers(k3_tiny(), dp, seq_len=8, global_batch=4, zero=2) for dp in (2, 4))
    for field in ("grad_shards", "optimizer"):
        assert 1.9 < getattr(two[0], field) / getattr(four[0], field) <= 2
    assert two[0].grad_buffers < 0.2 * 2 * two[0].grad_shards
    assert sum(rank.sent["muon"] for rank in four) < 0.4 * sum(rank.muon_gather for rank in four)
