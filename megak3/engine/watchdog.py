"""Ends a job that makes no progress, and names the rank at fault.

At every tick, a rank that got further adds to one counter in the job's store. So a rank may wait for as long
as any other is at work. When the counter stands still, all ranks say where they are, and one of them judges.
"""

import json
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from megak3 import progress
from megak3.engine import launch, sentry
from megak3.engine.blame import NAMED, Report, blame
from megak3.engine.tracker import Tracker
from megak3.errors import ConfigError
from megak3.parallel import connect, group

DEFAULT_TIMEOUT = 600.0
_ALARM = 1 << 48  # added to the counter, which never gets that far by itself
_DISTRIBUTED = os.path.dirname(dist.__file__) + os.sep
_CONNECTING = {module.__file__ for module in (launch, connect, group)}


def check_timeout(timeout: float) -> None:
    if not (timeout == 0 or 1 <= timeout <= 1e7):
        raise ConfigError(f"--timeout {timeout:g} must be from 1 to 10,000,000 seconds, or 0 for no watchdog")


@contextmanager
def watched(out: str | os.PathLike[str], timeout: float) -> Iterator[Tracker]:
    """The meter for this rank's mesh. A `timeout` of 0 leaves the job unwatched."""
    check_timeout(timeout)
    if not timeout:
        yield Tracker()
        return
    watchdog = Watchdog(Path(out).absolute(), timeout)
    try:
        yield watchdog.tracker
    finally:
        watchdog.close()


