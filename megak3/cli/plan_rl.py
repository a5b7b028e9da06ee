"""`plan` and `rehearse` for an RL recipe: what stands in for its rollouts, and the tables of its phases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megak3.cli.tables import print_table
from megak3.engine.feed import TextFeed
from megak3.engine.objective import Objective
from megak3.engine.recipe import Recipe
from megak3.engine.scorers import is_own_base, scorer_bytes
from megak3.hf import open_weights
from megak3.layers import Batch
from megak3.layers.vocabulary import Head
from megak3.planner.hardware import GIB
from megak3.planner.rl import RlLoad
from megak3.posttrain.rollouts import Rollouts, groups_per_step
from megak3.posttrain.task import Task


def without_rollouts(recipe: Recipe) -> tuple[Recipe, RlLoad | None]:
    """One that trains alike on random tokens, and what else its task needs. Other recipes stay the same."""
    if getattr(recipe.feed, "func", None) is not Rollouts:
        return recipe, None
    task: Task = recipe.feed.args[0]  # type: ignore[attr-defined]
    teachers: list[int | None] = []
    for path in dict.fromkeys(filter(None, [*task.teachers.values(), task.reference])):
        if not Path(path).exists():
            teachers.append(None)
        elif not is_own_base(weights := open_weights(path, verify=False), recipe):
            teachers.append(scorer_bytes(weights, recipe))
    load = RlLoad(
        math.ceil(groups_per_step(task, recipe) / task.finish),
        task.samples,
        tuple(teachers),
        task.cache_tokens,
        task.host_tokens,
        task.draft,
        task.replay_routes,
    )
    columns = ["old_log_prob", "advantage", "reward", "domain", "reference_log_prob"]
    objective = _OnZeros(recipe.objective, (*columns, *["teacher_log_prob"] * bool(task.teachers)))
    return replace(recipe, feed=TextFeed, objective=objective), load


@dataclass(frozen=True)
class _OnZeros:
    objective: Objective
    columns: tuple[str, ...]

    @property
    def terms(self) -> Mapping[str, float]:
        return self.objective.terms

    def counts(self, batch: Batch) -> Sequence[float]:
        return self.objective.counts(self._filled(batch))

    def sums(self, head: Head, sources: Sequence[Tensor], batch: Batch) -> Sequence[Tensor]:
        return self.objective.sums(head, sources, self._filled(batch))

    def _filled(self, batch: Batch) -> Batch:
        return replace(batch, extras=dict.fromkeys(self.columns, torch.zeros_like(batch.tokens).double()))


def show_phases(rl: dict[str, Any], load: RlLoad, seq_len: int) -> None:
    print(
        "That is the training phase, with every rollout at full length. Times leave out the other phases.\n"
    )
    tables = {
        "while it generates": "generation",
        "while a teacher scores": "scoring",
        "of host memory": "host",
    }
    for title, kinds in ((title, rl[name]) for title, name in tables.items() if rl[name]):
        print(f"GiB {title}:")
        rows = enumerate(zip(*kinds.values(), strict=True))
        cells = [[str(rank), *(f"{n / GIB:,.2f}" for n in (*row, sum(row)))] for rank, row in rows]
        print_table(("rank", *kinds, "total"), cells)
    if absent := load.teachers.count(None):
        print(f"{absent} stored model(s) of the task are not here, so each counts as large as the student.")
    if most := max(rl["disk"]):
        print(f"A rank's file in memory.offload_dir takes up to {most / GIB:,.1f} GiB.")
    print(
        f"Each copy of the model has room for {rl['cache_tokens']:,} tokens of cache, or {rl['rollouts']:,} "
        f"rollouts of {seq_len:,} tokens. It has {rl['rollouts_in_progress']:,} in progress; those that do "
        "not fit wait."
    )
