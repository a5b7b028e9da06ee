"""Shares numbered pieces of work among processes and nodes, and remembers those that are finished."""

import fcntl
import multiprocessing
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from megak3.data.agreement import warn
from megak3.data.executors import Executor
from megak3.errors import ConfigError, DataError
from megak3.processes import follow_parent

__all__ = ["Executor", "durable", "run_shards"]

_DONE = b"\1"
_ERRORS_SHOWN = 5
_SAID_AT_ONCE_FROM = 256  # shards; the end of such a job may be hours away


def run_shards(
    work: Callable[[int], None],
    count: int,
    folder: Path,
    *,
    workers: int,
    executor: Executor = Executor(),  # noqa: B008
    on_progress: Callable[[int], None] = lambda finished: None,
) -> None:
    """Returns once `work(i)` has, for every i below `count`, in any process with this `folder`.

    `work` must be picklable, and sync its output before it returns. It is run again if it was cut short.
    A `DataError` lets the other shards finish first; any other error ends the work at once.
    """
    if workers < 1:
        raise ConfigError(f"--workers {workers} must be at least 1")
    folder.mkdir(parents=True, exist_ok=True)
    job = _Job(work, count, folder.absolute(), min(workers, count), uuid.uuid4().hex)
    with job.ledger() as ledger:

        def finished() -> int:
            on_progress(done := os.pread(ledger, count, 0).count(_DONE))
            return done

        if finished() == count:
            return
        if executor.kind != "local":
            executor.run(job.serve, job.workers, job.folder / f"logs-{job.launch}", finished, count)
        elif job.workers > 1:
            _run_processes(job, finished)
        else:
            job.claim(ledger, 0, finished)
        if left := count - finished():
            raise DataError(job.why(left))


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which is synced at the end."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@dataclass(frozen=True)
class _Job:
    work: Callable[[int], None]
    count: int
    folder: Path
    workers: int
    launch: str
    """Failures count for one launch only, since the user may have mended the file."""

    @contextmanager
    def ledger(self) -> Iterator[int]:
        """Byte i says whether shard i is finished, and its lock is held by whoever works on it."""
        ledger = os.open(self.folder / "finished", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            yield ledger
        finally:
            os.close(ledger)

    def serve(self, worker: int) -> None:
        with self.ledger() as ledger:
            self.claim(ledger, worker, lambda: None)

    def claim(self, ledger: int, worker: int, after_each: Callable[[], object]) -> None:
        """The second round waits for the shards that others hold, and takes over from those who died."""
        first = worker * self.count // self.workers
        for patient in (False, True):
            for shard in chain(range(first, self.count), range(first)):
                if os.pread(ledger, 1, shard) != _DONE and self._lock(ledger, shard, patient):
                    if os.pread(ledger, 1, shard) != _DONE and self._succeeds(shard):
                        os.pwrite(ledger, _DONE, shard)
                        os.fsync(ledger)
                    fcntl.lockf(ledger, fcntl.LOCK_UN, 1, shard)
                    after_each()

    def _lock(self, ledger: int, shard: int, patient: bool) -> bool:
        try:
            fcntl.lockf(ledger, fcntl.LOCK_EX | (0 if patient else fcntl.LOCK_NB), 1, shard)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            raise DataError(
                f"cannot lock in {self.folder}: {error.strerror}. Put --out on a file system with POSIX locks"
            ) from error
        return True

    def _succeeds(self, shard: int) -> bool:
        failure = self.folder / f"failed-{self.launch}-{shard:09}"
        if failure.exists():
            return False
        try:
            self.work(shard)
        except DataError as error:
            if self.count > _SAID_AT_ONCE_FROM:
                warn(f"{error}\nThe other shards go on, and a rerun will take up this one")
            failure.write_text(str(error), "utf-8", "backslashreplace")
            return False
        return True

    def why(self, left: int) -> str:
        failures = sorted(self.folder.glob(f"failed-{self.launch}-*"))
        said = list(dict.fromkeys(path.read_text("utf-8") for path in failures))
        if len(said) > _ERRORS_SHOWN:
            said[_ERRORS_SHOWN:] = [f"and {len(said) - _ERRORS_SHOWN:,} more"]
        if len(failures) < left:
            said.append(f"the workers ended early; their logs are in {self.folder / f'logs-{self.launch}'}")
        if left < self.count:
            said.append(f"{self.count - left:,} of {self.count:,} shards are finished, and are kept")
        return "\n".join(said)


def _run_processes(job: _Job, poll: Callable[[], object]) -> None:
    """Not datatrove's local executor, which is an extra, and waits for ever for a worker that was killed."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(job.workers, multiprocessing.get_context("spawn"), initializer=follow_parent)
    try:
        running = {pool.submit(job.serve, worker) for worker in range(job.workers)}
        while running:
            ended, running = wait(running, 0.2, FIRST_EXCEPTION)
            for future in ended:
                future.result()
            poll()
    except BaseException as error:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        if isinstance(error, BrokenProcessPool):
            raise DataError(
                f"a worker was killed, perhaps for memory; try fewer than --workers {job.workers}"
            ) from error
        raise
    finally:
        pool.shutdown(cancel_futures=True)