class Watchdog:
    """One thread keeps time and another talks to the store, since a call to a frozen host never returns."""

    def __init__(self, out: Path, timeout: float) -> None:
        self.out, self.timeout, self.tick = out, timeout, min(timeout / 20, 5.0)
        self.answer = 1 + 3 * self.tick  # seconds in which every rank that can do so has heard and replied
        self.grace = 2 * self.answer + 2 * self.tick
        self.start_up = max(timeout, launch.SHORTEST_JOIN)
        self.sentry = sentry.Sentry(timeout, self.start_up, self.tick, self.grace)
        self.tracker = Tracker(self.sentry.board)
        self.host, self.size = socket.gethostname(), launch.world_size()
        self.sentry.post(sentry.HOST, self.host)
        self._identify(int(os.environ.get("RANK", "0")), time.strftime("%Y%m%d-%H%M%S"))
        self._main = threading.get_ident()
        self._store: dist.Store | None = None
        self._counter, self._quiet, self._conferring = 0, 0.0, False
        self._closed, self._ending = threading.Event(), threading.Lock()
        jobs = [self._keep_time, self._talk] if self.size > 1 else [self._keep_time]
        self._threads = [threading.Thread(target=job, name="watchdog", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self.sentry.close()
        self._closed.set()
        for thread in self._threads:  # if the job has been found hung, this waits for the end
            thread.join(self.grace)

    def _identify(self, rank: int, began: str) -> None:
        self.rank, self.folder = rank, self.out / "hangs" / began
        self.sentry.post(sentry.RANK, rank)
        self.sentry.post(sentry.FOLDER, self.folder)

    def _signs(self) -> tuple[int, ...]:
        return *self.tracker.signs(), progress.count(), len(sys.modules)  # imports can be slow, too

    @property
    def _patience(self) -> float:
        return self.timeout if self.tracker.step else self.start_up

    def _keep_time(self) -> None:
        """Ticks are counted, so a job that is suspended as a whole has not hung."""
        signs, pulse = None, 0
        while not self._closed.wait(self.tick):
            if self._ending.locked():
                return  # the sentry now sees to it that the end comes
            self.sentry.post(sentry.PULSE, pulse := pulse + 1)
            now = self._signs(), self._counter
            signs, self._quiet = now, self._quiet + self.tick if now == signs else 0.0
            if self._quiet >= self._patience + (self.grace if self.size > 1 else 0):
                self._end(self._verdict_alone(), True, lambda: None)

    def _talk(self) -> None:
        told = None
        while not self._closed.wait(self.tick):
            with suppress(RuntimeError, ValueError):  # the store is gone: the other thread ends any wait
                if not (store := self._store or self._connect()):
                    continue
                signs = self._signs()
                counter, told = store.add("progress", int(signs != told)), signs
                if counter >= _ALARM or (counter == self._counter and self._quiet >= self._patience):
                    self._confer(store)
                self._counter = counter
                store.set(f"heard/{self.rank}", json.dumps(Report(self.host, self._place())))

    def _connect(self) -> dist.Store | None:
        if dist.is_initialized():  # with a connection of our own: the main thread may block on its one
            shared: Any = dist.distributed_c10d._get_default_store()
            store = dist.PrefixStore("watchdog", shared.clone())
            self._identify(dist.get_rank(), store.compare_set("began", "", self.folder.name).decode())
            self._store = store
        return self._store

    def _confer(self, store: Any) -> NoReturn:
        def wait_until(condition: Callable[[], bool], seconds: float) -> None:
            deadline = time.monotonic() + seconds
            while not condition() and time.monotonic() < deadline:
                time.sleep(self.tick / 4)

        def read(kind: str, ranks: list[int]) -> dict[int, Report]:
            found = store.multi_get([f"{kind}/{rank}" for rank in ranks]) if ranks else []
            return {rank: Report(*json.loads(text)) for rank, text in zip(ranks, found, strict=True)}

        def leave_together() -> None:  # the launcher ends all ranks once one has left
            store.add("written", 1)
            wait_until(lambda: store.add("written", 0) >= store.add("answers", 0), self.answer)

        store.set(f"report/{self.rank}", json.dumps(self._report()))
        self._conferring = True
        store.append("answered", f"{self.rank} ")
        if judging := store.add("answers", 1) == 1:
            store.add("progress", _ALARM)
            wait_until(lambda: store.add("answers", 0) == self.size, self.answer)
            reports = read("report", [int(rank) for rank in store.get("answered").split()])
            silent = [rank for rank in range(self.size) if rank not in reports][:NAMED]
            heard = read("heard", [rank for rank in silent if store.check([f"heard/{rank}"])])
            store.set("verdict", blame(self.size, reports, heard))
        wait_until(lambda: judging or store.check(["verdict"]), math.inf)
        first_here = store.add(f"said/{self.host}/{os.environ.get('GROUP_RANK')}", 1) == 1  # once in each log
        self._end(store.get("verdict").decode(), first_here, leave_together)

    def _place(self) -> str:
        return f"step {self.tracker.step}, {self.tracker.place.text}"

    def _report(self) -> Report:
        tracker, frames = self.tracker, sys._current_frames()
        if place := tracker.gpu_place():
            text, waits = f"step {tracker.step}, {place.text}, on its GPU", place.group is not None
        else:
            place, top = tracker.place, frames.pop(self._main)
            line = next(x for x in traceback.extract_stack(top)[::-1] if not _standard(x.filename))
            text = f"{self._place()}, in {line.name} ({line.filename}:{line.lineno})"
            # Waiting for a thread, such as the one that saves, is waiting for whatever that waits for.
            stacks = [top, *frames.values()] if top.f_code.co_filename == threading.__file__ else [top]
            waits = place.group is not None or any(map(_communicates, stacks))
        groups = {name: (f"{name}/{each.ranks[0]}", each.size) for name, each in tracker.groups.items()}
        counts = {key: tracker.collectives[name] for name, (key, _) in groups.items()}
        return Report(self.host, text, waits, groups.get(place.group or ""), counts)

    def _verdict_alone(self) -> str:
        report = self._report()
        if self.size == 1 or not report.waits:
            return f"rank {self.rank} on {self.host} is stuck at {report.place}"
        where = os.environ.get("MASTER_ADDR", "the first node")
        if not self._store:
            return (
                f"the job has not formed. {self.host} cannot reach {where}:{os.environ.get('MASTER_PORT')}, "
                "or a rank or a launcher hung while joining; see the other nodes' logs"
            )
        if self.rank == 0 or self._conferring:
            return f"the job's store on {where} gave no verdict; see the other nodes' logs"
        return f"rank 0 on {where}, or the launcher there, holds the job's store and does not answer"

    def _end(self, culprit: str, aloud: bool, before_leaving: Callable[[], None]) -> NoReturn:
        self._ending.acquire()  # for good: only one thread gets here
        try:
            self.sentry.post(sentry.ENDING, 1)
            verdict = f"no progress for {self._patience:g} s: {culprit}. Stacks are in {self.folder}"
            if aloud:
                sentry.say(verdict)
            if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun then gives it as the root cause
                with suppress(OSError):
                    extra = {"py_callstack": verdict, "timestamp": str(int(time.time()))}
                    Path(path).write_text(json.dumps({"message": {"message": verdict, "extraInfo": extra}}))
            try:
                sentry.keep_stacks(self.folder, self.rank, verdict, _stacks().encode(errors="replace"))
                if dist.is_initialized() and "nccl" in dist.get_backend():
                    record = torch._C._distributed_c10d._dump_nccl_trace()  # type: ignore[attr-defined]
                    (self.folder / f"nccl_trace_{self.rank}").write_bytes(record)
            except OSError as error:
                if aloud:
                    sentry.say(f"cannot write into {self.folder}: {error.strerror}")
            before_leaving()
        finally:
            os._exit(1)


def _standard(file: str) -> bool:
    return file.startswith(os.path.dirname(threading.__file__) + os.sep) and "-packages" not in file


def _communicates(top: FrameType) -> bool:
    """For waits outside spans. Of torch only the innermost frame counts: it calls back into our code."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(top)]
    return files[0].startswith(_DISTRIBUTED) or not _CONNECTING.isdisjoint(files)


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(top))}"
        for ident, top in reversed(sys._current_frames().items())
        if names.get(ident) != "watchdog"
    )
