"""Runs the recipe's own code beside generation: coroutines on one event loop, and functions on threads."""

import asyncio
import inspect
import math
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from megak3.posttrain.tools import ToolError
from megak3.progress import advance

T = TypeVar("T")
_PULSE = 0.5  # seconds, which is below the shortest `train --timeout`


class Failure(Exception):
    """Says which call went wrong, and how."""


class Workers:
    """At most `size` calls run at once. The wait for a turn does not count against a call's timeout."""

    def __init__(self, size: int) -> None:
        self._loop, self._room = asyncio.new_event_loop(), asyncio.Semaphore(size)
        self._queued = 0.0
        threading.Thread(target=self._run, name="rollouts", daemon=True).start()

    def start(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    async def call(self, name: str, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        """Raises ToolError as it came, and Failure for all else."""
        asked = time.perf_counter()
        async with self._room:
            self._queued = max(self._queued, time.perf_counter() - asked)
            task = asyncio.ensure_future(outcome_of(function, args))
            try:
                if not await _done_within(task, timeout):
                    raise Failure(f"{name} took over {timeout:g} s")
            finally:
                task.cancel()  # a thread cannot be stopped, and is left behind
                advance()
        result, error = (None, asyncio.CancelledError()) if task.cancelled() else task.result()
        if error:
            raise error if isinstance(error, ToolError) else failure(name, error)
        return result

    def take_queued(self) -> float:
        """The longest that a call has waited for its turn, since this was last asked."""
        longest, self._queued = self._queued, 0.0
        return longest

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        self._loop.run_forever()
        for task in (left := asyncio.all_tasks(self._loop)):
            task.cancel()
        if left:
            self._loop.run_until_complete(asyncio.wait(left, timeout=5))
        self._loop.close()


async def _done_within(task: asyncio.Future[Any], seconds: float) -> bool:
    """A wait with a deadline is no hang, so the watchdog leaves it to that deadline."""
    deadline = time.monotonic() + seconds
    while not task.done() and (left := deadline - time.monotonic()) > 0:
        await asyncio.wait([task], timeout=min(left, _PULSE))
        if seconds < math.inf:
            advance()
    return task.done()


def failure(name: str, error: BaseException) -> Failure:
    places = [f" ({x.filename}:{x.lineno})" for x in traceback.extract_tb(error.__traceback__)]
    return Failure(f"{name} raised {type(error).__name__}: {str(error)[:500]}{''.join(places[-1:])}")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def outcome_of(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, BaseException | None]:
    """An error is a value here, since asyncio lets SystemExit end its loop."""
    try:
        result, error = (
            (function(*args), None) if is_async(function) else await _on_thread(partial(function, *args))
        )
        return await result if inspect.isawaitable(result) else result, error
    except (asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as raised:
        return None, raised


def _on_thread(function: Callable[[], Any]) -> asyncio.Future[tuple[Any, BaseException | None]]:
    """Not on an executor, whose threads the interpreter waits for at its end."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def run() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = function(), None
        except BaseException as error:
            outcome = None, error
        with suppress(RuntimeError):  # the run has ended
            loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(outcome))

    threading.Thread(target=run, name="rollout call", daemon=True).start()
    return future
