"""The search and the fits, on a planted law."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from megak3.engine.standin import RandomFeed
from megak3.errors import ConfigError, TrainingError
from megak3.kernels._cuda.limits import why_not_gemm
from megak3.kernels.kda import HOPPER, _path
from megak3.model import K3
from megak3.parallel import Mesh
from megak3.recipes import k3_small
from megak3.scaling import ladder
from megak3.scaling.findings import choose, compare, fit
from megak3.scaling.law import fit_law
from megak3.scaling.report import doubts
from megak3.scaling.search import progress
from tests.planted import BATCH_EXPONENT, LR_EXPONENT, SPACE, TERMS, Planted, covered


def fitted(planted, schedule="cosine"):
    return fit(planted.space, schedule, planted.sweep())


def test_a_planted_law_is_recovered():
    planted = Planted(noise=1e-4)
    laws = fitted(planted)
    assert laws.rule.lr.exponent == pytest.approx(LR_EXPONENT, abs=0.002)
    assert laws.rule.batch.exponent == pytest.approx(BATCH_EXPONENT, abs=0.002)
    assert (laws.rule.lr.at(1e16), laws.rule.batch.at(1e16)) == pytest.approx(planted.best(1e16), rel=0.01)
    for name in ("E", "alpha", "beta"):
        assert laws.loss.terms[name][0] == pytest.approx(TERMS[name], rel=0.03)
    assert list(doubts(laws)) == []

    choice = choose(SPACE, laws, budget := 3e16)
    best = min(SPACE.ladder, key=lambda rung: planted.law(rung.active, budget / rung.flops))
    assert choice.trial.width == best.width not in SPACE.widths
    assert SPACE.flops(choice.trial) == pytest.approx(budget, rel=0.001)
    assert choice.loss[0] == pytest.approx(planted(choice.trial), rel=0.003)


def test_exact_losses_give_the_exact_terms():
    cells = [
        (n, n * ratio, [Planted().law(n, n * ratio)] * 2) for n in (1e6, 4e6, 2e7) for ratio in (4, 16, 64)
    ]
    terms = fit_law(cells).terms
    assert {name: terms[name][0] for name in TERMS} == pytest.approx(TERMS, rel=0.01)


def test_intervals_hold_the_truth_about_as_often_as_stated():
    """At a true rate of 90%, fewer than 24 hits in 32 have a chance of 0.3%. tools/ has the long version."""
    hits = Counter()
    for world in range(32):
        hits.update(name for name, hit in covered(Planted(world=world, misfit=0.01)).items() if hit)
    assert len(hits) == 7 and min(hits.values()) >= 24, hits
    assert hits.total() - hits["(optimum located)"] <= 0.96 * 6 * 32, hits  # nor are they needlessly wide


def test_the_luckiest_runs_do_not_bias_the_law():
    def excess(planted, trial, loss):
        return math.log(loss / replace(planted, noise=0)(trial))

    picked, used = [], []
    for planted in (Planted(noise=0.04, world=world) for world in range(30)):
        found = progress(SPACE, "cosine", losses := planted.sweep())
        picked += [excess(planted, walk.best, losses[walk.best]) for walk in found.walks]
        used += [excess(planted, x, losses[x]) for trials in found.cells.values() for x in trials]
    assert np.mean(picked) < -0.03
    assert abs(np.mean(used)) < 0.005


def test_the_order_in_which_runs_end_changes_nothing():
    planted, losses, chance = Planted(noise=0.04), {}, random.Random(0)
    while wanted := progress(SPACE, "cosine", losses).wanted:
        losses[trial] = planted(trial := chance.choice(wanted))
    assert losses == planted.sweep()
    for walk in progress(SPACE, "cosine", losses).walks:
        assert len({SPACE.tokens(trial) for trial in walk.trials}) == 1
        assert len(walk.trials) <= 7 + 3 * SPACE.moves


@pytest.mark.parametrize(
    "start", [{"lr": 1e-3, "batch": 2}, {"lr": 2.0, "batch": 64}], ids=["low", "diverging"]
)
def test_a_poor_start_is_left_behind(start):
    planted = Planted(replace(SPACE, moves=6, **start), noise=0.002)
    rule = fitted(planted).rule
    assert (rule.lr.at(1e14), rule.batch.at(1e14)) == pytest.approx(planted.best(1e14), rel=0.05)


def test_an_optimum_at_the_edge_is_named():
    laws = fitted(Planted(replace(SPACE, min_batch=256, batch=256), noise=0.002))
    assert "the smallest batch tried; lower --min-batch" in "".join(doubts(laws))
    assert "do not locate the best batch" in "".join(doubts(laws))
    assert laws.rule.batch.interval(1e15) == (0, math.inf)
    assert "the highest rate tried; raise --moves" in "".join(
        doubts(fitted(Planted(replace(SPACE, lr=1e-4, moves=0))))
    )
    space = replace(SPACE, ratios=(0.5, 1, 2))
    assert "add higher values" in choose(space, fitted(Planted(space, noise=0.002)), 1e15).edge


def test_a_diverged_run_keeps_the_rate_away():
    planted = Planted(wall=1.05, noise=0.002)
    laws = fitted(planted)
    assert laws.rule.lr.lowered and laws.rule.lr.at(1e14) < 0.9 * planted.best(1e14)[0]
    with pytest.raises(TrainingError, match="every cosine run of width 64 diverged"):
        fitted(Planted(wall=1e-9))


@pytest.mark.parametrize(("wsd", "differ"), [(1.0, False), (1.05, True)])
def test_schedules_are_told_apart_only_if_they_differ(wsd, differ):
    planted = Planted(replace(SPACE, schedules=("cosine", "wsd")), wsd=wsd)
    fits = [fit(planted.space, name, losses) for losses in [planted.sweep()] for name in ("cosine", "wsd")]
    _, low, high = compare(*fits, planted.sweep())
    assert low < wsd - 1 < high and (low > 0) == differ
    assert fits[0].rule.lr.at(1e14) / fits[1].rule.lr.at(1e14) == pytest.approx(2, rel=0.15)


def test_a_law_that_drowns_in_noise_is_doubted():
    assert "the runs hardly show" in "".join(
        doubts(fitted(Planted(replace(SPACE, ratios=(18, 22)), noise=0.2)))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"widths": (64, 96)}, "3 rungs"),
        ({"widths": (64, 96, 128), "ratios": (5, 20)}, "7 pairs"),
        ({"widths": (64, 96, 128, 192, 256, 384, 512), "ratios": (20,)}, "one value"),
        ({"ratios": (20, 20.01, 80)}, "the same run"),
        ({"ratios": (0.001, 20)}, "needs 8"),
        ({"max_flops": 1e13}, "within --max-flops"),
        ({"tune_at": 7}, "--tune-at"),
        ({"min_lr": 1.0}, "above --min-lr"),
        ({"replicas": 8, "min_batch": 12}, "multiple of the 8"),
    ],
)
def test_a_search_that_cannot_give_a_law_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        replace(SPACE, **change).check()


def test_rungs_are_k3_shaped_and_suit_the_fused_kernels():
    base = k3_small()
    rungs = [ladder.measure(base, width) for width in ladder.WIDTHS]
    assert [x.active for x in rungs] == sorted(x.active for x in rungs)
    assert rungs[0].parameters < 1e5 and rungs[-1].active > 1e10
    for width in (x for x in ladder.WIDTHS if x >= ladder.FUSED):
        model = ladder.shaped(base.model, width)
        assert 4 * sum(map(model.is_mla, range(model.num_layers))) == model.num_layers
        assert model.num_layers / model.attn_res_block <= 8
        assert (model.moe.num_experts, model.moe.top_k) == (32, 4)
        assert replace(model.mla, num_heads=96, q_rank=1536, kv_rank=512) == K3.mla
        meta = {"device": "meta", "dtype": torch.bfloat16}
        assert not why_not_gemm(torch.empty(model.moe.latent_size, model.moe.expert_width, **meta))
        q = torch.empty(64, model.kda.num_heads, model.kda.head_dim, **meta)
        assert _path(q, q[..., 0], model.kda.gate_lower_bound) is HOPPER


def test_compute_is_the_models_own_count():
    recipe = replace(k3_small(), model=ladder.shaped(k3_small().model, 256))
    batch = RandomFeed(recipe, model := recipe.build_model(Mesh())).batch
    assert ladder.measure(recipe, 256).flops * len(batch.tokens) == model.training_flops(batch)
