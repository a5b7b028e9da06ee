"""Forward passes of a frozen model that lives in host memory, and passes through the GPU unit by unit."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor, nn

from megak3.engine.vision import VisionStep
from megak3.hf import Weights
from megak3.kernels.backend import upload
from megak3.layers import Batch
from megak3.model import Model
from megak3.parallel import Layout
from megak3.parallel.phase import Steps
from megak3.parallel.pipeline.actions import ACTIONS, flat
from megak3.parallel.pipeline.executor import Executor
from megak3.parallel.pipeline.schedule import timeline
from megak3.parallel.sharding import Piece, sharding_of
from megak3.parallel.streams import HostBuffer, SideStream

ALIGNMENT = 256  # bytes, of every parameter and shard
ROUND_TOKENS = 32768  # of a rank. Computing these takes about as long as loading a unit of the released K3


def round_tokens(layout: Layout) -> int:
    """The most of a rank's tokens that share one load of each unit. Virtual stages keep pp rounds open."""
    return ROUND_TOKENS // (layout.pp if layout.vp > 1 else 1)


class _Run:
    """Parameters with the same replicas, end to end. Each replica keeps an equal shard of their bytes."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.group = sharding_of(parameters[0]).replicas
        *starts, total = accumulate((-(-p.nbytes // ALIGNMENT) * ALIGNMENT for p in parameters), initial=0)
        self.starts = dict(zip(parameters, starts, strict=True))
        self.shard_size = -(-total // (ALIGNMENT * self.group.size)) * ALIGNMENT
        self.size, self.shard = self.shard_size * self.group.size, torch.empty(0)

    def pieces(self) -> Iterator[Piece]:
        for parameter, start in self.starts.items():
            first = (self.group.index * self.shard_size - start) // parameter.itemsize
            yield from sharding_of(parameter).pieces(self.shard.view(parameter.dtype), first)

    def load(self, whole: Tensor) -> None:
        own = whole.narrow(0, self.group.index * self.shard_size, self.shard_size)
        self.group.all_gather(whole, own.copy_(self.shard, non_blocking=True)).wait()


class StreamedModel:
    """Takes `model` on the meta device. Call `read` before `forward`; all ranks make the same calls."""

    def __init__(self, model: Model) -> None:
        self.model, self.mesh = model.eval(), model.mesh
        self._runs: dict[nn.Module, list[_Run]] = {}
        for unit in model.own_units:
            groups = defaultdict(list)
            for parameter in unit.parameters():
                groups[sharding_of(parameter).replicas.ranks].append(parameter)
            self._runs[unit] = list(map(_Run, groups.values()))
        self.host_bytes = sum(run.shard_size for runs in self._runs.values() for run in runs)
        self.unit_bytes = max(ALIGNMENT, *(sum(run.size for run in runs) for runs in self._runs.values()))
        self._host: HostBuffer | None = None

    def read(self, weights: Weights) -> None:
        runs = [run for runs in self._runs.values() for run in runs]
        self._host = HostBuffer(self.host_bytes, self.mesh.device)
        for run, shard in zip(runs, self._host.data.split([x.shard_size for x in runs]), strict=True):
            run.shard = shard
        weights.read_share([piece for run in runs for piece in run.pieces()], self.mesh)
        for old in (*self.model.parameters(), *self.model.buffers()):
            new = (
                nn.Parameter(self._absent(old), False) if isinstance(old, nn.Parameter) else self._absent(old)
            )
            vars(new).update(vars(old))
            torch.utils.swap_tensors(old, new)

    def forward(
        self,
        batches: Sequence[Batch],
        at_head: Callable[[list[Tensor], Batch], Tensor],
        buffers: Sequence[Tensor],
        vision_patches: int,
    ) -> list[Tensor]:
        """Like `forward_pass`. `buffers` are two, on the device, of at least `unit_bytes`.

        Micro-batches go down the pipeline in rounds, and a unit is loaded once for each round.
        """
        model, mesh, rounds = self.model, self.mesh, self._rounds(batches)
        actions = timeline(mesh.pp.size, model.stages.costs, len(rounds), "forward-only").actions(
            mesh.pp.index
        )
        units = [
            model.units[u] for x in flat(actions) if x.kind == "forward" for u in model.stages.units[x.stage]
        ]
        turns = self._in_turn([*filter(None, [model.vision]), *units], buffers)
        with model.inference():
            if model.vision:
                next(turns)
                batches = _with_visual_tokens(model, batches, vision_patches)
            else:
                batches = [batch.to(mesh.device) for batch in batches]
            worker = _Worker(model, [batches[each] for each in rounds], turns, at_head)
            Executor(model.stages, mesh.pp, worker).run(actions)
            next(turns, None)
        return worker.results

    def close(self) -> None:
        if self._host:
            self._host.close()
        self._host, self._runs = None, {}

    def _rounds(self, batches: Sequence[Batch]) -> list[slice]:
        """The same on all replicas, since they gather each unit together."""
        mesh = self.mesh
        tokens = upload(torch.tensor([x.packing.tokens // mesh.sequence.size for x in batches]), mesh.device)
        mesh.dp.counted_as("world").all_reduce(tokens, "max").wait()
        rounds, start, total = [], 0, 0
        for index, count in enumerate(tokens.tolist()):
            if total and total + count > round_tokens(mesh.layout):
                rounds.append(slice(start, index))
                start, total = index, 0
            total += count
        return [*rounds, slice(start, len(batches))]

    def _in_turn(self, units: Sequence[nn.Module], buffers: Sequence[Tensor]) -> Iterator[None]:
        """Pauses when the next of `units` has its weights. The one after it loads meanwhile."""
        side = self.mesh.shared(StreamedModel, partial(SideStream, self.mesh.device))

        def load(turn: int) -> dict[nn.Parameter, Tensor]:
            views, at = dict[nn.Parameter, Tensor](), 0
            for run in self._runs[units[turn]]:
                run.load(whole := buffers[turn % 2].narrow(0, at, run.size))
                views |= {p: whole.narrow(0, start, p.nbytes) for p, start in run.starts.items()}
                at += run.size
            return views

        loading = side.run(partial(load, 0))
        for turn, unit in enumerate(units):
            views = loading()
            if turn + 1 < len(units):  # behind the last unit's work, whose buffer it takes
                loading = side.run(partial(load, turn + 1))
            for parameter, view in views.items():
                parameter.data = view.view(parameter.dtype).view(parameter.shape)
            for buffer in unit.buffers():
                buffer.data = buffer.new_zeros(buffer.shape)
            yield
            for tensor in (*views, *unit.buffers()):
                tensor.data = self._absent(tensor)

    def _absent(self, like: Tensor) -> Tensor:
        """It takes no memory, and is NaN so that reading it out of turn cannot pass unseen."""
        fill = partial(torch.full, (), torch.nan if like.is_floating_point() else 0)
        scalar = self.mesh.shared(
            ("absent", like.dtype), partial(fill, dtype=like.dtype, device=self.mesh.device)
        )
        return scalar.expand(like.shape).detach()


class _Worker:
    """The executor takes each round for one long micro-batch."""

    def __init__(
        self,
        model: Model,
        rounds: list[Sequence[Batch]],
        turns: Iterator[None],
        at_head: Callable[[list[Tensor], Batch], Tensor],
    ) -> None:
        self.model, self.rounds, self.turns, self.at_head = model, rounds, turns, at_head
        self.tokens = [[x.packing.tokens // model.mesh.sequence.size for x in each] for each in rounds]
        self.results: list[Tensor] = []

    def empty(self, micro_batch: int) -> Tensor:
        shape = sum(self.tokens[micro_batch]), self.model.config.hidden_size
        return torch.empty(shape, dtype=self.model.head.weight.dtype, device=self.model.mesh.device)

    def forward(self, unit: int, micro_batch: int, sources: list[Tensor]) -> Steps[Tensor]:
        yield from ()
        next(self.turns)
        layer, parts = self.model.units[unit], [x.split(self.tokens[micro_batch]) for x in sources]
        compute = self.at_head if layer is self.model.head else layer
        with self.model.mesh.meter.span("forward", layer.kind, unit=unit, micro_batch=micro_batch):
            found = [
                compute(own, batch) for batch, *own in zip(self.rounds[micro_batch], *parts, strict=True)
            ]
        if layer is not self.model.head:
            return torch.cat(found)
        self.results += found
        return sources[-1].new_empty(0)


def _with_visual_tokens(model: Model, batches: Sequence[Batch], limit: int) -> list[Batch]:
    """On the device. The tower is loaded only once, so all its work comes first."""
    text = timeline(model.mesh.pp.size, model.stages.costs, len(batches), "forward-only")
    vision = VisionStep(model, batches, text, limit)
    found = list(vision.batches)
    for kind, stage, batch in flat(vision.actions):
        if ACTIONS[kind].handler.startswith("vision."):
            cast(Callable[[int, int], None], getattr(vision, kind))(stage, batch)
        if kind == "place_tokens" and (visual := vision.batches[batch].visual):  # the next one empties these
            found[batch] = replace(found[batch], visual=visual._replace(features=visual.features.detach()))
    vision.finish()
    return found
