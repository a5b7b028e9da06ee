"""Trains with a harness that runs its own rollouts, and asks for each turn through vLLM's token route."""

import asyncio
import secrets
from collections.abc import Awaitable
from dataclasses import dataclass

import megak3.serve  # noqa: F401  # first, since it says what to install

# isort: split
from aiohttp import web

from megak3.data import load_tokenizer
from megak3.errors import TrainingError
from megak3.posttrain.environment import Context, Environment, Trajectory, Turn
from megak3.posttrain.workers import outcome_of
from megak3.serve.address import listen, url_of
from megak3.serve.choice import Delta, Token
from megak3.serve.dialects import Tokens
from megak3.serve.errors import ApiError
from megak3.serve.routes import MAX_BODY
from megak3.serve.schema import TokenBody, TokenSampling
from megak3.serve.served import Served

__all__ = ["OutsideHarness"]

_NO_LIMIT = 2**31  # a context beyond data.seq_len cuts the episode off, as in any other environment
_ON_POLICY: dict[str, object] = {"temperature": 1, "top_p": 1, "top_k": 0, "n": 1, "seed": None}
_ON_POLICY |= {"stop": [], "ignore_eos": False}


@dataclass(frozen=True)
class _Request:
    job: Tokens
    context: Context
    turn: asyncio.Future[Turn]


class OutsideHarness(Environment):
    """A subclass gives `run`. Its episodes cannot pause."""

    _runner: web.AppRunner | None = None
    _rollout: asyncio.Task[None] | None = None

    def run(self, url: str) -> float | Awaitable[float]:
        """Play `self.prompt` against `url`/inference/v1/generate, and give the reward. It may be async."""
        raise NotImplementedError

    async def reset(self) -> Context:  # type: ignore[override]
        # Requests as they come, an error, or None for the end.
        self._events: asyncio.Queue[_Request | BaseException | None] = asyncio.Queue()
        secret = f"/{secrets.token_hex(16)}"  # or any program on this machine could write the episode
        app = web.Application(client_max_size=MAX_BODY)
        app.add_routes([web.post(secret + Tokens.route, self._generate)])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.SockSite(self._runner, listener := listen("127.0.0.1", 0, None)).start()
        self._rollout = asyncio.create_task(self._play(url_of(listener) + secret))
        if not (context := await self._next()):
            raise TrainingError(f"the harness ended without a request to its URL's {Tokens.route}")
        return context

    async def step(self, turn: Turn) -> Context | None:  # type: ignore[override]
        if self._open.turn.done():  # or it would learn from a reward that this turn had no part in
            raise TrainingError("the harness did not wait for the model's turn; raise its client's timeout")
        self._open.turn.set_result(turn)
        return await self._next()

    def reward(self, trajectory: Trajectory) -> float:
        return self._reward

    async def close(self) -> None:  # type: ignore[override]
        try:
            if self._rollout:
                self._rollout.cancel()
                await asyncio.wait([self._rollout])
        finally:
            if self._runner:
                await self._runner.cleanup()

    async def _play(self, url: str) -> None:
        self._reward, error = await outcome_of(self.run, (url,))
        self._events.put_nowait(error)

    async def _next(self) -> Context | None:
        if isinstance(event := await self._events.get(), BaseException):
            raise event
        if not event:
            return None
        self._open = event
        return event.context

    async def _generate(self, request: web.Request) -> web.Response:
        try:
            asked = _read(await request.read(), asyncio.get_running_loop().create_future())
        except (ApiError, web.HTTPRequestEntityTooLarge) as problem:
            error = problem if isinstance(problem, ApiError) else ApiError(problem.text or "", status=413)
            # The harness might take a refusal for the model's failure, and give a reward all the same.
            self._events.put_nowait(TrainingError(f"the harness's request was refused: {error}"))
            return web.json_response(error.body(), status=error.status)
        self._events.put_nowait(asked)
        turn = await asked.turn
        tokens = [Token(token, p, [], 0) for token, p in zip(turn.tokens, turn.log_probs, strict=True)]
        finish, reason = ("stop", turn.tokens[-1]) if turn.stopped else ("length", None)
        asked.job.choices[0].tokens = len(tokens)
        delta = Delta(0, tokens, finish=finish, stop_reason=reason)
        return web.json_response(asked.job.reply([delta], usage=True))


def _read(data: bytes, turn: asyncio.Future[Turn]) -> _Request:
    job = Tokens(data, Served(load_tokenizer("bytes")), _NO_LIMIT)  # no token becomes text on this route
    body = job.body
    assert isinstance(body, TokenBody)
    _check(sampling := body.sampling_params)
    if body.stream:
        raise ApiError("`stream` is not supported in training; leave it out", "stream")
    return _Request(job, Context(body.token_ids, sampling.max_tokens, sampling.stop_token_ids), turn)


def _check(sampling: TokenSampling) -> None:
    given = dict(sampling) | {"top_k": max(0, sampling.top_k or 0)}
    for name, usual in _ON_POLICY.items():
        if given[name] not in (None, usual):
            raise ApiError(
                f"`sampling_params.{name}` is {given[name]!r}, and training samples one turn from the policy "
                "as it is, with the run's own seed, up to a stop token; leave it out",
                f"sampling_params.{name}",
            )
    if (sampling.logprobs or 0) > 1:
        problem = "training keeps only the sampled token's; set `sampling_params.logprobs` to 1"
        raise ApiError(problem, "sampling_params.logprobs")
