"""Runs a function on every rank, in processes of its own, so that a crash or a hang costs one result."""

import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist

from megak3.engine.launch import choose_gloo_interface, fresh_keys, pick_device, reach_store
from megak3.processes import follow_parent

POLL = 0.2  # seconds between looks at the other nodes


@dataclass(frozen=True)
class Outcome:
    status: str
    """ok, out of memory, timed out or failed."""
    error: str | None
    results: list[Any]
    """By rank, on the first launched process only."""


class Jobs:
    """Each process that the launcher started makes one of these, and starts `nproc` ranks for every job."""

    def __init__(
        self, nproc: int, index: int, count: int, connect: Callable[[], dist.Store], store: dist.Store
    ) -> None:
        self.nproc, self.index, self.count, self.world_size = nproc, index, count, nproc * count
        self._connect, self._store, self._started = connect, store, 0
        self._context = multiprocessing.get_context("forkserver")  # it starts a rank in a moment
        self._context.set_forkserver_preload(["megak3.planner.profile"])

    def run(self, function: Callable[[], Any], device: str, timeout: float) -> Outcome:
        """`function` must be picklable and return JSON. It runs with torch's default group formed."""
        self._started += 1
        prefix = f"job{self._started}"
        store = dist.PrefixStore(prefix, self._store)
        ranks = [
            self._context.Process(
                target=_rank_main, args=(function, device, self._connect, prefix, self._environment(local))
            )
            for local in range(self.nproc)
        ]
        try:
            for process in ranks:
                process.start()
            _watch(ranks, store, timeout)
        finally:
            for process in (process for process in ranks if process.pid):
                process.kill()
                process.join()
        store.set(f"ended{self.index}", "")
        store.wait([f"ended{index}" for index in range(self.count)], timedelta(seconds=timeout + 600))
        if store.check(["failure"]):
            return Outcome(*json.loads(store.get("failure")), results=[])  # type: ignore[misc]
        wanted = range(self.world_size if self.index == 0 else 0)
        return Outcome("ok", None, [json.loads(store.get(f"result{rank}")) for rank in wanted])

    def _environment(self, local: int) -> dict[str, str]:
        here = self.nproc * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        numbers = {
            "RANK": self.index * self.nproc + local,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": int(os.environ.get("LOCAL_RANK", "0")) * self.nproc + local,
            "LOCAL_WORLD_SIZE": here,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1 if here > 1 else torch.get_num_threads()),
        }
        return dict(os.environ) | {name: str(number) for name, number in numbers.items()}


@contextmanager
def open_jobs(nproc: int) -> Iterator[Jobs]:
    """Ranks meet in the launcher's store, or in a file when there is no launcher."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        with tempfile.TemporaryDirectory() as folder:
            connect = partial(_file_store, os.path.join(folder, "store"))
            yield Jobs(nproc, 0, 1, connect, connect())
        return
    (shared, index), count = reach_store(), int(os.environ["WORLD_SIZE"])
    attempt = fresh_keys(shared, index, count)
    choose_gloo_interface(attempt, index)
    prefix = attempt.compare_set("prefix", "", f"profile{time.time_ns()}").decode()
    connect = partial(_launcher_store, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)
    yield Jobs(nproc, index, count, connect, connect())
    if index:
        attempt.set(f"left{index}", "")
    else:  # the store may live in this process
        attempt.wait([f"left{other}" for other in range(1, count)])


def _file_store(path: str) -> dist.Store:
    return dist.FileStore(path, -1)


def _launcher_store(host: str, port: int, prefix: str) -> dist.Store:
    return dist.PrefixStore(prefix, dist.TCPStore(host, port))


def _watch(ranks: list[Any], store: dist.Store, timeout: float) -> None:
    """Return when this process's ranks have ended, or when any rank anywhere has failed."""
    deadline = time.monotonic() + timeout
    while True:
        failed, codes = store.check(["failure"]), [process.exitcode for process in ranks]
        if -signal.SIGKILL in codes:  # its peers' complaints would hide the cause
            store.set(
                "failure", json.dumps(["out of memory", "a rank was killed, as when host memory runs out"])
            )
        elif code := next((code for code in codes if code), None):
            _fail(store, "failed", f"a rank ended with exit code {code}")
        elif None in codes and time.monotonic() > deadline:
            _fail(store, "timed out", f"not done after {timeout:g} s; raise --timeout")
        elif None in codes and not failed:
            wait([p.sentinel for p, code in zip(ranks, codes, strict=True) if code is None], POLL)
            continue
        return


def _fail(store: dist.Store, status: str, error: str) -> None:
    store.compare_set("failure", "", json.dumps([status, error]))  # the first failure is the cause


def _rank_main(
    function: Callable[[], Any],
    device: str,
    connect: Callable[[], dist.Store],
    prefix: str,
    environment: dict[str, str],
) -> None:
    follow_parent()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    store, rank, size = (
        dist.PrefixStore(prefix, connect()),
        int(environment["RANK"]),
        int(environment["WORLD_SIZE"]),
    )
    try:
        backend = "nccl" if pick_device(device).type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.PrefixStore("group", store), rank=rank, world_size=size)
        store.set(f"result{rank}", json.dumps(function()))
        store.wait([f"result{peer}" for peer in range(size)])  # peers may still be receiving from this rank
    except Exception as error:
        no_room = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(
            error
        )
        _fail(
            store, "out of memory" if no_room else "failed", f"rank {rank}: {type(error).__name__}: {error}"
        )
        os._exit(1)
    os._exit(0)
