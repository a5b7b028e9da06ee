"""An episode's environment, tools and rewards. They live on the first rank of its model copy.

Each job gives an event: JSON that all ranks of the copy then apply to the episode.
"""

import inspect
import json
import logging
import math
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Set
from copy import deepcopy
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, SupportsFloat

from megak3.data.conversation import Call, Json
from megak3.posttrain.dialogue import call_id, content_of
from megak3.posttrain.environment import Context, Environment, Trajectory
from megak3.posttrain.episode import CUT_OFF, Episode, Rules
from megak3.posttrain.task import Task
from megak3.posttrain.tools import Tool, ToolError, tool
from megak3.posttrain.workers import Failure, Workers, failure

logger = logging.getLogger("megak3")

Event = dict[str, Any]
_blames = threading.Event()  # set once the log has told of one


class Actor:
    def __init__(self, task: Task, rules: Rules, episode: Episode, workers: Workers, vocabulary: int) -> None:
        self.task, self.rules, self.episode, self.workers = task, rules, episode, workers
        self.harness, self.vocabulary = rules.dialogue.harness, vocabulary
        self._environment: Environment | None = None
        self._tools: dict[str, Tool] | None = None

    async def guarded(self, job: Coroutine[Any, Any, Event]) -> Event:
        try:
            return json.loads(json.dumps(await job, allow_nan=False))
        except Failure as error:
            return {"error": str(error)}
        except Exception as error:
            return {"error": str(failure("its environment", error))}

    async def begin(self) -> Event:
        observation = await self._open(lambda environment: self._call("reset", environment.reset))
        tools = [each.declaration for each in (self._tools or {}).values()]
        return {"tools": tools, "messages": []} | ({} if observation is None else self._shown(observation))

    async def answer(self, root: Path) -> Event:
        await self._resume(root)
        turn = deepcopy(self.episode.turn)  # a tool may change its arguments, and only on this rank
        if calls := turn.calls:
            results = [await self._use(call) for call in calls]  # in order: one may need what another wrote
            messages = [
                {
                    "role": "tool",
                    "tool_call_id": call_id(self.episode.turns - 1, n),
                    "name": call.name,
                    "content": x,
                }
                for n, (call, (x, _)) in enumerate(zip(calls, results, strict=True))
            ]
            return {"messages": messages, "calls": len(calls), "tool_errors": sum(bad for _, bad in results)}
        try:
            world = self._environment  # it may have a length, so its truth says nothing
            observation = None if world is None else await self._call("step", world.step, turn)
        except ToolError as error:
            observation = content_of(f"Error: {error}", self.harness.max_result)
        return {"end": True} if observation is None else self._shown(observation)

    async def score(self) -> Event:
        total = 0.0
        try:
            if self._environment is not None:
                trajectory = self.rules.trajectory(self.episode)
                total += number(
                    await self._call("the environment's reward", self._environment.reward, trajectory)
                )
            if self.task.reward:
                total += number(await self._call("the reward function", self.task.reward, *self._asked()))
        except ToolError as error:
            return _blamed(error)
        return {"reward": total}

    def score_here(self) -> Event:
        """On the caller's thread."""
        reward = self.task.reward
        assert reward

        def job() -> Event:
            try:
                given = reward(*self._asked())
                if inspect.isawaitable(given):  # as from a lambda or a decorator around an async function
                    given = self.workers.start(self._call("the reward function", lambda x: x, given)).result()
                return {"reward": number(given)}
            except ToolError as error:
                return _blamed(error)

        return at_once("the reward function", job)

    async def pause(self, root: Path, name: str) -> Event:
        """The state lies in its folder too, so that it can be discarded once no checkpoint names it."""
        await self._resume(root)
        assert self._environment is not None
        (files := root / name / "files").mkdir(parents=True)
        state = await self._call("pause", self._environment.pause, files)
        (root / name / "state.json").write_text(json.dumps(state, allow_nan=False))
        return {"paused": [state, name]}

    async def discard(self, state: Any) -> Event:
        assert self.task.environment
        environment = await self._call("the environment", self.task.environment, self.rules.prompt)
        await self._call("discard", environment.discard, state)
        return {}

    async def close(self) -> Event:
        environment, self._environment = self._environment, None
        try:
            await self._call("close", environment.close) if environment is not None else None
        except (Failure, ToolError) as error:
            logger.warning("An environment may not have been freed: %s", error)
        return {}

    def _asked(self) -> tuple[Any, ...]:
        return self.rules.prompt, Trajectory(self.rules.prompt, self.episode.messages).reply

    async def _call(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        return await self.workers.call(name, self.harness.timeout, function, *args)

    async def _resume(self, root: Path) -> None:
        """An environment rests until its paused episode needs it."""

        def resume(environment: Environment) -> Any:
            if not (paused := self.episode.paused):
                raise Failure("it was begun without an environment")
            if not (folder := root / paused[1] / "files").is_dir():
                raise Failure(f"{folder}, where it was paused, is gone")
            return self._call("resume", environment.resume, paused[0], folder)

        if self._tools is None:
            await self._open(resume)

    async def _open(self, start: Callable[[Environment], Any]) -> Any:
        observation, offered, found = None, list(self.harness.tools), list[Tool]()
        if self.task.environment:
            self._environment = await self._call("the environment", self.task.environment, self.rules.prompt)
            assert self._environment is not None
            observation = await start(self._environment)
            offered += await self._call("tools", self._environment.tools)
        for each in offered:
            if hasattr(each, "tools"):
                found += await self._call("the tool server", each.tools)
            else:
                found.append(each if isinstance(each, Tool) else tool(each))
        self._tools = {each.name: each for each in found}
        if len(self._tools) < len(found):
            raise Failure(f"two of its tools share a name: {[each.name for each in found]}")
        return observation

    async def _use(self, call: Call) -> tuple[str | list[Json], bool]:
        """What the model is shown, and whether that is its own error."""
        tools, most = self._tools or {}, self.harness.max_result
        try:
            if not (chosen := tools.get(call.name)):
                raise ToolError(f"there is no such tool; there are {', '.join(tools)}")
            chosen.check(call.arguments)
            assert not isinstance(call.arguments, str)
            result = await self._call(f"the tool {call.name}", partial(chosen.run, **call.arguments))
        except ToolError as error:
            return content_of(f"Error: {error}", most), True
        return content_of("" if result is None else result, most), False

    def _shown(self, observation: Any) -> Event:
        if not isinstance(observation, Context):
            return {"messages": [{"role": "user", "content": content_of(observation)}]}
        tokens, most = observation.tokens, observation.max_tokens
        if not len(tokens) or not all(
            isinstance(x, Integral) and 0 <= int(x) < self.vocabulary for x in tokens
        ):
            raise Failure(f"a Context needs at least one token, and ids from 0 to {self.vocabulary - 1}")
        if most is not None and most < 1:
            raise Failure(f"a Context's max_tokens={most} must be at least 1")
        return {"context": [[*map(int, tokens)], most and int(most), [*map(int, observation.stop_ids)]]}


def _blamed(error: ToolError) -> Event:
    """Left out, an episode that deleted what its reward reads would beat one with a wrong answer."""
    if not _blames.is_set():
        _blames.set()
        logger.warning(
            "A reward raised ToolError, so its episode gets %g, as will others: %s", CUT_OFF, error
        )
    return {"reward": CUT_OFF}


def at_once(name: str, job: Callable[[], Event]) -> Event:
    try:
        return job()
    except Failure as error:
        return {"error": str(error)}
    except Exception as error:
        return {"error": str(failure(name, error))}


def number(reward: Any) -> float:
    if not (isinstance(reward, SupportsFloat) and math.isfinite(reward)):
        raise Failure(f"the reward function gave {reward!r:.80}, not a finite number")
    return float(reward)


def group_event(given: Any, count: int) -> Event:
    # A dict would give its keys, and a set has no order.
    if isinstance(given, Mapping | Set) or not isinstance(given, Iterable):
        raise Failure(f"the group reward gave {given!r:.80}; give a list, in the order of the trajectories")
    if len(rewards := list(given)) != count:
        raise Failure(f"the group reward gave {len(rewards)} numbers for {count} trajectories")
    return {"rewards": [None if reward is None else number(reward) for reward in rewards]}
