"""What each unit of a model costs under a layout, from tracing one unit of each kind."""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from megak3.engine.backprop import Backprop
from megak3.engine.policy import EXEMPT, LISTS, MemoryConfig, Policy
from megak3.engine.recipe import Recipe
from megak3.engine.worker import TrainingWorker
from megak3.errors import ConfigError
from megak3.kernels.attn_res import accumulate_grad_in_place
from megak3.kernels.backend import planning_for, wide
from megak3.kernels.weight import format_of
from megak3.layers.base import Unit
from megak3.model import Model
from megak3.parallel import Layout, Mesh
from megak3.parallel.pipeline.actions import Action
from megak3.parallel.pipeline.stages import Stages
from megak3.parallel.sharding import MOMENTS, sharding_of
from megak3.planner.hardware import Cluster, Gpu
from megak3.planner.images import ImageLoad
from megak3.planner.rl import RlLoad
from megak3.planner.standin import RandomFeed, StandInMesh
from megak3.planner.tape import Playback, play
from megak3.planner.trace import Reading, Tracer
from megak3.planner.vision import Tower

TRACED_SOURCES = 2
Traced = tuple[tuple[int, Policy], ...]
"""A run of units, each as the row of its kind and its policy."""


class Costs(NamedTuple):
    """For one micro-batch. The first five have a value for each of the PASSES; the rest are bytes."""

    compute: np.ndarray
    waiting: np.ndarray
    """Seconds that communication adds: exposed, or by slowing the computation beside it."""
    communicating: np.ndarray
    networking: np.ndarray
    launches: np.ndarray
    kept: np.ndarray
    """From forward until backward."""
    offloaded: np.ndarray
    deferred: np.ndarray
    """From backward until the weight gradients."""
    forward_peak: np.ndarray
    backward_peak: np.ndarray
    shared: np.ndarray
    """What all units share: the experts' workspaces."""


class ModelState(NamedTuple):
    """Bytes on one rank, and the seconds that ZeRO's collectives take."""

    weights: np.ndarray
    optimizer: np.ndarray
    whole_grads: np.ndarray
    shared_grads: np.ndarray
    """The part of `whole_grads` that other ranks have too."""
    grad_shards: np.ndarray
    reducing: np.ndarray
    gathering: np.ndarray


class Trace(NamedTuple):
    passes: tuple[Reading, Reading, Reading]
    workspace: float
    sent: Counter[str]


