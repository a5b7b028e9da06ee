"""The routed experts of one MoE layer: as a phase that pauses, and as an ordinary function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels.activation import Activation
from megak3.kernels.backend import report_slow_path
from megak3.kernels.fp8_rows import Scaling, pack_rows, unpack_rows
from megak3.kernels.weight import AddInto, state_of, weight_grad
from megak3.parallel.expert.collective import Collective
from megak3.parallel.expert.compute import Experts
from megak3.parallel.expert.local import LocalExperts
from megak3.parallel.expert.transport import T, Transport
from megak3.parallel.expert.workspace import Workspace, free_workspace
from megak3.parallel.mesh import Mesh
from megak3.parallel.phase import Grads, Steps, Tensors, drain, keep


class ExpertPhase:
    """From (x, ids, weights) to each token's weighted sum. Backward sends x again, and keeps no rows.

    In both passes, the first pause is the place for work that should hide the dispatch.
    """

    def __init__(self, experts: Experts, mesh: Mesh) -> None:
        check_dispatch(mesh)
        self.experts, self.mesh = experts, mesh
        self._wire = (None, None) if mesh.layout.dispatch == "symmetric" else experts.wire
        self.matrix_grads: Grads = ()
        """After backward: those that no sink took."""

    def forward(self, *inputs: Tensor) -> Steps[Tensors]:
        x, ids, weights = (tensor.detach().contiguous() for tensor in inputs)
        sent = _packed(x, self._wire[0])
        with free_workspace(self.mesh) as workspace:
            net = self._transport(workspace)
            net.count(ids, weights)
            yield
            arriving = net.dispatch(sent)
            yield
            plan, rows, row_weights = arriving()
            rows = _unpacked(rows, self._wire[0], x.dtype)
            out, kept = self.experts.forward(rows, row_weights, plan.ends, net.stacks(plan), plan.arrangement)
            del arriving, sent, rows
            returning = net.combine(plan, out, None)
            del out
            yield
            y, _ = returning()
        self._plan, self._kept = plan, keep(x, row_weights, *kept)
        return (y,)

    def backward(self, *grads: Tensor) -> Steps[Grads]:
        x, row_weights, *kept = self._kept()  # first, since this may recompute and need a workspace
        plan = self._plan
        del self._kept, self._plan
        with free_workspace(self.mesh) as workspace:
            net = self._transport(workspace)
            arriving = net.redispatch(plan, *map(_packed, (x, grads[0].contiguous()), self._wire))
            yield
            rows, grad = (_unpacked(*each, x.dtype) for each in zip(arriving(), self._wire, strict=True))
            grad_rows, grad_row_weights, adds = self.experts.backward(
                grad, rows, kept, row_weights, plan.ends, net.stacks(plan), plan.arrangement
            )
            del arriving, x, kept, rows, grad
            yield  # the other pass's dispatch goes first: it is needed sooner than these rows
            returning = net.combine(plan, grad_rows, grad_row_weights)
            del grad_rows
            pairs = zip(self.experts.tensors, adds, strict=True)
            parts = [
                net.add_grad(plan, add, w) if add and w.requires_grad else (None, None) for w, add in pairs
            ]
            later = [_begin_grad(w, *each) for w, each in zip(self.experts.tensors, parts, strict=True)]
            del pairs, adds, parts
            yield
            self.matrix_grads = tuple(finish() for finish in later)
            del later
            grad_x, grad_weights = returning()
        return grad_x, None, grad_weights

    def _transport(self, workspace: Workspace) -> Transport[Any]:
        experts = tuple(tensor.contiguous() for tensor in self.experts.tensors)
        if self.mesh.layout.dispatch != "symmetric":
            return Collective(experts, self.mesh, workspace)
        from megak3.parallel.expert.symmetric import Symmetric  # CPU installs have no Triton

        return Symmetric(experts, self.mesh, workspace)


def _packed(x: Tensor, scaling: Scaling | None) -> Tensor:
    return pack_rows(x, scaling) if scaling else x


def _unpacked(rows: Tensor, scaling: Scaling | None, dtype: torch.dtype) -> Tensor:
    return unpack_rows(rows, scaling, dtype) if scaling else rows


def _begin_grad(weight: Tensor, first: AddInto | None, second: AddInto | None) -> Callable[[], Tensor | None]:
    """Hands over the gradient's first part. What is returned hands over the second, and gives the result."""
    if first and second and not state_of(weight).grad_sink:  # one buffer for both, so that it is rounded once
        return lambda: weight_grad(weight, lambda buffer: (first(buffer), second(buffer)))
    grad = weight_grad(weight, first) if first else None
    return lambda: weight_grad(weight, second) if second else grad


def routed_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: Activation,
    mesh: Mesh,
    meanwhile: Callable[[], T],
) -> tuple[Tensor, T]:
    """Each token's weighted sum of its experts' outputs [S, L], and the result of `meanwhile()`.

    x [S, L]; ids and weights [S, K]; gate_up [E/R, 2I, L] and down [E/R, L, I], the experts at home on this
    rank of `mesh.ep`. `meanwhile` is other work, which hides the dispatch in both passes.
    """
    return run_experts(x, ids, weights, Experts(gate_up, down, activation), mesh, meanwhile)


def run_experts(
    x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, mesh: Mesh, meanwhile: Callable[[], T]
) -> tuple[Tensor, T]:
    """`routed_experts`, for any kind of experts."""
    check_dispatch(mesh)
    if mesh.ep.size == 1:
        return LocalExperts.apply(x, ids, weights, experts, *experts.tensors), meanwhile()
    # Autograd runs later nodes first, so nodes made before and after `meanwhile` bracket its backward too.
    phase, handover = ExpertPhase(experts, mesh), list[Steps[Grads]]()
    link = _Before.apply(x, weights, *experts.tensors, phase, handover)
    steps = phase.forward(x, ids, weights)
    next(steps)
    other = meanwhile()
    return _After.apply(link, drain(steps), phase, handover), other


def check_dispatch(mesh: Mesh) -> None:
    if mesh.layout.dispatch == "symmetric" and mesh.device.type != "cuda":
        raise ConfigError(f"layout.dispatch=symmetric needs CUDA GPUs, not {mesh.device.type}; use balanced")
    if mesh.ep_rail.size > 1 and (together := mesh.ep_node.size) < mesh.node_size and mesh.ep.handle:
        report_slow_path(
            "expert dispatch",
            f"groups of layout.ep={mesh.ep.size} cover nodes of {mesh.node_size} ranks unevenly, so a token "
            f"crosses the network once for each block of {together}; whole nodes would send less",
        )


class _Before(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Tensor:
        ctx.phase, ctx.handover = rest[-2:]
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Grads:
        grad_x, _ids, grad_weights = drain(ctx.handover.pop())
        grads, ctx.phase.matrix_grads = ctx.phase.matrix_grads, ()
        return grad_x, grad_weights, *grads, None, None


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, outputs: Tensors, phase: ExpertPhase, handover: list[Any]) -> Tensor:
        ctx.phase, ctx.handover = phase, handover
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        next(steps := ctx.phase.backward(grad))
        ctx.handover.append(steps)
        return None, None, None, None
