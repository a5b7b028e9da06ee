"""Finds the fastest layouts and memory policies that fit."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, product
from operator import itemgetter
from typing import Literal

from megak3.engine.layouts import arrangements
from megak3.engine.policy import Choice, MemoryConfig
from megak3.parallel import Layout
from megak3.planner.memory import footprint, standing
from megak3.planner.policies import ALL, cheapest
from megak3.planner.predict import Planner, Prediction
from megak3.planner.setting import Setting
from megak3.planner.timing import Schedule, least_seconds

VIRTUAL_STAGES = (1, 2, 3, 4, 6)
FEWEST_TOKENS = 2048  # in a rank's share of a micro-batch: smaller shares were never calibrated on
NEAR_MISSES = 3
WORTHWHILE = 1.01  # a choice that takes more memory must gain this much
WINDOWS = (2, 4, 8)
# ZeRO's level, and whether gradients and optimizer state go to the host.
STATES: tuple[tuple[Literal[1, 2], bool, bool], ...] = (
    (1, False, False),
    (2, False, False),
    (1, False, True),
    (2, True, True),
)
KEPT = ("vision_patches", "offload_for_generation", "offload_dir", "offload_teachers")
LEANEST = MemoryConfig(recompute=ALL, offload=ALL, offload_grads=True, offload_optimizer=True)


@dataclass(frozen=True)
class Found:
    predictions: list[Prediction]
    """Fastest first, and each with other axes. If too few fit, the nearest misses follow."""
    arrangements: int


def search(planner: Planner, top: int, *, allow_fp8: bool = False) -> Found:
    """Layouts are tried in the order of their speed with unlimited memory, until none can catch up.

    Each arrangement gets its best setting by a rough time, and only the leaders are then simulated.
    """
    own, legal = planner.recipe.memory, list(_arrangements(planner))
    kinds = tuple(
        dict.fromkeys(Choice.parse(word).kind for word in own.fp8)
    )  # its ranks suit one layout only
    kept = {name: getattr(own, name) for name in KEPT}
    bases = [MemoryConfig(fp8=fp8, **kept) for fp8 in (kinds, ALL)[: 1 + allow_fp8]]
    leanest = [planner.setting(replace(variants[0], zero=2), replace(LEANEST, **kept)) for variants in legal]
    hopeful = [
        (least_seconds(planner.setting(layout, bases[0])), place, layout)
        for place, variants in enumerate(legal)
        if standing(leanest[place]).peak.max() <= planner.cluster.usable_bytes
        for layout in variants
    ]
    best: dict[int, tuple[float, Setting]] = {}

    def bar(place: int | None = None) -> float:
        """The time to beat, to be among the leaders and an arrangement's best."""
        times = sorted(seconds for seconds, _ in best.values())
        return min([*times[top - 1 : top], best[place][0] if place in best else math.inf])

    # A layout enters the queue by its bound, and comes back into it with each way to keep its state.
    tickets = count()
    queue: list[tuple[float, int, int, Layout | Setting]] = [
        (bound, next(tickets), place, layout) for bound, place, layout in hopeful
    ]
    heapq.heapify(queue)
    while queue and queue[0][0] < bar():
        bound, _, place, entry = heapq.heappop(queue)
        if bound >= bar(place):
            continue
        if isinstance(entry, Layout):
            for plain in _states(planner, entry, bases):
                heapq.heappush(queue, (_rough(plain), next(tickets), place, plain))
        else:
            for setting in cheapest(entry):
                if (seconds := _rough(setting)) < bar(place):
                    best[place] = seconds, setting

    chosen = [_refined(planner, setting) for _, setting in sorted(best.values(), key=itemgetter(0))[:top]]
    if len(chosen) < top:
        tried = {place for _, place, _ in hopeful}
        needs = {
            place: (footprint if place in tried else standing)(setting).peak.max()
            for place, setting in enumerate(leanest)
            if place not in best
        }
        chosen += [leanest[place] for place in sorted(needs, key=needs.__getitem__)[:NEAR_MISSES]]
    predictions = [planner.predict(setting.layout, setting.memory) for setting in chosen[:top]]
    return Found(sorted(predictions, key=Prediction.merit), len(legal))


def _arrangements(planner: Planner) -> Iterator[list[Layout]]:
    """Each legal choice of pp, tp, cp and ep, with and without overlap and virtual stages."""
    data, base = planner.recipe.data, replace(planner.given, zero=1, schedule="1f1b")
    if base.dispatch == "symmetric":  # planned as collectives
        base = replace(base, dispatch="balanced")
    node = planner.cluster.network.node_gpus
    for layout in arrangements(base, planner.world_size):
        pieces = layout.cp * layout.tp
        worthwhile = pieces == 1 or data.micro_batch * data.seq_len >= FEWEST_TOKENS * pieces
        if worthwhile and layout.tp <= node and not planner.refusal(layout):
            most = len(planner.units.closes) // layout.pp if layout.pp > 1 else 1
            if layout.ep == 1:
                layout = replace(layout, balance_tolerance=0.0)
            choices = product((False, True)[: 1 + (layout.ep > 1)], VIRTUAL_STAGES)
            yield [replace(layout, vp=vp, overlap=overlap) for overlap, vp in choices if vp <= most]


def _states(planner: Planner, layout: Layout, bases: list[MemoryConfig]) -> Iterator[Setting]:
    """With each way to keep gradients and optimizer state under which some policy might fit."""
    for (zero, grads, optimizer), base in product(STATES, bases):
        memory = replace(base, offload_grads=grads, offload_optimizer=optimizer)
        plain = planner.setting(replace(layout, zero=zero), memory)
        if not standing(plain).problem(planner.cluster):
            yield plain


def _refined(planner: Planner, setting: Setting) -> Setting:
    """Spend what memory is left: on deferring weight gradients, the window, and keeping cheap results."""
    layout = setting.layout
    plain = replace(setting.memory, recompute=(), offload=(), offload_to_stages=False)

    def tuned(layout: Layout, plain: MemoryConfig = plain) -> list[Setting]:
        """The policy comes first, and the others must then fit under it."""
        found = list(cheapest(planner.setting(layout, plain)))
        if any(each.memory.recompute for each in found):
            found += cheapest(planner.setting(layout, plain), rough=False)
        options = [
            planner.setting(layout, replace(each.memory, rebuild=rebuild, offload_window=size))
            for each in found
            for rebuild, size in product((True, False), WINDOWS if each.memory.offload else WINDOWS[:1])
        ]
        options = [each for each in options if not footprint(each).problem(planner.cluster)]
        return [_first_of_the_fastest(options, Schedule.rough_seconds)] if options else []

    deferred = replace(layout, schedule="deferred")
    deferring = tuned(deferred) if layout.pp > 1 else []
    if layout.pp > 1 and not plain.offload_optimizer and all(each.memory.recompute for each in deferring):
        deferring += tuned(deferred, replace(plain, offload_optimizer=True))  # to make room for it
    return _first_of_the_fastest(tuned(layout) + deferring, Schedule.simulated_seconds)


def _first_of_the_fastest(settings: list[Setting], time: Callable[[Schedule], float]) -> Setting:
    times = [time(Schedule(setting)) for setting in settings] if len(settings) > 1 else [0.0]
    return next(each for each, s in zip(settings, times, strict=True) if s <= min(times) * WORTHWHILE)


def _rough(setting: Setting) -> float:
    return Schedule(setting, rough=True).rough_seconds()
