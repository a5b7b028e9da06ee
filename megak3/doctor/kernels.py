"""Each op on this rank's device, forward and backward, against its plain reference in float64."""

import hashlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megak3 import progress
from megak3.doctor.findings import Findings, reference_ops
from megak3.kernels.activation import glu
from megak3.kernels.attention import mla_attention
from megak3.kernels.attn_res import attn_res
from megak3.kernels.conv import short_conv
from megak3.kernels.fp8 import Fp8Scaling, enable_fp8
from megak3.kernels.kda import kda
from megak3.kernels.linear import linear
from megak3.kernels.loss import cross_entropy_sum
from megak3.kernels.newton_schulz import newton_schulz
from megak3.kernels.norm import gated_norm, rms_norm, sigmoid_gate
from megak3.kernels.packing import Packing
from megak3.kernels.router import route
from megak3.kernels.sparse import Index, indexer_loss, select_keys, sparse_attention
from megak3.kernels.update import adamw_step
from megak3.model import K3_TINY, K3Config
from megak3.parallel import Mesh
from megak3.parallel.expert import routed_experts

EPS = 1e-5
FLOAT32_ERROR = 1e-3
CANCELLING = 5  # a vector's gradient is a sum over all tokens, and may be this many times further off


class Input(NamedTuple):
    shape: tuple[int, ...]
    scale: float = 1.0
    wide: bool = False
    """It stays in float32, as vectors do."""


class Case(NamedTuple):
    op: Callable[..., Any]
    inputs: list[Input]
    error: float = 0.03
    """The relative RMS error allowed in bfloat16."""


def check_kernels(findings: Findings, config: K3Config, fp8: Fp8Scaling | None) -> None:
    device = findings.mesh.device
    on_gpu = device.type == "cuda"
    todo = list(cases(config if on_gpu else K3_TINY, device, fp8 if on_gpu else None).items())
    first = int(os.environ.get("LOCAL_RANK", "0")) * 5 % len(todo)  # so a node's ranks share the compiling
    found = findings.attempt(lambda: {name: _try(case, device) for name, case in todo[first:] + todo[:first]})
    for name, _ in todo:
        results = {rank: each[name] for rank, each in found.items()}
        if wrong := [rank for rank, (excess, *_) in results.items() if not excess <= 1]:
            error = results[wrong[0]][1]
            findings.tell("FAULT", f"wrong: {name} is {error:.2g} from its reference, relatively", wrong)
        elif on_gpu and (odd := findings.minority({rank: each[2] for rank, each in results.items()})):
            findings.tell("warning", f"{name} gives other bits than on other ranks", odd)
    if results := found.get(0, {}):
        nearest = max(results, key=lambda name: results[name][0])
        findings.summarise(
            f"{len(todo)} ops against float64; the closest call is {nearest}, at {results[nearest][1]:.2g}"
        )


