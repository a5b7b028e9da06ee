"""Low-rank adapters (LoRA) for a layer's matrices, under PEFT's names, and routed experts that take them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from megak3.kernels import mxfp4
from megak3.kernels.activation import Activation
from megak3.kernels.experts import experts_forward, frozen_backward
from megak3.kernels.few_experts import MOST_RANK
from megak3.kernels.lora import LowRank
from megak3.kernels.lora_experts import Stack, factor_grads, merged_lazily
from megak3.kernels.rows import AddStackGrad
from megak3.kernels.weight import set_format, weight_grad
from megak3.layers.base import Layer, Size
from megak3.layers.moe import RoutedExperts
from megak3.parallel import Mesh
from megak3.parallel.expert.compute import Experts, Stacks
from megak3.parallel.init import constant, uniform
from megak3.parallel.phase import Tensors
from megak3.parallel.sharding import Part, Rule, Sharding, sharded_parameter, sharding_of


def factor_name(name: str, factor: str) -> str:
    """`factor` is "A" or "B"."""
    return f"{name.removesuffix('.weight')}.lora_{factor}.weight"


def shared_name(name: str) -> str:
    """An expert's tensor, without the expert's number."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)


def _factor(part: Part, factor: str, rank: int) -> Part:
    """They start as PEFT's do."""
    (rows, columns), name = part.shape, factor_name(part.name, factor)
    if factor == "A":
        return Part(name, (rank, columns), uniform(-(columns**-0.5), columns**-0.5))
    return Part(name, (rows, rank), constant(0.0))


class Adapter(Layer):
    """The factors of one weight. Each is split where the weight is, and the other is whole on every rank."""

    def __init__(self, weight: nn.Parameter, rank: int, alpha: float, rule: Rule, mesh: Mesh) -> None:
        super().__init__()
        record = sharding_of(weight)

        def factor(which: str, dim: int) -> nn.Parameter:
            parts = tuple(_factor(part, which, rank) for part in record.parts)
            whole = Sharding(parts, rule, mesh.stage, mesh.single)
            split = replace(record, parts=parts, rule=rule)
            return sharded_parameter(split if record.dim == dim else whole, weight.dtype)

        self.a, self.b = factor("A", 1), factor("B", 0)
        self.format = LowRank(self.a, self.b, alpha / rank)
        set_format(weight, self.format)

    def enable(self, enabled: bool) -> None:
        self.format.enabled = enabled

    def size(self) -> Size:
        return Size()  # so that adapters move no pipeline stage's bounds


