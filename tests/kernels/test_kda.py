"""The plain-torch KDA against the token-by-token recurrence."""

import random

import pytest
import torch

from megak3.kernels.backend import Ledger, reporting_to
from megak3.kernels.kda import kda, plan
from megak3.kernels.packing import Packing
from tests.kernels.kda_cases import Mailbox, beyond, draw, errors, in_pieces, with_log_gate, with_repeated_key

LENGTHS = (37, 1, 16, 50)


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("lower_bound", [-5.0, -0.5, -30.0, None])
def test_matches_the_recurrence(lower_bound, states):
    inputs = draw(LENGTHS, 3, 10, states=states)
    assert not beyond(errors(inputs, LENGTHS, lower_bound=lower_bound), 1e-12)


@pytest.mark.parametrize("log_gate", [-5.0, -3.0])
def test_strongest_decay_in_float32(log_gate):
    inputs = with_log_gate(draw([64], 2, 16, torch.float32), log_gate)
    found = errors(inputs, [64])
    assert not beyond(found, 2e-3)
    assert not beyond({name: found[name] for name in ("out", "q", "k", "v", "beta")}, 1e-5)


def test_softplus_gate_survives_any_decay():
    inputs = draw([40], 2, 8, torch.float32)
    inputs["gate"] *= 40
    assert not beyond(errors(inputs, [40], lower_bound=None), 1e-3)


def test_repeated_keys():
    assert not beyond(errors(with_repeated_key(draw([200], 1, 16)), [200]), 1e-10)


@pytest.mark.parametrize("cuts", [[64], [10, 20, 37, 100], [38, 54]])
def test_pieces_joined_by_a_relay_match_the_whole(cuts):
    assert not beyond(errors(draw(LENGTHS, 2, 8), LENGTHS, in_pieces(cuts)), 1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta": torch.zeros(5, 3)}, r"beta has shape \(5, 3\); expected \(5, 2\)"),
        ({"packing": Packing([6])}, r"q has shape \(5, 2, 4\); expected \(6, 2, 4\)"),
        ({"lower_bound": 5.0}, "must be negative"),
        ({"relay": Mailbox(4), "return_state": True}, "drop initial_state and return_state"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        kda(**draw([5], 2, 4) | {"packing": Packing([5])} | change)


@pytest.mark.parametrize("seed", range(20))
def test_plan_covers_every_token_once(seed):
    rng = random.Random(seed)
    packing = Packing(rng.choice([1, 64, rng.randint(1, 20_000)]) for _ in range(rng.randint(1, 6)))
    made = plan.make_plan(packing, rng.choice([2, 16, 96, 200]), 132, rng.choice([1.5, 2]))
    chunks, segments = made.chunks.tolist(), sorted(made.segments.tolist())
    for pieces in (chunks, [segment[2:] for segment in segments]):
        starts = [start for start, _ in pieces]
        assert [0, *(start + length for start, length in pieces)] == [*starts, packing.tokens]
        assert set(packing.bounds[:-1]) <= set(starts)
    assert all(0 < length <= plan.CHUNK for _, length in chunks)
    assert all(chunks[chunk][0] == start for _, chunk, start, _ in segments)
    assert [segments[at][2] for at in made.documents[:-1]] == list(packing.bounds[:-1])


def test_cost_follows_the_kernels_that_would_run(monkeypatch):
    class Work(Ledger):
        flops = 0

        def launch(self, tensors, **flops):
            self.flops += flops["kda"]

    def cost(kernels, dim=128, lower_bound=-5.0):
        monkeypatch.setenv("MEGAK3_KERNELS", kernels)
        inputs = {name: x.to("meta") for name, x in draw([8], 2, dim, torch.bfloat16).items()}
        with reporting_to(work := Work()):
            kda(**inputs, packing=Packing([8], "meta"), lower_bound=lower_bound)
        return work.flops / dim**2

    assert cost("auto") < cost("portable") == cost("auto", dim=64) < cost("auto", lower_bound=None)
    assert cost("auto", lower_bound=-9.0) == cost("portable", lower_bound=None)
