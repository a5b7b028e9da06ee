"""What a recipe says about an RL or distillation run."""

import copy
import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from megak3.data import Tokenizer, chat
from megak3.data.agreement import warn
from megak3.data.chat_format import chat_format
from megak3.data.conversation import Message, prompt_of
from megak3.data.pictures import MAX_PATCHES, Picture, patches
from megak3.data.reply import whole_reply
from megak3.data.text_stream import Detokenizer
from megak3.errors import ConfigError
from megak3.layers.image import Grid, Image, Window, in_cells
from megak3.posttrain.environment import Environment, Trajectory
from megak3.posttrain.harness import Harness

_warn_once = cache(warn)
_COUNTS = ("samples", "measure", "draft", "rollouts_every", "host_tokens")
_OPTIONAL_COUNTS = ("cache_tokens", "workers", "rollouts_kept")


@dataclass(frozen=True)
class Prompt:
    text: str | Sequence[chat.Json]
    """Plain text to continue, or a conversation's messages."""
    answer: Any = None
    """Whatever the reward function needs."""
    domain: str = ""
    effort: str | None = None
    """low, medium, high or max. A conversation is in thinking mode if it has one. "none" turns that off."""
    budget: int | None = None
    """The usual length of a response, in tokens."""

    @property
    def domain_name(self) -> str:
        """For metrics and files. A table's column may hold numbers, or None."""
        return "" if self.domain is None else str(self.domain)

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        ids, images = self.with_images(tokenizer)
        if images:
            raise ConfigError("only text can be used here; leave the images out of the prompt")
        return ids

    def with_images(
        self, tokenizer: Tokenizer, max_patches: int = MAX_PATCHES
    ) -> tuple[list[int], list[Image]]:
        """Its token ids, and the images that stand in for the placeholders among them."""
        if isinstance(self.text, str):
            return tokenizer.encode(self.text), []
        segments = rendered(self.text, self.effort, tokenizer, max_patches=max_patches).segments
        ids, _, pictures = chat_format(tokenizer).encode(segments)
        return ids, [image_of(picture, start) for start, picture in pictures]

    def read(self, response: Sequence[int], tokenizer: Tokenizer) -> chat.Reply:
        if isinstance(self.text, str):
            before = tokenizer.encode(self.text[-8:])  # alone, a first word may lose its space
            return chat.Reply("", Detokenizer(tokenizer, before).flush(response))
        if self.effort:  # a template may open its reasoning by the effort, or by default
            segments = rendered([{"role": "user", "content": "Hi"}], self.effort, tokenizer).segments
            return whole_reply(chat_format(tokenizer).reader(segments, tools=False), response)
        return chat_format(tokenizer).read(response, thinking=False)

    def stop(self, tokenizer: Tokenizer) -> int:
        return tokenizer.eos_id if isinstance(self.text, str) else chat_format(tokenizer).stop


class Rendered(NamedTuple):
    messages: Sequence[Message]
    segments: list[chat.Segment]


def rendered(
    messages: Sequence[chat.Json],
    effort: str | None,
    tokenizer: Tokenizer,
    *,
    tools: Sequence[chat.Json] = (),
    prompt: bool = True,
    max_patches: int = MAX_PATCHES,
) -> Rendered:
    form = chat_format(tokenizer)
    # K3 does not think without an effort. Any other template keeps its default, as in `prepare`.
    thinking = bool(effort) or (False if isinstance(form, chat.Xtml) else None)
    settings = {"thinking": thinking, "reasoning_effort": effort, "tools": list(tools)}
    conversation, notes = prompt_of(messages, max_patches, **settings)
    segments = form.render(conversation, notes, prompt=prompt)
    for note in notes if prompt else ():
        _warn_once(f"in a prompt: {note}")
    return Rendered(conversation.messages, segments)


def _is_text_or_messages(text: Any) -> bool:
    return isinstance(text, str) or (isinstance(text, Collection) and all(hasattr(x, "get") for x in text))


def image_of(picture: Picture, start: int) -> Image:
    pixels = patches(picture.frames, picture.size)
    grid = Grid(*pixels.shape[:3])
    return Image(in_cells(torch.from_numpy(pixels), grid), Window(grid, range(grid.cells)), start)


