"""Sandboxes on this machine, with bubblewrap.

Each command gets new namespaces. Between commands a sandbox is only an archive of its working folder, which
the host keeps as bytes and never opens. So nothing that a program plants can mislead it, a fork copies
nothing, and a trainer that is killed leaves nothing behind.
"""

import hashlib
import inspect
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from megak3.errors import ConfigError
from megak3.sandbox import confinement, supervisor
from megak3.sandbox.interface import Limits, Result, Sandbox, SandboxError, Snapshot, stored

_GRACE = 120.0  # seconds to start and to pack, on a host under load
_WAY_OUT = (
    "install bubblewrap 0.8 or later and allow user namespaces (docs/sandboxes.md), or use the E2B backend. "
    "A model's code never runs without a sandbox"
)


@dataclass(frozen=True)
class Bubblewrap:
    limits: Limits = field(default_factory=Limits)
    _: KW_ONLY
    python: str | Path | None = None
    """The sandbox's `python3`, with its packages, such as a venv's. None is the trainer's, with none."""
    read_only: Sequence[str | Path] = ()
    """More of the host's files and folders, each at its own path."""

    def __post_init__(self) -> None:
        if isinstance(self.read_only, str | Path):
            raise ConfigError(f"the sandbox's read_only={self.read_only!r} must be a list of paths")
        object.__setattr__(self, "read_only", tuple(map(os.path.abspath, self.read_only)))

    def check(self) -> None:
        _launcher(self)

    def create(self) -> Sandbox:
        return _Local(_launcher(self), self.limits, b"")

    def restore(self, snapshot: Snapshot, folder: Path) -> Sandbox:
        digest = stored(snapshot, "archive")
        try:
            archive = (path := folder / f"{Path(digest).name}.tar").read_bytes()
        except OSError as error:
            raise SandboxError(f"cannot read the snapshot {error.filename}: {error.strerror}") from None
        if _digest(archive) != digest:
            raise SandboxError(f"the snapshot {path} is damaged")
        if snapshot["disk"] > self.limits.disk:
            raise SandboxError(
                f"the snapshot {path} needs a limit on disk of {snapshot['disk']:,}, as it had"
            )
        return _Local(_launcher(self), self.limits, archive)

    def delete(self, snapshot: Snapshot) -> None:
        """It is all in its folder."""
        stored(snapshot, "archive")


@dataclass(frozen=True)
class _Launcher:
    arguments: Sequence[str]
    program: Sequence[str]
    seccomp: bytes