class Units:
    """Arrays have a row for each unit. Traces run on the shortest model that has every kind of unit."""

    def __init__(self, recipe: Recipe, cluster: Cluster, images: ImageLoad, rl: RlLoad | None = None) -> None:
        self.recipe, self.cluster, self.rl = recipe, cluster, rl
        self.model = skeleton(recipe)
        self.tower = Tower(self.model, images) if self.model.vision else None
        kinds = _kinds(self.model)
        for layers in range(1, recipe.model.num_layers + 1):
            with suppress(ConfigError):  # a setting may need a layer that is not among these
                self._short = replace(recipe, model=recipe.model.first_layers(layers))
                if set(kinds) <= set(short := _kinds(skeleton(self._short))):
                    break
        self._examples, self._rows = np.unique([short.index(kind) for kind in kinds], return_inverse=True)
        self.closes = np.array([unit.closes for unit in self.model.units])
        self._sources = np.array([len(self.model.stages.reads(unit)) for unit in range(len(kinds))])
        self.flops = [unit.size().training_flops([recipe.data.seq_len]) for unit in self.model.units]
        self._tracer = Tracer(cluster)
        self._traces: dict[Hashable, Trace] = {}
        self.cuts, self.mesh = functools.cache(self._cuts), functools.cache(Mesh)
        self.state, self.costs = functools.cache(self._state), functools.cache(self._costs)
        self.bench, self.pair = functools.cache(self._bench), functools.cache(self._pair)
        self.policies, self._trace = functools.cache(self._policies), functools.cache(self._traced)

    def sent(self, layout: Layout, policies: Sequence[Policy], units: Sequence[int]) -> Counter[str]:
        """The bytes that these units send for one micro-batch, by axis."""
        traces = (self._trace(self._examples[self._rows[u]], layout, policies[u]) for u in units)
        return sum((trace.sent for trace in traces), Counter())

    def example(self, unit: int, layout: Layout) -> Unit:
        """One of the same kind, as it is built under this layout."""
        return self.bench(layout.tp, layout.cp, layout.ep).model.units[self._examples[self._rows[unit]]]

    def traced(self, policies: Sequence[Policy]) -> Traced:
        return tuple(zip(self._rows.tolist(), policies, strict=True))

    def _pair(self, layout: Layout, backward: Traced, forward: Traced, timed: bool) -> Playback:
        """These units' backward passes, taking turns with those units' forward passes."""
        passes = {
            (row, policy): self._trace(self._examples[row], layout, policy).passes
            for row, policy in {*backward, *forward}
        }
        readings = [passes[unit][1] for unit in reversed(backward)], [passes[unit][0] for unit in forward]
        return play(*([each.tape if timed else each.pauses for each in own] for own in readings))

    def _policies(self, pp: int, vp: int, memory: MemoryConfig) -> list[Policy]:
        starts, stops, _ = self.cuts(pp, vp).tolist()
        found: dict[int, Policy] = {}
        for rank in range(pp):
            own = [u for stage in range(rank, pp * vp, pp) for u in range(starts[stage], stops[stage])]
            found.update(zip(own, memory.on_rank(rank, [self.model.units[u].kind for u in own]), strict=True))
        return [found[unit] for unit in range(len(found))]

    def _cuts(self, pp: int, vp: int) -> np.ndarray:
        """The stages' first units, their ends, and how many tensors each receives for a micro-batch."""
        stages = Stages(self.flops, self.closes.tolist(), pp, vp)
        return np.array(
            [(u.start, u.stop, len(stages.hop(s)) * (pp > 1)) for s, u in enumerate(stages.units)]
        ).T

    def _bench(self, tp: int, cp: int, ep: int) -> Backprop:
        """The short model on as few ranks as have these axes. Raises if the layers refuse them."""
        layout = replace(self.recipe.layout, pp=1, vp=1, tp=tp, cp=cp, ep=ep, zero=1, overlap=False)
        # A row's first queries keep fewer keys, and then the other ranks set the pace.
        mesh = self._tracer.mesh(
            layout, math.lcm(tp * cp, ep), tp * cp - 1 if self.model.size.per_kept else 0
        )
        recipe = replace(self._short, layout=layout, memory=MemoryConfig())
        bench = Backprop(recipe, recipe.build_model(mesh))
        fp8_copies(bench.model, self.cluster.gpu)
        return bench

    def _state(self, layout: Layout, world_size: int) -> ModelState:
        model, mesh = self.bench(layout.tp, layout.cp, layout.ep).model, self.mesh(layout, world_size)

        @functools.cache
        def link(name: str) -> float:
            """Seconds for each byte of a buffer that is gathered or reduced, without the latency."""
            group = getattr(mesh, name)
            times = [self.cluster.transfer_seconds(n, group.ranks, ring=True) for n in (0, 1e9)]
            return (times[1] - times[0]) / 1e9 * (1 - 1 / group.size)

        rows = np.zeros((len(self._examples), len(ModelState._fields)))
        for row, unit in zip(rows, self._examples, strict=True):
            for parameter in model.units[unit].parameters():
                sharding, size = sharding_of(parameter), parameter.nbytes
                name, master = (
                    sharding.replicas.name,
                    parameter.numel() * wide(parameter.dtype).itemsize,
                )
                replicas, grad = getattr(mesh, name).size, master * (sharding.rule in MOMENTS)
                state = grad * (1 + len(MOMENTS.get(sharding.rule, ()))) / replicas
                row += (
                    size,
                    state,
                    grad,
                    grad * (replicas > 1),
                    grad / replicas,
                    grad * link(name),
                    size * link(name),
                )
            row[0] += sum(copy.nbytes for copy in fp8_copies(model.units[unit], self.cluster.gpu))
        return ModelState(*rows[self._rows].T)

    def _costs(self, layout: Layout, policy: Policy) -> Costs:
        traces = [self._trace(unit, layout, policy) for unit in self._examples]

        def column(name: str) -> np.ndarray:
            return np.array([[getattr(reading, name) for reading in t.passes] for t in traces])[self._rows]

        mixing = column("source_bytes") * (self._sources[:, None] - TRACED_SOURCES)
        grown, peak = column("grown"), column("peak")
        return Costs(
            compute=column("compute") + mixing / self.cluster.gpu.rates["bytes"],
            waiting=column("waiting") + self.cluster.interference * column("hidden"),
            communicating=column("waiting") + column("hidden"),
            networking=column("networking"),
            launches=column("launches"),
            kept=grown[:, 0],
            offloaded=column("pinned")[:, 0],
            deferred=-grown[:, 2],
            forward_peak=peak[:, 0],
            backward_peak=peak[:, 1],
            shared=np.array([t.workspace for t in traces])[self._rows] * (1 + layout.overlap),
        )

    def _traced(self, unit: int, layout: Layout, policy: Policy) -> Trace:
        bench = self.bench(layout.tp, layout.cp, layout.ep)
        layer = bench.model.units[unit]
        has_experts = any(
            sharding_of(p).replicas is bench.model.mesh.expert_copies for p in layer.parameters()
        )
        defers = layout.schedule == "deferred" and not (layout.overlap and has_experts and layout.ep > 1)
        policy = Policy(policy.rebuild, False, False, False) if layer.kind in EXEMPT else policy
        key = unit, layout.tp, layout.cp, has_experts and layout.ep, defers, policy
        if key not in self._traces:
            self._traces[key] = _trace_unit(self._short, bench, int(unit), policy, defers)
        return self._traces[key]


