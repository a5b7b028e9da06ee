"""The formats of weights whose GEMMs run in scaled FP8.

All three GEMMs of such a weight multiply E4M3 values. Activations and their gradients have scales of their
own for each token, so no token's output depends on another's.
"""

from typing import Literal

from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels import blockwise
from megak3.kernels._cuda.limits import why_not_gemm
from megak3.kernels.backend import choose, forced_backend, report_slow_path
from megak3.kernels.scaled import quantise_weight, transpose_weight
from megak3.kernels.weight import Scaled, WeightFormat, format_of, set_format

__all__ = ["enable_fp8", "weights_changed"]

Fp8Scaling = Literal["tensor", "block"]

NARROWEST = 512  # below this, quantising the wide side costs more than the GEMM saves


class Fp8(WeightFormat):
    """A token has one scale, and so has a weight and each operand of its gradient.

    It keeps its parameter's two FP8 copies between uses. Borrowed experts are quantised at each use.
    """

    def __init__(self) -> None:
        self.copies: dict[bool, Scaled] = {}

    def is_scaled(self, weight: Tensor) -> bool:
        reason = why_not_gemm(weight)
        if not reason and forced_backend() == "reference":
            reason = "MEGAK3_KERNELS=reference is set"
        if not reason and min(weight.shape[-2:]) < NARROWEST:
            reason = f"weights narrower than {NARROWEST} stay in bfloat16"
        if reason:
            report_slow_path("fp8", reason)
        return not reason

    def scaled(self, weight: Tensor, *, transposed: bool = False) -> Scaled:
        copies = self.copies if format_of(weight) is self else {}
        if False not in copies:
            copies[False] = quantise_weight(weight)
        if transposed not in copies:
            copies[True] = transpose_weight(copies[False], weight.shape[-2])
        return copies[transposed]

    def on_update(self, shard: Tensor) -> None:
        self.copies.clear()


class BlockFp8(Fp8):
    """The scales of `blockwise.py`, and float32 sums. Without the kernels, plain torch rounds alike."""

    blockwise = True

    def is_scaled(self, weight: Tensor) -> bool:
        # An expert's gate and up rows must not share a block, and its GEMMs write whole blocks.
        reason = why_not_gemm(weight, blockwise.BLOCK if weight.ndim == 3 else 64)
        reason = reason and f"{reason}; plain torch rounds the operands, which is slower than no FP8"
        return choose("block-scaled FP8", weight, sm90=reason) != "reference" and not reason

    def scaled(self, weight: Tensor, *, transposed: bool = False) -> Scaled:
        copies = self.copies if format_of(weight) is self else {}
        if transposed not in copies:
            copies[transposed] = blockwise.quantise_weight(weight, transposed=transposed)
        return copies[transposed]


def enable_fp8(weight: Tensor, scaling: Fp8Scaling = "tensor") -> None:
    """Run this parameter's GEMMs in FP8. With a scale for each tensor, only where the kernels can."""
    if scaling not in ("tensor", "block"):
        raise ConfigError(f"FP8's scaling must be tensor or block, not {scaling!r}")
    set_format(weight, BlockFp8() if scaling == "block" else Fp8())


def weights_changed(weight: Tensor) -> None:
    """Drop the quantised copies of `weight`, if it has any. Call after every change to its values."""
    if isinstance(fp8 := format_of(weight), Fp8):
        fp8.copies.clear()
