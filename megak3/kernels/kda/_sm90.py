"""Compiles and launches the Hopper kernels, _sweep_sm90.cu and _backward_sm90.cu."""

import functools
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum

import torch
from cuda.bindings import driver
from torch import Tensor

from megak3.kernels._cuda import nvrtc
from megak3.kernels._cuda.gemm import tensor_map
from megak3.kernels.ahead import left_out
from megak3.kernels.kda._segments import Segments
from megak3.kernels.kda.plan import CHUNK

SHARED_BYTES, THREADS = 226 * 1024, 256

# The fields of Problem in _chunk_sm90.cuh. Each matrix has the rows of its boxes.
MATRICES = dict.fromkeys(("gate", "k", "q"), CHUNK) | dict.fromkeys(("d_gate", "d_k", "d_q"), 16)
MATRICES |= dict.fromkeys(("incoming", "outgoing", "written", "states"), CHUNK)
POINTERS = (
    "segments",
    "beta",
    "a_log",
    "dt_bias",
    "first",
    "last",
    "transitions",
    "d_a_log",
    "d_dt_bias",
    "d_beta",
)
PROBLEM = struct.Struct("128s" * len(MATRICES) + f"{len(POINTERS)}Qfi40x")


class Job(IntEnum):
    """The first four are the sweep's."""

    OUTPUT = 0
    STATES = 1
    TRANSITIONS = 2
    BACK = 3
    GRADIENTS = 4


class Hopper:
    """Every launch prepares the chunks anew, in shared memory. See `Kernels`."""

    def __init__(
        self, lower_bound: float, segments: Segments, inputs: Sequence[Tensor], backward: bool
    ) -> None:
        self.segments, self.lower_bound, self.inputs = segments, lower_bound, inputs
        q, k, v, gate, beta, a_log, dt_bias = inputs
        self.v = v.flatten(1)
        self.common = {"q": q.flatten(1), "k": k.flatten(1), "gate": gate.flatten(1), "beta": beta}
        self.common |= {"a_log": a_log, "dt_bias": dt_bias, "segments": segments.plan.segments}

    def summarize(self, transitions: Tensor, added: Tensor) -> None:
        self._launch(Job.TRANSITIONS, incoming=self.v, last=added, transitions=transitions)

    def output(self, first: Tensor | None, last: Tensor | None, out: Tensor) -> None:
        self._launch(Job.OUTPUT, incoming=self.v, outgoing=out.flatten(1), first=first, last=last)

    def summarize_back(self, d_out: Tensor, added: Tensor) -> None:
        self._launch(Job.BACK, incoming=d_out.flatten(1), last=added)

    def gradients(
        self,
        d_out: Tensor,
        first: Tensor | None,
        d_last: Tensor | None,
        d_first: Tensor | None,
        room: Callable[[int], Tensor],
    ) -> tuple[Tensor, Tensor]:
        segments = self.segments
        states, written = (segments.per_chunk(rows, segments.dim) for rows in (segments.dim, CHUNK))
        self._launch(Job.STATES, incoming=self.v, outgoing=written, states=states, first=first)
        *per_channel, d_beta = map(room, range(5))
        d_q, d_k, d_v, d_gate = (x.flatten(1) for x in per_channel)
        d_a_log, d_dt_bias = self.inputs[5].new_empty(2, segments.count, segments.heads, segments.dim)
        self._launch(
            Job.GRADIENTS, incoming=d_out.flatten(1), outgoing=d_v, states=states, written=written,
            first=d_last, last=d_first, d_q=d_q, d_k=d_k, d_gate=d_gate, d_beta=d_beta,
            d_a_log=d_a_log, d_dt_bias=d_dt_bias,
        )  # fmt: skip
        return d_a_log, d_dt_bias

    def _launch(self, job: Job, **given: Tensor | None) -> None:
        device, heads, tensors = self.segments.device, self.segments.heads, given | self.common
        if left_out(_kernel, job, device.index):
            return
        nvrtc.enter_context(device)
        problem = PROBLEM.pack(
            *(tensor_map(tensors.get(name), rows) for name, rows in MATRICES.items()),
            *(0 if x is None else x.data_ptr() for x in map(tensors.get, POINTERS)),
            *(self.lower_bound, heads),
        )
        blocks = self.segments.count * heads
        nvrtc.launch(_kernel(job, device.index), device, blocks, THREADS, SHARED_BYTES, problem)


def compile_job(job: Job) -> bytes:
    """The cubin. Needs no GPU."""
    defines = {each.name: each.value for each in Job} | {
        "JOB": job.value,
        "NAME": _name(job),
        "HALF_OUTPUT": 0,
    }
    defines |= {f"WGMMA_SHARED_{n}": _wgmma(n, registers=False) for n in (32, 64, 96)}
    defines |= {f"WGMMA_REGISTERS_{n}": _wgmma(n, registers=True) for n in (64, 128)}
    own = (
        "instructions_sm90.cuh",
        "chunk_sm90.cuh",
        "backward_sm90.cu" if job == Job.GRADIENTS else "sweep_sm90.cu",
    )
    return nvrtc.compile_cubin(("sm90.cuh", *(f"../kda/_{file}" for file in own)), defines, "sm_90a")


def _wgmma(columns: int, registers: bool) -> str:
    """The body of a `wgmma` in _instructions_sm90.cuh. The instruction names each of its accumulators."""
    sums = [f'"+f"(sums[{i}])' for i in range(columns // 2)]
    a = [f'"r"(a[{i}])' for i in range(4)] if registers else ['"l"(a)']
    rest = ['"l"(b)', '"r"(int(keep))', *([] if registers else ['"n"(int(A_DOWN))']), '"n"(int(B_DOWN))']
    numbers = (f"%{i}" for i in range(len(sums + a + rest)))
    to, left, (b, keep, *down) = (
        ", ".join(next(numbers) for _ in sums),
        ", ".join(next(numbers) for _ in a),
        numbers,
    )
    operands = ", ".join([f"{{{to}}}", f"{{{left}}}" if registers else left, b, "p, 1, 1", *down])
    return (
        f'PTX("{{ .reg .pred p; setp.ne.b32 p, {keep}, 0; '
        f'wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16 {operands}; }}" '
        f": {', '.join(sums)} : {', '.join(a + rest)})"
    )


def _name(job: Job) -> str:
    return f"kda_{job.name.lower()}"


@functools.cache
def _kernel(job: Job, device: int) -> driver.CUfunction:
    nvrtc.enter_context(torch.device("cuda", device))
    return nvrtc.load(compile_job(job), _name(job), SHARED_BYTES)
