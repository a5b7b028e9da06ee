"""Quantises GEMM operands to E4M3, with a scale for each 128 values along the dimension that is summed.

A block is 1 × 128 of an activation or a gradient, and 128 × 128 of a weight. Its scale is the least power of
two that brings it within ±448, held as a float32's exponent field in a uint8. A value that is not finite
becomes NaN, and an infinity takes its block with it. A weight's gradient sums over tokens, so its operands
are scaled again, in blocks of 128 × 1: that changes only values which underflow.

The `round_` functions are the reference. They give the values that the GEMMs multiply, in the dtype that they
got. bfloat16 holds those exactly, so any GEMM with float32 sums can stand in for the FP8 one.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.kernels.backend import ledger, wide
from megak3.kernels.weight import Scaled

DTYPE = torch.float8_e4m3fn
BLOCK = 128
LEAST_EXPONENT = 63  # a scale of 2⁻⁶⁴, for blocks of zeros. A weight's gradient over this must fit float32.


def round_rows(x: Tensor) -> Tensor:
    return _round(x, 1)


def round_weight(matrices: Tensor) -> Tensor:
    return _round(matrices, BLOCK)


def round_columns(x: Tensor, ends: Tensor | None = None) -> Tensor:
    """An operand of a weight's gradient. Blocks start anew with each group of rows."""
    out = round_rows(x)
    for start, end in pairwise([0, *([len(x)] if ends is None or x.is_meta else ends.tolist())]):
        out[start:end] = round_rows(out[start:end].T).T
    return out


def _round(x: Tensor, height: int) -> Tensor:
    rows, columns = x.shape[-2:]
    padded = F.pad(x.detach().to(wide(x.dtype)), (0, -columns % BLOCK, 0, -rows % height))
    blocks = padded.unflatten(-1, (-(-columns // BLOCK), BLOCK)).unflatten(-3, (-(-rows // height), height))
    largest = blocks.abs().nan_to_num(0, torch.inf).amax((-3, -1), keepdim=True)
    mantissa, exponent = torch.frexp(largest.clamp_min(448 * 2.0 ** (LEAST_EXPONENT - 127)))
    exponent = exponent - 9 + (mantissa > 0.875)  # 448 = 0.875 × 2⁹
    scale = ((exponent + 127) << 23).view(torch.float32) + 0 * largest
    rounded = (blocks / scale).to(DTYPE).to(blocks.dtype) * scale
    return rounded.reshape(padded.shape)[..., :rows, :columns].to(x.dtype).contiguous()


def empty_rows(like: Tensor, rows: int, width: int) -> Scaled:
    """Values [rows, width], and scales [blocks across, rows]."""
    scales = like.new_empty(-(-width // BLOCK), rows, dtype=torch.uint8)
    return Scaled(like.new_empty(rows, width, dtype=DTYPE), scales, "rows")


def by_rows(x: Tensor, ends: Tensor, tokens: Tensor | None = None) -> Scaled:
    """x, or x[tokens], in blocks of 1 × 128. Rows from ends[-1] on are skipped."""
    rows = empty_rows(x, len(x if tokens is None else tokens), x.shape[1])
    _quantise(x, ends, tokens, rows, None)
    return rows


def by_columns(x: Tensor | Scaled, ends: Tensor, tokens: Tensor | None = None) -> Scaled:
    """Each group's rows in transposed, zero-padded blocks [blocks, width, 128], with scales [blocks, width].

    x may come from `by_rows`. `locate_block` numbers the blocks.
    """
    columns = _empty_columns(x.values if isinstance(x, Scaled) else x, ends, tokens)
    _quantise(x, ends, tokens, None, columns)
    return columns


def both_ways(x: Tensor, ends: Tensor, tokens: Tensor | None = None) -> tuple[Scaled, Scaled]:
    """`by_rows` and `by_columns`, in one pass."""
    results = empty_rows(x, len(x if tokens is None else tokens), x.shape[1]), _empty_columns(x, ends, tokens)
    _quantise(x, ends, tokens, *results)
    return results


def quantise_weight(matrices: Tensor, *, transposed: bool = False) -> Scaled:
    """A matrix or a stack of them, with scales [..., blocks down, blocks across]."""
    shape = (matrices.mT if transposed else matrices).shape
    scales = matrices.new_empty(*shape[:-2], *(-(-side // BLOCK) for side in shape[-2:]), dtype=torch.uint8)
    out = Scaled(matrices.new_empty(shape, dtype=DTYPE), scales, "rows")
    if matrices.is_meta:
        ledger().launch([matrices, out.values])
    elif matrices.numel():
        from megak3.kernels._triton import blockwise

        blockwise.quantise_weight(matrices.detach(), out, transposed)
    return out


def _empty_columns(x: Tensor, ends: Tensor, tokens: Tensor | None) -> Scaled:
    rows = len(x if tokens is None else tokens)
    shape = rows and rows // BLOCK + len(ends), x.shape[1]
    values, scales = x.new_empty(*shape, BLOCK, dtype=DTYPE), x.new_empty(shape, dtype=torch.uint8)
    return Scaled(values, scales, "transposed")


def _quantise(
    x: Tensor | Scaled, ends: Tensor, tokens: Tensor | None, rows: Scaled | None, columns: Scaled | None
) -> None:
    source, scales = x[:2] if isinstance(x, Scaled) else (x.contiguous(), None)
    if source.is_meta:
        ledger().launch([source, *(out.values for out in (rows, columns) if out)])
    elif len(source if tokens is None else tokens):
        from megak3.kernels._triton import blockwise

        blockwise.quantise(source, scales, tokens, ends, rows, columns)
