"""SiTU-GLU and its gradient, elementwise."""

# ruff: noqa: ANN001, ANN202, ANN205
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.shared import cdiv, sigmoid

ROWS, BLOCK = tl.constexpr(2), tl.constexpr(512)


@triton.jit
def _tanh(x, APPROXIMATE: tl.constexpr):
    if APPROXIMATE:  # one instruction, with a relative error of 2⁻¹¹
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:  # the series serves where the subtraction would cancel
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15)))
        return tl.where(tl.abs(x) < 0.1, series, 2 * sigmoid(2 * x) - 1)


@triton.jit
def _capped(x, CAP: tl.constexpr, APPROXIMATE: tl.constexpr):
    """The capped value and its derivative."""
    if CAP is None:
        return x, 1.0
    else:
        tanh = _tanh(x * (1 / CAP), APPROXIMATE)
        return CAP * tanh, 1 - tanh * tanh


@triton.jit(do_not_specialize=["tokens"])
def _glu(
    hidden, stride, d_out, result, tokens,
    WIDTH: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, APPROXIMATE: tl.constexpr,
):  # fmt: skip
    """`result` is the output or, given `d_out`, hidden's gradient."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    rows = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (rows < tokens) & (columns < WIDTH)
    a = tl.load(hidden + rows * stride + columns, mask).to(tl.float32)
    b = tl.load(hidden + rows * stride + WIDTH + columns, mask).to(tl.float32)
    gate, gate_slope = _capped(a, GATE_CAP, APPROXIMATE)
    up, up_slope = _capped(b, UP_CAP, APPROXIMATE)
    s = sigmoid(a)
    if d_out is None:
        tl.store(result + rows * WIDTH + columns, gate * s * up, mask)
    else:
        dy = tl.load(d_out + rows * WIDTH + columns, mask).to(tl.float32) * s
        tl.store(result + rows * 2 * WIDTH + columns, dy * up * (gate_slope + gate * (1 - s)), mask)
        tl.store(result + rows * 2 * WIDTH + WIDTH + columns, dy * gate * up_slope, mask)


def _launch(hidden, d_out, result, activation):
    tokens, width = len(hidden), hidden.shape[1] // 2
    grid = (cdiv(tokens, ROWS.value) * cdiv(width, BLOCK.value),)
    caps = activation.gate_cap, activation.up_cap
    approximate = hidden.is_cuda and hidden.dtype == torch.bfloat16
    _glu[grid](hidden, hidden.stride(0), d_out, result, tokens, width, *caps, approximate)
    return result


class Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, activation):
        ctx.activation = activation
        ctx.save_for_backward(hidden)
        return _launch(hidden, None, hidden.new_empty(len(hidden), hidden.shape[1] // 2), activation)

    @staticmethod
    def backward(ctx, d_out):
        (hidden,) = ctx.saved_tensors
        return _launch(hidden, d_out.contiguous(), hidden.new_empty(hidden.shape), ctx.activation), None
