"""The routed experts' arithmetic on rows sorted by expert, without autograd.

Shapes: S tokens with K slots each, R rows, latent width L, inner width I. The weights come as one or two
stacks (a rank's own experts, then borrowed ones): gate_up [E, 2I, L], gate rows first, and down [E, L, I].
`ends` (int32, on the device) holds the cumulative row ends over all stacks' experts. Rows from ends[-1] on
never reach a result, and their places in the outputs hold arbitrary values.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from megak3.kernels._cuda import block_experts
from megak3.kernels._cuda import experts as hopper
from megak3.kernels._cuda.limits import why_not_gemm
from megak3.kernels.activation import Activation, glu_reference
from megak3.kernels.backend import choose, ledger
from megak3.kernels.blockwise import round_columns, round_rows, round_weight
from megak3.kernels.linear import accumulate_outer
from megak3.kernels.qat import round_inner
from megak3.kernels.rows import AddStackGrad, combine_rows, gather_rows, sort_rows, stack_groups
from megak3.kernels.weight import format_of

__all__ = ["combine_rows", "experts_backward", "experts_forward", "gather_rows", "sort_rows"]

PORTABLE_EFFORT = 1.16  # the Triton GEMMs' time on an H100, as a multiple of `torch._grouped_mm`'s


def experts_forward(
    rows: Tensor,
    row_weights: Tensor,
    ends: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    activation: Activation,
    *,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the weighted outputs [R, L], and `hidden` [R, 2I] for backward.

    With `tokens` [R], `rows` is the ungathered [S, L] and row r is rows[tokens[r]].
    """
    rows, row_weights = rows.contiguous(), row_weights.contiguous()
    if _choose(rows, ends, gate_up, down) == "sm90":
        forward = block_experts.forward if format_of(down[0]).blockwise else hopper.forward
        return forward(rows, row_weights, ends, gate_up, down, activation, tokens)
    rows = rows if tokens is None else gather_rows(rows, tokens)
    hidden = _product(rows, gate_up, ends, transposed=True)
    inner = round_inner(_glu(hidden, row_weights, activation)[0], activation)
    return _product(inner, down, ends, transposed=True), hidden


def experts_backward(
    grad_out: Tensor,
    rows: Tensor,
    hidden: Tensor,
    row_weights: Tensor,
    ends: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    activation: Activation,
    *,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor, AddStackGrad, AddStackGrad]:
    """Returns the gradients of the rows [R, L] and of their weights [R], then add_gate_up and add_down.

    add_*(stack index, buffer) adds that stack's gradient to a wide buffer of its shape, at any later time.
    With `tokens`, `grad_out` is ungathered too.
    """
    grad_out, rows, hidden, row_weights = (x.contiguous() for x in (grad_out, rows, hidden, row_weights))
    if _choose(rows, ends, gate_up, down) == "sm90":
        backward = block_experts.backward if format_of(down[0]).blockwise else hopper.backward
        return backward(grad_out, rows, hidden, row_weights, ends, gate_up, down, activation, tokens)
    if tokens is not None:
        grad_out, rows = gather_rows(grad_out, tokens), gather_rows(rows, tokens)
    *grads, grad_hidden, inner = frozen_backward(
        grad_out, hidden, row_weights, ends, gate_up, down, activation
    )
    if format_of(down[0]).blockwise:
        grad_hidden, rows, grad_out, inner = (
            round_columns(x, ends) for x in (grad_hidden, rows, grad_out, inner)
        )
    add_gate_up = partial(_add_outer, grad_hidden, rows, ends, stack_groups(down))
    return grads[0], grads[1], add_gate_up, partial(_add_outer, grad_out, inner, ends, stack_groups(down))


