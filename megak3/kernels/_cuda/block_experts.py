"""The routed experts on Hopper in block-scaled FP8. The activation's GEMMs write the next ones' operands.

On the meta device, these same calls give the cost.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megak3.kernels.activation import Activation
from megak3.kernels.blockwise import both_ways, by_columns, by_rows, empty_rows
from megak3.kernels.grouped_gemm import Epilogue, Job, gemm
from megak3.kernels.rows import AddStackGrad, stack_groups
from megak3.kernels.weight import Scaled, format_of

SUM_COLUMNS = 256  # the width of a GLU_BACKWARD tile


def forward(
    rows: Tensor,
    row_weights: Tensor,
    ends: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    activation: Activation,
    tokens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    count, (latent, width) = len(row_weights), down[0].shape[1:]
    inner, hidden = empty_rows(rows, count, width), rows.new_empty(count, 2 * width)
    epilogue = Epilogue(activation, row_weights.float(), hidden, out_scales=(inner.scales, None))
    _multiply(Job.GLU, by_rows(rows, ends, tokens), gate_up, inner.values, ends, epilogue)
    return _multiply(Job.STORE, inner, down, rows.new_empty(count, latent), ends), hidden


def backward(
    grad_out: Tensor,
    rows: Tensor,
    hidden: Tensor,
    row_weights: Tensor,
    ends: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    activation: Activation,
    tokens: Tensor | None,
) -> tuple[Tensor, Tensor, AddStackGrad, AddStackGrad]:
    count, (latent, width) = len(row_weights), down[0].shape[1:]
    dy, dy_columns = both_ways(grad_out, ends, tokens)
    inner, grad_hidden = empty_rows(rows, count, width), empty_rows(rows, count, 2 * width)
    sums = rows.new_empty(-(-width // SUM_COLUMNS), count, dtype=torch.float32)
    scales = inner.scales, grad_hidden.scales
    epilogue = Epilogue(activation, row_weights.float(), grad_hidden.values, hidden, sums, out_scales=scales)
    _multiply(Job.GLU_BACKWARD, dy, down, inner.values, ends, epilogue, transposed=True)
    add_down = _adder(dy_columns, by_columns(inner, ends), down, ends)
    del dy, inner
    grad_rows = _multiply(
        Job.STORE, grad_hidden, gate_up, rows.new_empty(count, latent), ends, transposed=True
    )
    add_gate_up = _adder(by_columns(grad_hidden, ends), by_columns(rows, ends, tokens), gate_up, ends)
    return grad_rows, sums.sum(0), add_gate_up, add_down


def _multiply(
    job: Job,
    x: Scaled,
    stacks: Sequence[Tensor],
    out: Tensor,
    ends: Tensor,
    epilogue: Epilogue | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    for stack, groups in zip(stacks, stack_groups(stacks), strict=True):
        weight = format_of(stacks[0]).scaled(stack, transposed=transposed)
        gemm(job, x, weight, out, ends, groups, epilogue, b_rows_summed=False)
    return out


def _adder(dy: Scaled, x: Scaled, stacks: Sequence[Tensor], ends: Tensor) -> AddStackGrad:
    groups = stack_groups(stacks)
    return lambda stack, buffer: gemm(Job.ADD_OUTER, dy, x, buffer, ends, groups[stack])
