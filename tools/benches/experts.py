"""The routed experts of one rank, from sorting the rows to combining them.

Ours adds the weights' gradients to float32 buffers. The peer computes them in bfloat16, and drops them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megak3.kernels.activation import Activation, glu_reference
from megak3.kernels.fp8 import Fp8Scaling, enable_fp8
from megak3.kernels.weight import set_grad_sink
from megak3.parallel.expert.compute import Experts
from megak3.parallel.expert.local import LocalExperts

from .harness import Case, Op, randn

# tokens, experts, experts per token, latent width, inner width
SHAPES = {"K3": (8192, 28, 16, 3584, 3072), "k3-3b": (16384, 96, 8, 1024, 768)}


def cases() -> Iterator[Case]:
    for name, shape in SHAPES.items():
        yield _case(f"Routed experts, {name}", *shape, fp8=None)
        yield _case(f"Routed experts, {name}, FP8", *shape, fp8="tensor")
        yield _case(f"Routed experts, {name}, FP8 blocks", *shape, fp8="block")


def _case(
    name: str, tokens: int, experts: int, slots: int, latent: int, width: int, *, fp8: Fp8Scaling | None
) -> Case:
    weights, ids = torch.rand(tokens, experts, device="cuda").topk(slots)
    stacks = randn(experts, 2 * width, latent, scale=0.02), randn(experts, latent, width, scale=0.02)
    for stack in stacks:
        buffer = torch.zeros_like(stack, dtype=torch.float32)
        set_grad_sink(stack, lambda add_into, now, buffer=buffer: add_into(buffer))
        if fp8:
            enable_fp8(stack, fp8)

    def ours(x: Tensor, weights: Tensor) -> Tensor:
        return LocalExperts.apply(x, ids, weights, Experts(stacks[0], stacks[1], Activation()), *stacks)

    def grouped_mm() -> Op:
        glu = torch.compile(glu_reference, dynamic=False)
        order = ids.flatten().argsort()
        position, ends = order.argsort(), ids.flatten().bincount(minlength=experts).cumsum(0).int()

        def op(x: Tensor, weights: Tensor) -> Tensor:
            x, gate_up, down = _Together.apply(x, *stacks)
            hidden = torch._grouped_mm(x[order // slots], gate_up.mT, ends)
            rows = torch._grouped_mm(glu(hidden, Activation(), weights.take(order)), down.mT, ends)
            return rows[position].view(tokens, slots, latent).sum(1)

        return op

    inputs, peers = (randn(tokens, latent), weights.requires_grad_()), {"torch._grouped_mm": grouped_mm}
    return Case(name, inputs, ours, peers, tolerance=0.1 if fp8 else 2e-2)


class _Together(torch.autograd.Function):
    """Asking for the first tensor's gradient makes autograd compute the others' too."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads
