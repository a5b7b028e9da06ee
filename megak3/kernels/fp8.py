"""Marks the weights whose GEMMs run in scaled FP8."""

from torch import Tensor

from megak3.kernels.backend import report_slow_path

__all__ = ["enable_fp8", "weights_changed"]


def enable_fp8(weight: Tensor) -> None:
    """Run this parameter's GEMMs in FP8 wherever the kernels can."""
    if not weight.is_cuda:
        report_slow_path("fp8", "it needs a CUDA GPU, so the GEMMs keep the model's dtype")
    vars(weight)["fp8_copies"] = {}


def weights_changed(weight: Tensor) -> None:
    """Drop the quantised copies of `weight`, if it has any. Call after every change to its values."""
    vars(weight).get("fp8_copies", {}).clear()