class AdaptedExperts(RoutedExperts):
    """Stands in for stock experts. It has no `gate_up` or `down`, so nothing can read those unadapted."""

    def __init__(
        self, stock: RoutedExperts, rank: int, alpha: float, rule: Rule, *, share: bool, packed: bool
    ) -> None:
        Layer.__init__(self)
        self.config, self.activation, self.mesh = stock.config, stock.activation, stock.mesh
        self.scale, self.enabled, self._size = alpha / max(rank, 1), True, stock.size()
        self.first, self.second = nn.Module(), nn.Module()
        for holder, weight, latent_side in (self.first, stock.gate_up, "A"), (self.second, stock.down, "B"):
            tensors = _packed(weight) if packed else {"values": weight}
            for which in "AB" if rank else "":
                shared = share and which == latent_side
                tensors[which.lower()] = self._factor(weight, which, rank, rule, shared=shared)
            for name, tensor in tensors.items():
                holder.register_parameter(name, tensor)

    def _factor(self, weight: Tensor, which: str, rank: int, rule: Rule, *, shared: bool) -> nn.Parameter:
        record = sharding_of(weight)
        parts = tuple(_factor(part, which, rank) for part in record.parts)
        if not shared:
            shape = len(weight), len(parts) // len(weight) * parts[0].shape[0], parts[0].shape[1]
            return sharded_parameter(replace(record, parts=parts, rule=rule), weight.dtype, shape)
        parts = tuple(replace(x, name=shared_name(x.name)) for x in parts[: len(parts) // len(weight)])
        return sharded_parameter(Sharding(parts, rule, self.mesh.stage, self.mesh.single), weight.dtype)

    def computation(self) -> Experts:
        wanted = Stack._fields if self.enabled else Stack._fields[:2]
        held = {
            (index, name): tensor
            for index, holder in enumerate((self.first, self.second))
            for name, tensor in holder.named_parameters()
            if name in wanted
        }
        return _Computation(held, self.scale, self.activation)

    def rounded(self, x: Tensor) -> Tensor:
        return x

    def enable(self, enabled: bool) -> None:
        self.enabled = enabled

    def size(self) -> Size:
        return self._size


def _packed(weight: Tensor) -> dict[str, nn.Parameter]:
    """In the released form. With no source, they are random values of the usual size."""
    record = sharding_of(weight)
    deviation = float(record.parts[0].init(torch.tensor(0.8413, device="cpu")))
    power = 127 + round(math.log2(deviation / 3)) if deviation > 0 else 0  # E2M1's values have an RMS of 3

    def tensor(suffix: str, per_byte: int, init: Any) -> nn.Parameter:
        shape = record.parts[0].shape[0], weight.shape[2] // per_byte
        parts = tuple(Part(part.name + suffix, shape, init) for part in record.parts)
        frozen = replace(record, parts=parts, rule="frozen")
        return sharded_parameter(frozen, torch.uint8, (*weight.shape[:2], shape[1]))

    return {
        "values": tensor("_packed", 2, uniform(0, 256)),
        "scales": tensor("_scale", mxfp4.BLOCK, constant(power)),
    }


class _Computation(Experts):
    """`held` has gate_up's tensors under (0, field of `Stack`), and down's under (1, field).

    A factor that the experts share is a plain matrix. Every rank has it, so it is never lent.
    """

    def __init__(
        self, held: dict[tuple[int, str], nn.Parameter], scale: float, activation: Activation
    ) -> None:
        self.scale, self.activation = scale, activation
        self.shared = {key: x for key, x in held.items() if x.ndim == 2}
        self.keys = [key for key in held if key not in self.shared]
        self.tensors = tuple(held[key] for key in self.keys)

    def for_few_rows(self) -> tuple[Stack, Stack, Activation, float] | None:
        (first,), (second,) = self._named([[x] for x in self.tensors])
        fits = first.b is None or first.b.shape[2] <= MOST_RANK
        return (first, second, self.activation, self.scale) if fits else None

    def forward(
        self, rows: Tensor, row_weights: Tensor, ends: Tensor, stacks: Stacks, tokens: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        gate_up, down = merged_lazily(*self._named(stacks), self.scale, ends, rows)
        out, hidden = experts_forward(rows, row_weights, ends, gate_up, down, self.activation, tokens=tokens)
        return out, (hidden,)

    def backward(
        self,
        grad: Tensor,
        rows: Tensor,
        kept: Sequence[Tensor],
        row_weights: Tensor,
        ends: Tensor,
        stacks: Stacks,
        tokens: Tensor | None,
    ) -> tuple[Tensor, Tensor, Sequence[AddStackGrad | None]]:
        grad, rows, (first, second) = grad.contiguous(), rows.contiguous(), self._named(stacks)
        gate_up, down = merged_lazily(first, second, self.scale, ends, rows)
        grad_rows, grad_row_weights, grad_hidden, inner = frozen_backward(
            grad, kept[0], row_weights, ends, gate_up, down, self.activation, tokens=tokens
        )
        del gate_up, down
        if first[0].a is None:
            return grad_rows, grad_row_weights, [None] * len(self.keys)

        def factors(of: list[Stack]) -> tuple[list[Tensor], list[Tensor]]:
            return [cast(Tensor, x.a).mT for x in of], [cast(Tensor, x.b) for x in of]

        a0, b0 = factor_grads(rows, grad_hidden, *factors(first), ends, tokens)
        inner_side, latent_side = factors(second)
        b1, a1 = factor_grads(grad, inner, latent_side, inner_side, ends, tokens)
        grads = {(0, "a"): [x.mT for x in a0], (0, "b"): b0, (1, "a"): [x.mT for x in a1], (1, "b"): b1}
        for key, factor in self.shared.items():
            self._add_shared(factor, sum(x.sum(0) for x in grads[key]))
        return grad_rows, grad_row_weights, [self._adder(grads.get(key)) for key in self.keys]

    def _named(self, stacks: Stacks) -> tuple[list[Stack], list[Stack]]:
        """gate_up and down: this rank's own, and then the borrowed experts'."""
        named = list[Stack](), list[Stack]()
        for tensors in zip(*stacks, strict=True):
            held = dict(zip(self.keys, (x.detach() for x in tensors), strict=True))
            held |= {key: x.detach().expand(len(tensors[0]), -1, -1) for key, x in self.shared.items()}
            for index, found in enumerate(named):
                found.append(Stack(held[index, "values"], *(held.get((index, x)) for x in Stack._fields[1:])))
        return named

    def _adder(self, grads: list[Tensor] | None) -> AddStackGrad | None:
        def add(stack: int, buffer: Tensor) -> None:
            buffer.add_(cast(list[Tensor], grads)[stack], alpha=self.scale)

        return add if grads else None

    def _add_shared(self, factor: Tensor, grad: Any) -> None:
        """Autograd does not see this factor, so without a trainer its `.grad` is set here."""
        if (left := weight_grad(factor, lambda buffer: buffer.add_(grad, alpha=self.scale))) is not None:
            factor.grad = left if factor.grad is None else factor.grad + left
