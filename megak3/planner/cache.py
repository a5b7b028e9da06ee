"""How many tokens the generation engine's cache holds under a layout."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from megak3.errors import ConfigError
from megak3.inference.checks import check_generation
from megak3.inference.engine import GPU_SHARE
from megak3.inference.pool import Geometry
from megak3.inference.stages import head_spec, specs_in
from megak3.layers import CacheSpec
from megak3.planner.memory import standing
from megak3.planner.nccl import room_for_tensors
from megak3.planner.setting import Setting


@dataclass(frozen=True)
class CacheRoom:
    """For one copy of the model, with no draft, in a cache of the default size."""

    tokens: int
    """Beside the weights."""
    tokens_in_training: int
    """Beside the gradients and the optimizer's state too."""
    state_tokens: int
    """A sequence's state takes the room of so many tokens."""


def cache_room(setting: Setting) -> CacheRoom | None:
    """None if the model does not generate under this layout, or caches nothing for each token."""
    units, layout = setting.units, setting.layout
    stages: list[dict[Hashable, CacheSpec]] = [{} for _ in range(layout.pp)]
    try:
        check_generation(units.bench(layout.tp, layout.cp, layout.ep).model)
    except ConfigError:
        return None
    for stage, (start, stop) in enumerate(zip(setting.starts, setting.stops, strict=True)):
        for unit in range(start, min(stop, len(units.model.units) - 1)):
            specs = specs_in(units.example(unit, layout)).values()
            stages[stage % layout.pp] |= {(unit, n): spec for n, spec in enumerate(specs)}
    stages[-1]["head"] = head_spec(units.model, 0)
    geometry, kept = Geometry(stages, 0, 0), standing(setting)

    def tokens(taken: np.ndarray) -> int:
        free = GPU_SHARE * (room_for_tensors(setting.cluster, kept.nccl) - taken)
        return max(0, geometry.tokens_in(int((free // geometry.page_sizes).min())))

    weights = kept.kinds["weights"] + kept.kinds.get("vision", 0)
    room = CacheRoom(tokens(weights), tokens(kept.peak), geometry.state_pages * geometry.page_tokens)
    return room if geometry.grows else None