def frozen_backward(
    grad_out: Tensor,
    hidden: Tensor,
    row_weights: Tensor,
    ends: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    activation: Activation,
    *,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the rows, of their weights and of `hidden`; then the second GEMM's input [R, I]."""
    grad_out, hidden, row_weights = (x.contiguous() for x in (grad_out, hidden, row_weights))
    if _choose(grad_out, ends, gate_up, down) == "sm90":
        return hopper.frozen_backward(grad_out, hidden, row_weights, ends, gate_up, down, activation, tokens)
    grad_out = grad_out if tokens is None else gather_rows(grad_out, tokens)
    inner, grad_hidden, grad_row_weights = _glu(
        hidden, row_weights, activation, _product(grad_out, down, ends)
    )
    grad_rows = _product(grad_hidden, gate_up, ends)
    return grad_rows, grad_row_weights, grad_hidden, round_inner(inner, activation)


def _choose(rows: Tensor, ends: Tensor, gate_up: Sequence[Tensor], down: Sequence[Tensor]) -> str:
    """Checks the shapes, then chooses the backend. On the meta device, "sm90" gives that path's cost."""
    latent, width = rows.shape[1], down[0].shape[2]
    shapes = [(tuple(a.shape), tuple(b.shape)) for a, b in zip(gate_up, down, strict=True)]
    if shapes != [((len(b), 2 * width, latent), (len(b), latent, width)) for b in down]:
        raise ValueError(f"gate_up and down are {shapes}; expected [E, 2I, {latent}] and [E, {latent}, I]")
    if dtypes := {stack.dtype for stack in [*gate_up, *down]} - {rows.dtype}:
        raise ValueError(f"the rows are {rows.dtype} but the weights {dtypes.pop()}; convert one of them")
    if ends.dtype != torch.int32 or len(ends) != sum(map(len, down)):
        raise ValueError(f"ends is {ends.dtype} {tuple(ends.shape)}; expected one int32 for each expert")
    form = format_of(down[0])
    if form.blockwise != format_of(gate_up[0]).blockwise:
        raise ValueError("only one of gate_up and down is in block-scaled FP8; enable it for both")
    if form.blockwise and not all(map(form.is_scaled, [*gate_up, *down])):
        return "reference"
    reason = next(filter(None, map(why_not_gemm, [*gate_up, *down])), None)
    backend = choose("experts", rows, sm90=reason, triton=None)
    if backend == "meta" and not reason:
        return "sm90"
    if backend != "sm90":
        form.is_scaled(down[0])  # says so, if FP8 was asked for
    return backend


def _glu(
    hidden: Tensor, row_weights: Tensor, activation: Activation, grad: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The weighted activation. Given its gradient, also those of `hidden` and `row_weights`."""
    if (backend := choose("experts", hidden)) == "meta":
        results = [hidden.new_empty(len(hidden), hidden.shape[1] // 2)]
        results += [] if grad is None else map(torch.empty_like, (hidden, row_weights))
        ledger().launch([hidden, grad, *results])
        return tuple(results)
    if backend == "triton":
        from megak3.kernels._triton.grouped import weighted_glu

        return weighted_glu(hidden, row_weights, activation, grad)
    if grad is None:
        return (glu_reference(hidden, activation, row_weights),)
    leaves = hidden.detach().requires_grad_(), row_weights.detach().requires_grad_()
    with torch.enable_grad():
        inner = glu_reference(leaves[0], activation, leaves[1])
    return inner.detach(), *torch.autograd.grad(inner, leaves, grad)


def _row_slices(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]


@torch.no_grad()
def _product(x: Tensor, stacks: Sequence[Tensor], ends: Tensor, *, transposed: bool = False) -> Tensor:
    form = format_of(stacks[0])  # borrowed experts are in the format of a rank's own
    fused, shape = choose("experts", x) != "reference", (len(x), stacks[0].shape[1 if transposed else 2])
    x, out = round_rows(x) if form.blockwise else x, x.new_empty(shape) if fused else x.new_zeros(shape)
    for stack, groups in zip(stacks, stack_groups(stacks), strict=True):
        values = round_weight(stack) if form.blockwise else form.operand(stack)
        values = values.mT if transposed else values
        if not fused:
            for matrix, rows in zip(values, _row_slices(ends)[groups.start :], strict=False):
                out[rows] = x[rows] @ matrix
        elif groups and x.is_meta:
            _portable_cost([x, out], [values], len(groups) / len(ends))
        elif groups:
            from megak3.kernels._triton.grouped import product

            product(x, values, out, ends, groups)
    return out


@torch.no_grad()
def _add_outer(dy: Tensor, x: Tensor, ends: Tensor, groups: list[range], stack: int, buffer: Tensor) -> None:
    if (backend := choose("experts", x)) == "meta":
        _portable_cost([dy, x], [buffer, buffer], len(groups[stack]) / len(ends))
    elif backend == "triton":
        from megak3.kernels._triton.grouped import add_outer

        add_outer(buffer, dy, x, ends, groups[stack])
    else:
        for matrix, rows in zip(buffer, _row_slices(ends)[groups[stack].start :], strict=False):
            accumulate_outer(matrix, dy[rows], x[rows])


def _portable_cost(by_rows: list[Tensor], whole: list[Tensor], share: float) -> None:
    """A stack's experts are taken to have their `share` of the rows."""
    a, b = (x[: round(len(x) * share)] for x in by_rows)
    ledger().launch([a, b, *whole], experts=2 * a.numel() * b.shape[1] * PORTABLE_EFFORT)
