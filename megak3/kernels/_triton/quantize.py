"""Block-wise FP8, one pass each way."""

# ruff: noqa: ANN001, ANN002, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.e4m3 import decode, encode, is_native
from megak3.kernels._triton.shared import cdiv

ROWS = tl.constexpr(16)


def launch(kernel, source, scales, result, *constants):
    a, b = (x.view(torch.uint8) if x.itemsize == 1 else x for x in (source, result))
    kernel[(cdiv(len(scales), ROWS.value),)](a, scales, b, a.numel(), *constants, is_native(a))
    return result


@triton.jit
def quantize(
    x, scales, data, size,
    BLOCK: tl.constexpr, LARGEST: tl.constexpr, SMALLEST_SCALE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    blocks = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + at, at < size, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) / LARGEST, SMALLEST_SCALE)
    tl.store(scales + blocks, scale, blocks * BLOCK < size)
    tl.store(data + at, encode(values * (1 / scale), NATIVE), at < size)


@triton.jit
def dequantize(data, scales, x, size, BLOCK: tl.constexpr, NATIVE: tl.constexpr):
    blocks = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    scale = tl.load(scales + blocks, blocks * BLOCK < size)
    tl.store(x + at, decode(tl.load(data + at, at < size), NATIVE).to(tl.float32) * scale, at < size)
