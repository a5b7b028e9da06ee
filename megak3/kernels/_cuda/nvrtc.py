"""Compiles, loads and launches CUDA C++, with the NVRTC and the bindings in torch's CUDA wheels."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import torch
from cuda.bindings import driver, nvrtc


def compile_cubin(files: Sequence[str], defines: Mapping[str, object], architecture: str) -> bytes:
    """Compile this package's `files` as one source, after the macros in `defines`. Needs no GPU."""
    source = "".join(f"#define {name} {value}\n" for name, value in defines.items()).encode()
    source += b"".join((resources.files(__package__) / file).read_bytes() for file in files)
    program = call(nvrtc.nvrtcCreateProgram, source, files[-1].encode(), 0, [], [])
    if int(nvrtc.nvrtcCompileProgram(program, 2, [f"-arch={architecture}".encode(), b"-std=c++17"])[0]):
        log = bytes(call(nvrtc.nvrtcGetProgramLogSize, program))
        call(nvrtc.nvrtcGetProgramLog, program, log)
        raise RuntimeError(f"NVRTC could not compile {files[-1]} with {defines}:\n{log.decode()}")
    cubin = bytes(call(nvrtc.nvrtcGetCUBINSize, program))
    call(nvrtc.nvrtcGetCUBIN, program, cubin)
    call(nvrtc.nvrtcDestroyProgram, program)
    return cubin


def enter_context(device: torch.device) -> None:
    """Make torch's context on that GPU this thread's. Autograd's threads may have none yet."""
    call(driver.cuCtxSetCurrent, _context(device.index))


def load(cubin: bytes, name: str, shared_bytes: int) -> driver.CUfunction:
    """Into the current context."""
    kernel = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), name.encode())
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, kernel, limit, shared_bytes)
    return kernel


def launch(
    kernel: driver.CUfunction,
    device: torch.device,
    blocks: int,
    threads: int,
    shared_bytes: int,
    argument: bytes,
) -> None:
    """On torch's current stream. The kernel takes one struct, whose bytes are `argument`."""
    arguments, stream = ctypes.c_char_p(argument), current_stream(device)
    shape = blocks, 1, 1, threads, 1, 1
    call(driver.cuLaunchKernel, kernel, *shape, shared_bytes, stream, ctypes.addressof(arguments), 0)


def current_stream(device: torch.device) -> int:
    """Its handle. `torch.cuda.current_stream` would cost as much as the launch."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def call(function: Any, *arguments: object) -> Any:
    """The result of a function of the driver or of NVRTC, which return a status first."""
    status, *results = function(*arguments)
    if int(status):
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _context(index: int) -> driver.CUcontext:
    return call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index))
