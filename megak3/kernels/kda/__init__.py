"""Kimi Delta Attention: a delta-rule recurrence with one decay per key channel."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megak3.kernels._cuda.limits import why_not_hopper
from megak3.kernels.backend import LEAST_SHARED, chip, choose, report_slow_path, wide
from megak3.kernels.cost import Pass, kernel_cost
from megak3.kernels.kda.plan import count_segments, make_plan
from megak3.kernels.kda.reference import is_bounded, kda_reference
from megak3.kernels.kda.relay import StateRelay
from megak3.kernels.packing import Packing

__all__ = ["StateRelay", "kda"]


class Path(NamedTuple):
    """A family of kernels. Pairs are for forward and backward."""

    effort: tuple[float, float]
    """Time on an H100, beyond that of moving the inputs and results, as a multiple of PORTABLE's."""
    scratch: tuple[float, float]
    """As multiples of q."""
    worth_splitting: float
    """A document is cut into segments, which costs a second scan, above this many processors' fair shares."""


HOPPER = Path((0.45, 0.55), (0, 3), 1.5)
PORTABLE = Path((1, 1), (3.6, 5.6), 2)
ANY_DECAY = Path((3.3, 6.3), (3.6, 5.6), 2)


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
    expected: dict[str, tuple[Tensor, tuple[int, ...]]] = {
        "q": (q, rows),
        "k": (k, rows),
        "v": (v, rows),
        "gate": (gate, rows),
        "beta": (beta, rows[:2]),
        "a_log": (a_log, (heads,)),
        "dt_bias": (dt_bias, (heads * dim,)),
    }
    if initial_state is not None:
        expected["initial_state"] = initial_state, (len(packing.lengths), heads, dim, dim)
    for name, (tensor, shape) in expected.items():
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")
    if lower_bound is not None and not lower_bound < 0:
        raise ValueError(f"lower_bound={lower_bound} must be negative, or None for the softplus gate")
    if relay is not None and (initial_state is not None or return_state):
        raise ValueError("a relay carries the states itself; drop initial_state and return_state")

    backend = choose("kda", q, triton=_unsupported(q, k, v, gate))
    if backend == "reference":
        out, state = kda_reference(
            q, k, v, gate, beta, a_log, dt_bias, initial_state, packing, lower_bound, relay
        )
        return out, state if return_state else None
    path = _path(q, beta, lower_bound)
    if backend == "meta":
        return _cost(path, [q, k, v, gate, beta, a_log, dt_bias], initial_state, packing, relay, return_state)
    from megak3.kernels.kda._fused import Call, FusedKDA, dense

    layout = (heads, chip(q.device).processors, path.worth_splitting)
    plan = partial(packing.derived, ("kda plan", *layout), lambda: make_plan(packing, *layout))
    make = partial(_launcher(path), None if lower_bound is None else float(lower_bound))
    first = None if initial_state is None else dense(initial_state.float())
    inputs = map(dense, (q, k, v, gate, beta, a_log.float(), dt_bias.float()))
    return FusedKDA.apply(Call(make, plan, relay, return_state), first, *inputs)


def _path(q: Tensor, beta: Tensor, lower_bound: float | None) -> Path:
    if not is_bounded(lower_bound):
        return ANY_DECAY
    if chip(q.device).architecture != "sm90":
        return PORTABLE
    reason = why_not_hopper(q.device)
    if q.shape[-1] != 128 or beta.dtype != torch.bfloat16:
        reason = "its fastest kernels need a head width of 128, and beta in bfloat16"
    if reason and not q.is_meta:
        report_slow_path("kda", reason)
    return PORTABLE if reason else HOPPER


def _launcher(path: Path) -> type:
    if path is HOPPER:
        from megak3.kernels.kda._sm90 import Hopper

        return Hopper
    from megak3.kernels.kda._portable import Portable

    return Portable


def _cost(
    path: Path,
    inputs: list[Tensor],
    first: Tensor | None,
    packing: Packing,
    relay: StateRelay | None,
    return_state: bool,
) -> tuple[Tensor, Tensor | None]:
    q = inputs[0]
    _, heads, dim = q.shape
    flops = 6 * q.numel() * dim * (1.5 if relay else 1)  # a relay needs a second scan
    state = q.new_empty(heads, dim, dim, dtype=wide(q.dtype))
    work, scratch = [effort * flops for effort in path.effort], [size * q.nbytes for size in path.scratch]
    passes = (
        Pass({"kda": work[0]}, scratch[0], lambda: relay and relay.forward(state, state)),
        Pass({"kda_backward": 2 * work[1]}, scratch[1], lambda: relay and relay.backward(state, state)),
    )
    segments = count_segments(packing, heads, chip(q.device).processors, path.worth_splitting)
    states = [first]
    if relay or segments > len(packing.lengths):  # each segment's first state and its transition
        states = [state.new_empty(segments, *state.shape) for _ in range(2)]
    last = [state.new_empty(len(packing.lengths), *state.shape)] if return_state else []
    out, *last = kernel_cost(
        [*inputs, first], [q.new_empty(q.shape), *last], passes, saved=[*inputs, *states]
    )
    return out, last[0] if last else None


def _unsupported(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> str | None:
    if q.shape[-1] not in (64, 128):
        return f"the kernels need a head width of 64 or 128, not {q.shape[-1]}"
    dtype = torch.bfloat16 if q.is_cuda or q.is_meta else torch.float32  # the interpreter has no bfloat16
    if any(x.dtype != dtype for x in (q, k, v, gate)):
        return f"the kernels need q, k, v and gate in {dtype}"
    if q.is_cuda and chip(q.device).shared_memory < LEAST_SHARED:
        return f"the kernels need {LEAST_SHARED // 1024} KiB of shared memory"
    return None
