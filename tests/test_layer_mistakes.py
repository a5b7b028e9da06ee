"""What PyTorch lets a layer do, and the engine must get right or refuse."""

from dataclasses import replace

import pytest
import torch

from megak3 import Layout
from megak3.errors import ConfigError
from megak3.layers import Scope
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
