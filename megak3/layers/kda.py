"""Kimi Delta Attention."""

from functools import partial
from typing import cast

from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels.backend import wide
from megak3.kernels.kda import kda
from megak3.kernels.kda.step import deferred, kda_decode, replayed
from megak3.kernels.linear import linear, linears
from megak3.kernels.norm import gated_norm
from megak3.kernels.packing import Packing
from megak3.layers.base import Size, rebuildable
from megak3.layers.batch import Batch
from megak3.layers.cache import Cached, CacheSpec, LayerCache
from megak3.layers.config import KDAConfig
from megak3.layers.exchange import TensorParallel
from megak3.layers.mixer import Mixer, convolve, replaceable
from megak3.layers.scope import Scope
from megak3.parallel.collectives import all_gather, all_to_all, own_share, reduce_scatter
from megak3.parallel.context import StateChain, heads_to_tokens, own_piece
from megak3.parallel.init import constant, uniform
from megak3.parallel.phase import Phase

SHUT = -1e20  # a gate's logit


class KDA(Mixer):
    """Heads are split by tp, and the row by cp. In generation, cp splits the heads again instead."""

    kind = "kda"
    ragged = True

    def __init__(self, config: KDAConfig, scope: Scope) -> None:
        super().__init__()
        self.config, self.mesh, self.eps = config, scope.mesh, scope.norm_eps
        tp, hidden, dim, taps = scope.mesh.tp, scope.hidden_size, config.head_dim, config.conv_taps
        self.heads = scope.share("kda.num_heads", config.num_heads, tp)
        width = config.num_heads * dim

        self.qkv = scope.matrix(("q_proj", "k_proj", "v_proj"), (width, hidden), split=tp, matrix_rows=(dim,))
        convolutions = ("q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight")
        self.taps = scope.vector(convolutions, (width, 1, taps), uniform(-(taps**-0.5), taps**-0.5), split=tp)
        self.decay_down = scope.matrix("f_a_proj", (dim, hidden))
        self.decay_up = scope.matrix("f_b_proj", (width, dim), split=tp)
        # At the bound of -5, channels start with memories of between 1 and 600 tokens.
        self.dt_bias = scope.vector("dt_bias", (width,), uniform(-8.0, -1.5), split=tp)
        self.a_log = scope.vector("A_log", (config.num_heads,), constant(0.0), split=tp)
        self.beta = scope.matrix("b_proj", (config.num_heads, hidden), split=tp)
        if config.full_rank_gate:
            self.gate = scope.matrix("g_proj", (width, hidden), split=tp)
        else:
            self.gate = scope.matrix("g_a_proj", (dim, hidden))
            self.gate_up = scope.matrix("g_b_proj", (width, dim), split=tp)
        self.norm = scope.norm("o_norm", dim)
        self.out = scope.matrix("o_proj", (hidden, width), split=tp, dim=1)

    def cache_spec(self) -> CacheSpec:
        dim, dtype, (heads, rest) = (
            self.config.head_dim,
            self.out.dtype,
            divmod(self.heads, self.mesh.cp.size),
        )
        if rest:
            raise ConfigError(
                f"for generation, layout.cp × tp={self.mesh.sequence.size} must divide "
                f"model.kda.num_heads={self.config.num_heads}"
            )
        state = Cached((heads, dim, dim), wide(dtype))
        tail = Cached((self.config.conv_taps - 1, 3 * heads * dim), dtype)
        inputs = Cached((heads, 3 * dim + 1), dtype)
        return CacheSpec(per_sequence={"state": state, "tail": tail}, per_draft={"inputs": inputs})

    @replaceable
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tp = self.mesh.tp
        return reduce_scatter(self._own_heads(rebuildable(lambda x: all_gather(x, tp), x), batch), tp)

    def phases(self, batch: Batch) -> list[Phase]:
        if self.mesh.tp.size == 1 or not self.runs(KDA) or batch.mixer:
            return super().phases(batch)
        return [TensorParallel(partial(self._own_heads, batch=batch), self.mesh.tp)]

    def _own_heads(self, x: Tensor, batch: Batch) -> Tensor:
        config, cache = self.config, batch.cache_of(self)
        qkv, gate, decay, beta = linears(x, self.qkv, self.gate, self.decay_down, self.beta)
        if not config.full_rank_gate:
            gate = linear(gate, self.gate_up)
        decay = rebuildable(lambda low: linear(low, self.decay_up), decay)

        mixed = self._cached if cache else self._uncached
        o, gate = mixed(qkv, decay, beta, batch), gate.unflatten(1, (self.heads, -1))
        o = rebuildable(lambda o, gate: gated_norm(o, gate, self.norm, self.eps), o, gate)
        return linear(o.flatten(1), self.out)

    def _uncached(self, qkv: Tensor, decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        cp, row, bound = self.mesh.cp, batch.packing, self.config.gate_lower_bound
        q, k, v = convolve(qkv, self.taps, row, cp, None, splits=3)
        q, k, v, decay = (t.unflatten(1, (self.heads, -1)) for t in (q, k, v, decay))
        piece, relay = own_piece(row, cp), StateChain(row, cp) if cp.size > 1 else None
        return kda(q, k, v, decay, beta, self.a_log, self.dt_bias, piece, lower_bound=bound, relay=relay)[0]

    def _cached(self, qkv: Tensor, decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        """A sequence's state must stay on one rank, so cp trades its tokens for a share of the heads."""
        cp, row, cache, taps = self.mesh.cp, batch.packing, cast(LayerCache, batch.cache_of(self)), self.taps

        def own_heads(x: Tensor, parts: int = 1) -> Tensor:
            return all_to_all(x.unflatten(1, (parts, cp.size, -1)).movedim(2, 0).flatten(0, 1), cp).flatten(1)

        if cp.size > 1:
            qkv, decay, beta = own_heads(qkv, 3), own_heads(decay), own_heads(beta)
        own_taps = taps.unflatten(0, (3, cp.size, -1))[:, cp.index].flatten(0, 1)
        q, k, v = convolve(qkv, own_taps, row, self.mesh.single, cache, splits=3)
        if (padding := cache.padding) is not None:  # gates that are shut keep the state as it is
            decay, beta = (t.masked_fill(padding[:, None], SHUT) for t in (decay, beta))
        q, k, v, decay = (t.unflatten(1, (beta.shape[1], -1)) for t in (q, k, v, decay))
        o = self._delta_rule((q, k, v, decay, beta), row, cache)
        return heads_to_tokens(o.flatten(1), cp).unflatten(1, (self.heads, -1))

    def _delta_rule(
        self, inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor], row: Packing, cache: LayerCache
    ) -> Tensor:
        bound, cp = self.config.gate_lower_bound, self.mesh.cp
        gates = own_share(self.a_log, cp), own_share(self.dt_bias, cp)
        chunked = partial(kda, *inputs, *gates, row, lower_bound=bound, return_state=True)
        if cache.prefill:
            o, state = chunked()
            cache.start("state", cast(Tensor, state))
            return o
        replay, (states, pages) = cache.replay("inputs"), cache.in_place("state")
        if cache.count != 1 and not cache.tentative:
            o, state = chunked(initial_state=replayed(states[pages], replay, *gates, bound))
            states[pages] = cast(Tensor, state)
            return o
        steps = [t.unflatten(0, (-1, cache.count)) for t in inputs]
        o = kda_decode(steps, *gates, states, pages, bound, replay=replay, tentative=cache.tentative)
        if cache.tentative:
            cache.defer("inputs", deferred(*inputs[1:]))
        return o.flatten(0, 1)

    def size(self) -> Size:
        # The recurrence reads the state, updates it and reads it again.
        return super().size() + Size(per_token=3 * self.config.num_heads * self.config.head_dim**2)
