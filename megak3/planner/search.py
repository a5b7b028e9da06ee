"""Finds the fastest layouts and memory policies that fit."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter

from megak3.engine.layouts import arrangements
from megak3.engine.store import MemoryConfig
from megak3.parallel import Layout
from megak3.planner.predict import Planner, Prediction

VIRTUAL_STAGES = (1, 2, 4)
FEWEST_TOKENS = 2048  # in a rank's share of a micro-batch. With fewer, matmuls leave the GPU half idle.
NEAR_MISSES = 3
LEANEST = MemoryConfig(recompute=("all",), offload=("all",), offload_grads=True, offload_optimizer=True)

Choice = tuple[Layout, MemoryConfig]


@dataclass(frozen=True)
class Found:
    predictions: list[Prediction]
    """Fastest first, and each with other axes. If too few fit, the nearest misses follow."""
    arrangements: int


def search(planner: Planner, top: int, *, allow_fp8: bool = False) -> Found:
    """Arrangements are tried in the order of their speed with unlimited memory, until none can catch up.

    Each gets its best choice by a rough time, and only the leaders are then simulated.
    """
    policies, legal = list(_policies(planner.recipe.memory, allow_fp8)), list(_arrangements(planner))
    best: list[tuple[float, Choice]] = []
    hopeful: list[tuple[float, list[Layout]]] = []
    misses: list[tuple[float, Choice]] = []
    for layout in legal:
        variants = [replace(layout, vp=vp) for vp in (VIRTUAL_STAGES if layout.pp > 1 else (1,))]
        variants = [each for each in variants if each.pp * each.vp <= len(planner.units.closes)]
        least = planner.standing(sharded := replace(layout, zero=2), LEANEST).peak.max()
        if least > planner.cluster.usable_bytes:
            misses.append((least, (sharded, LEANEST)))
        else:
            hopeful.append((min(planner.rough_seconds(each, policies[0]) for each in variants), variants))

    for bound, variants in sorted(hopeful, key=itemgetter(0)):
        if len(best) >= top and bound > best[top - 1][0]:
            break
        choices = [choice for each in variants for choice in _choices(planner, each, policies)]
        if timed := [(planner.rough_seconds(*choice), choice) for choice in choices]:
            insort(best, min(timed, key=itemgetter(0)), key=itemgetter(0))
        else:
            leanest = replace(variants[0], zero=2), LEANEST
            misses.append((planner.footprint(*leanest).peak.max(), leanest))

    chosen = [_refined(planner, *choice) for _, choice in best[:top]]
    if len(chosen) < top:
        nearest = sorted(misses, key=itemgetter(0))[: min(NEAR_MISSES, top - len(chosen))]
        chosen += [planner.predict(*choice) for _, choice in nearest]
    return Found(sorted(chosen, key=Prediction.merit), len(legal))


def _arrangements(planner: Planner) -> Iterator[Layout]:
    data, base = planner.recipe.data, Layout(dispatch=planner.recipe.layout.dispatch)
    for layout in arrangements(base, planner.world_size):
        pieces = layout.cp * layout.tp
        worthwhile = pieces == 1 or data.micro_batch * data.seq_len >= FEWEST_TOKENS * pieces
        if worthwhile and layout.tp <= planner.cluster.network.node_gpus and not planner.refusal(layout):
            yield layout


def _policies(own: MemoryConfig, allow_fp8: bool) -> Iterator[MemoryConfig]:
    every, mixers, experts = ("all",), ("kda", "mla"), ("moe",)
    lists = [((), ()), (mixers, ()), (experts, ()), (every, ()), ((), every), (mixers, every), (every, every)]
    for fp8, (recompute, offload) in product(dict.fromkeys([(), every if allow_fp8 else own.fp8]), lists):
        yield MemoryConfig(recompute=recompute, fp8=fp8, offload=offload, vision_patches=own.vision_patches)


def _choices(planner: Planner, layout: Layout, policies: list[MemoryConfig]) -> Iterator[Choice]:
    """All that fit. Gradients and optimizer state go to the host only if nothing fits without that."""
    found = False
    for shard, grads, optimizer in [(False,) * 3, (True, False, False), (False, False, True), (True,) * 3]:
        if found and optimizer:
            return
        sharded = replace(layout, zero=2 if shard else 1)
        for policy in policies:
            memory = replace(policy, offload_grads=grads, offload_optimizer=optimizer)
            if policy is policies[0] and planner.misfit(planner.standing(sharded, memory)):
                break
            if found and policy.recompute == policy.offload == ("all",):
                continue  # a last resort
            if not planner.misfit(planner.footprint(sharded, memory)):
                found = True
                yield sharded, memory
                if policy is policies[0]:  # nothing is faster than keeping everything
                    break


def _refined(planner: Planner, layout: Layout, memory: MemoryConfig) -> Prediction:
    """Spend what memory is left, if that gains 1%: on keeping cheap results, and on deferring weights."""
    schedules = [layout, replace(layout, schedule="deferred")] if layout.pp > 1 else [layout]
    choices = product(schedules, [memory, replace(memory, rebuild=False)])
    fitting = [choice for choice in choices if not planner.misfit(planner.footprint(*choice))]
    fastest = min(planner.simulated_seconds(*choice) for choice in fitting)
    return planner.predict(*next(c for c in fitting if planner.simulated_seconds(*c) <= fastest * 1.01))