@dataclass(frozen=True)
class Anneal:
    """A multiple that falls from `start` to `end` by equal ratios, between two steps."""

    start: float
    end: float
    steps: tuple[int, int]

    def __post_init__(self) -> None:
        if not (0 < self.end <= self.start < math.inf and 0 <= self.steps[0] < self.steps[1]):
            raise ConfigError(f"{self} needs 0 < end <= start, and steps that rise")

    def at(self, step: float) -> float:
        first, last = self.steps
        return self.end * (self.start / self.end) ** min(1, max(0, (last - step) / (last - first)))


@dataclass(frozen=True)
class Task:
    """A step learns from `data.global_batch` responses. With its prompt, each fits in `data.seq_len`."""

    prompts: Sequence[Prompt]
    reward: Callable[[Prompt, chat.Reply], float | Awaitable[float]] | None = None
    """Gets the model's last reply."""
    held_out: Sequence[Prompt] = ()
    """Validation samples one response to each of the first `eval.batches` × `data.global_batch`."""
    samples: int = 8
    """Responses to each prompt."""
    finish: float = 1.0
    """Generation pauses once this fraction of the prompts in progress has all its responses."""
    multiples: Mapping[str | None, float | Anneal] = field(default_factory=dict)
    """By effort: a response longer than this multiple of its prompt's budget gets a reward of −1."""
    teachers: Mapping[str | tuple[str, str], str | Path] = field(default_factory=dict)
    """Stored models, by domain or by (domain, effort). If there are any, rewards are only logged."""
    tokenizer: str | None = None
    """None takes the one stored with the recipe's `init_from`."""
    cache_tokens: int | None = None
    """The size of the sampler's cache. None makes room for all rollouts, as far as free memory allows."""
    _: KW_ONLY
    environment: Callable[[Prompt], Environment] | None = None
    harness: Harness | Callable[[Prompt], Harness] = field(default_factory=Harness)
    group_reward: Callable[[Sequence[Trajectory]], Any] | None = None
    """Compares those episodes of a prompt that came to their end, and adds a number to each one's reward.

    None in place of a number leaves that episode out. It may be async. It may have its own `timeout`,
    `on_training_thread` if it needs the GPU, `counts`, a Counter whose growth each step logs, and
    `check(task)`, which runs before training.
    """
    workers: int | None = None
    """Calls of tools and rewards that one model copy runs at once, beside generation. None is 64, except
    that a plain `reward`, with no tools or environment, runs on the training thread."""
    failure_reward: float | None = None
    """For an episode in which a tool, `step` or a reward fails. None leaves it out of its group."""
    measure: int = 0
    """Before step 1, a prompt with no `budget` gets the median length of so many of its episodes."""
    counted: Literal["all", "thinking"] = "all"
    """What counts against a budget: all tokens, or all but the text for the user, so calls too."""
    reference: str | Path | None = None
    """A stored model, for the objective's `kl`."""
    host_tokens: int = 0
    """Room in host memory for contexts that the cache evicts while their tools run."""
    draft: int = 0
    """The MTP layer proposes this many tokens at a time."""
    replay_routes: bool = True
    """Train each token with the experts that the sampler chose for it."""
    rollouts_every: int = 1
    """The run keeps the episodes of every so many steps, and of each validation. 0 is none at all."""
    rollouts_kept: int | None = None
    """Only the newest so many of those steps stay, and as many validations. None is all."""
    missing: Path | None = None
    """`prompts` only stand in for those of this absent file. That is enough to plan, but not to train."""

    def __post_init__(self) -> None:
        self._check_kinds()
        if not self.prompts:
            raise ConfigError("the task has no prompts")
        if self.samples < (least := 1 if self.teachers else 2):
            raise ConfigError(f"the task's samples={self.samples} must be at least {least}")
        if not 0 < self.finish <= 1:
            raise ConfigError(f"the task's finish={self.finish} must be above 0 and at most 1")
        if not (self.reward or self.environment or self.group_reward or self.teachers):
            raise ConfigError("the task needs a reward, an environment, a group_reward or teachers")
        if (self.workers is not None and self.workers < 1) or min(self.measure, self.draft) < 0:
            raise ConfigError(
                f"the task's workers={self.workers} must be positive, and its measure={self.measure} and "
                f"draft={self.draft} not negative"
            )
        if self.rollouts_every < 0 or (self.rollouts_kept is not None and self.rollouts_kept < 1):
            raise ConfigError(
                f"the task's rollouts_every={self.rollouts_every} must not be negative, and its "
                f"rollouts_kept={self.rollouts_kept} must be positive or None"
            )
        if self.failure_reward is not None and not math.isfinite(self.failure_reward):
            raise ConfigError(f"the task's failure_reward={self.failure_reward} must be finite, or None")
        if self.counted not in ("all", "thinking"):
            raise ConfigError(f"the task's counted={self.counted!r} must be all or thinking")
        if self.measure and not any(map(self.measures, self.prompts)):
            raise ConfigError("the task's measure needs prompts with no budget, whose efforts have multiples")
        for prompt in (*self.prompts, *self.held_out):
            if prompt.budget is not None and not 1 <= self.allowance(prompt) < math.inf:
                raise ConfigError(
                    f"a prompt has effort={prompt.effort!r} and budget={prompt.budget}, so the task's "
                    f"multiples={dict(self.multiples)} must allow that effort at least one token"
                )
            if self.teachers and self.teacher(prompt) is None:
                raise ConfigError(
                    f"none of the task's teachers, {list(self.teachers)}, is for domain={prompt.domain!r} "
                    f"and effort={prompt.effort!r}"
                )

    def _check_kinds(self) -> None:
        for name in ("prompts", "held_out"):
            if isinstance(prompts := getattr(self, name), Iterator):
                raise ConfigError(f"the task's {name} can be read only once; put them in a list")
            for x in prompts:
                if not hasattr(x, "budget") or not _is_text_or_messages(x.text):
                    raise ConfigError(
                        f"the task's {name} hold {x!r:.60}; write Prompt(text) or Prompt([message, ...])"
                    )
                if isinstance(x.budget, str):
                    raise ConfigError(f"a prompt has budget={x.budget!r}; give a number of tokens, or None")
        for name, wanted, fits in [
            *((x, "a whole number", isinstance(getattr(self, x), Integral)) for x in _COUNTS),
            *((x, "a whole number", isinstance(getattr(self, x), Integral | None)) for x in _OPTIONAL_COUNTS),
            ("harness", "Harness(tools)", isinstance(self.harness, Harness) or callable(self.harness)),
            ("environment", "the class itself", self.environment is None or callable(self.environment)),
            ("teachers", "{domain: path}", isinstance(self.teachers or {}, Mapping)),
            ("multiples", "{effort: multiple}", isinstance(self.multiples or {}, Mapping)),
        ]:
            if not fits:
                raise ConfigError(f"the task's {name} is {getattr(self, name)!r:.60}; give {wanted}")

    def allowance(self, prompt: Prompt) -> float:
        """The most tokens that a response may have, with its stop token."""
        multiple = self.multiples.get(prompt.effort, 0)
        multiple = multiple.end if isinstance(multiple, Anneal) else multiple
        return math.inf if prompt.budget is None else multiple * prompt.budget

    def at(self, step: int) -> "Task":
        """With the multiples of that step."""
        task = copy.copy(self)  # not `replace`, which checks every prompt
        vars(task)["multiples"] = {
            effort: x.at(step) if isinstance(x, Anneal) else x for effort, x in self.multiples.items()
        }
        return task

    def measures(self, prompt: Prompt) -> bool:
        return bool(self.measure) and prompt.budget is None and prompt.effort in self.multiples

    def harness_of(self, prompt: Prompt) -> Harness:
        return self.harness if isinstance(self.harness, Harness) else self.harness(prompt)

    def teacher(self, prompt: Prompt) -> str | Path | None:
        return self.teachers.get((prompt.domain, prompt.effort or ""), self.teachers.get(prompt.domain))
