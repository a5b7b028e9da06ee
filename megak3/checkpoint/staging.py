"""A copy of the state in host memory, for a background thread to write out."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megak3.checkpoint.format import State
from megak3.errors import CheckpointError

_GAP = 4096  # padding up to this many bytes is copied along, which is cheaper than a second copy


@dataclass
class _Run:
    """Addresses [low, high) of one storage, bound for `start` in the host buffer."""

    storage: torch.UntypedStorage
    low: int
    high: int
    start: int

    @property
    def end(self) -> int:
        return self.start + self.high - self.low

    def source(self) -> Tensor:
        empty = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        return empty.set_(self.storage, self.low - self.storage.data_ptr(), (self.high - self.low,), (1,))


class Staging:
    """One reused buffer, pinned when the state is on a GPU. Neighbouring pieces travel in one copy."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._pinned = False
        self._state: State = {}
        self._addresses: dict[str, list[tuple[int, int]]] = {}
        self._starts: dict[tuple[str, int], int] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []

    def reserve(self, state: State) -> None:
        """Plan the copies and make room. Nothing is redone while the pieces stay where they are."""
        self._state = state  # which also keeps the addresses from being used for something else
        addresses = {kind: [(p.data.data_ptr(), p.data.nbytes) for p in state[kind]] for kind in state}
        if addresses == self._addresses:
            return
        runs = self._merge(addresses)
        if runs and runs[-1].end > len(self._buffer):
            gpu = next((run.storage.device for run in runs if run.storage.device.type == "cuda"), None)
            self._allocate(runs[-1].end, gpu)
        self._copies = [(self._buffer[run.start : run.end], run.source()) for run in runs]
        self._addresses = addresses

    def copy(self, state: State) -> None:
        self.reserve(state)
        for target, source in self._copies:
            target.copy_(source, non_blocking=True)
        for device in {source.device for _, source in self._copies if source.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

    def rows(self, kind: str, position: int, first: int, count: int) -> Tensor:
        """The bytes of some rows of a piece, as they were at the last `copy`."""
        data = self._state[kind][position].data
        row = math.prod(data.shape[1:]) * data.itemsize
        return self._buffer.narrow(0, self._starts[kind, position] + first * row, count * row)

    def release(self) -> None:
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._buffer.data_ptr())
        self._buffer, self._pinned = torch.empty(0, dtype=torch.uint8), False
        self._addresses, self._copies = {}, []

    def _merge(self, addresses: dict[str, list[tuple[int, int]]]) -> list[_Run]:
        spans = sorted((*span, kind, i) for kind in addresses for i, span in enumerate(addresses[kind]))
        runs: list[_Run] = []
        for low, nbytes, kind, position in spans:
            piece = self._state[kind][position]
            if not piece.data.is_contiguous():
                raise ValueError(f"a piece of {kind} {piece.part.name} is not contiguous")
            storage = piece.data.untyped_storage()
            if not runs or storage is not runs[-1].storage or low > runs[-1].high + _GAP:
                runs.append(_Run(storage, low, low, runs[-1].end if runs else 0))
            run = runs[-1]
            run.high = max(run.high, low + nbytes)
            self._starts[kind, position] = run.start + low - run.low
        return runs

    def _allocate(self, nbytes: int, gpu: torch.device | None) -> None:
        self.release()
        self._buffer = torch.zeros(nbytes, dtype=torch.uint8)  # touched now, not during the first copy
        if gpu is not None:  # torch's pinned allocator would round the size up to a power of two
            with torch.cuda.device(gpu):
                status = int(torch.cuda.cudart().cudaHostRegister(self._buffer.data_ptr(), nbytes, 0))
            if status:
                raise CheckpointError(
                    f"cannot pin {nbytes / 1e9:.1f} GB of host memory for checkpoints (CUDA error {status})"
                )
            self._pinned = True
