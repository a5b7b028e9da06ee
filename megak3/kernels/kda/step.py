"""KDA a few tokens at a time, for many sequences: the recurrence as generation runs it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.kernels.backend import choose, ledger
from megak3.kernels.kda.reference import NORM_EPS

__all__ = ["deferred", "kda_decode", "kda_steps", "replayed"]


def kda_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    lower_bound: float | None,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs and the new state, without autograd. The maths is `kda`'s.

    q, k, v, gate: [sequences, tokens, heads, dim]. beta: [sequences, tokens, heads].
    With `counts` [sequences], later tokens leave the state as it is, and their outputs mean nothing.
    """
    sequences, tokens, heads, dim = q.shape
    if state.shape != (sequences, heads, dim, dim):
        raise ValueError(f"state has shape {tuple(state.shape)}; expected {(sequences, heads, dim, dim)}")
    if (backend := choose("kda_steps", q, triton=_unsupported(dim))) == "meta":
        out, after = q.new_empty(q.shape), state.new_empty(state.shape)
        ledger().launch([q, k, v, gate, beta, state, out, after])
        return out, after
    if backend == "triton":
        from megak3.kernels.kda._step_triton import steps

        return steps(q, k, v, gate, beta, a_log, dt_bias, state, lower_bound, counts)

    out = torch.empty_like(v)
    q, k, v, gate, beta = (x.to(state.dtype) for x in (q, k, v, gate, beta))
    q = q * (torch.rsqrt(q.square().sum(-1, keepdim=True) + NORM_EPS) * dim**-0.5)
    k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + NORM_EPS)
    rate, gate = a_log.exp()[:, None], gate + dt_bias.view(heads, dim)
    g = rate * F.logsigmoid(-gate) if lower_bound is None else lower_bound * (rate * gate).sigmoid()
    beta = beta.sigmoid()[..., None]
    if counts is not None:
        counted = (torch.arange(tokens, device=q.device) < counts[:, None])[..., None, None]
        g, beta = g.where(counted, 0), beta.where(counted, 0)
    for t in range(tokens):
        key, state = k[:, t, :, :, None], state * g[:, t, :, :, None].exp()
        error = v[:, t] - (key * state).sum(2)
        state.addcmul_(key, (beta[:, t] * error)[:, :, None])
        out[:, t] = (q[:, t, :, :, None] * state).sum(2)
    return out, state


def kda_decode(
    inputs: Sequence[Tensor],
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    pages: Tensor,
    lower_bound: float | None,
    *,
    replay: tuple[Tensor, Tensor] | None = None,
    tentative: bool = False,
) -> Tensor:
    """`kda_steps` on its five `inputs`, which updates `states[pages]` in place, reading each state once.

    The tokens of `replay` come first: see `replayed`. `tentative` inputs are left out of the stored state.
    """
    q, k, v, gate, beta = inputs
    if states.shape[1:] != (*q.shape[2:], q.shape[3]) or pages.shape != q.shape[:1]:
        raise ValueError(
            f"q is {tuple(q.shape)}, states {tuple(states.shape)} and pages {tuple(pages.shape)}"
        )
    if choose("kda_decode", q, triton=_unsupported(q.shape[3])) == "triton":
        from megak3.kernels.kda._step_triton import decode

        return decode(q, k, v, gate, beta, a_log, dt_bias, states, pages, lower_bound, replay, tentative)
    before = replayed(states[pages], replay, a_log, dt_bias, lower_bound)
    out, after = kda_steps(q, k, v, gate, beta, a_log, dt_bias, before, lower_bound)
    states[pages] = before if tentative else after
    return out


def deferred(k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
    """[..., heads, 3 dim + 1]: all that these tokens need to update a state later."""
    return torch.cat([k, v, gate, beta[..., None]], dim=-1)


def replayed(
    state: Tensor,
    replay: tuple[Tensor, Tensor] | None,
    a_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
) -> Tensor:
    """`replay` has `deferred` rows [sequences, window, ...], and how many of them count in each sequence."""
    if replay is None:
        return state
    rows, counts = replay
    counted = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
    k, v, gate, beta = rows.where(counted[..., None, None], 0).split(state.shape[-1], dim=-1)
    return kda_steps(k, k, v, gate, beta[..., 0], a_log, dt_bias, state, lower_bound, counts.contiguous())[1]


def _unsupported(dim: int) -> str | None:
    return None if dim in (16, 32, 64, 128) else "the kernel needs a head width of 16, 32, 64 or 128"
