"""Inputs for the KDA tests, the token-by-token recurrence they are judged by, and a one-process relay."""

import torch
import torch.nn.functional as F

from megak3.kernels.kda import kda
from megak3.kernels.packing import Packing
from tests.compare import relative_error

PER_TOKEN = ("q", "k", "v", "gate", "beta")


def recurrence(q, k, v, gate, beta, a_log, dt_bias, packing, *, lower_bound=-5.0, initial_state=None, **_):
    _, heads, dim = q.shape
    q = q / (q.square().sum(-1, keepdim=True) + 1e-6).sqrt() / dim**0.5
    k = k / (k.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    rate, gate = a_log.exp()[:, None], gate + dt_bias.view(heads, dim)
    if lower_bound is None:
        decay = (-rate * F.softplus(gate, threshold=500)).exp()
    else:
        decay = (lower_bound * (rate * gate).sigmoid()).exp()
    tokens = list(
        zip(q[..., None], k[..., None], v[:, :, None], decay[..., None], beta.sigmoid(), strict=True)
    )
    outputs, finals = [], []
    for document, start in enumerate(packing.bounds[:-1]):
        state = q.new_zeros(heads, dim, dim) if initial_state is None else initial_state[document]
        for q_t, k_t, v_t, decay_t, beta_t in tokens[start : packing.bounds[document + 1]]:
            state = decay_t * state
            state = state + beta_t[:, None, None] * k_t * (v_t - k_t.mT @ state)
            outputs.append((q_t.mT @ state)[:, 0])
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)


def draw(lengths, heads, dim, dtype=torch.float64, device="cpu", *, states=False, seed=0):
    """Random inputs whose decays span slow to fast, so that a leak between documents shows."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, device=device)

    tokens, wide = sum(lengths), torch.promote_types(dtype, torch.float32)
    inputs = {name: normal(tokens, heads, dim).to(dtype) for name in PER_TOKEN[:4]}
    inputs["beta"] = normal(tokens, heads).to(dtype)
    inputs["a_log"] = 0.2 * normal(heads).to(wide)
    inputs["dt_bias"] = 3 * normal(heads * dim).to(wide) - 5
    if states:
        inputs["initial_state"] = normal(len(lengths), heads, dim, dim).to(wide)
    return inputs


def with_log_gate(inputs, log_gate):
    """The same inputs with every log-gate at `log_gate`, for the default lower bound."""
    logit = torch.tensor(log_gate / -5.0).logit(eps=1e-4).item()
    zeroed = {name: torch.zeros_like(inputs[name]) for name in ("gate", "a_log")}
    return inputs | zeroed | {"dt_bias": torch.full_like(inputs["dt_bias"], logit)}


def with_repeated_key(inputs):
    same = {
        "k": inputs["k"][:1].expand_as(inputs["k"]).contiguous(),
        "beta": torch.full_like(inputs["beta"], 5),
    }
    return with_log_gate(inputs, -0.02) | same


def cotangent(like):
    generator = torch.Generator(like.device).manual_seed(1)
    return torch.randn(like.shape, generator=generator, device=like.device).bfloat16().to(like.dtype)


def run(op, inputs, lengths, grad=None, **options):
    """The outputs and every gradient, by name."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    states = "initial_state" in inputs
    out, final = op(**leaves, packing=Packing(lengths, inputs["q"].device), return_state=states, **options)
    results = {"out": out, "final": final} if states else {"out": out}
    cotangents = [cotangent(x) for x in results.values()] if grad is None else [grad]
    grads = torch.autograd.grad(list(results.values()), list(leaves.values()), cotangents)
    return results | dict(zip(leaves, grads, strict=True))


def errors(inputs, lengths, op=kda, judge=recurrence, **options):
    """The relative error of each result of `op` against `judge` in float64."""
    actual = run(op, inputs, lengths, **options)
    expected = run(judge, {name: x.double() for name, x in inputs.items()}, lengths, **options)
    return {name: relative_error(actual[name], expected[name]) for name in expected}


def beyond(errors, bound):
    return {name: error for name, error in errors.items() if not error < bound}


class Mailbox:
    """One piece's relay. It answers from what its neighbours have posted so far."""

    def __init__(self, dim):
        self.entering = self.leaving_grad = torch.zeros(dim, dim)

    def forward(self, transition, state):
        entering = self.entering.to(state).expand_as(state)
        self.leaving = transition @ entering + state
        return entering

    def backward(self, transition, grad):
        leaving = self.leaving_grad.to(grad).expand_as(grad)
        self.entering_grad = transition @ leaving + grad
        return leaving


def in_pieces(cuts):
    """`kda` run piece by piece through relays. Autograd takes later pieces first, as the mailboxes need."""

    def op(packing, a_log, dt_bias, return_state, **rows):
        outputs, previous = [], None
        for start, stop in zip([0, *cuts], [*cuts, packing.tokens], strict=True):
            relay = Mailbox(rows["q"].shape[-1])
            piece = {name: x[start:stop] for name, x in rows.items()}
            if start not in packing.bounds:
                relay.entering = previous.leaving
                outputs[-1].register_hook(
                    lambda _, to=previous, sender=relay: setattr(to, "leaving_grad", sender.entering_grad)
                )
            window = packing.window(start, stop)
            outputs.append(kda(**piece, a_log=a_log, dt_bias=dt_bias, packing=window, relay=relay)[0])
            previous = relay
        return torch.cat(outputs), None

    return op
