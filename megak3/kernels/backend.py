"""Which of an op's backends runs: its reference, its kernels, or, on the meta device, its cost function."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megak3.errors import ConfigError

logger = logging.getLogger("megak3")

SMALL = 2**22  # bytes that a kernel copies from the host, and not a copy engine
LEAST_SHARED = 99 * 1024  # bytes of shared memory for a block, on the smallest GPUs that the kernels run on


def choose(op: str, x: Tensor, **why_not: str | None) -> str:
    """The backend that runs `op` on `x`: "meta", "reference", or the first in `why_not` that has no reason.

    `why_not` names the op's kernels, fastest first, each with the reason why they cannot take this call, or
    None. An op that names none has Triton kernels that take every call.
    """
    if x.is_meta:
        if reason := why_not.get("triton"):  # the last resort before plain torch
            ledger().unfused(op, reason)
        return "meta"
    forced = forced_backend()
    if forced == "reference" or (forced == "auto" and not x.is_cuda):
        return "reference"
    if x.dtype == torch.float64:
        report_slow_path(op, "the kernels do not compute in float64")
        return "reference"
    if not why_not:
        return "triton"
    for backend, reason in why_not.items():
        if not reason:
            return backend
        report_slow_path(op, reason)
    return "reference"


def forced_backend() -> str:
    """MEGAK3_KERNELS=reference forces plain torch; =triton forces the kernels, for Triton's interpreter.

    =portable forces them too, and makes any GPU pass for an L40S, to try the paths that Hopper never takes.
    """
    forced = os.environ.get("MEGAK3_KERNELS", "auto")
    if forced not in ("auto", "reference", "triton", "portable"):
        raise ConfigError(f"MEGAK3_KERNELS={forced!r} must be auto, reference, triton or portable")
    return forced


@functools.cache
def report_slow_path(op: str, reason: str) -> None:
    logger.warning("%s runs on its slow path: %s", op, reason)


class Chip(NamedTuple):
    architecture: str
    """A GPU's compute capability, such as sm90 for Hopper; otherwise the device's type."""
    processors: int
    shared_memory: int
    """Bytes that one block may ask for."""


def chip(device: torch.device) -> Chip:
    """All that the ops ask about a device. Cost functions divide their work as on an H100."""
    real = _real_chip(device)
    if forced_backend() == "portable":
        return Chip("sm89", real.processors, LEAST_SHARED)
    return real._replace(architecture=_PLANNED.get()) if real.architecture == "meta" else real


_PLANNED: ContextVar[str] = ContextVar("planned", default="sm90")


@contextmanager
def planning_for(architecture: str) -> Iterator[None]:
    """Ops on the meta device cost what they would on such a GPU. Outside of this, that is Hopper."""
    token = _PLANNED.set(architecture)
    try:
        yield
    finally:
        _PLANNED.reset(token)


@functools.cache
def _real_chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(device.type, 132 if device.type == "meta" else 1, 0)
    gpu: Any = torch.cuda.get_device_properties(device)
    return Chip(f"sm{gpu.major}{gpu.minor}", gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


class Ledger:
    """Where cost functions report. This one counts no work; the planner's does."""

    source_bytes = 0
    """Memory traffic that each further AttnRes source would add."""
    pinned = 0
    """Bytes of pinned host memory that were asked for."""

    def launch(self, tensors: Sequence[Tensor | None], **flops: float) -> None:
        """One kernel reads or writes each of `tensors` once, and does `flops` of each kind of work."""

    def unfused(self, op: str, reason: str) -> None:
        """The cost that follows is a kernel's, but a GPU would run plain torch."""

    def mark(self) -> int:
        """An event after the current stream's work so far."""
        return 0

    def wait(self, event: int) -> None:
        """The current stream waits for it."""

    def read(self, entries: int = 0) -> None:
        """The host waits for the current stream, and then works on a table of so many entries."""

    def beside(self, after: int) -> AbstractContextManager[object]:
        """A context whose work runs on a side stream, from that event on."""
        return nullcontext()


_LEDGER: ContextVar[Ledger] = ContextVar("ledger")


def ledger() -> Ledger:
    """Autograd runs the meta device's backward in the calling thread, so backward finds the same one."""
    return _LEDGER.get(Ledger())


@contextmanager
def reporting_to(target: Ledger) -> Iterator[None]:
    token = _LEDGER.set(target)
    try:
        yield
    finally:
        _LEDGER.reset(token)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to accumulate in: float32, except that float64 stays float64."""
    return torch.promote_types(dtype, torch.float32)


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without making the host wait for the GPU."""
    if device.type != "cuda":
        return host.to(device)
    if not 0 < host.nbytes <= SMALL or forced_backend() == "reference":
        return host.pin_memory().to(device, non_blocking=True)
    from megak3.kernels._triton import mapped

    return mapped.upload(host, device)


def download(x: Tensor) -> Callable[[], Tensor]:
    """Start to copy a small, contiguous int32 tensor to the host. The result waits for it, and gives it."""
    if not x.is_cuda or forced_backend() == "reference":
        return x.cpu
    from megak3.kernels._triton import mapped

    return mapped.download(x)
