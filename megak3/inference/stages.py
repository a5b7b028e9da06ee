"""One copy of the model under any layout, as generation runs it: one pass at a time, stage after stage."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from megak3.inference.cache import Pass
from megak3.inference.pool import GRAIN, Geometry, Pool
from megak3.kernels.backend import upload
from megak3.kernels.linear import linear
from megak3.layers import Batch, Cached, CacheSpec, Mixer
from megak3.layers.moe import Router
from megak3.model import Model
from megak3.parallel import Group, Mesh
from megak3.parallel.collectives import all_gather

# What the head keeps of a sequence's last token, so that a prefix needs no pass to go on.
HIDDEN, FEATURES = ("head", "hidden"), ("head", "features")
ROUTES = ("routers", "routes")


def geometry_of(model: Model, draft: int = 0, grain: int = GRAIN, *, routes: bool = False) -> Geometry:
    """It needs no weights."""
    stages: list[dict[Hashable, CacheSpec]] = []
    for rank in range(model.mesh.pp.size):
        units = [model.units[index] for index in model.stages.units_on(rank)]
        stages.append({})
        for unit in units:
            stages[-1] |= specs_in(unit) if draft or unit is not model.head else {}
        if model.head in units:
            stages[-1]["head"] = head_spec(model, draft)
        if routes:
            top_k = model.routes_shape()[1]
            if layers := len(_routers_on(model, rank)):
                stages[-1][ROUTES[0]] = CacheSpec(per_token={ROUTES[1]: Cached((layers, top_k), torch.int16)})
    return Geometry(stages, model.mesh.pp.index, draft and draft + 1, grain)


def _routers_on(model: Model, rank: int) -> list[int]:
    layers = (x for unit in model.stages.units_on(rank) for x in model.units[unit].modules())
    return sorted(x.route_index for x in layers if isinstance(x, Router) and x.route_index is not None)


def head_spec(model: Model, draft: int) -> CacheSpec:
    last = Cached((model.config.hidden_size,), model.head.weight.dtype)
    return CacheSpec({name: last for _, name in (HIDDEN, FEATURES)[: 1 + bool(draft)]})


def specs_in(module: nn.Module) -> dict[Hashable, CacheSpec]:
    return {x: spec for x in module.modules() if isinstance(x, Mixer) and (spec := x.cache_spec())}


def peers(mesh: Mesh) -> Group:
    """The ranks that must run as many passes as this one, though they may serve other requests."""
    if mesh.sequence.size % mesh.ep.size == 0:
        return mesh.single
    return mesh.ep if mesh.ep.size % mesh.sequence.size == 0 else mesh.dp


def largest(values: Sequence[int], device: torch.device, *groups: Group) -> list[int]:
    """Of each value, over all the groups. In one process this does not wait for the GPU."""
    if all(group.size == 1 for group in groups):
        return list(values)
    found = upload(torch.tensor(values), device)
    for group in groups:
        group.all_reduce(found, "max").wait()
    return found.tolist()


class ModelCopy:
    def __init__(self, model: Model, vocabulary: int) -> None:
        self.model, self.mesh, self.vocabulary = model, model.mesh, vocabulary
        self.first, self.last = self.mesh.pp.index == 0, self.mesh.pp.index == self.mesh.pp.size - 1
        self._routers = _routers_on(model, self.mesh.pp.index)

    def sources(self, batch: Batch) -> list[Tensor]:
        """On the last pipeline rank, what the head reads. Elsewhere, nothing."""
        stages, pp, outputs, sending = self.model.stages, self.mesh.pp, dict[int, Tensor](), []
        for stage in range(pp.index, len(stages), pp.size):
            if stage and pp.size > 1:
                arriving = {unit: self.rows(batch) for unit in stages.hop(stage)}
                pp.exchange(receives=[(pp.ranks[pp.index - 1], x) for x in arriving.values()]).wait()
                outputs |= arriving
            for unit in stages.units[stage]:
                outputs = {source: outputs[source] for source in stages.reads(unit)}
                if unit < stages.last_unit:
                    outputs[unit] = self.model.units[unit](list(outputs.values()), batch)
            if stage + 1 < len(stages) and pp.size > 1:
                peer = pp.ranks[(pp.index + 1) % pp.size]
                sending.append(pp.exchange([(peer, outputs[x].contiguous()) for x in stages.hop(stage + 1)]))
        for pending in sending:
            pending.wait()
        return list(outputs.values()) if self.last else []

    def keep_routes(self, now: Pass) -> None:
        """After `sources`, in a pool that has room for them."""
        if (kept := now.pool.views.get(ROUTES)) is not None:
            kept[now.places] = self.whole(torch.stack([now.routes[n] for n in self._routers], 1)).short()

    def routes(self, pool: Pool, pages: Sequence[int], start: int, stop: int) -> np.ndarray:
        """Of a text's positions in [start, stop), in all pipeline ranks' layers."""
        size, device = pool.geometry.page_tokens, self.mesh.device
        if (kept := pool.views.get(ROUTES)) is not None:
            own = upload(torch.tensor(pages[start // size :], dtype=torch.int64), device)
            found = kept[own].flatten(0, 1)[start % size :][: stop - start]
        if self.mesh.pp.size > 1:  # NCCL has no int16
            whole = torch.zeros(stop - start, *self.model.routes_shape(), dtype=torch.int32, device=device)
            if kept is not None:
                whole[:, self._routers] = found.int()
            self.mesh.pp.all_reduce(whole).wait()
            found = whole.short()
        return found.cpu().numpy()

    def rows(self, batch: Batch) -> Tensor:
        """Room for one unit's output."""
        shape = batch.packing.tokens // self.mesh.sequence.size, self.model.config.hidden_size
        return torch.empty(shape, dtype=self.model.head.weight.dtype, device=self.mesh.device)

    def embedding(self, batch: Batch) -> Tensor:
        """Of this rank's tokens, on every pipeline rank."""
        x = self.model.units[0]([], batch) if self.first else self.rows(batch).zero_()
        self.mesh.pp.all_reduce(x).wait()
        return x

    def whole(self, x: Tensor) -> Tensor:
        return all_gather(x, self.mesh.sequence)

    def logits(self, hidden: Tensor) -> Tensor:
        """For rows that all of tp has, over the ids that have text."""
        logits, tp = linear(hidden, self.model.head.weight, wide_output=True), self.mesh.tp
        return (logits if tp.size == 1 else all_gather(logits.T.contiguous(), tp).T)[:, : self.vocabulary]

    def from_last(self, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What the last pipeline rank computes, on all of them."""
        x = compute().contiguous() if self.last else torch.zeros(shape, dtype=dtype, device=self.mesh.device)
        self.mesh.pp.all_reduce(x).wait()
        return x
