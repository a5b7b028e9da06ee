"""What a model writes in XTML, back to its reasoning, its response and its tool calls."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from megak3.data.conversation import Call, decoded
from megak3.data.text_stream import Detokenizer
from megak3.data.tokenizer import Tokenizer

MARKUP = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
_CHANNELS = {"think": "reasoning", "response": "content"}

Event = tuple[str, Any]
"""("reasoning", text), ("content", text) or ("call", Call)."""


class ReplyReader(Protocol):
    """Reads a reply while it is being written."""

    @property
    def thinking(self) -> bool:
        """Whether the model is in its reasoning."""

    def add(self, token: int) -> list[Event]: ...

    def finish(self) -> list[Event]:
        """What was held back."""


class Reply(NamedTuple):
    reasoning: str
    content: str


def read_reply(ids: Iterable[int], tokenizer: Tokenizer, *, thinking: bool) -> Reply:
    """The `think` and `response` elements of what the model wrote after a generation prompt."""
    return whole_reply(XtmlReader(tokenizer, thinking=thinking), ids)


def whole_reply(reader: ReplyReader, ids: Iterable[int]) -> Reply:
    events = [event for token in ids for event in reader.add(token)] + reader.finish()
    return Reply(*("".join(x for kind, x in events if kind == name) for name in Reply._fields))


def stream_reply(ids: Iterable[int], tokenizer: Tokenizer, *, thinking: bool) -> Iterator[Event]:
    reader = XtmlReader(tokenizer, thinking=thinking)
    for token in ids:
        yield from reader.add(token)
    yield from reader.finish()


class XtmlReader:
    """A `ReplyReader`. A call comes as soon as it closes."""

    def __init__(self, tokenizer: Tokenizer, *, thinking: bool) -> None:
        self._markup = {tokenizer.special(name): name for name in MARKUP}
        self._text = Detokenizer(tokenizer)
        self._element: str | None = "think" if thinking else "response"  # whose body is being written
        self._pieces: list[str] = []  # of a tag, or of a body that is no channel
        self._opening, self._attributes = False, dict[str, str]()
        self._call: Call | None = None

    @property
    def thinking(self) -> bool:
        return self._element == "think"

    def add(self, token: int) -> list[Event]:
        if token not in self._markup:
            return self._written(self._text.add(token))
        events, name, call = self.finish(), self._markup[token], self._call
        text, self._pieces = "".join(self._pieces), []
        if call and self._element == "json":
            call = Call(call.name, value if isinstance(value := decoded(text), dict) else text)
        elif call and self._element == "argument" and not isinstance(call.arguments, str):
            value = text if self._attributes.get("type", "string") == "string" else decoded(text)
            call = Call(call.name, {**call.arguments, self._attributes.get("key", ""): value})
        self._element = None
        if name == "<|sep|>" and self._opening:
            self._element, self._attributes = text.partition(" ")[0], _attributes(text)
            call = Call(self._attributes.get("tool", ""), {}) if self._element == "call" else call
        elif name == "<|sep|>" and text == "call" and call:
            events.append(("call", call))
            call = None
        self._opening, self._call = name == "<|open|>", call
        return events

    def finish(self) -> list[Event]:
        return self._written(self._text.flush())

    def _written(self, text: str) -> list[Event]:
        if self._element in _CHANNELS:
            return [(_CHANNELS[self._element], text)] if text else []
        self._pieces.append(text)
        return []


def _attributes(tag: str) -> dict[str, str]:
    found = re.findall(r' (\w+)="([^"]*)"', tag)
    return {key: value.replace("&quot;", '"').replace("&amp;", "&") for key, value in found}
