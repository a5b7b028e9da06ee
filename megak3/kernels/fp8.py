"""Marks the weights whose GEMMs run in scaled FP8.

All three GEMMs of such a weight multiply E4M3 values. Activations and their gradients have a scale for each
token, so no token's output depends on another's. A weight has one scale, and so has each operand of its
gradient.
"""

from typing import NamedTuple

from torch import Tensor

from megak3.kernels.backend import report_slow_path
from megak3.kernels.hopper import why_not_hopper

__all__ = ["enable_fp8", "weights_changed"]

NARROWEST = 512  # below this, quantising the wide side costs more than the GEMM saves


class Scaled(NamedTuple):
    values: Tensor
    scales: Tensor


def enable_fp8(weight: Tensor) -> None:
    """Run this parameter's GEMMs in FP8 wherever the kernels can. It keeps two FP8 copies between uses."""
    vars(weight)["fp8_copies"] = {}


def weights_changed(weight: Tensor) -> None:
    """Drop the quantised copies of `weight`, if it has any. Call after every change to its values."""
    copies_of(weight).clear()


def copies_of(weight: Tensor) -> dict[str, Scaled]:
    return vars(weight).get("fp8_copies", {})


def runs_in_fp8(weight: Tensor) -> bool:
    if "fp8_copies" not in vars(weight):
        return False
    reason = why_not_hopper(weight)
    if not reason and min(weight.shape[-2:]) < NARROWEST:
        reason = f"weights narrower than {NARROWEST} stay in bfloat16"
    if reason:
        report_slow_path("fp8", reason)
    return not reason
