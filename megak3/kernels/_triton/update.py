"""The optimizer steps, each one pass. `factor == factor` is false for the NaN that skips a step."""

# ruff: noqa: ANN001, ANN002, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from megak3.kernels._triton.shared import cdiv

BLOCK = tl.constexpr(1024)


def launch(kernel, *arguments):
    size = arguments[0].numel()
    kernel[(cdiv(size, BLOCK.value),)](size, *arguments)


@triton.jit
def _block(size):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at < size


@triton.jit
def adamw(
    size, master, grad, exp_avg, exp_avg_sq, param, scale, rate1, rate2, decay, step_size, correction, eps
):
    at, mask = _block(size)
    factor = tl.load(scale).to(tl.float32)
    w, g = tl.load(master + at, mask), tl.load(grad + at, mask).to(tl.float32) * factor
    m, v = tl.load(exp_avg + at, mask), tl.load(exp_avg_sq + at, mask)
    if factor == factor:
        m += rate1 * (g - m)
        v += rate2 * (g * g - v)
        w -= decay * w + step_size * m / (tl.sqrt_rn(v) * correction + eps)
        tl.store(exp_avg + at, m, mask)
        tl.store(exp_avg_sq + at, v, mask)
        tl.store(master + at, w, mask)
    tl.store(param + at, w, mask)


@triton.jit
def muon_direction(size, grad, momentum, direction, scale, beta):
    at, mask = _block(size)
    factor = tl.load(scale).to(tl.float32)
    g = tl.load(grad + at, mask).to(tl.float32) * factor
    m = beta * tl.load(momentum + at, mask) + g
    if factor == factor:
        tl.store(momentum + at, m, mask)
        tl.store(direction + at, g + beta * m, mask)
    else:
        tl.store(direction + at, 0, mask)


@triton.jit
def muon_apply(size, master, param, scale, lr, decay):
    at, mask = _block(size)
    factor, w = tl.load(scale), tl.load(master + at, mask)
    update = tl.load(param + at, mask).to(tl.float32)
    if factor == factor:
        w -= decay * w + lr * update
        tl.store(master + at, w, mask)
    tl.store(param + at, w, mask)
