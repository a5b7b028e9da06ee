"""A kernel that takes as long as a transfer would, and as much of the GPU as NCCL's kernels do."""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from megak3.kernels._cuda import nvrtc
from megak3.kernels.backend import chip

THREADS = 640  # as in an NCCL block
VECTOR = 16  # bytes


def copyable(x: Tensor) -> bool:
    return x.is_contiguous() and x.nbytes > 0 and not (x.nbytes % VECTOR or x.data_ptr() % VECTOR)


def hold(
    device: torch.device, blocks: int, seconds: float, copy: tuple[Tensor, Tensor] | None = None
) -> None:
    """On the current stream. `copy` is a target and a source, which repeats if it is the shorter."""
    pointers, sizes = (
        zip(*((x.data_ptr(), x.nbytes // VECTOR) for x in copy), strict=True) if copy else [(0, 0)] * 2
    )
    nvrtc.enter_context(device)
    job = struct.pack("5Q", *pointers, *sizes, round(seconds * 1e9))
    nvrtc.launch(_kernel(device), device, blocks, THREADS, _shared_bytes(device), job)


def _shared_bytes(device: torch.device) -> int:
    """More than half, so that no two blocks share a multiprocessor."""
    return chip(device).shared_memory * 9 // 16


@functools.cache
def _kernel(device: torch.device) -> Any:
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    cubin = nvrtc.compile_cubin(["hold.cu"], {"THREADS": THREADS}, architecture)
    return nvrtc.load(cubin, "hold", _shared_bytes(device))
