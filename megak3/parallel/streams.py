"""Work beside the computation: a second CUDA stream, and the host memory that it may copy to."""

import mmap
from collections.abc import Callable
from functools import cache, partial
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels.backend import ledger


def host_empty(like: Tensor) -> Tensor:
    """Host memory for a copy of `like`, pinned if that is on a GPU."""
    if like.is_meta:
        ledger().pinned += 1 << (like.nbytes - 1).bit_length()  # as torch rounds pinned memory
        return torch.empty((), dtype=like.dtype).expand(like.shape)
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)


class HostBuffer:
    """Zero bytes, pinned for a GPU until `close`. torch would round their number up to a power of two."""

    _pinned: ClassVar[set["HostBuffer"]] = set()  # pinned pages must outlive an owner that forgets to close

    def __init__(self, size: int, device: torch.device) -> None:
        pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
        self.device, self.data = device, torch.frombuffer(pages, dtype=torch.uint8)[:size]
        if size and device.type == "cuda":
            with torch.cuda.device(device):
                status = int(torch.cuda.cudart().cudaHostRegister(self.data.data_ptr(), size, 0))
            if status:
                raise ConfigError(
                    f"cannot pin {size / 2**30:,.1f} GiB of host memory (CUDA error {status}); use more "
                    "ranks: `megak3 plan` says what a host needs"
                )
            self._pinned.add(self)

    def close(self) -> None:
        if self in self._pinned:
            self._pinned.remove(self)
            torch.cuda.cudart().cudaHostUnregister(self.data.data_ptr())


T = TypeVar("T")


class SideStream:
    """A second CUDA stream. On the CPU, work simply runs at once.

    Memory is safe without `record_stream` if what the side reads stays alive until it is joined, and what
    the side allocates is not freed between a `fork` and the work that follows it.
    """

    def __init__(self, device: torch.device, *, urgent: bool = False) -> None:
        self._stream = torch.cuda.Stream(device, priority=-urgent) if device.type == "cuda" else None
        self._forked = 0  # on the meta device, the planner's ledger follows the streams

    def fork(self) -> None:
        """The side's next work follows what the main stream has queued by now."""
        if self._stream is None:
            self._forked = ledger().mark()
        else:
            self._stream.wait_stream(torch.cuda.current_stream())

    def run(self, work: Callable[[], T], *, fork: bool = True) -> Callable[[], T]:
        """Start `work`. The function that is returned makes the main stream wait, and gives the result.

        It also keeps `work`, and so its tensors, from being freed while the side stream may use them.
        """
        if fork:
            self.fork()
        with torch.cuda.stream(self._stream) if self._stream else ledger().beside(self._forked):
            result = work()
            wait = (
                self._stream.record_event().wait if self._stream else partial(ledger().wait, ledger().mark())
            )
        reading = work if self._stream else None

        def join(keep_alive: object = reading) -> T:
            wait()
            return result

        return join


def branch(work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """`SideStream.run` in a CUDA graph's capture, where it costs the host nothing. Else it runs at once."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return _branch_stream(device).run(work)
    result = work()
    return lambda: result


_branch_stream = cache(SideStream)


def adopt(*tensors: Tensor) -> None:
    """Tensors that a side stream made may now be freed at any time: the allocator waits for this stream."""
    for x in tensors:
        if x.is_cuda:
            x.record_stream(torch.cuda.current_stream())
