"""What every backend offers. Files are read and written by commands in the sandbox, never by the host."""

import base64
import math
import posixpath
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from shlex import quote
from typing import Any, Literal, Protocol, Self

from megak3.errors import ConfigError, Megak3Error

MAX_COMMAND = 24_000  # bytes; quoted for another shell, it still fits in one argument of `execve`
_VERSION = 1

Snapshot = dict[str, Any]
"""JSON."""


class SandboxError(Megak3Error):
    """The sandbox or its server failed, whatever the program in it did."""


class RequestError(Megak3Error):
    """A path or a command that cannot be used. The sandbox is still sound."""


@dataclass(frozen=True)
class Limits:
    """For each command. Sizes are in bytes."""

    seconds: float = 30.0
    memory: int = 1 << 30
    processes: int = 64
    """Threads count too."""
    output: int = 1 << 20
    """Of stdout and stderr together."""
    disk: int = 64 << 20

    def __post_init__(self) -> None:
        least = {"seconds": 0.001, "memory": 16 << 20, "processes": 4, "output": 1, "disk": 64 << 10}
        for name, value in asdict(self).items():
            kind = "a number" if name == "seconds" else "an integer"
            known = isinstance(value, (int, float) if name == "seconds" else int)
            if not (known and least[name] <= value < math.inf):
                raise ConfigError(f"the sandbox's {name}={value!r} must be {kind}, at least {least[name]:,}")


@dataclass(frozen=True)
class Result:
    exit_code: int
    """It is never 0 if the command was stopped."""
    stdout: str
    stderr: str
    stopped: Literal["time", "memory", "processes", "output", "disk"] | None = None

    def __str__(self) -> str:
        """As a model is shown it."""
        ending = (
            f"[stopped by the limit on {self.stopped}]" if self.stopped else f"[exit code {self.exit_code}]"
        )
        return "\n".join(x.removesuffix("\n") for x in (self.stdout, self.stderr, ending) if x)


class Sandbox(ABC):
    """For one thread at a time, but any may `kill` it. `with` kills it at the end."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.state: Literal["running", "paused", "killed"] = "running"

    def run(self, command: str, stdin: str | bytes = b"", seconds: float | None = None) -> Result:
        """With bash, in the working folder. `seconds` takes the place of the limit's."""
        limits = self.limits if seconds is None else replace(self.limits, seconds=seconds)
        return self._checked(command, stdin, limits)

    def read(self, path: str) -> bytes:
        script = f'p={quote(path)}; [ -f "$p" ] || {{ echo it is no file >&2; exit 1; }}; base64 <"$p"'
        result = self._checked(script, b"", replace(self.limits, output=2 * self.limits.disk))
        return base64.b64decode(_succeeded(result, f"cannot read {path!r}").stdout)

    def write(self, path: str, data: str | bytes) -> None:
        """Makes the folders above it."""
        folder = quote(posixpath.dirname(path) or ".")
        # Whatever is no plain file makes way: a pipe would block.
        script = f'p={quote(path)}; mkdir -p -- {folder} && {{ [ -f "$p" ] || rm -f -- "$p"; }} && cat >"$p"'
        _succeeded(self._checked(script, data, self.limits), f"cannot write {path!r}")

    def fork(self) -> "Sandbox":
        """A copy. Neither sees what the other does from here on."""
        self._require_running()
        return self._fork()

    def snapshot(self, folder: Path) -> Snapshot:
        """With `folder`, which it may write in, it is all that the backend's `restore` needs."""
        self._require_running()
        return {"version": _VERSION, **self._snapshot(folder)}

    def pause(self) -> None:
        """Give up processors and memory, until `resume`."""
        if self.state != "paused":
            self._require_running()
            self._pause()
            self.state = "paused" if self.state == "running" else self.state

    def resume(self) -> None:
        if self.state == "paused":
            self._resume()
            self.state = "running" if self.state == "paused" else self.state
        self._require_running()

    def kill(self) -> None:
        """Also ends a command that is running."""
        if self.state != "killed":
            self.state = "killed"
            self._kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _checked(self, command: str, stdin: str | bytes, limits: Limits) -> Result:
        self._require_running()
        if b"\0" in (text := command.encode(errors="replace")) or len(text) > MAX_COMMAND:
            raise RequestError(f"a command or path may have {MAX_COMMAND:,} bytes, and none of them NUL")
        data = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
        result = self._run(text.decode(), data, limits)
        self._require_running()
        return result

    def _require_running(self) -> None:
        if self.state != "running":
            raise SandboxError(f"the sandbox is {self.state}")

    @abstractmethod
    def _run(self, command: str, stdin: bytes, limits: Limits) -> Result: ...

    @abstractmethod
    def _fork(self) -> "Sandbox": ...

    @abstractmethod
    def _snapshot(self, folder: Path) -> Snapshot: ...

    @abstractmethod
    def _pause(self) -> None: ...

    @abstractmethod
    def _resume(self) -> None: ...

    @abstractmethod
    def _kill(self) -> None: ...


class Backend(Protocol):
    """Only settings: making one starts nothing."""

    @property
    def limits(self) -> Limits: ...

    def check(self) -> None:
        """Raises ConfigError unless it can run a command. That is tried once in each process."""

    def create(self) -> Sandbox: ...

    def restore(self, snapshot: Snapshot, folder: Path) -> Sandbox:
        """A new sandbox, any number of times and on any host."""

    def delete(self, snapshot: Snapshot) -> None:
        """What the snapshot holds outside its folder."""


def stored(snapshot: Snapshot, key: str) -> str:
    """Each backend has its own key."""
    if not isinstance(snapshot, dict) or snapshot.get("version") != _VERSION or key not in snapshot:
        raise SandboxError(
            f"the snapshot {snapshot!r:.100} is of another backend or later megak3; use the one that took it"
        )
    return snapshot[key]


def _succeeded(result: Result, failure: str) -> Result:
    if result.exit_code:
        reason = replace(result, stdout="") if result.stopped else result.stderr.strip()
        raise RequestError(f"{failure}: {reason}")
    return result
