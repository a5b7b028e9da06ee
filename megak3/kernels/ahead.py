"""Compiles on all cores: work is run once with its kernels left out, to learn which ones it needs.

Floats that a left-out kernel should have written stay arbitrary, NaN included, which every op tolerates.
Integers must be right, since they become addresses and sizes: kernels marked `indexing` really run.
"""

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from megak3 import progress

Kernel = TypeVar("Kernel")

_indexing: set[int] = set()
_active: list["_Jobs"] = []


def indexing(kernel: Kernel) -> Kernel:
    """Marks a Triton kernel whose results are used as indices, or are read by the host."""
    _indexing.add(id(kernel))
    return kernel


def left_out(load: Callable[..., object], *arguments: Hashable) -> bool:
    """Whether to skip a launch of a CUDA C++ kernel. `load(*arguments)`, which caches it, then runs soon."""
    if _active:
        _active[0].start(load, *arguments)
    return bool(_active)


@contextmanager
def compiling_only(device: torch.device) -> Iterator[None]:
    """All that is computed inside is void. Afterwards, the same work compiles and loads nothing."""
    if device.type != "cuda":
        yield
        return
    with ThreadPoolExecutor(_cores(), initializer=torch.cuda.set_device, initargs=(_index(device),)) as pool:
        _active.append(jobs := _Jobs(pool))
        try:
            with triton_launches_left_out(pool) as kernels:
                yield
        finally:
            _active.clear()
        for kernel in kernels:
            jobs.start(getattr, kernel, "run")  # loads it, and has the C compiler build its launcher
        for _ in as_completed(jobs.started.values()):  # an error comes back at the first real launch
            progress.advance()


@contextmanager
def triton_launches_left_out(pool: ThreadPoolExecutor) -> Iterator[set[Any]]:
    """Only this package's kernels are left out. The set has them, compiled, once the context has ended."""
    import triton

    launch, coming, kernels = triton.JITFunction.run, set(), set[Any]()

    def run(kernel: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        skipped = kernel.fn.__module__.startswith("megak3.") and id(kernel) not in _indexing
        compiled = launch(kernel, *args, warmup=warmup or skipped, **options)
        if kernel.fn.__module__.startswith("megak3."):
            coming.add(compiled)
        return compiled

    triton.JITFunction.run = run
    try:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            yield kernels
            for _ in as_completed(x.future for x in coming if isinstance(x, triton.FutureKernel)):
                progress.advance()
    finally:
        triton.JITFunction.run = launch
    kernels.update(x.result() if isinstance(x, triton.FutureKernel) else x for x in coming)


class _Jobs:
    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self.pool, self.started = pool, dict[Hashable, Future[object]]()

    def start(self, function: Callable[..., object], *arguments: Hashable) -> None:
        if (job := (function, *arguments)) not in self.started:
            self.started[job] = self.pool.submit(function, *arguments)


def _cores() -> int:
    return min(16, len(os.sched_getaffinity(0)))  # with more, the threads only queue for Python's lock


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index
