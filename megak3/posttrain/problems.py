"""A task's prompts, checked and numbered: the `n`th group of a run depends on `n` and the seed alone."""

import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megak3.data import Tokenizer
from megak3.data.order import draw, shuffled
from megak3.engine.recipe import Recipe
from megak3.engine.record import name_of
from megak3.errors import ConfigError
from megak3.posttrain.dialogue import Dialogue
from megak3.posttrain.environment import Environment
from megak3.posttrain.episode import Episode, Group, Rules
from megak3.posttrain.harness import Harness
from megak3.posttrain.task import Prompt, Task
from megak3.posttrain.tools import Tool, tool
from megak3.progress import advance

_TRAIN, _VALID, _ORDER, _MEASURE = range(4)  # independent random numbers


class Problems:
    def __init__(self, task: Task, recipe: Recipe, tokenizer: Tokenizer, *, sees_images: bool) -> None:
        self.task, self.recipe, self.tokenizer, self.sees_images = task, recipe, tokenizer, sees_images
        self.prompts = (*task.prompts, *task.held_out)
        self.budgets: dict[int, int] = {}
        """Those that were measured, by index in `prompts`."""
        self.checksum = self._answers = self._harnesses = 0
        for prompt in self.prompts:
            harness = task.harness_of(prompt)
            answer = prompt.answer if isinstance(prompt.answer, str | int | float) else None
            self.checksum = _summed(self._checked(prompt, harness), self.checksum)
            self._answers = _summed([answer, prompt.budget], self._answers)
            self._harnesses = _summed(_outline(harness), self._harnesses)
            advance()
        for prompt in {prompt.domain: prompt for prompt in self.prompts}.values():
            self._check_world(prompt)
        getattr(task.group_reward, "check", lambda _: None)(task)

    def terms(self) -> dict[str, Any]:
        """What episodes are played and rewarded under, as far as JSON can tell. Code goes by its name."""
        task = self.task
        code = {"reward": task.reward, "environment": task.environment, "group_reward": task.group_reward}
        terms: dict[str, Any] = {key: None if x is None else name_of(x) for key, x in code.items()}
        terms |= {"multiples": dict(sorted(task.multiples.items(), key=str)), "counted": task.counted}
        terms |= {"failure_reward": task.failure_reward, "harness (checksum)": self._harnesses}
        terms |= {"answers and budgets (checksum)": self._answers, "seq_len": self.recipe.data.seq_len}
        return {f"the task's {key}": str(x) for key, x in terms.items()}

    def index(self, number: int) -> int:
        epoch, index = divmod(number, count := len(self.task.prompts))
        return shuffled(index, count, draw(self.recipe.seed, _ORDER, epoch))

    def training(self, number: int, step: int) -> Group:
        keys = [draw(self.recipe.seed, _TRAIN, number, each) for each in range(self.task.samples)]
        return Group(number, self._rules(self.index(number), step), list(map(Episode, keys)), step)

    def held_out(self, number: int, step: int) -> Group:
        episodes = [Episode(draw(self.recipe.seed, _VALID, number))]
        return Group(number, self._rules(len(self.task.prompts) + number, step), episodes, step)

    def unmeasured(self) -> list[int]:
        return [n for n, x in enumerate(self.prompts) if n not in self.budgets and self.task.measures(x)]

    def trial(self, index: int) -> Group:
        keys = [draw(self.recipe.seed, _MEASURE, index, each) for each in range(self.task.measure)]
        return Group(index, self._rules(index, 0), list(map(Episode, keys)))

    def opened(self, stored: dict[str, Any]) -> Group:
        group = self.training(stored["number"], stored["born"])
        return replace(group, episodes=list(map(Episode.opened, stored["episodes"])), judged=stored["judged"])

    def migrated(self, number: int, rewards: list[float] | None, samples: Sequence[Any]) -> Group:
        """From version 1 of the feed's state, in which an episode is one turn."""
        group = self.training(number, 0)
        for n, (episode, (tokens, log_probs, stopped)) in enumerate(
            zip(group.episodes, samples, strict=True)
        ):
            group.rules.begin(episode)
            episode.add(tokens, log_probs)
            episode.stopped, episode.clock = stopped, 0
            if rewards is not None:
                group.rules.end_turn(episode)
                episode.phase, episode.reward, episode.ending = "done", rewards[n], episode.ending or "stop"
        return replace(group, judged=rewards is not None)

    def _rules(self, index: int, step: int) -> Rules:
        prompt, task = self.prompts[index], self.task
        prompt = replace(prompt, budget=self.budgets[index]) if index in self.budgets else prompt
        dialogue = Dialogue(prompt, task.harness_of(prompt), self.tokenizer)
        allowance = max(1, task.at(step).allowance(prompt))
        return Rules(dialogue, self.recipe.data.seq_len, allowance, task.counted == "all", self.sees_images)

    def _checked(self, prompt: Prompt, harness: Harness) -> list[int]:
        room, named = self.recipe.data.seq_len, quoted(prompt)
        ids, pictures = Dialogue(prompt, harness, self.tokenizer).opening()
        if not 0 < len(ids) < room:
            raise ConfigError(
                f"the prompt {named} has {len(ids)} tokens; it needs at least one, "
                f"and room for a response within data.seq_len={room}"
            )
        if max(ids) >= (rows := self.recipe.model.vocab_size):
            raise ConfigError(
                f"the prompt {named} has the id {max(ids):,}, and the model only {rows:,} ids; "
                "give the task the model's own tokenizer"
            )
        if pictures and not self.sees_images:
            raise ConfigError(f"the prompt {named} has an image, and the model has no vision tower")
        if harness.compaction and not len(ids) < harness.compaction.tokens < room:
            raise ConfigError(
                f"the harness compacts at {harness.compaction.tokens} tokens, which must lie between the "
                f"{len(ids)} of the prompt {named} and data.seq_len={room}"
            )
        return ids

    def _check_world(self, prompt: Prompt) -> None:
        """What shows without running anything."""
        harness = self.task.harness_of(prompt)
        known = [x if isinstance(x, Tool) else tool(x) for x in harness.tools if not hasattr(x, "tools")]
        dialogue, declared = Dialogue(prompt, harness, self.tokenizer), [x.declaration for x in known]
        if (length := len(dialogue.opening([], declared).ids)) >= self.recipe.data.seq_len:
            raise ConfigError(
                f"with its tools, the prompt {quoted(prompt)} has {length} tokens; raise data.seq_len"
            )
        dialogue.read([], [], False, declared)
        if not self.task.environment:
            return
        if not isinstance(environment := self.task.environment(prompt), Environment):
            raise ConfigError(f"the task's environment gave {environment!r:.60}, not an Environment")
        kind = type(environment)
        if self.task.finish < 1 and (kind.pause is Environment.pause or kind.resume is Environment.resume):
            raise ConfigError(
                f"the task's finish={self.task.finish} pauses episodes, which {kind.__name__} cannot do; "
                "give it `pause` and `resume`, or set finish=1"
            )


def _summed(value: Any, checksum: int) -> int:
    return zlib.crc32(repr(value).encode(), checksum)


def _outline(harness: Harness) -> list[Any]:
    tools = [x.name if isinstance(x, Tool) else name_of(x) for x in harness.tools]
    compaction = harness.compaction and (name_of(harness.compaction), harness.compaction.tokens)
    return [tools, compaction, harness.max_turns, harness.max_result]


def budget_of(group: Group) -> int | None:
    """An episode that was cut off counts as far as it got."""
    spent = [episode.spent for episode in group.episodes if episode.ending != "error"]
    return max(1, math.ceil(statistics.median(spent))) if spent else None


def quoted(prompt: Prompt) -> str:
    whole = prompt.text if isinstance(prompt.text, str) else list(prompt.text)  # pandas gives an array
    text = whole if isinstance(whole, str) or not whole else whole[-1].get("content")
    return repr(str(text or whole)[:60])
