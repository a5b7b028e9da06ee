"""CUDA graphs for a function of one table of numbers."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from megak3.kernels.backend import upload
from megak3.kernels.fp8 import Fp8
from megak3.kernels.weight import format_of

ROOM = 8 * 2**30  # bytes


class Graphs:
    """The first call with a key runs as usual, which compiles its kernels. The second is captured."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.clear()

    def clear(self) -> None:
        self._seen: set[Hashable] = set()
        self.release()

    def release(self) -> None:
        """Give their memory back. A key that has run is captured again at its next call."""
        self._captured: dict[Hashable, tuple[Any, Tensor, Tensor]] = {}
        self._memory = torch.cuda.graph_pool_handle()  # shared: each result is read before the next call

    def __call__(self, key: Hashable, function: Callable[[Tensor], Tensor], host: Tensor) -> Tensor:
        if key not in self._seen:
            self._seen.add(key)
            return function(upload(host, self.device))
        if key not in self._captured:
            self._captured[key] = self._capture(function, torch.empty_like(host, device=self.device))
        graph, table, result = self._captured[key]
        table.copy_(host, non_blocking=True)
        graph.replay()
        return result

    def _capture(self, function: Callable[[Tensor], Tensor], table: Tensor) -> tuple[Any, Tensor, Tensor]:
        # Not `torch.cuda.graph`, which would empty the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        if torch.cuda.mem_get_info(self.device)[0] < ROOM:  # a capture cannot take cached memory back
            torch.cuda.empty_cache()
        with torch.cuda.stream(_stream(self.device)):
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                result = function(table)
            finally:
                graph.capture_end()
        return graph, table, result


def addresses(model: nn.Module) -> Hashable:
    """What graphs of this model have fixed. It stays equal while its weights only change in place."""
    tensors = [*model.parameters(), *model.buffers()]
    formats = [format_of(x) for x in tensors]
    if any(isinstance(x, Fp8) for x in formats):  # each update makes new quantised copies
        return object()
    switches = tuple(getattr(x, "enabled", None) for x in (*formats, *model.modules()))
    return tuple(x.data_ptr() for x in tensors), tuple(map(type, formats)), switches


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
