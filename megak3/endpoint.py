"""A client for OpenAI's chat route, as `megak3 serve`, vLLM and hosted models offer it."""

import email.utils
import http.client
import json
import os
import queue
import random
import re
import socket
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from megak3.errors import ConfigError, Megak3Error
from megak3.progress import advance

__all__ = ["Completion", "Endpoint", "EndpointError"]

Messages = Sequence[Mapping[str, Any]]

_LONGEST_WAIT = 60.0  # seconds before a retry
_LARGEST = 32 << 20  # bytes of a reply
_LOCAL = ("localhost", "127.0.0.1", "::1")
_STARTING = threading.Lock()


class EndpointError(Megak3Error):
    """The server cannot be reached, or would answer no request."""


class RateLimited(EndpointError):
    """The last try got HTTP 429."""


class _Unreachable(EndpointError):
    pass


class Completion(NamedTuple):
    text: str
    """Without the reasoning. For a refused request, it says why."""
    finish: Literal["stop", "length", "refused"] = "stop"


@dataclass(frozen=True)
class Endpoint:
    url: str
    """What comes before /chat/completions, such as http://127.0.0.1:8000/v1."""
    model: str
    _: KW_ONLY
    key_variable: str | None = None
    """The name of the environment variable that holds the key. None sends no key."""
    max_tokens: int = 4096
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Further keys of each request, such as `temperature`."""
    concurrency: int = 16
    """The most requests that one process has open."""
    retries: int = 5
    """After 408, 429, 5xx, a lost connection or a broken reply."""
    backoff: float = 1.0
    """Seconds before the first retry, unless the server names a time. It doubles with each."""
    timeout: float = 600.0
    """Seconds for which the server may be silent."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"https?://(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", self.url, re.A):
            raise ConfigError(  # without the URL, which may hold a secret
                "the endpoint's url must be like http://127.0.0.1:8000/v1, with no user, password or query"
            )
        if self.key_variable is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", self.key_variable):
            raise ConfigError("the endpoint's key_variable must be a name like JUDGE_API_KEY, not the key")
        for name in ("max_tokens", "concurrency", "timeout", "retries", "backoff"):
            value, may_be_zero = getattr(self, name), name in ("retries", "backoff")
            if not (0 < value < 2**31 or (may_be_zero and value == 0)):
                raise ConfigError(f"the endpoint's {name}={value} must be positive{' or 0' * may_be_zero}")
        if taken := {"model", "messages", "stream", "n", "max_completion_tokens"} & set(self.settings):
            raise ConfigError(f"the endpoint's settings cannot have `{min(taken)}`; leave it out")

    def check(self) -> None:
        """What shows without a request."""
        self._key()

    def complete(self, conversations: Sequence[Messages]) -> list[Completion]:
        """Any threads may call this at once. After an error, the conversations still waiting are not sent."""
        futures, waiting = [Future[Completion]() for _ in conversations], self._queue()
        for job in zip(futures, conversations, strict=True):
            waiting.put(job)
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _queue(self) -> queue.SimpleQueue[Any]:
        """Its threads are not an executor's, which the interpreter waits for at its end."""
        with _STARTING:
            if "_waiting" not in vars(self):
                vars(self)["_waiting"] = queue.SimpleQueue()
                for _ in range(self.concurrency):
                    threading.Thread(target=self._work, name="endpoint", daemon=True).start()
        return vars(self)["_waiting"]

    def _work(self) -> None:
        while True:
            future, messages = self._queue().get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.ask(messages))
                except Exception as error:
                    future.set_exception(error)
                    if isinstance(error, _Unreachable):  # or each would sit out its own retries
                        self._fail_waiting(error)
                advance()

    def _fail_waiting(self, error: Exception) -> None:
        with suppress(queue.Empty):
            while True:
                if (future := self._queue().get_nowait()[0]).set_running_or_notify_cancel():
                    future.set_exception(error)

    def _key(self) -> str:
        key = os.environ.get(self.key_variable or "", "").strip()
        if self.key_variable and not (key and key.isascii() and key.isprintable()):
            raise ConfigError(f"set {self.key_variable} to the key of {self.url}, in printable ASCII")
        return key

    def ask(self, messages: Messages) -> Completion:
        """One request, on the caller's thread and so outside `concurrency`."""
        body = {"model": self.model, "messages": messages, "max_completion_tokens": self.max_tokens}
        data, key = json.dumps({**body, **self.settings}).encode(), self._key()
        for attempt in range(self.retries + 1):
            kind = EndpointError
            pause = self.backoff * 2 ** min(attempt, 20) * random.SystemRandom().uniform(0.5, 1)
            try:
                status, headers, text = self._post(data, key)
                if status == 200 and (completion := _completion(text)):
                    return completion
                said = _without(key, text)[:300]  # a server may quote a wrong key
                problem = f"HTTP {status}{', but no completion' * (status == 200)}: {said!r}"
                if status in (400, 413, 422):  # this conversation may be too long, and the next one fine
                    return Completion(problem, "refused")
                if status not in (200, 408, 429) and status < 500:
                    break
                kind = RateLimited if status == 429 else kind
                pause = _seconds(headers.get("Retry-After", ""), pause)
            except (OSError, http.client.HTTPException) as error:
                problem = _without(key, repr(reason := getattr(error, "reason", error)))
                kind = _Unreachable if isinstance(reason, ConnectionRefusedError | socket.gaierror) else kind
            if attempt < self.retries:
                time.sleep(min(pause, _LONGEST_WAIT))
        raise kind(f"{self.url} failed {attempt + 1} time(s), last with {problem}")

    def _post(self, data: bytes, key: str) -> tuple[int, Any, str]:
        """It follows no redirect, which would take the key elsewhere."""
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler({} if urlsplit(self.url).hostname in _LOCAL else None))
        opener.add_handler(urllib.request.HTTPSHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        headers = {"Content-Type": "application/json", "User-Agent": "megak3"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        request = urllib.request.Request(f"{self.url.rstrip('/')}/chat/completions", data, headers)
        with opener.open(request, timeout=self.timeout) as reply:
            return reply.status, reply.headers, reply.read(_LARGEST).decode(errors="replace")


def _seconds(retry_after: str, default: float) -> float:
    """The header has seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if (left := email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()) > 0:
            return left
    return default


def _without(key: str, text: str) -> str:
    return text.replace(key, "[key]") if key else text


def _completion(text: str) -> Completion | None:
    try:
        choice = json.loads(text)["choices"][0]
        content, finish = choice["message"].get("content") or "", choice["finish_reason"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if finish == "content_filter":
        return Completion("the server's content filter stopped it", "refused")
    return Completion(content, finish) if isinstance(content, str) and finish in ("stop", "length") else None
