"""E4M3 as plain bytes. GPUs before sm_89 lack the conversions, and Triton's interpreter rounds wrongly."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels.backend import chip


def is_native(x: Tensor) -> bool:
    return x.is_cuda and int(chip(x.device).architecture.removeprefix("sm")) >= 89


@triton.jit
def encode(x, NATIVE: tl.constexpr):
    """From float32 to the nearest value, with ties to even and no overflow."""
    if NATIVE:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        normal = (size + (size >> 20 & 1) + (0x7FFFF - (120 << 23))) >> 20
        # Float32 values next to 2¹⁴ lie 2⁻⁹ apart, as E4M3's subnormals do.
        subnormal = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 15
        byte = tl.where(size < 121 << 23, subnormal, normal) | (bits >> 24 & 0x80)
        return tl.where(x != x, 0x7F, byte).to(tl.uint8)


@triton.jit
def decode(byte, NATIVE: tl.constexpr):
    """To float16, which holds every value."""
    if NATIVE:
        return byte.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        size = byte.to(tl.int32) & 0x7F
        bits = tl.where(size == 0x7F, 0x7E00, size << 7) | (byte.to(tl.int32) & 0x80) << 8
        return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def scale_exponent(largest, LEAST: tl.constexpr):
    """The exponent field of the least power of two that brings a float32 within 448, which is 1.75 × 2⁸."""
    return tl.maximum((largest.to(tl.int32, bitcast=True) + (0x1FFFFF - (8 << 23))) >> 23, LEAST)


@triton.jit
def power(exponent):
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)
