"""Sandboxes that are virtual machines on a server with E2B's API, such as AgentENV."""

import importlib.util
import logging
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache
from pathlib import Path
from shlex import quote
from typing import Any
from urllib.parse import urlsplit

from megak3.errors import ConfigError
from megak3.sandbox.interface import Limits, Result, Sandbox, SandboxError, Snapshot, stored
from megak3.sandbox.supervisor import KILLED

logger = logging.getLogger("megak3")

_GRACE = 10.0  # seconds that the server gets beyond a command's own


@dataclass(frozen=True)
class E2B:
    url: str
    """Of the API. There is no default, and the client's environment variables do not change it."""
    template: str
    limits: Limits = field(default_factory=Limits)
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    """None takes $E2B_API_KEY."""
    sandbox_url: str | None = None
    """Where commands and files go. None is `url`, as AgentENV has it."""
    internet: bool = False
    lifetime: int = 3600
    """The server deletes a sandbox that has not been used for so many seconds."""

    def __post_init__(self) -> None:
        for name, url in {"url": self.url, "sandbox_url": self.sandbox_url or self.url}.items():
            if (parts := urlsplit(url or "")).scheme not in ("http", "https") or not parts.hostname:
                raise ConfigError(f"the sandbox's {name}={url!r} must be like http://HOST:8000")
        if not self.template:
            raise ConfigError("the sandbox needs the name of a template on its server")
        if not self.lifetime > self.limits.seconds:
            raise ConfigError(
                f"the sandbox's lifetime={self.lifetime} must be above seconds={self.limits.seconds}"
            )

    def check(self) -> None:
        _try(self)

    def create(self) -> Sandbox:
        return self._from(self.template)

    def restore(self, snapshot: Snapshot, folder: Path) -> Sandbox:
        return self._from(stored(snapshot, "e2b"))

    def delete(self, snapshot: Snapshot) -> None:
        client, name = _client(), stored(snapshot, "e2b")
        with _asking(self, f"delete the snapshot {name}"):
            client.Sandbox.delete_snapshot(name, **self._options())

    def _from(self, template: str) -> Sandbox:
        client, options = _client(), self._options()
        with _asking(self, f"start a sandbox from {template}"):
            machine = client.Sandbox.create(
                template,
                timeout=self.lifetime,
                allow_internet_access=self.internet,
                lifecycle={"on_timeout": "kill"},  # AgentENV's default would keep a killed run's for ever
                metadata={"owner": "megak3"},
                **options,
            )
        return _Remote(self, machine)

    def _options(self) -> dict[str, Any]:
        if not (key := self.api_key or os.environ.get("E2B_API_KEY")):
            raise ConfigError("the sandbox needs an api_key, or $E2B_API_KEY")
        urls = {"api_url": self.url.rstrip("/"), "sandbox_url": (self.sandbox_url or self.url).rstrip("/")}
        return {**urls, "api_key": key, "debug": False}


class _Remote(Sandbox):
    def __init__(self, backend: E2B, machine: Any) -> None:
        super().__init__(backend.limits)
        self._backend, self._machine = backend, machine

    def _run(self, command: str, stdin: bytes, limits: Limits) -> Result:
        with _asking(self._backend, "run a command"):
            self._machine.set_timeout(max(self._backend.lifetime, int(limits.seconds + _GRACE)))
            script = "exec </dev/null"
            if stdin:  # as a file, since a program that never reads would block a stream
                self._machine.files.write(path := f"/tmp/megak3-{uuid.uuid4().hex}", stdin)
                script = f"exec <{path}; rm {path}"
            script += f"; ulimit -c 0 -d {limits.memory >> 10} -u {limits.processes} -f {limits.disk >> 10}"
            # `timeout` leads a process group, and kills all of it.
            script += f"; exec timeout -s KILL {limits.seconds:f} bash -c -- {quote(command)}"
            began = time.monotonic()
            handle = self._machine.commands.run(
                script, background=True, timeout=limits.seconds + _GRACE, retain_output=False
            )
            try:
                result = _collected(handle, limits, began)
            finally:
                handle.disconnect()
            if result.stopped:
                self._machine.commands.run(f"kill -KILL -- -{handle.pid}; true")
            return result

    def _fork(self) -> Sandbox:
        with _asking(self._backend, "fork a sandbox"):
            (machine,) = self._machine.fork(timeout=self._backend.lifetime, count=1)
            if isinstance(machine, Exception):
                raise machine
        return _Remote(self._backend, machine)

    def _snapshot(self, folder: Path) -> Snapshot:
        with _asking(self._backend, "take a snapshot"):
            return {"e2b": self._machine.create_snapshot().snapshot_id}

    def _pause(self) -> None:
        with _asking(self._backend, "pause a sandbox"):
            self._machine.pause()

    def _resume(self) -> None:
        with _asking(self._backend, "resume a sandbox"):
            self._machine.connect(timeout=self._backend.lifetime)

    def _kill(self) -> None:
        with _asking(self._backend, "kill a sandbox"):
            self._machine.kill()


def _collected(handle: Any, limits: Limits, began: float) -> Result:
    client, stdout, stderr = _client(), bytearray(), bytearray()

    def result(code: int, stopped: Any = None) -> Result:
        return Result(code, stdout.decode(errors="replace"), stderr.decode(errors="replace"), stopped)

    try:
        for out, err, _ in handle:
            data, room = (out or err or "").encode(), limits.output - len(stdout) - len(stderr)
            (stdout if out else stderr).extend(data[:room])
            if len(data) > room:
                return result(KILLED, "output")
        return result(handle.wait().exit_code)
    except client.CommandExitException as error:
        late = error.exit_code in (-1, KILLED) and time.monotonic() - began >= limits.seconds
        return result(KILLED, "time") if late else result(error.exit_code)
    except client.TimeoutException:  # something that it left running holds its output open
        if time.monotonic() - began < limits.seconds:
            raise
        return result(KILLED, "time")


@cache
def _try(backend: E2B) -> None:
    try:
        with replace(backend, limits=Limits(seconds=min(30, backend.lifetime / 2))).create() as trial:
            result = trial.run("id -u | base64 | base64 -d")
    except SandboxError as error:
        raise ConfigError(f"{error}; check the sandbox's url, api_key and template") from None
    if not result.stdout.strip().isdigit():
        raise ConfigError(
            f"the template {backend.template} needs a quiet bash, and coreutils; it gave {str(result)!r:.300}"
        )
    if result.stdout.strip() == "0":
        logger.warning(
            "The template %s runs commands as root, so only its virtual machine bounds their processes, "
            "and they can raise the limits on memory and disk; give it another user.",
            backend.template,
        )


@contextmanager
def _asking(backend: E2B, deed: str) -> Iterator[None]:
    """The client's errors have no common base, and its transports add their own."""
    try:
        yield
    except Exception as error:
        raise SandboxError(f"{backend.url} could not {deed}: {type(error).__name__}: {error}") from error


def _client() -> Any:
    if not importlib.util.find_spec("e2b"):
        raise ConfigError("the E2B backend needs its client: pip install 'megak3[e2b]'")
    return importlib.import_module("e2b")
