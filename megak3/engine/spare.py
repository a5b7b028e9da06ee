"""The training state while a feed has the GPU: gradient memory is lent, and optimizer state can leave."""

import errno
import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from megak3 import progress
from megak3.checkpoint.format import State
from megak3.engine.policy import MemoryConfig
from megak3.errors import ConfigError, TrainingError
from megak3.parallel.sharding import Piece
from megak3.parallel.streams import HostBuffer
from megak3.parallel.zero import Zero

CHUNK = 2**28  # bytes that go to a file, or come from it, at a time


class SpareMemory:
    """For use between an update and the next backward pass, when the gradients mean nothing.

    Only storages are emptied and filled again, so all views of the state stay valid.
    """

    def __init__(self, device: torch.device, memory: MemoryConfig, zero: Zero | None = None) -> None:
        def leaves(x: Tensor) -> bool:
            return memory.offload_for_generation and (
                x.device.type == device.type or bool(memory.offload_dir)
            )

        self.device, self._grads = device, zero.grad_memory() if zero else []
        self._clear_grads = zero.clear_grads if zero else lambda: None
        self._state = [
            x for bucket in (zero.trained if zero else ()) for x in bucket.state.values() if leaves(x)
        ]
        self._freed = [*self._state, *filter(leaves, self._grads)]
        *self._starts, size = accumulate((x.nbytes for x in self._state), initial=0)
        self._place: _Host | _File | None = None
        if size:
            self._place = (
                _File(memory.offload_dir, size, device) if memory.offload_dir else _Host(size, device)
            )
        self._away, self._moving = False, threading.Lock()

    @contextmanager
    def buffers(self, count: int, size: int) -> Iterator[list[Tensor]]:
        """Of `size` bytes each, on the device. They are new only if the gradients' memory lacks the room."""
        own = (x.view(torch.uint8) for x in self._grads if x.device.type == self.device.type)
        lent = [x[at : at + size] for x in own for at in range(0, min(len(x) - size + 1, count * size), size)]
        new = [torch.empty(size, dtype=torch.uint8, device=self.device) for _ in range(len(lent), count)]
        try:
            yield lent[:count] + new
        finally:
            self._clear_grads()

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """As far as the recipe asks for it. The gradients come back as zeros."""
        self._leave()
        try:
            yield
        except BaseException:
            with suppress(Exception):  # the room may still be taken, and the first error says more
                self._return()
            raise
        self._return()

    @contextmanager
    def readable(self, state: State) -> Iterator[State]:
        """For a save from any thread: the pieces where they are now. They stay there meanwhile."""
        with self._moving:
            if not (self._away and self._place):
                yield state
                return
            whole = self._place.mapped()
            starts = {x.untyped_storage(): start for x, start in zip(self._state, self._starts, strict=True)}

            def moved(piece: Piece) -> Piece:
                if (start := starts.get((data := piece.data).untyped_storage())) is None:
                    return piece
                there = whole.narrow(0, start + int(data.storage_offset()) * data.itemsize, data.nbytes)
                return replace(piece, data=there.view(data.dtype).view(data.shape))

            yield {kind: list(map(moved, pieces)) for kind, pieces in state.items()}

    def close(self) -> None:
        if self._place:
            self._place.close()

    def _leave(self) -> None:
        with self._moving:
            if self._freed:
                self._settle()
            if self._place:
                self._place.write([x.view(torch.uint8) for x in self._state])
            for x in self._freed:
                x.untyped_storage().resize_(0)
            self._away = bool(self._freed)
        if self._away and self.device.type == "cuda":
            torch.cuda.empty_cache()
            if not all(x.is_cuda for x in self._freed):
                torch._C._host_emptyCache()

    def _return(self) -> None:
        with self._moving:
            if not self._away:
                return
            for x in self._freed:
                x.untyped_storage().resize_(x.nbytes)
            if self._place:
                self._place.read([x.view(torch.uint8) for x in self._state])
            self._clear_grads()
            self._settle()
            self._away = False

    def _settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


class _Host(HostBuffer):
    def write(self, tensors: list[Tensor]) -> None:
        for x, place in zip(tensors, self.data.split(list(map(len, tensors))), strict=True):
            place.copy_(x)

    def read(self, tensors: list[Tensor]) -> None:
        for x, place in zip(tensors, self.data.split(list(map(len, tensors))), strict=True):
            x.copy_(place)

    def mapped(self) -> Tensor:
        return self.data


class _File:
    """It has no name, so it goes with its process, however that ends. All its room is taken at the start."""

    def __init__(self, folder: Path, size: int, device: torch.device) -> None:
        self.folder, self.size = folder, size
        try:
            self.file = tempfile.TemporaryFile(prefix="megak3-", dir=folder)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(
                f"memory.offload_dir={folder}: {error.strerror}; name a directory that each node can write"
            ) from error
        try:
            os.posix_fallocate(self.file.fileno(), 0, size)
        except OSError as error:
            self.file.close()
            raise ConfigError(self._problem(error)) from error
        self.passage = HostBuffer(min(size, CHUNK), device)

    def write(self, tensors: list[Tensor]) -> None:
        with self._chunks(tensors) as chunks:
            for chunk, passage in chunks:
                self.file.write(passage.copy_(chunk).numpy().data)
                progress.advance()
            self.file.flush()
            os.fdatasync(self.file.fileno())  # only clean pages can leave the page cache

    def read(self, tensors: list[Tensor]) -> None:
        with self._chunks(tensors) as chunks:
            for chunk, passage in chunks:
                if self.file.readinto(passage.numpy().data) != len(chunk):
                    raise OSError(errno.EIO, "the file was cut short")
                chunk.copy_(passage)
                progress.advance()

    def mapped(self) -> Tensor:
        return torch.frombuffer(mmap.mmap(self.file.fileno(), self.size), dtype=torch.uint8)

    def close(self) -> None:
        self.passage.close()
        with suppress(OSError):  # what a failed write left behind
            self.file.close()

    @contextmanager
    def _chunks(self, tensors: list[Tensor]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        try:
            self.file.seek(0)
            yield [(chunk, self.passage.data[: len(chunk)]) for x in tensors for chunk in x.split(CHUNK)]
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise TrainingError(f"{self._problem(error)}. The run's checkpoints are kept") from error

    def _problem(self, error: OSError) -> str:
        return (
            f"memory.offload_dir={self.folder} cannot hold a rank's {self.size / 2**30:,.2f} GiB of "
            f"optimizer state: {error.strerror}; free some space there, or name another disk"
        )