class _Local(Sandbox):
    def __init__(self, launcher: _Launcher, limits: Limits, archive: bytes) -> None:
        super().__init__(limits)
        self._launcher, self._archive = launcher, archive
        self._process: subprocess.Popen[bytes] | None = None

    def _run(self, command: str, stdin: bytes, limits: Limits) -> Result:
        # The thread that starts bubblewrap must outlive it, since --die-with-parent watches that thread.
        with _in_memory(b"") as report, self._start(command, stdin, limits, report) as process:
            self._process = process
            try:
                self._require_running()
                complaint = process.communicate(timeout=limits.seconds + _GRACE)[1].decode(errors="replace")
            except subprocess.TimeoutExpired:
                raise SandboxError(f"the sandbox did not answer within {_GRACE:g} s of its limit") from None
            finally:
                self._end_command()
            self._require_running()
            report.seek(0)
            if process.returncode not in (0, supervisor.NOT_PACKED) or not (line := report.readline()):
                raise SandboxError(f"the sandbox ended with {process.returncode}: {complaint.strip()[-500:]}")
            return self._result(line.decode(), report, packed=process.returncode == 0)

    def _start(self, command: str, stdin: bytes, limits: Limits, report: BinaryIO) -> subprocess.Popen[bytes]:
        with ExitStack() as stack:
            launcher, passed = self._launcher, []

            def number(data: bytes) -> str:
                passed.append(stack.enter_context(_in_memory(data)).fileno())
                return str(passed[-1])

            argv: list[Any] = [*launcher.arguments, "--seccomp", number(launcher.seccomp)]
            for path, text in confinement.ETC.items():
                argv += ["--ro-bind-data", number(text.encode()), path]
            argv += ["--remount-ro", "/", "--", *launcher.program, command.encode(), str(limits.seconds)]
            sizes = limits.memory, limits.processes, limits.output, limits.disk
            return subprocess.Popen(
                [*argv, number(self._archive), *map(str, sizes)],
                stdin=stack.enter_context(_in_memory(stdin)),
                stdout=report,
                stderr=subprocess.PIPE,
                pass_fds=passed,
                env={"PATH": os.defpath},
                cwd="/",
                start_new_session=True,  # Ctrl-C is for the trainer, which may first finish its step
            )

    def _result(self, line: str, report: BinaryIO, *, packed: bool) -> Result:
        """A command that leaves no archive has changed no file."""
        code, stopped, *lengths = line.split(",")
        stdout, stderr = (report.read(int(x)).decode(errors="replace") for x in lengths)
        if not packed:
            return Result(supervisor.KILLED, stdout, stderr, "disk")
        self._archive = report.read()
        return Result(int(code), stdout, stderr, stopped or None)  # type: ignore[arg-type]

    def _fork(self) -> Sandbox:
        return _Local(self._launcher, self.limits, self._archive)

    def _snapshot(self, folder: Path) -> Snapshot:
        with (folder / f"{(digest := _digest(self._archive))}.tar").open("wb") as file:
            file.write(self._archive)
            file.flush()
            os.fsync(file.fileno())  # a checkpoint will name it
        return {"archive": digest, "disk": self.limits.disk}

    def _pause(self) -> None:
        """Nothing runs between commands."""

    def _resume(self) -> None:
        pass

    def _kill(self) -> None:
        self._archive = b""
        self._end_command()

    def _end_command(self) -> None:
        if self._process and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


@cache
def _launcher(backend: Bubblewrap) -> _Launcher:
    # Before 5.14, the limit on processes counts all of the user's, the trainer's threads included.
    if sys.platform != "linux" or [*map(int, re.findall(r"\d+", platform.release())[:2])] < [5, 14]:
        raise ConfigError("a local sandbox needs Linux 5.14 or later; use the E2B backend")
    if not (bwrap := shutil.which("bwrap")):
        raise ConfigError(f"there is no bwrap on the PATH; {_WAY_OUT}")
    if missing := [x for x in backend.read_only if not os.path.exists(x)]:
        raise ConfigError(f"the sandbox's read_only has {missing[0]}, which does not exist")
    python, shown = backend.python and os.fspath(backend.python), list(map(str, backend.read_only))
    arguments, python = confinement.arguments(
        os.path.realpath(bwrap), python or None, shown, backend.limits.disk
    )
    program = [python, "-I", "-S", "-X", "utf8", "-c", inspect.getsource(supervisor)]
    launcher = _Launcher(arguments, program, confinement.seccomp_filter())
    try:
        with _Local(launcher, Limits(disk=backend.limits.disk), b"") as trial:
            result = trial.run("python3 -c 'print(1)' >file")
            if trial.run("cat file").stdout == "1\n":
                return launcher
        reason = f"it needs bash, GNU tar and python3, and gave {str(result)!r:.300}"
    except (SandboxError, OSError) as error:
        reason = str(error)
    raise ConfigError(f"bubblewrap does not work here ({reason}); {_WAY_OUT}")


@contextmanager
def _in_memory(data: bytes) -> Iterator[BinaryIO]:
    with open(os.memfd_create("sandbox"), "w+b") as file:
        file.write(data)
        file.seek(0)
        yield file


def _digest(archive: bytes) -> str:
    return hashlib.sha256(archive).hexdigest()[:32]
