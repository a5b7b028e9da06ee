"""How a model is set to work: its tools, its system prompt, and how its context is kept short."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from megak3.data.conversation import Json
from megak3.errors import ConfigError
from megak3.posttrain.tools import ToolLike


class Compaction(Protocol):
    """Once the context has more than `tokens`, the model goes on in a new one, which begins as the first."""

    @property
    def tokens(self) -> int: ...

    @property
    def request(self) -> str | None:
        """A user's message that the model answers first."""

    def keep(self, messages: Sequence[Json]) -> Sequence[Json]:
        """What follows the prompt in the new context, given what did in the old one."""


@dataclass(frozen=True)
class KeepLast:
    """Keeps the model's last `turns`, with what answered them."""

    tokens: int
    turns: int = 1
    request = None

    def keep(self, messages: Sequence[Json]) -> Sequence[Json]:
        starts = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        return messages[starts[-self.turns :][0] :] if self.turns else []


@dataclass(frozen=True)
class Summarize:
    """The model writes notes, which are all that it keeps. They are trained like any other turn."""

    tokens: int
    request: str = "Your context is nearly full. Write down all that you need to finish the task."

    def keep(self, messages: Sequence[Json]) -> Sequence[Json]:
        return [{"role": "user", "content": f"Your notes so far:\n{messages[-1]['content']}"}]


@dataclass(frozen=True)
class Harness:
    tools: Sequence[ToolLike] = ()
    """Typed functions, `Tool`s or MCP servers, which all episodes share."""
    system: str = ""
    """It comes before a conversation's own messages."""
    compaction: Compaction | None = None
    max_turns: int = 64
    """Of the model's. An episode that wants another is cut off."""
    max_result: int = 16_000
    """A tool's result loses its middle beyond so many characters."""
    timeout: float = 300.0
    """Seconds for each call of a tool, an environment or a reward."""

    def __post_init__(self) -> None:
        if not isinstance(self.tools, Iterable):
            raise ConfigError(f"the harness's tools={self.tools!r:.60} must be a list; put it in one")
        if isinstance(self.tools, Iterator):  # the first reader would use it up
            object.__setattr__(self, "tools", list(self.tools))
        sizes = {"max_turns": self.max_turns, "max_result": self.max_result, "timeout": self.timeout}
        sizes |= {"compaction.tokens": self.compaction.tokens} if self.compaction else {}
        for name, size in sizes.items():
            if not 0 < size < math.inf:
                raise ConfigError(f"the harness's {name}={size} must be positive and finite")
