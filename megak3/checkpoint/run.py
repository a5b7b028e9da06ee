"""A run directory: its lock, resuming, background saves and retention."""

import errno
import fcntl
import logging
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from pathlib import Path
from typing import IO, Any, Self

from megak3 import progress
from megak3.checkpoint.choice import (
    FOLDER,
    all_damaged,
    candidates,
    checkpoints_in,
    refuse_a_part_of_a_run,
    step_of,
    step_path,
)
from megak3.checkpoint.files import (
    PARTIAL,
    partial_path,
    publish,
    write_error,
)
from megak3.checkpoint.format import (
    Checkpoint,
    DamageError,
    MismatchError,
    State,
    damage_shows,
    describe,
    some,
)
from megak3.checkpoint.load import held_flags, read_checkpoint
from megak3.checkpoint.peers import Peers
from megak3.checkpoint.save import write_checkpoint
from megak3.checkpoint.staging import Staging
from megak3.errors import CheckpointError, ConfigError
from megak3.model.config import K3Config
from megak3.parallel.group import Group
from megak3.paths import sync_directory

log = logging.getLogger(__name__)

_LOCK_PATIENCE = 2.0  # seconds for a job that was just killed to let go
_EXIT_PATIENCE = 30.0  # seconds for a save to finish when the job is failing


