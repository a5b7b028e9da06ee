"""What the GEMM in gemm_sm90.cu can take. This module imports without CUDA."""

import functools
from importlib.util import find_spec

import torch
from torch import Tensor

from megak3.kernels.backend import chip


def why_not_gemm(weight: Tensor, multiple: int = 64) -> str | None:
    """The reason why the GEMMs of this matrix, or stack of matrices, need another path."""
    if reason := why_not_hopper(weight.device):
        return reason
    if weight.dtype != torch.bfloat16:
        return f"its fastest kernels take bfloat16, not {weight.dtype}"
    if weight.shape[-1] % multiple or weight.shape[-2] % multiple:
        return f"its fastest kernels need sides divisible by {multiple}, not {tuple(weight.shape[-2:])}"
    if not weight.is_contiguous() or (not weight.is_meta and weight.data_ptr() % 16):
        return "its fastest kernels need contiguous weights, aligned to 16 bytes"
    return None


def why_not_hopper(device: torch.device) -> str | None:
    if chip(device).architecture != "sm90":
        return "its fastest kernels need a Hopper GPU"
    if not (_has_bindings() or device.type == "meta"):
        return "its fastest kernels need the package cuda-bindings"
    return None


@functools.cache
def _has_bindings() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))
