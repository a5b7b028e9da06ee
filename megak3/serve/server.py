"""A server's life. HTTP has a thread of its own, and the engine stays on the caller's."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, Self

from aiohttp import web

from megak3.inference import Engine, Output
from megak3.layers.moe import Router
from megak3.serve.address import BACKLOG, listen, url_of
from megak3.serve.driver import Delivery, Driver
from megak3.serve.errors import ApiError
from megak3.serve.routes import Routes
from megak3.serve.served import Served

_FAREWELL = 2.0  # seconds for the last replies to reach their clients


class Server:
    """Listens inside its `with` block, and generates during `run`. Between runs, requests wait.

    Under a layout all ranks make the same calls, and rank 0 listens.
    Port 0 takes any that is free; `url` says which.
    """

    def __init__(
        self,
        engine: Engine,
        served: Served,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
    ) -> None:
        self.url: str | None = None
        self._address, self._failed = (host, port, api_key), False
        self._driver = Driver(engine, self._deliver)
        self.max_length = self._driver.max_length
        if engine.routes:
            ffns = engine.model.units[2:-1:2]
            counts = [sum(isinstance(x, Router) for x in unit.modules()) for unit in ffns]
            served = replace(served, routed_layers=tuple(n > 0 for n in counts for _ in range(n or 1)))
        self._routes = Routes(served, api_key, self._driver)

    def __enter__(self) -> Self:
        if self._driver.first:
            listener = listen(*self._address)
            self.url, self._loop = url_of(listener), asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._loop.run_forever, name="http", daemon=True)
            self._thread.start()
            self._runner = web.AppRunner(
                self._routes.app, access_log=None, handler_cancellation=True, shutdown_timeout=_FAREWELL
            )
            self._await(self._runner.setup())
            self._await(web.SockSite(self._runner, listener, backlog=BACKLOG).start())
        return self

    def run(self, until: Callable[[], bool]) -> list[Output]:
        """Step the engine until `until()` is true on any rank. If the engine raises, clients hear of it too.

        Returns the outputs of the requests that the caller gave to the engine itself.
        """
        try:
            return self._driver.run(until)
        except Exception as error:
            self._failed = True
            self._fail(ApiError(f"the engine failed with {type(error).__name__}; see its log", status=500))
            raise

    def __exit__(self, *_: object) -> None:
        self._fail(ApiError("the server is shutting down", status=503))
        if self._driver.first:
            self._await(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        if not self._failed:
            self._driver.cancel_all()

    def _deliver(self, outputs: Delivery) -> None:
        self._loop.call_soon_threadsafe(self._routes.deliver, outputs)

    def _fail(self, error: ApiError) -> None:
        if self._driver.first:
            self._loop.call_soon_threadsafe(self._routes.fail, error)

    def _await(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()