class RunDirectory:
    """Every rank enters it and makes the same calls, in the same order."""

    def __init__(self, path: Path | str, world: Group, *, keep: int) -> None:
        if keep < 1:
            raise ConfigError(f"checkpoint.keep={keep} must be at least 1")
        self.path, self.keep = Path(path).absolute(), keep
        self.peers = Peers(world)
        self.save_seconds: float | None = None
        """How long the last save took, from the call until it was visible."""
        self.begun = 0
        """The last step that began to be saved. It may not be visible yet."""
        self._lock: IO[str] | None = None
        self._staging = Staging()
        self._work: futures.Future[None] | None = None
        self._newest: int | None = None

    def __enter__(self) -> Self:
        self.peers.connect()
        with self.peers.agreement():
            if self.peers.leads:
                self._claim()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.wait()
        finally:
            if not (self._work and futures.wait([self._work], _EXIT_PATIENCE).not_done):
                self._staging.release()
                if self._lock:
                    self._lock.close()

    @property
    def busy(self) -> bool:
        return bool(self._work and not self._work.done())

    def resume(
        self,
        state: State | Callable[[Checkpoint], State],
        validate: Callable[[dict[str, Any]], None],
        *,
        step: int | None = None,
    ) -> dict[str, Any] | None:
        """Load the newest whole checkpoint, or that of `step`, and return its meta. None if there is none.

        `validate(meta)` comes before any loading, and before `state`, if that is a function.
        Each rank checks the checksums of what it reads.
        """
        self.wait()
        self._newest = None
        with self.peers.agreement():
            paths = candidates(self.path, step) if self.peers.leads else None
        damage: dict[Path, DamageError] = {}
        for path in self.peers.from_leader(paths):
            try:
                checkpoint = self._load(path, state, validate)
            except DamageError as error:
                self._confirm(path, error)
                damage[path] = error
                continue
            for broken, aside in zip(damage, self._rename(damage, "damaged"), strict=True):
                if self.peers.leads:
                    log.warning(
                        "%s; moved it to %s and resumed from %s", damage[broken], aside.name, path.name
                    )
            self._newest = checkpoint.step
            return checkpoint.meta
        if damage:
            raise next(iter(damage.values())) if step else all_damaged(self.path, list(damage.values()))
        return None

    def set_aside(self, after: int) -> list[Path]:
        """Take the checkpoints of later steps out of the run but keep them. Returns their new paths."""
        self.wait()
        with self.peers.agreement():
            later = (
                [path for path in checkpoints_in(self.path) if step_of(path) > after]
                if self.peers.leads
                else []
            )
        if self._newest is not None and self._newest > after:
            self._newest = None
        return self._rename(self.peers.from_leader(later), "set-aside")

    def keep_files(self, gather: Callable[[], Mapping[str, bytes]]) -> Path:
        """A copy of the side files for saves to read, since the originals may go while the run goes on."""
        copy = self.path / ".tokenizer"
        with self.peers.agreement():
            if self.peers.leads:
                try:
                    contents = gather()
                    shutil.rmtree(copy, ignore_errors=True)
                    copy.mkdir()
                    for name, data in contents.items():
                        (copy / name).write_bytes(data)
                except OSError as error:
                    raise write_error(copy, error) from error
        return copy

    def reserve(self, state: State) -> None:
        """Allocate and pin host memory in the background, so that the first save is as quick as the rest."""
        self.wait()
        state = {kind: list(pieces) for kind, pieces in state.items()}
        self._start(lambda: self._staging.reserve(state))

    def save(
        self,
        step: int,
        state: State,
        *,
        config: K3Config,
        meta: dict[str, Any],
        tokenizer_dir: Path | None,
        good: int | None = None,
        agreed: Callable[[], bool] = lambda: True,
    ) -> None:
        """Copy the state to host memory, then write it in the background. A step is saved only once.

        `good` is the newest step whose state is known to be sound, if this one is not: a later checkpoint
        then pushes out none up to that step. Where not every rank may make this call, the background
        thread first waits for `agreed()` to say whether they all did.
        """
        self.wait()
        if step == self._newest:
            return
        self.begun, began = step, time.monotonic()
        state = {kind: list(pieces) for kind, pieces in state.items()}
        fields = describe(step, config, meta)
        self._staging.copy(state)

        def write() -> None:
            if agreed():
                self._write(step, step if good is None else good, state, fields, tokenizer_dir)
                self._newest, self.save_seconds = step, time.monotonic() - began

        self._start(write)

    def poll(self) -> None:
        """Raise the error of a background save that has failed. Every rank gets the same one."""
        if self._work and self._work.done():
            self.wait()

    def wait(self) -> None:
        """Block until the last save is visible."""
        if self._work:
            error = self._work.exception()
            self._work = None
            if error:
                raise error

    def _claim(self) -> None:
        refuse_a_part_of_a_run(self.path)
        try:
            (self.path / FOLDER).mkdir(parents=True, exist_ok=True)
            sync_directory(self.path)
            self._lock = _lock(self.path / ".lock")
        except OSError as error:
            raise write_error(self.path, error) from error
        for leftover in (self.path / FOLDER).glob(f"{PARTIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for leftover in self.path.glob(f"{PARTIAL}*.json-*"):
            leftover.unlink(missing_ok=True)

    def _load(
        self,
        path: Path,
        state: State | Callable[[Checkpoint], State],
        validate: Callable[[dict[str, Any]], None],
    ) -> Checkpoint:
        with self.peers.agreement():
            checkpoint = Checkpoint(path)
            validate(checkpoint.meta)
            state = state(checkpoint) if callable(state) else state
            read_checkpoint(checkpoint, state)
            held = held_flags(checkpoint, state)
        for kind, flags in held.items():
            if not self.peers.largest(flags).all():
                unused = some(
                    name for name, x in zip(checkpoint.index(kind), flags.tolist(), strict=True) if not x
                )
                raise MismatchError.of(kind, f"{path} is of another model: this one has no {kind} {unused}")
        return checkpoint

    def _confirm(self, path: Path, error: DamageError) -> None:
        """One node's stale view of the file system must not cost the run a good checkpoint."""
        with self.peers.agreement():
            if self.peers.leads and not damage_shows(path, error):
                raise CheckpointError(
                    f"one rank found that {error}, but rank 0 reads it whole. Nothing was changed: "
                    "repeat the command when all nodes see the same files"
                )

    def _rename(self, paths: Iterable[Path], prefix: str) -> list[Path]:
        """Free their names, and keep retention from counting or deleting them."""
        mark = f"{self.peers.from_leader(time.time_ns()):x}"
        moves = {path: path.with_name(f"{prefix}-{path.name}-{mark}") for path in paths}
        with self.peers.agreement():
            if self.peers.leads and moves:
                try:
                    for path, aside in moves.items():
                        path.rename(aside)
                    sync_directory(self.path / FOLDER)
                except OSError as error:
                    raise write_error(self.path / FOLDER, error) from error
        return list(moves.values())

    def _write(
        self, step: int, good: int, state: State, fields: dict[str, Any], tokenizer_dir: Path | None
    ) -> None:
        path = step_path(self.path, step)
        partial = partial_path(path)  # only rank 0's is used
        try:
            write_checkpoint(partial, state, self._staging.rows, fields, tokenizer_dir, self.peers.group)
            with self.peers.agreement():
                if self.peers.leads:
                    publish(partial, path)
                    self._prune(step, good)
        except OSError as error:
            raise CheckpointError(f"{write_error(path, error)}. Earlier checkpoints are kept.") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _prune(self, step: int, good: int) -> None:
        """Leave `keep` checkpoints up to step `good`, and of those after it only the new one."""
        paths = checkpoints_in(self.path)
        doubtful = [path for path in paths if good < step_of(path) < step]
        for old in doubtful + [path for path in paths if step_of(path) <= good][self.keep :]:
            # Renamed first: a half-deleted one must not show.
            shutil.rmtree(old.rename(partial_path(old)), ignore_errors=True)
            progress.advance()

    def _start(self, work: Callable[[], None]) -> None:
        """Run in a daemon thread, since one that waits for a dead rank must not keep the job alive."""
        future = self._work = futures.Future()

        def run() -> None:
            try:
                work()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="checkpoint", daemon=True).start()


def _lock(path: Path) -> IO[str]:
    """A POSIX lock: the kernel drops it with its process, and forked children do not inherit it."""
    file = path.open("a+")
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
        if time.monotonic() > deadline:
            file.close()
            raise CheckpointError(
                f"{path.parent} is in use by another job ({path.read_text()}); stop it, or use another --out"
            )
        time.sleep(0.05)
    file.truncate(0)
    print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
    return file
