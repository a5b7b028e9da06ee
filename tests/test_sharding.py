"""Flat ranges as boxes, and initial weights."""

import math
import random

import torch

from megak3.parallel.init import initialize, normal
from megak3.parallel.sharding import Part, Piece, boxes

CPU = torch.device("cpu")


def test_boxes_cover_any_flat_range_in_order():
    chance = random.Random(0)
    for _ in range(300):
        shape = tuple(chance.randint(1, 5) for _ in range(chance.randint(1, 4)))
        positions = torch.arange(math.prod(shape)).view(shape)
        low, high = sorted(chance.randint(0, positions.numel()) for _ in range(2))
        found = list(boxes(shape, low, high))
        cut = [positions[tuple(slice(c, c + n) for c, n in zip(*box, strict=True))] for box in found]
        assert [position for box in cut for position in box.flatten().tolist()] == [*range(low, high)]
        assert len(found) < 2 * len(shape)


def initial(name, seed, offset=(0, 0), size=(300, 200)):
    piece = Piece(Part(name, (300, 200), normal(2.0)), offset, torch.empty(size, dtype=torch.float64))
    initialize([piece], seed, CPU)
    return piece.data


def test_initial_weights_depend_on_seed_name_and_position_only(monkeypatch):
    whole = initial("a", 0)
    monkeypatch.setattr("megak3.parallel.init._CHUNK", 100)
    torch.testing.assert_close(initial("a", 0, (17, 5), (40, 33)), whole[17:57, 5:38], rtol=1e-14, atol=0)
    for other in (initial("b", 0), initial("a", 1), whole.roll(1, 0), whole.roll(1, 1)):
        assert abs((other * whole).mean()) < 0.08  # five standard errors


def test_initial_weights_are_normal():
    sample = initial("a", 0).flatten().sort().values / 2.0
    assert (torch.special.ndtr(sample) - torch.linspace(0, 1, len(sample))).abs().max() < 0.007
