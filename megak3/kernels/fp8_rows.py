"""Rows as bytes for the network: L values in E4M3, then a scale's exponent for each 32 of them."""

from typing import Literal

import torch
from torch import Tensor

from megak3.kernels.backend import choose, ledger, wide
from megak3.kernels.blockwise import BLOCK as TILE
from megak3.kernels.blockwise import LEAST_EXPONENT
from megak3.kernels.mxfp4 import BLOCK

Scaling = Literal["block", "row", "tile"]
"""block: MXFP8, which is exact for values that are in it already. row: the rounding of `scaled.by_rows`.
tile: that of `blockwise.by_rows`, for widths that are a multiple of 128."""


def pack_rows(x: Tensor, scaling: Scaling) -> Tensor:
    """From [S, L] to uint8 [S, L + L/32]."""
    width = x.shape[1]
    out = x.new_empty(len(x), width + width // BLOCK, dtype=torch.uint8)
    if (backend := choose("pack_rows", x)) == "meta":
        ledger().launch([x, out])
    elif backend == "triton":
        from megak3.kernels._triton.fp8_rows import pack

        pack(x.contiguous(), out, scaling)
    else:
        span = {"block": BLOCK, "tile": TILE, "row": width}[scaling]
        blocks = x.to(wide(x.dtype)).unflatten(1, (width // span, span))
        largest = blocks.abs().amax(2, keepdim=True)
        least = {"block": 2.0**-118, "tile": 448 * 2.0 ** (LEAST_EXPONENT - 127), "row": 448e-30}[scaling]
        mantissa, exponent = torch.frexp(largest.clamp_min(least))
        exponent = exponent - 9 + (mantissa > 0.875)  # 448 = 0.875 × 2⁹
        out[:, :width] = torch.ldexp(blocks, -exponent).flatten(1).to(torch.float8_e4m3fn).view(torch.uint8)
        out[:, width:] = exponent[..., 0].repeat_interleave(span // BLOCK, 1) + 127
    return out


def unpack_rows(packed: Tensor, scaling: Scaling, dtype: torch.dtype) -> Tensor:
    """With `row` or `tile`, `by_rows` turns these into just what it would have made of the first values.

    For that, 224 and 448 move a little inwards: as the largest under a scale, they lie on its edges.
    """
    width = packed.shape[1] // (BLOCK + 1) * BLOCK
    out = packed.new_empty(len(packed), width, dtype=dtype)
    if (backend := choose("unpack_rows", out)) == "meta":
        ledger().launch([packed, out])
    elif backend == "triton":
        from megak3.kernels._triton.fp8_rows import unpack

        unpack(packed.contiguous(), out, scaling != "block")
    else:
        values = packed[:, :width].view(torch.float8_e4m3fn).to(wide(dtype))
        if scaling != "block":
            values += values.sign() * ((values.abs() == 224).int() - 2 * (values.abs() == 448))
        out.copy_(torch.ldexp(values, packed[:, width:].int().repeat_interleave(BLOCK, 1) - 127))
    return out
