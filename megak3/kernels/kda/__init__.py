"""Kimi Delta Attention: a delta-rule recurrence with one decay per key channel."""

import torch
from torch import Tensor

from megak3.kernels.kda.reference import kda_reference
from megak3.kernels.kda.relay import StateRelay
from megak3.kernels.packing import Packing

__all__ = ["StateRelay", "kda"]


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    packing: Packing,
    *,
    lower_bound: float | None = -5.0,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    relay: StateRelay | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The outputs, and with `return_state` each document's last state.

    q, k, v, gate: [tokens, heads, dim], before any norm or activation. beta: [tokens, heads] logits.
    a_log: [heads]. dt_bias: [heads * dim]. States: [documents, heads, key, value], at least float32.

        q, k <- q / |q| / sqrt(dim), k / |k|
        g = lower_bound * sigmoid(exp(a_log) * (gate + dt_bias))
        S <- diag(exp g) S;   S <- S + sigmoid(beta) k (v - S^T k)^T;   output = S^T q

    With `lower_bound=None`, g = -exp(a_log) * softplus(gate + dt_bias).
    """
    if q.ndim != 3:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected [tokens, heads, dim]")
    _, heads, dim = q.shape
    rows = (packing.tokens, heads, dim)
    expected = {
        "q": (q, rows),
        "k": (k, rows),
        "v": (v, rows),
        "gate": (gate, rows),
        "beta": (beta, rows[:2]),
        "a_log": (a_log, (heads,)),
        "dt_bias": (dt_bias, (heads * dim,)),
        "initial_state": (initial_state, (len(packing.lengths), heads, dim, dim)),
    }
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tensor.shape != torch.Size(shape):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")
    if lower_bound is not None and not lower_bound < 0:
        raise ValueError(f"lower_bound={lower_bound} must be negative, or None for the softplus gate")
    if relay is not None and (initial_state is not None or return_state):
        raise ValueError("a relay carries the states itself; drop initial_state and return_state")

    out, state = kda_reference(
        q, k, v, gate, beta, a_log, dt_bias, initial_state, packing, lower_bound, relay
    )
    return out, state if return_state else None
