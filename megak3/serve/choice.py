"""One continuation: the engine's tokens go in, and what a client may see comes out."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megak3.data.conversation import Call
from megak3.data.reply import Event, ReplyReader
from megak3.data.text_stream import Until
from megak3.inference import Output, Request


class Token(NamedTuple):
    id: int
    logprob: float
    top: list[tuple[int, float]]
    offset: int
    """Characters of content before it."""


@dataclass
class Delta:
    """What a choice has gained. A reply that is not streamed is a single one."""

    index: int
    tokens: list[Token] = field(default_factory=list)
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[int, Call]] = field(default_factory=list)
    """Each with its number in the reply."""
    finish: str | None = None
    stop_reason: int | str | None = None
    routes: np.ndarray | None = None


class Choice:
    """It goes token by token, so the result does not depend on how many a step brings.

    Without a `reader` it makes no text.
    """

    def __init__(
        self,
        index: int,
        request: Request,
        reader: ReplyReader | None,
        stops: list[str],
        *,
        one_call: bool = False,
    ) -> None:
        self.request, self._reader, self._stops, self._one_call = request, reader, Until(stops), one_call
        self.tokens = self.reasoning_tokens = self.cached_tokens = self._calls = self._characters = 0
        self.done, self._delta = False, Delta(index)

    def add(self, output: Output) -> None:
        self.cached_tokens = max(self.cached_tokens, output.cached_tokens)
        self._delta.routes = output.routes
        for at, token in enumerate(output.tokens):
            if self.done:
                return
            top = output.top_logprobs[at] if output.top_logprobs else []
            self._delta.tokens.append(Token(token, output.logprobs[at], top, self._characters))
            self.tokens += 1
            self.reasoning_tokens += bool(self._reader and self._reader.thinking)
            if token in self.request.stop_ids:
                self._end("stop", token)
            elif self._reader:
                self._show(self._reader.add(token))
        if output.finish and not self.done:
            self._end(output.finish)

    def take(self) -> Delta:
        delta, self._delta = self._delta, Delta(self._delta.index)
        return delta

    def _end(self, finish: str, reason: int | None = None) -> None:
        self._show(self._reader.finish() if self._reader else [])
        if not self.done:
            self._close(finish, reason)

    def _show(self, events: list[Event]) -> None:
        for kind, value in events:
            if self.done:
                return
            if kind == "reasoning":
                self._delta.reasoning += value
            elif kind == "content":
                self._characters += len(value)
                self._delta.content += self._stops.add(value)
                if self._stops.found:
                    self._close("stop", self._stops.found)
            else:
                self._delta.calls.append((self._calls, value))
                self._calls += 1
                if self._one_call:
                    self._close("stop", None)

    def _close(self, finish: str, reason: int | str | None) -> None:
        self._delta.content += "" if self._stops.found else self._stops.held
        self._delta.finish = "tool_calls" if self._calls and finish == "stop" else finish
        self._delta.stop_reason, self.done = reason, True
