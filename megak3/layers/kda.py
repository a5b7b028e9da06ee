"""Kimi Delta Attention."""

from torch import Tensor

from megak3.kernels.conv import short_conv
from megak3.kernels.kda import kda
from megak3.kernels.linear import linear, linears
from megak3.kernels.norm import gated_norm
from megak3.layers.base import Layer, Size, rebuildable
from megak3.layers.batch import Batch
from megak3.layers.config import KDAConfig
from megak3.layers.scope import Scope
from megak3.parallel.collectives import all_gather, reduce_scatter
from megak3.parallel.context import StateChain, convolution_halo, own_piece
from megak3.parallel.init import constant, uniform


class KDA(Layer):
    """Heads are split by tp, and the row by cp."""

    kind = "kda"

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

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.mixer:
            return batch.mixer(self, x)
        config, tp, cp = self.config, self.mesh.tp, self.mesh.cp
        piece = own_piece(batch.packing, cp)
        x = rebuildable(lambda x: all_gather(x, tp), x)
        qkv, gate, decay, beta = linears(x, self.qkv, self.gate, self.decay_down, self.beta)
        if not config.full_rank_gate:
            gate = linear(gate, self.gate_up)
        decay = rebuildable(lambda low: linear(low, self.decay_up), decay)

        halo = convolution_halo(qkv, config.conv_taps - 1, batch.packing, cp)
        q, k, v = rebuildable(
            lambda u: short_conv(u, self.taps.flatten(1), piece, splits=3, history=halo), qkv
        )
        q, k, v, decay, gate = (t.unflatten(1, (self.heads, -1)) for t in (q, k, v, decay, gate))
        relay = StateChain(batch.packing, cp) if cp.size > 1 else None
        bound = config.gate_lower_bound
        o, _ = kda(q, k, v, decay, beta, self.a_log, self.dt_bias, piece, lower_bound=bound, relay=relay)

        o = rebuildable(lambda o, gate: gated_norm(o, gate, self.norm, self.eps), o, gate)
        return reduce_scatter(linear(o.flatten(1), self.out), tp)

    def size(self) -> Size:
        # The recurrence reads the state, updates it and reads it again.
        return super().size() + Size(per_token=3 * self.config.num_heads * self.config.head_dim**2)