def cases(config: K3Config, device: torch.device, fp8: Fp8Scaling | None) -> dict[str, Case]:
    """At the model's own widths, with few heads and experts."""
    row = Packing((300, 37, 431) if device.type == "cuda" else (20, 3, 41), device)
    tokens, hidden, mla, moe, activation = (
        row.tokens,
        config.hidden_size,
        config.mla,
        config.moe,
        config.activation,
    )
    heads, dim, latent = min(config.kda.num_heads, 8), config.kda.head_dim, moe.latent_size or hidden
    numbers = torch.arange(tokens, device=device)
    ids, bound = torch.stack([numbers % 3, numbers % 2 + 3], 1).int(), config.kda.gate_lower_bound

    def vector(size: int) -> Input:
        return Input((size,), wide=True)

    def matrix(*shape: int) -> Input:
        return Input(shape, shape[-1] ** -0.5)

    def routed(logits: Tensor) -> Tensor:
        chosen, weights = route(logits, torch.zeros_like(logits[0]), moe.top_k)
        return torch.zeros_like(logits).scatter(1, chosen.long(), weights)

    def experts(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return routed_experts(x, ids, weights, gate_up, down, activation, Mesh(device=device), lambda: None)[
            0
        ]

    def attention(*inputs: Tensor) -> Tensor:
        return mla_attention(inputs[0], inputs[1], inputs[2], row)[0]

    def selected(*x: Tensor) -> Tensor:
        """Both of its paths, and the indexer's loss. Whole-number scores choose alike in every dtype."""
        index, scores = Index(x[3], x[4], x[5]), (t.detach().round() for t in x[3:])
        selection = select_keys(Index(*scores), row, 0, 8)
        out, lse = sparse_attention(x[0], x[1], x[2], selection)
        loss = indexer_loss(index, x[0], x[1], x[2], lse, selection)
        return torch.cat([out.flatten().to(loss.dtype), loss[None]])

    def recurrence(*x: Tensor) -> Tensor:
        return kda(x[0], x[1], x[2], x[3], x[4], x[5], x[6], row, lower_bound=bound)[0]

    def scaled(x: Tensor, weight: Tensor) -> Tensor:
        if fp8 and weight.dtype == torch.bfloat16:
            enable_fp8(weight, fp8)
        return linear(x, weight)

    rows, per_head = Input((tokens, hidden)), Input((tokens, heads, dim))
    widths = mla.key_dim + mla.shared_key_dim, mla.key_dim + mla.value_dim
    found = {
        "linear": Case(linear, [rows, matrix(1024, hidden)]),
        "rms_norm": Case(lambda x, w: rms_norm(x, w, EPS), [rows, vector(hidden)]),
        "gated_norm": Case(lambda x, g, w: gated_norm(x, g, w, EPS), [per_head, per_head, vector(dim)]),
        "sigmoid_gate": Case(sigmoid_gate, [rows, rows]),
        "glu": Case(lambda x: glu(x, activation), [Input((tokens, 2 * moe.expert_width))]),
        "kda": Case(
            recurrence,
            [*[per_head] * 4, Input((tokens, heads)), Input((heads,), 0.5, True), vector(heads * dim)],
        ),
        "short_conv": Case(
            lambda x, w: short_conv(x, w, row)[0],
            [Input((tokens, heads * dim)), Input((heads * dim, config.kda.conv_taps), 0.5, True)],
        ),
        "attn_res": Case(
            lambda a, b, c, query, key, norm: attn_res([a, b, c], query, key, norm, EPS),
            [rows, rows, rows, Input((hidden,), hidden**-0.5, True), vector(hidden), vector(hidden)],
        ),
        "route": Case(routed, [Input((tokens, moe.num_experts), wide=True)]),
        "cross_entropy": Case(lambda x, w: cross_entropy_sum(x, w, numbers), [rows, matrix(1024, hidden)]),
        "mla_attention": Case(
            attention, [*(Input((tokens, heads, n)) for n in widths), Input((tokens, mla.shared_key_dim))]
        ),
        "experts": Case(
            experts,
            [
                *(Input((tokens, latent)), Input((tokens, 2), wide=True)),
                *(matrix(5, 2 * moe.expert_width, latent), matrix(5, latent, moe.expert_width)),
            ],
        ),
        "adamw": Case(_adamw, [vector(4096)] * 4, FLOAT32_ERROR),
        "newton_schulz": Case(lambda x: newton_schulz(x.detach()), [matrix(2, 128, 512)], 0.06),
    }
    if indexer := config.indexer:
        latents, up = Input((tokens, mla.kv_rank + mla.shared_key_dim)), matrix(heads, widths[1], mla.kv_rank)
        by_head, width = (tokens, indexer.num_heads), indexer.head_dim
        index = Input((*by_head, width), 0.3), Input(by_head, 0.3, True), Input((tokens, width))
        found["sparse_attention"] = Case(selected, [Input((tokens, heads, widths[0])), latents, up, *index])
    return found | ({"fp8 linear": Case(scaled, [rows, matrix(1024, hidden)], 0.08)} if fp8 else {})


@torch.no_grad()
def _adamw(master: Tensor, grad: Tensor, mean: Tensor, root: Tensor) -> Tensor:
    new, values, scale = master.clone(), torch.empty_like(master), master.new_ones(())
    rates: dict[str, Any] = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "step": 7}
    adamw_step(new, grad.detach(), mean.clone(), root.square(), values, scale, **rates)
    return values - master


def _try(case: Case, device: torch.device) -> tuple[float, float, str]:
    """The worst error as a fraction of what is allowed, that error, and a digest of the results."""
    progress.advance()
    on_gpu, generator = device.type == "cuda", torch.Generator(device).manual_seed(0)

    def draw(shape: tuple[int, ...], scale: float, wide: bool) -> Tensor:
        x = torch.randn(shape, generator=generator, device=device) * scale
        return x.bfloat16() if on_gpu and not wide else x

    def results(inputs: list[Tensor]) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        if not (out := case.op(*leaves)).requires_grad:
            return [out]
        generator.manual_seed(1)
        upstream = draw(out.shape, 1.0, False).to(out.dtype)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream, materialize_grads=True)]

    inputs = [draw(*each) for each in case.inputs]
    ours = results(inputs)
    with reference_ops():
        exact = results([x.double() for x in inputs])
    errors, digest = [], hashlib.sha256()
    for x, y in zip(ours, exact, strict=True):
        error = ((x.double() - y).norm() / y.norm().clamp_min(1e-30)).nan_to_num(torch.inf).item()
        allowed = (case.error if on_gpu else FLOAT32_ERROR) * (CANCELLING if x.ndim == 1 else 1)
        errors.append((error / allowed, error))
        digest.update(repr(x.double().sum().item()).encode())
    return *max(errors), digest.hexdigest()[:16]
