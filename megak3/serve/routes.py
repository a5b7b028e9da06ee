"""The HTTP side. All of it runs on one event loop, and long work goes to other threads."""

import asyncio
import hmac
import itertools
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from megak3.errors import Megak3Error
from megak3.serve.address import is_local_origin
from megak3.serve.choice import Choice
from megak3.serve.dialects import DIALECTS, Job
from megak3.serve.driver import Delivery, Driver, Order
from megak3.serve.errors import ApiError
from megak3.serve.served import Served

log = logging.getLogger(__name__)

MAX_BODY = 32 << 20  # bytes
MAX_OPEN = 16384  # choices, over all clients
_CHUNK_RATE = 5000  # in a second, over all streams


class _Waiter:
    """A request in progress."""

    def __init__(self, job: Job) -> None:
        self.streams, self.open = job.body.stream, len(job.choices)
        self.changed, self.woken = dict[Choice, None](), asyncio.Event()
        self.error: Exception | None = None


class Routes:
    def __init__(self, served: Served, key: str | None, driver: Driver) -> None:
        self._served, self._key, self._order = served, key, driver.inbox.put
        self._check, self._limit = driver.check, driver.max_length
        self._open: dict[int, tuple[Choice, _Waiter]] = {}  # by ticket
        self._tickets, self._started = itertools.count(), int(time.time())
        self._failure: ApiError | None = None
        self.app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY)
        self.app.add_routes([web.post(kind.route, partial(self._generate, kind)) for kind in DIALECTS])
        self.app.add_routes([web.get(path, self._models) for path in ("/v1/models", "/v1/models/{name:.+}")])
        self.app.add_routes([web.get("/health", self._health)])

    def deliver(self, outputs: Delivery) -> None:
        stopped: list[Order] = []
        for ticket, output in outputs:
            if ticket not in self._open:  # its cancellation is on the way
                continue
            choice, waiter = self._open[ticket]
            try:
                choice.add(output)
            except Exception as error:  # it must not cost the others their tokens
                waiter.error = error
            waiter.changed[choice] = None
            if choice.done:
                del self._open[ticket]
                waiter.open -= 1
                stopped += [] if output.finish else [(ticket, None)]
            if waiter.streams or waiter.error or not waiter.open:
                waiter.woken.set()
        if stopped:
            self._order(stopped)

    def fail(self, error: ApiError) -> None:
        """End all open requests with this error, and all that follow."""
        self._failure = self._failure or error
        for _, waiter in self._open.values():
            waiter.woken.set()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._admit(request)
            return await handler(request)
        except Exception as problem:
            error = _explained(problem, request)
            return web.json_response(error.body(), status=error.status)

    def _admit(self, request: web.Request) -> None:
        if self._key and request.path != "/health":
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            same = hmac.compare_digest(*(x.strip().encode(errors="replace") for x in (given, self._key)))
            if not same or scheme.lower() != "bearer":
                message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                raise ApiError(message, status=401, code="invalid_api_key")
        elif not self._key and not is_local_origin(request.headers.get("Origin")):
            raise ApiError("a server without a key takes no requests from other sites' pages", status=403)
        if (request.content_length or 0) > MAX_BODY:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY, request.content_length or 0)
        self._check_alive()

    def _check_alive(self) -> None:
        if self._failure:
            raise self._failure.with_traceback(None)

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"open_choices": len(self._open)})

    async def _models(self, request: web.Request) -> web.Response:
        card = {"id": self._served.name, "object": "model", "created": self._started, "owned_by": "megak3"}
        card["max_model_len"] = self._limit
        return web.json_response(card if request.match_info else {"object": "list", "data": [card]})

    async def _generate(self, kind: Callable[..., Job], request: web.Request) -> web.StreamResponse:
        job = await asyncio.to_thread(self._prepare, kind, await request.read())
        with self._submitted(job) as waiter:
            if job.body.stream:
                return await self._stream(job, waiter, request)
            while waiter.open:
                await self._changes(waiter)
        deltas = [choice.take() for choice in job.choices]
        text = await asyncio.to_thread(lambda: _json(job.reply(deltas, usage=True)))
        return web.json_response(text=text)

    def _prepare(self, kind: Callable[..., Job], data: bytes) -> Job:
        try:
            job = kind(data, self._served, self._limit)
            for request in {id(x.request.prompt): x.request for x in job.choices}.values():
                self._check(request)
        except Megak3Error as error:
            raise ApiError(str(error)) from None
        except UnicodeEncodeError:
            raise ApiError("JSON in one of the request's strings has half of a surrogate pair") from None
        except RecursionError:
            raise ApiError("JSON in one of the request's strings is nested too deeply") from None
        return job

    @contextmanager
    def _submitted(self, job: Job) -> Iterator[_Waiter]:
        """aiohttp cancels the handler of a client that leaves, and its choices then leave the engine."""
        self._check_alive()
        if len(self._open) + len(job.choices) > MAX_OPEN:
            message = f"the server holds {len(self._open)} choices, and takes {MAX_OPEN}; try again later"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        waiter, tickets = _Waiter(job), {next(self._tickets): choice for choice in job.choices}
        self._open |= {ticket: (choice, waiter) for ticket, choice in tickets.items()}
        self._order([(ticket, choice.request) for ticket, choice in tickets.items()])
        try:
            yield waiter
        finally:
            if left := [ticket for ticket in tickets if self._open.pop(ticket, None)]:
                self._order([(ticket, None) for ticket in left])

    async def _changes(self, waiter: _Waiter) -> list[Choice]:
        self._check_alive()
        await waiter.woken.wait()
        waiter.woken.clear()
        if waiter.error:
            raise waiter.error
        changed, waiter.changed = list(waiter.changed), {}
        return changed

    async def _stream(self, job: Job, waiter: _Waiter, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        with suppress(ConnectionError):
            await response.prepare(request)
            async with aclosing(self._events(job, waiter, request)) as events:
                async for event in events:
                    await response.write(f"data: {event}\n\n".encode())
            await response.write_eof()
        return response

    async def _events(self, job: Job, waiter: _Waiter, request: web.Request) -> AsyncGenerator[str, None]:
        try:
            while waiter.open or waiter.changed:
                for choice in await self._changes(waiter):
                    if job.shows(delta := choice.take()):
                        yield _json(job.reply([delta], usage=False))
                # Under load, let tokens gather: writing each alone would take the engine's time.
                await asyncio.sleep(min(len(self._open) / _CHUNK_RATE, 0.1) if waiter.open else 0)
            if job.body.stream_options.include_usage:
                yield _json(job.reply([], usage=True))
            yield "[DONE]"
        except Exception as problem:  # the status has been sent
            yield _json(_explained(problem, request).body())


def _json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def _explained(problem: Exception, request: web.Request) -> ApiError:
    if isinstance(problem, ApiError):
        return problem
    if isinstance(problem, web.HTTPRequestEntityTooLarge):
        return ApiError(f"the body is larger than {MAX_BODY >> 20} MiB; send less", status=413)
    if isinstance(problem, web.HTTPNotFound | web.HTTPMethodNotAllowed):
        routes = ", ".join(kind.route for kind in DIALECTS)
        message = f"there is no {request.method} {request.path[:80]}; GET /v1/models, or POST to {routes}"
        return ApiError(message, status=problem.status)
    if isinstance(problem, web.RequestPayloadError | ConnectionError):
        return ApiError("the body is cut short, or is not encoded as its headers say")
    log.error("%s %s failed", request.method, request.path, exc_info=problem)
    return ApiError(f"the server failed with {type(problem).__name__}; its log says more", status=500)
