"""Gated multi-head latent attention, without positions."""

from functools import partial

import torch
from torch import Tensor, nn

from megak3.kernels.attention import mla_attention
from megak3.kernels.capture import eagerly
from megak3.kernels.linear import linear, linears, shared_input
from megak3.kernels.norm import rms_norm, sigmoid_gate
from megak3.kernels.packing import Packing
from megak3.kernels.paged import paged_attention
from megak3.kernels.weight import operand
from megak3.layers.base import Size, rebuildable
from megak3.layers.batch import Batch
from megak3.layers.cache import Cached, CacheSpec, LayerCache
from megak3.layers.config import MLAConfig
from megak3.layers.exchange import Exchange
from megak3.layers.mixer import Mixer, replaceable
from megak3.layers.scope import Scope
from megak3.parallel import Group, Mesh
from megak3.parallel.collectives import (
    all_gather,
    reduce_scatter,
    start_all_gather,
    start_all_to_all,
    start_reduce_scatter,
)
from megak3.parallel.context import heads_to_tokens, join_heads
from megak3.parallel.phase import Bypass, Chain, Graph, Phase

LATENT_NORM_EPS = 1e-6  # fixed in the released code, whatever rms_norm_eps says


class GatedMLA(Mixer):
    """Ranks gather the small latents and attend over the whole row, each with 1 / (cp × tp) of the heads."""

    kind = "mla"
    ragged = True

    def __init__(self, config: MLAConfig, scope: Scope) -> None:
        super().__init__()
        self.config, self.mesh = config, scope.mesh
        mesh, hidden, heads = scope.mesh, scope.hidden_size, config.num_heads
        key, shared, value, rank = config.key_dim, config.shared_key_dim, config.value_dim, config.kv_rank
        by_head, tp = self.splits(mesh)
        self.heads = scope.share("mla.num_heads", heads, by_head)

        if config.q_rank:
            self.q_down = scope.matrix("q_a_proj", (config.q_rank, hidden))
            self.q_norm = scope.norm("q_a_layernorm", config.q_rank)
        name, shape = (
            "q_b_proj" if config.q_rank else "q_proj",
            (heads * (key + shared), config.q_rank or hidden),
        )
        self.q_up = scope.matrix(name, shape, split=by_head, matrix_rows=(key + shared,))
        rows = (rank, shared) if shared else ()
        self.kv_down = scope.matrix("kv_a_proj_with_mqa", (rank + shared, hidden), matrix_rows=rows)
        self.kv_norm = scope.norm("kv_a_layernorm", rank)
        shape = (heads * (key + value), rank)
        self.kv_up = scope.matrix("kv_b_proj", shape, split=by_head, matrix_rows=(key, value))
        if config.output_gate:
            self.gate = scope.matrix("g_proj", (heads * value, hidden), split=tp)
        self.out = scope.matrix("o_proj", (hidden, heads * value), split=tp, dim=1)
        self.peak: Tensor | None = None  # per head, the largest row log-sum-exp since `take_peak`

    @staticmethod
    def splits(mesh: Mesh) -> tuple[Group, Group]:
        """The ranks that divide the heads: inside attention, and in the gate and the output."""
        return mesh.heads, mesh.tp

    def cache_spec(self) -> CacheSpec:
        width = self.config.kv_rank + self.config.shared_key_dim
        return CacheSpec(per_token={"latents": Cached((width,), self.out.dtype)})

    @replaceable
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        mesh, x = self.mesh, shared_input(x)
        o = self._own_heads(batch, *(all_gather(t, mesh.sequence) for t in self.latents(x)))
        return self.output(heads_to_tokens(o, mesh.cp), x)

    def phases(self, batch: Batch) -> list[Phase]:
        mesh = self.mesh
        if mesh.sequence.size == 1 or not self.runs(GatedMLA) or batch.mixer:
            return super().phases(batch)
        attention: list[Phase] = [
            Exchange(mesh.sequence, start_all_gather, start_reduce_scatter),
            Graph(partial(self._own_heads, batch)),
            Exchange(mesh.cp, start_all_to_all, start_all_to_all),
        ]
        return [
            Graph(lambda x: (x, *self.latents(x))),
            Bypass(Chain(attention)),
            Graph(lambda x, o: self.output(join_heads(o, mesh.cp), x)),
        ]

    def _own_heads(self, batch: Batch, q: Tensor, latent: Tensor, shared_key: Tensor) -> Tensor:
        return self._attention_core(rebuildable(self.up_queries, q), latent, shared_key, batch).flatten(1)

    def latents(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The query latent, the key-value latent and the shared key."""
        if self.config.q_rank:
            q, kv = linears(x, self.q_down, self.kv_down)
            q = rms_norm(q, self.q_norm, LATENT_NORM_EPS)
        else:
            q, kv = x, linear(x, self.kv_down)
        latent, shared_key = kv.split([self.config.kv_rank, self.config.shared_key_dim], dim=1)
        return q, rms_norm(latent, self.kv_norm, LATENT_NORM_EPS), shared_key

    def up_queries(self, latent: Tensor) -> Tensor:
        return linear(latent, self.q_up).unflatten(1, (self.heads, -1))

    def up_keys_and_values(self, latent: Tensor) -> Tensor:
        return linear(latent, self.kv_up).unflatten(1, (self.heads, -1))

    def _attention_core(self, q: Tensor, latent: Tensor, shared_key: Tensor, batch: Batch) -> Tensor:
        if cache := batch.cache_of(self):
            cache.append("latents", torch.cat([latent, shared_key], dim=1))
            if not cache.prefill:
                return self._absorbed_attention(q, batch.packing, cache)
        kv, wide_output = rebuildable(self.up_keys_and_values, latent), self.config.wide_output and not cache
        o, peak = mla_attention(q, kv, shared_key, batch.packing, wide_output=wide_output)
        if self.training and not batch.replay:
            eagerly(self._note_peak, peak)
        return o

    def _note_peak(self, peak: Tensor) -> None:
        self.peak = torch.maximum(peak if self.peak is None else self.peak, peak)  # never `peak` itself

    def _absorbed_attention(self, q: Tensor, row: Packing, cache: LayerCache) -> Tensor:
        """All heads attend to the latents themselves: the up-projection moves to the query and the output."""
        config, up = self.config, operand(self.kv_up).unflatten(0, (self.heads, -1))
        key_up, value_up = up.split([config.key_dim, config.value_dim], dim=1)
        absorbed = torch.einsum("thk,hkr->thr", q[..., : config.key_dim], key_up)
        queries = torch.cat([absorbed, q[..., config.key_dim :]], dim=2)
        mixed = paged_attention(queries, cache.pages("latents"), row, config.kv_rank, q.shape[2] ** -0.5)
        return torch.einsum("thr,hvr->thv", mixed, value_up)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        tp = self.splits(self.mesh)[1]
        if self.config.output_gate:
            gate = linear(rebuildable(lambda x: all_gather(x, tp), x), self.gate)
            o = rebuildable(sigmoid_gate, o, gate)
        return reduce_scatter(linear(o, self.out), tp)

    def take_peak(self) -> Tensor:
        """QK-clip's statistic for all heads, -inf for those of other ranks. Starts a new count."""
        peak = torch.full_like(self.kv_norm[0].expand(self.config.num_heads), -torch.inf)
        if self.peak is not None:
            peak.view(-1, self.heads)[self.splits(self.mesh)[0].index] = self.peak
        self.peak = None
        return peak

    def row_scales(self, gamma: Tensor) -> list[tuple[nn.Parameter, Tensor]]:
        """Factors for the rows of whole weights, which together scale each head's logits by its `gamma`."""
        config, gamma = self.config, gamma[:, None]
        own = gamma.sqrt().expand(-1, config.key_dim)
        # All heads use the shared key, so the query alone takes that part of the scaling.
        query = torch.cat([own, gamma.expand(-1, config.shared_key_dim)], dim=1)
        key_value = torch.cat([own, gamma.new_ones(len(gamma), config.value_dim)], dim=1)
        return [(self.q_up, query.flatten()), (self.kv_up, key_value.flatten())]

    def size(self) -> Size:
        config = self.config
        width = config.key_dim + config.shared_key_dim + config.value_dim
        return super().size() + Size(per_pair=config.num_heads * width)