def skeleton(recipe: Recipe) -> Model:
    """With one expert on each rank, the model is built at once."""
    experts = recipe.model.moe.num_experts
    return recipe.build_model(Mesh(Layout(ep=experts), experts))


def fp8_copies(module: torch.nn.Module, gpu: Gpu) -> list[torch.Tensor]:
    """Makes what a step's first micro-batch makes of the weights, and the others reuse."""
    with planning_for(gpu.architecture):
        weights = [weight for weight in module.parameters() if format_of(weight).is_scaled(weight)]
    return [format_of(w).scaled(w, transposed=each).values for w in weights for each in (False, True)]


def _kinds(model: Model) -> list[Hashable]:
    """Units that agree in these cost the same, but for the number of blocks that they read."""
    after_close = [False, *(unit.closes for unit in model.units)]
    return [
        (unit.kind, unit.size(), after_close[index], model.needs_backward(index))
        for index, unit in enumerate(model.units)
    ]


def _trace_unit(recipe: Recipe, bench: Backprop, unit: int, policy: Policy, defers: bool) -> Trace:
    model, mesh = bench.model, cast(StandInMesh, bench.model.mesh)
    tracer = cast(Tracer, mesh.meter)
    batches = [RandomFeed(recipe, model).batch.to(mesh.device)] * 2  # so that the first is not the last
    terms = bench.layer_terms
    scales = torch.empty(len(recipe.objective.terms) + len(terms), dtype=torch.float64, device="meta")
    actions = [Action("weights", 0, 0)] if defers else []
    lists: Any = {name: ("all",) * getattr(policy, name) for name in LISTS}
    memory = MemoryConfig(policy.rebuild, **lists, offload_window=0)  # the window is counted apart
    worker = TrainingWorker(
        model, recipe.objective, batches, scales, actions, bench.zero, memory, bench.link, layer_terms=terms
    )
    blocks = [accumulate_grad_in_place(worker.empty(0).requires_grad_()) for _ in range(TRACED_SOURCES)]
    for block in blocks:
        block.grad = worker.empty(0)

    reads_open_sum = unit > 0 and not model.units[unit - 1].closes
    tracer.sent.clear()
    with tracer.tracing():
        with tracer.reading() as forward:
            sources = [*blocks[1:], worker.empty(0).requires_grad_()] if reads_open_sum else blocks
            for _ in worker.forward(unit, 0, sources if unit else []):
                tracer.pause()
            if reads_open_sum:  # as the executor lets go of it
                sources[-1].data = sources[-1].new_empty(()).expand_as(sources[-1])
        with tracer.reading() as backward:
            for _ in worker.backward(unit, 0, None if model.units[unit] is model.head else worker.empty(0)):
                tracer.pause()
        with tracer.reading() as weights:
            if defers:
                worker.weights(unit, 0)
        with tracer.reading() as cleared:
            mesh.forget()

    # What all layers share was made before this forward's first pause.
    forward.grown += cleared.grown
    forward.peak += cleared.grown
    first, op = next((index, op) for index, op in enumerate(forward.tape) if op.kind == "pause")
    forward.tape[first] = op._replace(grown=op.grown + cleared.grown, peak=op.peak + cleared.grown)
    return Trace((forward, backward, weights), -cleared.grown, tracer.sent.copy())
