"""Runs episodes on the generation engine, while their tools and rewards work beside it.

Which groups finish first must not depend on how fast a tool or a rank is. So time is counted in sampled
tokens: each episode has a clock, and generation pauses at the time when enough groups have ended. An episode
may sample ahead of that, since tokens can be taken back. A call cannot, and so waits until it is known to
come before the pause.
"""

import math
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Sequence
from pathlib import Path
from typing import Any

from megak3.errors import ConfigError, DataError
from megak3.inference import Engine, Output, Request
from megak3.inference.stages import largest, peers
from megak3.kernels.backend import report_slow_path
from megak3.posttrain.actor import Actor, Event, at_once, group_event
from megak3.posttrain.episode import Group
from megak3.posttrain.exchange import from_first, is_first
from megak3.posttrain.task import Task, image_of
from megak3.posttrain.workers import Failure, Workers, failure, is_async
from megak3.progress import advance

STEPS = 8  # of the engine, between two exchanges of events and clocks
NAP = 0.02  # seconds that an idle rank waits for an event, before it looks at the others
_GROUP = -1  # in place of an episode's index
_CROWDED = "the cache has no room for all rollouts at once, so they take turns"

Key = tuple[int, int]  # a group's place, and an episode's in it


class Sampler:
    """One round of generation. All ranks make one together, each copy of the model for its own groups.

    Args:
        groups: All that are in progress, on every copy. Only `own` ones are read and changed.
        folder: Where environments pause: the root that their names start from, and this step's name.
        scored: Which rewards to ask for.
    """

    def __init__(
        self,
        task: Task,
        engine: Engine,
        workers: Workers,
        groups: Sequence[Group],
        stop: Collection[int],
        folder: tuple[Path, str],
        scored: Collection[str] = ("episodes", "groups"),
    ) -> None:
        self.task, self.engine, self.workers, self.stop = task, engine, workers, frozenset(stop)
        self.mesh, self.groups, self.folder, self.scored = engine.model.mesh, groups, folder, scored
        self.own = range(self.mesh.dp.index, len(groups), self.mesh.dp.size)
        self.counts: defaultdict[str, float] = defaultdict(float)
        """Tokens `given` to the engine and their `cache_hits`; seconds `waiting`, and of rewards `queued`."""
        self._episodes = {(g, n): x for g in self.own for n, x in enumerate(groups[g].episodes)}
        self._requests: dict[int, Key] = {}
        self._fresh: set[int] = set()  # requests with no output yet
        self._writing: dict[Key, int] = {}
        self._ready: set[Key] = set()  # their turn is over, and waits for its time to come
        self._pending: set[Key] = set()  # they await an event
        self._actors: dict[Key, Actor] = {}
        self._events: queue.SimpleQueue[tuple[Key, Event]] = queue.SimpleQueue()
        self._here: dict[Key, Callable[[], Event]] = {}  # jobs for this thread, once generation is over
        self._closing: list[Any] = []
        self._pause = math.inf

    def run(self, wanted: int) -> None:
        """Until `wanted` groups are judged, and all other episodes stand at the time of that."""
        try:
            for key in self._episodes:
                self._proceed(key)
            self._generate(wanted)
            for key, episode in self._episodes.items():
                if episode.phase == "writing":
                    episode.rewind(int(self._pause))
                    if self.task.environment:
                        root, name = self.folder[0], f"{self.folder[1]}/{self.groups[key[0]].number}-{key[1]}"
                        self._ask(key, lambda actor, root=root, name=name: actor.pause(root, name))
            while self._pending:
                self._hear(idle=True)
        finally:
            for request in self._requests:
                self.engine.cancel(request)
            for key in list(self._actors):
                self._release(key)
            for closing in self._closing:
                closing.result()

    def _generate(self, wanted: int) -> None:
        mesh, groups, idle = self.mesh, self.groups, False
        while True:
            self._hear(idle=idle)
            clocks, ended = [0] * len(groups), [0] * len(groups)
            for g in self.own:
                clocks[g] = max(episode.clock for episode in groups[g].episodes)
                ended[g] = all(episode.phase in ("ended", "done") for episode in groups[g].episodes)
            unsettled = self._pause == math.inf or any(
                self._episodes[x].clock <= self._pause for x in self._ready
            )
            flags = [self.engine.busy, bool(unsettled or self._pending or self.engine.busy)]
            busy, going_on, *table = largest([*map(int, flags + clocks + ended)], mesh.device, mesh.dp)
            if not going_on:
                return
            # No group ends before its clock, so the pause comes no sooner than this.
            safe = sorted(table[: len(groups)])[wanted - 1]
            if sum(table[len(groups) :]) >= wanted:
                self._pause = safe
            due = sorted(key for key in self._ready if self._episodes[key].clock <= safe)
            for key in due:
                self._ready.remove(key)
                self._end_turn(key)
            for key in [key for key in self._writing if self._episodes[key].clock >= self._pause]:
                self.engine.cancel(request := self._writing.pop(key))
                del self._requests[request]
            idle = not (busy or due)
            for _ in range(STEPS * busy):
                if self.engine.busy or peers(mesh).size > 1:
                    for output in self.engine.step():
                        self._record(output)
                    if self.engine.scheduler.waiting:
                        report_slow_path("generation", _CROWDED)
                    advance()

    def _hear(self, *, idle: bool) -> None:
        """Apply the events that have come. With nothing to generate, wait a little for one."""
        began, events = time.perf_counter(), []
        if idle and self._pause < math.inf and self._here:
            events = [(key, self._run_here(key)) for key in sorted(self._here)]
            self.counts["queued"] += (time.perf_counter() - began) * (not self.task.group_reward)
        try:
            events.append(self._events.get(idle and not events and self._waits(), NAP))
            while True:
                events.append(self._events.get_nowait())
        except queue.Empty:
            events = from_first(events, self.mesh)
        self.counts["waiting"] += (time.perf_counter() - began) * idle
        for (g, n), event in events:
            self._pending.remove((g, n))
            if n == _GROUP:
                self._judge(self.groups[g], event)
            else:
                self._apply((g, n), event)

    def _waits(self) -> bool:
        return is_first(self.mesh) and len(self._pending) > len(self._here)

    def _run_here(self, key: Key) -> Event:
        event = self._here.pop(key)()
        advance()
        return event

    def _apply(self, key: Key, event: Event) -> None:
        episode, rules = self._episodes[key], self.groups[key[0]].rules
        episode.calls += event.get("calls", 0)
        episode.tool_errors += event.get("tool_errors", 0)
        try:
            if "error" in event:
                answering = episode.phase in ("asking", "ended")  # `reset` and `pause` follow no turn
                episode.calls += len(episode.turn.calls) * (episode.phase == "asking")
                episode.fail(event["error"])
                episode.reward = self.task.failure_reward if answering else None
            elif "paused" in event:
                episode.paused = tuple(event["paused"])
                return
            elif "reward" in event:
                episode.phase, episode.reward = "done", event["reward"]
            elif "end" in event:
                episode.phase, episode.ending = "ended", "stop"
            elif "context" in event:
                rules.take_context(episode, *event["context"])
            elif episode.phase == "new":
                rules.begin(episode, event["messages"], event["tools"])
            else:
                rules.observe(episode, event["messages"])
        except DataError as error:
            episode.fail(f"what it was shown cannot be written as tokens: {error}")
        self._proceed(key)

    def _end_turn(self, key: Key) -> None:
        episode = self._episodes[key]
        try:
            self.groups[key[0]].rules.end_turn(episode)
        except DataError as error:
            episode.fail(f"its turn cannot be read, or its context written: {error}")
        self._proceed(key)

    def _proceed(self, key: Key) -> None:
        """Start whatever the episode needs next."""
        episode, group = self._episodes[key], self.groups[key[0]]
        interactive = self.task.environment or group.rules.dialogue.harness.tools
        if episode.phase == "new" and interactive:
            self._ask(key, Actor.begin)
        elif episode.phase == "new":
            self._apply(key, {"messages": [], "tools": []})
        elif episode.phase == "writing":
            self._write(key)
        elif episode.phase == "asking" and (self.task.environment or episode.turn.calls):
            self._ask(key, lambda actor: actor.answer(self.folder[0]))
        elif episode.phase == "asking":
            self._apply(key, {"end": True})
        elif episode.phase == "ended":
            self._score(key, alone=not interactive)
        else:
            episode.paused = None
            self._release(key)
            if all(x.phase == "done" for x in group.episodes) and (key[0], _GROUP) not in self._pending:
                self._score_group(key[0])

    def _write(self, key: Key) -> None:
        episode, rules = self._episodes[key], self.groups[key[0]].rules
        segment, longest = episode.segments[-1], self.engine.max_length
        if episode.stopped or (room := rules.room(episode)) <= 0:
            return self._ready.add(key)
        if episode.clock >= self._pause:
            return
        if len(segment.tokens) >= longest:
            raise ConfigError(
                f"a rollout has filled the cache's {longest:,} tokens; lower data.seq_len, or free GPU memory"
            )
        request = Request(
            segment.tokens,
            min(room, longest - len(segment.tokens)),
            stop_ids={*self.stop, *rules.dialogue.stops(episode.tools), *(episode.outside or (0, ()))[1]},
            seed=episode.seed,
            images=[image_of(picture, at) for at, picture in segment.pictures],
            resumed=len(episode.written),
            routes_from=sum(map(len, segment.routes)) if self.engine.routes else None,
        )
        self._writing[key] = number = self.engine.submit(request)
        self._requests[number] = key
        self._fresh.add(number)
        self.counts["given"] += len(segment.tokens)

    def _record(self, output: Output) -> None:
        episode = self._episodes[key := self._requests[output.request]]
        episode.add(output.tokens, output.logprobs)
        if output.request in self._fresh:
            self._fresh.remove(output.request)
            self.counts["cache_hits"] += output.cached_tokens
        if output.finish:
            del self._requests[output.request], self._writing[key]
            episode.stopped = output.finish == "stop"
            episode.segments[-1].routes += [] if output.routes is None else [output.routes]
            self._write(key)

    def _score(self, key: Key, *, alone: bool) -> None:
        reward = self.task.reward
        if "episodes" not in self.scored or not (reward or self.task.environment):
            self._apply(key, {"reward": 0.0})
        elif alone and reward and self.task.workers is None and not is_async(reward):
            self._pending.add(key)
            if is_first(self.mesh):
                self._here[key] = self._actor(key).score_here
        else:
            self._ask(key, Actor.score)

    def _score_group(self, g: int) -> None:
        group, judge = self.groups[g], self.task.group_reward
        rivals = [episode for episode in group.episodes if episode.ending == "stop"]
        if group.judged or not (judge and rivals and "groups" in self.scored):
            group.judged = True
            return
        self._pending.add((g, _GROUP))
        if not is_first(self.mesh):
            return
        trajectories = list(map(group.rules.trajectory, rivals))

        async def job() -> Event:
            timeout = getattr(judge, "timeout", group.rules.dialogue.harness.timeout)
            try:
                return group_event(
                    await self.workers.call("the group reward", timeout, judge, trajectories), len(rivals)
                )
            except Exception as error:
                return {
                    "error": str(error if isinstance(error, Failure) else failure("the group reward", error))
                }

        if getattr(judge, "on_training_thread", False):
            self._here[g, _GROUP] = lambda: at_once(
                "the group reward", lambda: group_event(judge(trajectories), len(rivals))
            )
        else:
            self._start((g, _GROUP), job())

    def _judge(self, group: Group, event: Event) -> None:
        rivals = [episode for episode in group.episodes if episode.ending == "stop"]
        for episode, reward in zip(rivals, event.get("rewards", [None] * len(rivals)), strict=True):
            if reward is None:
                episode.fail(event.get("error", "the group reward gave it none"))
            else:
                episode.reward += reward
        group.judged = True

    def _ask(self, key: Key, job: Callable[..., Coroutine[Any, Any, Event]]) -> None:
        self._pending.add(key)
        if is_first(self.mesh):
            actor = self._actor(key)
            self._start(key, actor.guarded(job(actor)))

    def _start(self, key: Key, job: Coroutine[Any, Any, Event]) -> None:
        async def report() -> None:
            self._events.put((key, await job))

        self.workers.start(report())

    def _actor(self, key: Key) -> Actor:
        if key not in self._actors:
            rules, known = self.groups[key[0]].rules, self.engine.vocabulary
            self._actors[key] = Actor(self.task, rules, self._episodes[key], self.workers, known)
        return self._actors[key]

    def _release(self, key: Key) -> None:
        if (actor := self._actors.pop(key, None)) and self.task.environment:
            self._closing.append(self.workers.start(actor.close()))
