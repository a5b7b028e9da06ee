"""Gated MLA over the keys that an indexer chooses: DeepSeek Sparse Attention, as in Kimi K3.1 Pro."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.kernels.backend import upload
from megak3.kernels.linear import linear, shared_input
from megak3.kernels.packing import Packing
from megak3.kernels.sparse import (
    Index,
    Selection,
    indexer_loss,
    kept_mass,
    paged_sparse_attention,
    select_keys,
    sparse_attention,
)
from megak3.kernels.weight import operand
from megak3.layers.base import Layer, Size, movable, rebuildable
from megak3.layers.batch import Batch
from megak3.layers.cache import Cached, CacheSpec, LayerCache
from megak3.layers.config import IndexerConfig, MLAConfig
from megak3.layers.mixer import replaceable
from megak3.layers.mla import GatedMLA
from megak3.layers.scope import Scope
from megak3.parallel import Group, Mesh
from megak3.parallel.collectives import all_gather, all_to_all, own_share
from megak3.parallel.init import constant
from megak3.parallel.phase import Phase


class Indexer(Layer):
    def __init__(self, config: IndexerConfig, q_rank: int, scope: Scope) -> None:
        super().__init__()
        self.config, self.eps, heads, width = config, scope.norm_eps, config.num_heads, config.head_dim
        self.query = scope.matrix("wq_b", (heads * width, q_rank), matrix_rows=(width,))
        self.key = scope.matrix("wk", (width, scope.hidden_size))
        self.key_norm = scope.norm("k_norm", width)
        self.key_bias = scope.vector("k_norm.bias", (width,), constant(0.0))
        self.head_weights = scope.matrix("weights_proj", (heads, scope.hidden_size))

    def forward(self, x: Tensor, query_latent: Tensor) -> Index:
        """Of this rank's tokens. No gradient goes back through its inputs."""
        x, queries = x.detach(), linear(query_latent.detach(), self.query)
        keys = linear(x, self.key, wide_output=True)
        keys = F.layer_norm(keys, keys.shape[1:], self.key_norm, self.key_bias, self.eps).to(x.dtype)
        weights = linear(x, self.head_weights, wide_output=True) * queries.shape[1] ** -0.5
        return Index(queries.unflatten(1, (self.config.num_heads, -1)), weights, keys)


class SparseMLA(GatedMLA):
    """A rank attends for its own tokens, with all heads, since those share each key that it gathers.

    So tp does not split the weights, and no head's queries or outputs go to other ranks.
    """

    ragged = True

    def __init__(self, config: MLAConfig, indexer: IndexerConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        assert config.q_rank
        self.indexer = Indexer(indexer, config.q_rank, scope / "indexer")
        self.loss_weight = 1.0
        self.warming_up = False  # in training steps, attention stays dense and passes no gradient

    @staticmethod
    def splits(mesh: Mesh) -> tuple[Group, Group]:
        return mesh.single, mesh.single

    def cache_spec(self) -> CacheSpec:
        spec, keys = super().cache_spec(), Cached((self.indexer.config.head_dim,), self.out.dtype)
        return replace(spec, per_token={**spec.per_token, "index_keys": keys})

    def phases(self, batch: Batch) -> list[Phase]:
        return Layer.phases(self, batch)

    @replaceable
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        group, row, cache, x = self.mesh.sequence, batch.packing, batch.cache_of(self), shared_input(x)
        learns = batch.terms is not None and self._learns()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.warming_up):
            query_latent, *own_latents = self.latents(x)
            q, latents = (
                rebuildable(self.up_queries, query_latent),
                all_gather(torch.cat(own_latents, 1), group),
            )
            up = operand(self.kv_up).unflatten(0, (self.heads, -1))
        with torch.set_grad_enabled(torch.is_grad_enabled() and learns):
            index = self.indexer(x, query_latent)
            index = index._replace(keys=all_gather(index.keys, group))
        if cache:
            cache.append("latents", latents)
            cache.append("index_keys", index.keys)
            if not cache.prefill:
                return self.output(self._continued(q, up, index, row, cache).flatten(1), x)

        selection = _select_evenly(index, row, self.indexer.config.top_k, group)
        movable(cast(Tensor, selection.ids))
        attended = selection._replace(ids=None) if self.warming_up and batch.terms else selection
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.warming_up):
            o, lse = sparse_attention(
                q, latents, up, attended, wide_output=self.config.wide_output and not cache
            )
            y = self.output(o.flatten(1), x)
        if self.training and not batch.replay:
            self._note_peak(lse.where(own_share(row.real, group)[:, None], -torch.inf).amax(0))
        if batch.terms and not batch.replay:
            batch.add_term("attention_kept", kept_mass(q, latents, up, selection), y)
        if learns:
            y = batch.add_term("indexer_loss", indexer_loss(index, q, latents, up, lse, attended), y)
        return y

    def _continued(self, q: Tensor, up: Tensor, index: Index, row: Packing, cache: LayerCache) -> Tensor:
        sequences = row.derived(
            "sequences", lambda: upload(torch.repeat_interleave(torch.tensor(row.lengths)), row.device)
        )
        places = own_share(sequences, self.mesh.sequence), own_share(cache.positions, self.mesh.sequence)
        pools = cache.pages("latents"), cache.pages("index_keys")
        return paged_sparse_attention(q, up, index[:2], pools, places, self.indexer.config.top_k)

    def _learns(self) -> bool:
        return any(parameter.requires_grad for parameter in self.indexer.parameters())

    def loss_terms(self) -> Mapping[str, float]:
        return ({"indexer_loss": self.loss_weight} if self._learns() else {}) | {"attention_kept": 0.0}

    def loss_counts(self, row: Packing) -> Mapping[str, float]:
        dropping = sum(max(0, length - self.indexer.config.top_k) for length in row.real_lengths)
        return {"indexer_loss": sum(row.real_lengths), "attention_kept": dropping}

    def size(self) -> Size:
        config, dense = self.indexer.config, super().size()
        kept = ((config.top_k, dense.per_pair),)
        return replace(dense, per_pair=0, per_scored=config.num_heads * config.head_dim, per_kept=kept)


@torch.no_grad()
def _select_evenly(index: Index, row: Packing, top_k: int, group: Group) -> Selection:
    """For this rank's tokens. Later ones see more keys, so each rank selects for a slice of every rank's."""
    count = len(index.queries)
    first, size = group.index * count, -(-count // group.size)
    if group.size == 1 or max(row.lengths) <= top_k:
        return select_keys(index, row, first, top_k)

    def dealt(x: Tensor) -> tuple[Tensor, ...]:
        return all_to_all(F.pad(x.flatten(1), (0, 0, 0, size * group.size - count)), group).split(size)

    real = max(0, min(size, count - group.index * size))
    ids = index.queries.new_empty(group.size, size, top_k, dtype=torch.int32)
    for owner, (queries, weights) in enumerate(zip(dealt(index.queries), dealt(index.weights), strict=True)):
        if real:
            part = Index(queries[:real].unflatten(1, index.queries.shape[1:]), weights[:real], index.keys)
            ids[owner, :real] = cast(
                Tensor, select_keys(part, row, owner * count + group.index * size, top_k).ids
            )
    own = all_to_all(ids.flatten(0, 1), group)[:count]
    own = group.received(own, lambda: cast(Tensor, select_keys(index, row, first, top_k).ids))
    return Selection(row, first, first + count, own)
