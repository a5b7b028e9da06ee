"""Piecewise CUDA graphs: all work is captured but for that whose launches depend on the documents' lengths.

An op allocates its results, and fills them through `eagerly`. In a capture that ends one graph and begins
the next, and every replay calls the op's Python between the two.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels.packing import Packing

T = TypeVar("T")

_active: list["Capture"] = []


def capturing() -> bool:
    return bool(_active)


def eagerly(work: Callable[..., T], *arguments: object) -> T | None:
    """`work(*arguments)`: at once or, in a capture, in every replay. The result is then None.

    Tensors must come as arguments, or in tuples among them. A capture reuses their memory once the caller
    lets go of them, which a closure would prevent.
    """
    if not _active:
        return work(*arguments)
    _active[0].pause_for(partial(work, *map(_borrowed, arguments)))
    return None


class Capture:
    """Its graphs share one pool of memory, and so run in the order in which they were captured."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._pieces: list[Callable[[], object]] = []
        self._graph: Any = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Nothing inside runs on the GPU. Backward must stay on this thread."""
        torch.cuda.empty_cache()  # a capture cannot take cached memory back
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # two eager ops in a row
            self._begin()
            _active.append(self)
            try:
                yield
            finally:
                _active.clear()
                self._end()

    def pause_for(self, work: Callable[[], object]) -> None:
        self._end()
        self._pieces.append(work)
        self._begin()

    @torch.no_grad()
    def replay(self) -> None:
        for piece in self._pieces:
            piece()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads save and load
        self._graph = graph

    def _end(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.capture_end()
            self._pieces.append(graph.replay)


class OpenPacking(Packing):
    """Stands for every packing of so many tokens. Reading its documents in a capture is an error."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        self.tokens, self.device = tokens, device
        self._real = torch.empty(tokens, dtype=torch.bool, device=device)
        self._current: Packing | None = None

    def fill(self, packing: Packing) -> None:
        """For the next replay."""
        self._current = packing
        self._real.copy_(packing.real)

    @property
    def real(self) -> Tensor:
        return self._real

    def __getattr__(self, name: str) -> Any:
        if self._current is None:
            raise ConfigError(
                "cuda_graphs needs the fused KDA, convolution and attention kernels, but one of this model's "
                "layers is on its slow path, as a warning has said; turn cuda_graphs off"
            )
        return getattr(self._current, name)


def _borrowed(x: object) -> object:
    """The same memory, without a claim on it."""
    if type(x) is tuple:
        return tuple(map(_borrowed, x))
    if not isinstance(x, Tensor):
        return x
    owned = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), x.device, owned.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
