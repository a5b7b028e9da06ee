"""KDA in plain torch, a chunk of tokens at a time: the specification, and the CPU path."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.kernels.backend import upload, wide
from megak3.kernels.kda.relay import StateRelay
from megak3.kernels.packing import Packing

CHUNK = 16
NORM_EPS = 1e-6
STRONGEST_DECAY = -5.0  # down to this log-gate, the inverse of a chunk's decay fits float32


def is_bounded(lower_bound: float | None) -> bool:
    return lower_bound is not None and lower_bound >= STRONGEST_DECAY


def kda_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    initial_state: Tensor | None,
    packing: Packing,
    lower_bound: float | None,
    relay: StateRelay | None,
) -> tuple[Tensor, Tensor]:
    """The outputs and each document's last state. See `kda` for the arguments."""
    _, heads, dim = q.shape
    out_dtype, dtype = v.dtype, wide(v.dtype)
    q, k, v, gate, beta = (x.to(dtype) for x in (q, k, v, gate, beta))
    q = q * (torch.rsqrt(q.square().sum(-1, keepdim=True) + NORM_EPS) * dim**-0.5)
    k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + NORM_EPS)
    rate, gate = a_log.to(dtype).exp()[:, None], gate + dt_bias.to(dtype).view(heads, dim)
    g = rate * F.logsigmoid(-gate) if lower_bound is None else lower_bound * (rate * gate).sigmoid()

    # Each document starts a chunk. The zero rows that pad it neither decay nor write the state.
    bounds = [0, *accumulate(-(-length // CHUNK) for length in packing.lengths)]
    slots = packing.derived("kda slots", lambda: _slots(packing, bounds))

    def chunked(x: Tensor) -> Tensor:
        padded = x.new_zeros(bounds[-1] * CHUNK, *x.shape[1:]).index_copy(0, slots, x)
        return padded.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()

    q, k, v, g, beta = map(chunked, (q, k, v, g, beta.sigmoid()[..., None]))
    g = g.cumsum(2)
    qk, kk = _decayed_products(q, k, g, is_bounded(lower_bound))

    # A chunk that meets the state S writes the values u - w S, and leaves transition @ S + written.
    eye = torch.eye(CHUNK, dtype=dtype, device=q.device)
    solved = torch.linalg.solve_triangular(beta * kk, eye, upper=False, unitriangular=True) * beta.mT
    decay, last = g.exp(), g[:, :, -1:]
    w, u, k_out = solved @ (k * decay), solved @ v, (k * (last - g).exp()).mT
    transition, written = torch.diag_embed(decay[:, :, -1]) - k_out @ w, k_out @ u

    first = q.new_zeros(len(packing.lengths), heads, dim, dim) if initial_state is None else initial_state
    first = first.to(dtype)
    if relay is not None:
        first = torch.cat([_relayed_state(transition, written, bounds, relay)[None], first[1:]])
    states, final = _scan(transition, written, first, bounds)
    out = (q * decay) @ states + qk @ (u - w @ states)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, slots).to(out_dtype), final


def _slots(packing: Packing, bounds: list[int]) -> Tensor:
    """Each token's row once documents are padded to whole chunks."""
    rows = [torch.arange(n) + CHUNK * start for n, start in zip(packing.lengths, bounds, strict=False)]
    return upload(torch.cat(rows), packing.device)


def _decayed_products(q: Tensor, k: Tensor, g: Tensor, bounded: bool) -> tuple[Tensor, Tensor]:
    """sum_d x[i, d] k[j, d] exp(g[i, d] - g[j, d]) for j <= i, for x = q and x = k."""
    if bounded:
        g = g - g[:, :, CHUNK // 2, None].detach()
        grown, shrunk = g.exp(), (k * (-g).exp()).mT
        return ((q * grown) @ shrunk).tril(), ((k * grown) @ shrunk).tril()
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=q.device).tril()[..., None]
    keys = (g[:, :, :, None] - g[:, :, None]).masked_fill(~causal, -torch.inf).exp() * k[:, :, None]
    return (keys @ q[..., None])[..., 0], (keys @ k[..., None])[..., 0]


def _scan(transition: Tensor, written: Tensor, first: Tensor, bounds: list[int]) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, and the one that leaves each document."""
    steps = list(zip(transition.unbind(), written.unbind(), strict=True))
    entering, final = [], []
    for state, start, stop in zip(first.unbind(), bounds, bounds[1:], strict=False):
        for step_transition, step_written in steps[start:stop]:
            entering.append(state)
            state = torch.baddbmm(step_written, step_transition, state)
        final.append(state)
    return torch.stack(entering), torch.stack(final)


def _relayed_state(transition: Tensor, written: Tensor, bounds: list[int], relay: StateRelay) -> Tensor:
    """Compose the last document's chunks, by scanning [identity | 0], and trade that for the first state."""
    start, dim = bounds[-2], written.shape[-1]
    first = torch.eye(dim, 2 * dim, dtype=written.dtype, device=written.device) * (start == 0)
    first = first.expand(1, written.shape[1], -1, -1)
    _, final = _scan(transition[start:], F.pad(written[start:], (dim, 0)), first, [0, bounds[-1] - start])
    return _Relay.apply(*final[0].split(dim, -1), relay)


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transition: Tensor, state: Tensor, relay: StateRelay) -> Tensor:
        entering = relay.forward(transition.contiguous(), state.contiguous()).clone()
        ctx.save_for_backward(transition, entering)
        ctx.relay = relay
        return entering

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        transition, entering = ctx.saved_tensors
        leaving = ctx.relay.backward(transition.mT.contiguous(), grad.contiguous())
        return leaving @ entering.mT, leaving, None
