"""MXFP4 in the released packing: E2M1 values, two to a byte, and a power-of-two scale per 32 columns."""

import math

import torch
from torch import Tensor

__all__ = ["BLOCK", "block_scales", "decode", "encode", "quantize"]

BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_POWERS = (*(2.0 ** (byte - 127) for byte in range(255)), math.nan)  # E8M0


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., n] to uint8 `weight_packed` [..., n/2] and `weight_scale` [..., n/32].

    Values that MXFP4 can hold come back from `decode` unchanged.
    """
    scales = block_scales(weight)
    return encode(weight, scales), scales


def block_scales(weight: Tensor) -> Tensor:
    """The least scale under which nothing in a block exceeds 6. A block that is not finite gets NaN."""
    largest = _blocks(weight).abs().amax(-1)
    mantissa, exponent = torch.frexp(largest)  # 6 = 0.75 × 2³
    scales = (exponent - 3 + (mantissa > 0.75) + 127).clamp(0, 254)
    return scales.where(largest > 0, 0).where(largest.isfinite(), 255).to(torch.uint8)


def encode(weight: Tensor, scales: Tensor) -> Tensor:
    """Round to the nearest value under the given scales, ties to even, and pack."""
    blocks = _blocks(weight)
    size = (blocks.abs() / _powers(scales)[..., None]).nan_to_num_(0.0)
    # The values lie 0.5 apart up to 2, then 1 apart up to 4, then 2 apart: the code is concave in the size.
    codes = torch.minimum(torch.minimum((2 * size).round_(), size.round() + 2), (size / 2).round_() + 4)
    nibbles = (codes.clamp_(max=7).to(torch.uint8) | blocks.signbit().to(torch.uint8) << 3).flatten(-2)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    """The exact values, in float32. They are exact in bfloat16 too."""
    if packed.shape != (*scales.shape[:-1], scales.shape[-1] * BLOCK // 2):
        raise ValueError(f"scales of shape {tuple(scales.shape)} do not fit packed {tuple(packed.shape)}")
    values = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=packed.device)
    values = torch.cat([values, -values])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)  # by byte: low, high
    blocks = pairs.index_select(0, packed.flatten().int()).view(*scales.shape, BLOCK)
    return blocks.mul_(_powers(scales)[..., None]).flatten(-2)


def _blocks(weight: Tensor) -> Tensor:
    if weight.shape[-1] % BLOCK:
        raise ValueError(f"weight has {weight.shape[-1]} columns; MXFP4 needs a multiple of {BLOCK}")
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32)).unflatten(-1, (-1, BLOCK))


def _powers(scales: Tensor) -> Tensor:
    return torch.tensor(_POWERS, dtype=torch.float32, device=scales.device)[scales.long()]
