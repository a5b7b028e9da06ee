"""The grouped GEMM in gemm_sm90.cu: its variants, and the description of a problem that it takes."""

import ctypes
import functools
import struct
from typing import NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from megak3.kernels._cuda import nvrtc
from megak3.kernels.activation import Activation
from megak3.kernels.ahead import left_out
from megak3.kernels.backend import chip
from megak3.kernels.blockwise import LEAST_EXPONENT
from megak3.kernels.grouped_gemm import Epilogue, Job

SHARED_BYTES, BLOCKWISE_SHARED_BYTES = 225 * 1024, 227 * 1024
THREADS = 384
FAR = 2**30
STREAMS = 1024  # that may launch it; torch has 129 on each GPU
SHALLOW_BYTES = 4096  # up to this depth, hiding the epilogue gains more than larger tiles do
PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}


class Variant(NamedTuple):
    job: Job
    b_rows_summed: bool
    inputs: torch.dtype
    output: torch.dtype
    alternate: bool
    activation: Activation
    blockwise: bool = False

    @property
    def shared_bytes(self) -> int:
        return BLOCKWISE_SHARED_BYTES if self.blockwise else SHARED_BYTES


def launch(
    job: Job,
    left: tuple[Tensor, Tensor | None],
    right: tuple[Tensor, Tensor | None],
    out: Tensor,
    ends: Tensor,
    groups: range,
    epilogue: Epilogue,
    b_rows_summed: bool,
) -> None:
    """The arguments are those of `gemm`, each operand with its scales if it has any."""
    (a, a_scales), (b, b_scale) = left, right
    activation, row_weights, second_out, saved, row_sums, *coefficients, out_scales = epilogue
    blockwise = a_scales is not None and a_scales.dtype == torch.uint8
    (m, n), k = out.shape[-2:], a.shape[-1]
    shallow = job != Job.ADD_OUTER and k * a.itemsize <= SHALLOW_BYTES
    alternate = not blockwise and (shallow or job in (Job.GLU_BACKWARD, Job.SYMMETRIC, Job.POLYNOMIAL))
    variant = Variant(job, b_rows_summed, a.dtype, out.dtype, alternate, activation, blockwise)

    device = out.device
    if left_out(_kernel, variant, device.index):
        return
    nvrtc.enter_context(device)
    problem = struct.pack(  # as Problem in gemm_sm90.cu
        "128s128s128s128s128s8Q3f5i32x",
        *(tensor_map(a, 64), tensor_map(b, 64), tensor_map(out, 16)),
        tensor_map(out, 64, box_bytes=32) if job >= Job.SYMMETRIC else tensor_map(second_out, 16),
        tensor_map(saved, 16),
        *(ends.data_ptr(), _counters(nvrtc.current_stream(device))),
        *(0 if x is None else x.data_ptr() for x in (a_scales, b_scale, *out_scales, row_weights, row_sums)),
        *coefficients,
        *(groups[0], groups[-1], m, n, k),
    )
    blocks = chip(device).processors // 2 * 2  # they work in pairs
    nvrtc.launch(_kernel(variant, device.index), device, blocks, THREADS, variant.shared_bytes, problem)


_streams: dict[int, int] = {}


def _counters(stream: int) -> int:
    """Launches on different streams may run at once, so each stream has counters of its own."""
    if (place := _streams.setdefault(stream, len(_streams))) >= STREAMS:
        raise RuntimeError(f"the grouped GEMM has been launched on more than {STREAMS} streams; reuse them")
    return place


def compile_variant(variant: Variant) -> bytes:
    """The cubin. Needs no GPU."""
    job, b_rows_summed, inputs, output, alternate, activation, blockwise = variant
    fp8, outer = inputs.itemsize == 1, b_rows_summed and job >= Job.ADD_OUTER
    count = 64 if alternate or blockwise else 128  # wgmma names each of its accumulators
    kind = f"k{32 // inputs.itemsize}.f32.{PTX_TYPES[inputs]}.{PTX_TYPES[inputs]}"
    transposes = "" if fp8 else f", {outer:d}, {b_rows_summed:d}"
    numbers = ", ".join(f"%{i}" for i in range(count))
    registers = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    defines = {
        **{each.name: each.value for each in Job},
        "NAME": _name(variant),
        "JOB": job.value,
        "B_ROWS_SUMMED": int(b_rows_summed),
        "FP8": int(fp8),
        "SCALED": int(inputs != torch.bfloat16 and not blockwise),
        "BLOCKWISE": int(blockwise),
        "LEAST_EXPONENT": LEAST_EXPONENT,
        "HALF_OUTPUT": int(output == torch.float16),
        "ALTERNATE": int(alternate),
        "GATE_CAP": activation.gate_cap or 0,
        "UP_CAP": activation.up_cap or 0,
        "STREAMS": STREAMS,
        "SHARED_BYTES": variant.shared_bytes,
        "WGMMA(sums, a, b, keep)": f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}{kind} {{{numbers}}}, %{count}, %{count + 1}, "
        f'p, 1, 1{transposes}; }}" : {registers} : "l"(a), "l"(b), "r"(keep))',
    }
    return nvrtc.compile_cubin(("sm90.cuh", "e4m3.cuh", "gemm_sm90.cu"), defines, "sm_90a")


def _name(variant: Variant) -> str:
    return f"gemm_{PTX_TYPES[variant.inputs]}_{variant.job.name.lower()}" + "_blockwise" * variant.blockwise


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.CUfunction:
    nvrtc.enter_context(torch.device("cuda", device))
    return nvrtc.load(compile_variant(variant), _name(variant), variant.shared_bytes)


def tensor_map(x: Tensor | None, box_rows: int, box_bytes: int = 128) -> bytes:
    if x is None:
        return b""
    if not x.is_contiguous():
        raise ValueError(f"a GEMM got shape {tuple(x.shape)} with strides {x.stride()}; make it contiguous")
    return _encode(x.data_ptr(), x.numel() // x.shape[-1], x.shape[-1], x.itemsize, box_rows, box_bytes)


@functools.lru_cache(maxsize=8192)  # the allocator hands out the same addresses in every step
def _encode(address: int, rows: int, columns: int, item_bytes: int, box_rows: int, box_bytes: int) -> bytes:
    """Coordinates (column, row, window, FAR) name row `row + window - FAR`, as `Box` in sm90.cuh expects.

    Strides are unsigned, so the last one subtracts by overflowing 64 bits. Moving the address back
    instead would fault: a load that is cut off touches it.
    """
    kind = {1: "UINT8", 2: "BFLOAT16", 4: "FLOAT32"}[item_bytes]  # the type matters only for adding
    stride = columns * item_bytes
    encoded = nvrtc.call(
        driver.cuTensorMapEncodeTiled,
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        4,
        address,
        [driver.cuuint64_t(size) for size in (columns, FAR, rows + 1, FAR + 1)],
        [driver.cuuint64_t(size) for size in (stride, stride, 2**64 // FAR - stride)],
        [driver.cuuint32_t(size) for size in (box_bytes // item_bytes, box_rows, 1, 1)],
        [driver.cuuint32_t(1)] * 4,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{'128B' if box_bytes == 128 else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), 128)
