"""What a recipe says about an RL or distillation run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from megak3.data import Tokenizer, chat
from megak3.data.agreement import warn
from megak3.data.chat_format import chat_format
from megak3.data.conversation import prompt_of
from megak3.data.pictures import MAX_PATCHES, Picture, patches
from megak3.errors import ConfigError
from megak3.layers.image import Grid, Image, Window, in_cells

_warn_once = cache(warn)


@dataclass(frozen=True)
class Prompt:
    text: str | Sequence[chat.Json]
    """Plain text to continue, or a conversation's messages."""
    answer: Any = None
    """Whatever the reward function needs."""
    domain: str = ""
    effort: str | None = None
    """low, medium, high or max. A conversation is in thinking mode if it has one."""
    budget: int | None = None
    """The usual length of a response, in tokens."""

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        ids, images = self.with_images(tokenizer)
        if images:
            raise ConfigError("RL and benchmarks take text only; leave the images out of the prompt")
        return ids

    def with_images(
        self, tokenizer: Tokenizer, max_patches: int = MAX_PATCHES
    ) -> tuple[list[int], list[Image]]:
        """Its token ids, and the images that stand in for the placeholders among them."""
        if isinstance(self.text, str):
            return tokenizer.encode(self.text), []
        form = chat_format(tokenizer)
        # K3 does not think without an effort. Any other template keeps its default, as in `prepare`.
        thinking = bool(self.effort) or (False if isinstance(form, chat.Xtml) else None)
        conversation, notes = prompt_of(
            self.text, max_patches, thinking=thinking, reasoning_effort=self.effort
        )
        ids, _, pictures = form.encode(form.render(conversation, notes, prompt=True))
        for note in notes:
            _warn_once(f"in a prompt: {note}")
        return ids, [_image(picture, start) for start, picture in pictures]

    def read(self, response: Sequence[int], tokenizer: Tokenizer) -> chat.Reply:
        if isinstance(self.text, str):
            return chat.Reply("", tokenizer.decode(response))
        return chat_format(tokenizer).read(response, thinking=bool(self.effort))

    def stop(self, tokenizer: Tokenizer) -> int:
        return tokenizer.eos_id if isinstance(self.text, str) else chat_format(tokenizer).stop


def _image(picture: Picture, start: int) -> Image:
    pixels = patches(picture.frames, picture.size)
    grid = Grid(*pixels.shape[:3])
    return Image(in_cells(torch.from_numpy(pixels), grid), Window(grid, range(grid.cells)), start)


@dataclass(frozen=True)
class Task:
    """A step learns from `data.global_batch` responses. With its prompt, each fits in `data.seq_len`."""

    prompts: Sequence[Prompt]
    reward: Callable[[Prompt, chat.Reply], float]
    held_out: Sequence[Prompt] = ()
    """Validation samples one response to each of the first `eval.batches` × `data.global_batch`."""
    samples: int = 8
    """Responses to each prompt."""
    finish: float = 1.0
    """Generation pauses once this fraction of the prompts in progress has all its responses."""
    multiples: Mapping[str | None, float] = field(default_factory=dict)
    """By effort: a response longer than this multiple of its prompt's budget gets a reward of −1."""
    teachers: Mapping[str | tuple[str, str], str | Path] = field(default_factory=dict)
    """Stored models, by domain or by (domain, effort). If there are any, rewards are only logged."""
    tokenizer: str | None = None
    """None takes the one stored with the recipe's `init_from`."""
    cache_tokens: int | None = None
    """The size of the sampler's cache. None makes room for all rollouts, as far as free memory allows."""

    def __post_init__(self) -> None:
        if not self.prompts:
            raise ConfigError("the task has no prompts")
        if self.samples < (least := 1 if self.teachers else 2):
            raise ConfigError(f"the task's samples={self.samples} must be at least {least}")
        if not 0 < self.finish <= 1:
            raise ConfigError(f"the task's finish={self.finish} must be above 0 and at most 1")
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

    def allowance(self, prompt: Prompt) -> float:
        """The most tokens that a response may have, with its stop token."""
        return math.inf if prompt.budget is None else self.multiples.get(prompt.effort, 0) * prompt.budget

    def teacher(self, prompt: Prompt) -> str | Path | None:
        return self.teachers.get((prompt.domain, prompt.effort or ""), self.teachers.get(prompt.domain))
