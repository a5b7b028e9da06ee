"""What RL adds to a plan: rollouts on the GPU, teachers on the host, and the phases beside training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from megak3.engine.streaming import round_tokens
from megak3.inference.engine import GPU_SHARE, gpu_piece
from megak3.inference.stages import geometry_of
from megak3.model import Model
from megak3.parallel import Mesh
from megak3.parallel.sharding import sharding_of
from megak3.planner.hardware import GIB
from megak3.planner.nccl import room_for_tensors

if TYPE_CHECKING:
    from megak3.planner.memory import Footprint
    from megak3.planner.setting import Setting

TOKEN_BYTES = 8 * 8  # of a batch, without its routes: ids, targets, and the objective's columns


@dataclass(frozen=True)
class RlLoad:
    """As much of a task as takes memory."""

    groups: int
    """Prompts in progress, over all copies of the model."""
    samples: int
    teachers: tuple[int | None, ...] = ()
    """The bytes of each stored model. None is one like the student."""
    cache_tokens: int | None = None
    host_tokens: int = 0
    draft: int = 0
    routes: bool = True

    def on_gpu(self, setting: Setting) -> dict[str, np.ndarray]:
        """While it trains. Every rank has all of its replica's micro-batches."""
        each = TOKEN_BYTES + 2 * self.routes * _choices(setting.units.model)
        kinds = {"rollouts": np.full(setting.layout.pp, float(each * setting.tokens * setting.micro_batches))}
        if self.teachers and not setting.memory.offload_teachers:
            kinds["teachers"] = sum(self.scales(setting)) * setting.by_rank(setting.state.weights)
        return kinds

    def host(self, setting: Setting) -> dict[str, np.ndarray]:
        """Beside what training offloads, on each pipeline rank."""
        memory, state = setting.memory, setting.by_rank(setting.state.optimizer)
        sizes = _unit_bytes(setting)
        shards = setting.by_rank(sizes) / setting.mesh.stage.size
        moves = memory.offload_for_generation and not (memory.offload_optimizer or memory.offload_dir)
        return {
            "teachers": sum(self.scales(setting)) * shards * memory.offload_teachers,
            "optimizer": state * moves,
            "checkpoint": state,
        }

    def scales(self, setting: Setting) -> list[float]:
        """Each teacher's size over the student's. Its bytes are taken to be spread as the student's are."""
        return [1.0 if size is None else size / _unit_bytes(setting).sum() for size in self.teachers]


@dataclass(frozen=True)
class Phases:
    """The lists have bytes for each pipeline rank."""

    generation: dict[str, list[int]]
    scoring: dict[str, list[int]]
    """Empty if no model streams."""
    host: dict[str, list[int]]
    disk: list[int]
    cache_tokens: int
    """For one copy of the model, as the next two are."""
    rollouts: int
    """Of `data.seq_len` tokens, that the cache holds at once."""
    rollouts_in_progress: int
    problem: str | None


def phases(load: RlLoad, setting: Setting, training: Footprint) -> Phases:
    recipe, memory, costs, layout = setting.units.recipe, setting.memory, setting.costs, setting.layout
    room, kinds = room_for_tensors(setting.cluster, training.nccl), training.kinds
    weights, state = kinds["weights"] + kinds.get("vision", 0), kinds["gradients"] + kinds["optimizer"]
    weights = weights + kinds.get("teachers", 0)
    shared, forward = (setting.by_rank(x, np.maximum) for x in (costs.shared, costs.forward_peak))
    sources = (setting.units.closes.sum() + 3) * setting.hidden_bytes  # the blocks, an input, an output twice

    model = recipe.build_model(Mesh(layout, setting.world_size))
    geometry = geometry_of(model, load.draft, routes=load.routes and bool(_choices(setting.units.model)))
    kept = {"weights": weights, "state": state * (not memory.offload_for_generation)}
    piece = gpu_piece(recipe.model.hidden_size) / setting.tokens
    passes = shared + forward * max(1, piece) + sources * piece
    pages = max(0, int((GPU_SHARE * (room - sum(kept.values()) - shared) // geometry.page_sizes).min()))
    least = geometry.pages_for(load.cache_tokens or recipe.data.seq_len)
    pages = least if load.cache_tokens else max(pages, least)
    generation = kept | {"cache": pages * np.array(geometry.page_sizes), "workspace": passes}
    each = geometry.token_pages(recipe.data.seq_len + geometry.window) + geometry.state_pages

    scoring = {}
    if load.teachers and memory.offload_teachers:
        buffers = 2 * max(load.scales(setting)) * setting.by_rank(setting.state.weights, np.maximum)
        rounds = max(1, round_tokens(layout) * setting.mesh.sequence.size / setting.tokens)
        waiting = min(setting.micro_batches, rounds * (layout.pp if layout.vp > 1 else 2))
        scoring = {"weights": weights, "state": state, "teacher": buffers}
        scoring["workspace"] = 2 * shared + forward + waiting * sources  # a teacher may have its own slots

    added = load.host(setting)
    prefixes = -(-load.host_tokens // geometry.page_tokens) * np.array(geometry.page_sizes)
    host = {"training": training.host - sum(added.values()), **added, "prefixes": prefixes}
    problems = [
        _problem("to generate", generation, room),
        _problem("to score with a teacher", scoring, room),
        _problem("of host memory", host, setting.cluster.network.host_gib * GIB),
    ]
    return Phases(
        generation=_rounded(generation),
        scoring=_rounded(scoring),
        host=_rounded(host),
        disk=[round(x) for x in added["checkpoint"] * bool(memory.offload_dir)],
        cache_tokens=geometry.tokens_in(pages),
        rollouts=(pages - geometry.scratch_pages - geometry.state_pages - 1) // max(1, each),
        rollouts_in_progress=-(-load.groups // setting.mesh.dp.size) * load.samples,
        problem=next(filter(None, problems), None),
    )


def _choices(model: Model) -> int:
    """The experts in one token's routes. Those are not replayed if the MoE layers differ in top_k."""
    counts = model.mesh.shared(_choices, lambda: [x.config.top_k for x in model.number_routers()])
    return sum(counts) * (len(set(counts)) == 1)


def _unit_bytes(setting: Setting) -> np.ndarray:
    """Over all ranks, with each byte counted once."""
    model = setting.units.model
    return model.mesh.shared(_unit_bytes, lambda: np.array([_bytes(unit, model) for unit in model.units]))


def _bytes(unit: nn.Module, model: Model) -> float:
    return sum(p.nbytes * model.mesh.world.size / sharding_of(p).replicas.size for p in unit.parameters())


def _problem(purpose: str, kinds: dict[str, np.ndarray], limit: float) -> str | None:
    total = sum(kinds.values(), np.zeros(1))
    if total[rank := int(total.argmax())] <= limit:
        return None
    parts = ", ".join(f"{kind} {x[rank] / GIB:,.1f}" for kind, x in kinds.items() if x[rank])
    return (
        f"pipeline rank {rank} needs {total[rank] / GIB:,.1f} GiB {purpose}, of {limit / GIB:.1f} ({parts})"
    )


def _rounded(kinds: dict[str, np.ndarray]) -> dict[str, list[int]]:
    return {kind: [round(x) for x in sizes.tolist()] for kind, sizes in kinds.items()}
