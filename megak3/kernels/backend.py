"""Chooses between an op's reference and its Triton kernels."""

import functools
import logging
import os

import torch
from torch import Tensor

from megak3.errors import ConfigError

logger = logging.getLogger("megak3")


def use_triton(op: str, x: Tensor, unsupported: str | None = None) -> bool:
    """Whether `op` runs fused on `x`. `unsupported` is the op's reason why its kernels cannot.

    MEGAK3_KERNELS=reference forces plain torch; =triton forces the kernels, for Triton's interpreter.
    """
    choice = os.environ.get("MEGAK3_KERNELS", "auto")
    if choice not in ("auto", "reference", "triton"):
        raise ConfigError(f"MEGAK3_KERNELS={choice!r} must be auto, reference or triton")
    if choice == "reference" or (choice == "auto" and not x.is_cuda):
        return False
    if x.dtype == torch.float64:
        unsupported = "the kernels do not compute in float64"
    if unsupported:
        report_slow_path(op, unsupported)
    return not unsupported


@functools.cache
def report_slow_path(op: str, reason: str) -> None:
    logger.warning("%s runs on its slow path: %s", op, reason)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to accumulate in: float32, except that float64 stays float64."""
    return torch.promote_types(dtype, torch.float32)


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without making the host wait for the GPU."""
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
