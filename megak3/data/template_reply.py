"""Reads a reply in a tokenizer's own chat template while it is being written.

A template writes tool calls, and has no parser for them. So we have it write some, and learn from those.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from megak3.data.conversation import Call
from megak3.data.reply import Event
from megak3.data.text_stream import Detokenizer, Until
from megak3.data.tokenizer import Tokenizer
from megak3.errors import DataError

_THINK, _THOUGHT = "<think>", "</think>"
_NAME, _ARGUMENTS = "probe_name", {"probe_key": "probe_value"}
_PLAIN_ID = "probe1234"  # Mistral's templates insist on nine letters or digits
_KIMI_ID = f"functions.{_NAME}:0"  # Kimi K2's and Kimi Linear's write this in place of the name
_OBJECT = re.compile(r'\{\s*"probe_key"\s*:\s*"probe_value"\s*\}')
_WILDCARDS = {
    _KIMI_ID: r"(?P<id>functions\.(?P<name>[\w.-]+):\d+)",
    _NAME: r"(?P<name>[\w.-]+)",
    _PLAIN_ID: r"[\w-]*",
}
_JSON = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class CallSyntax:
    """What stands around the JSON objects that hold the calls' arguments."""

    opening: str
    """The mark that tells calls from text."""
    first: re.Pattern[str]
    between: re.Pattern[str] | None
    """None if the template writes only one call in a turn."""
    last: re.Pattern[str]

    def read(self, text: str) -> tuple[list[Call], str]:
        """The whole calls that `text` begins with, and the rest of it."""
        calls, end, head = list[Call](), 0, self.first.match(text)
        while head:
            try:
                arguments, after = _JSON.raw_decode(text, head.end())
            except (ValueError, RecursionError):
                break
            if not isinstance(arguments, dict):
                break
            calls.append(Call(head["name"], arguments, head.groupdict().get("id")))
            end, head = after, self.between.match(text, after) if self.between else None
        closed = self.last.match(text, end) if calls else None
        return calls, text[closed.end() if closed else end :]


def learn_calls(written: Callable[[Sequence[Call]], str]) -> CallSyntax | None:
    """`written` gives the text of a turn that makes these calls, without its stop token."""
    for count, identifier in [(2, _PLAIN_ID), (2, _KIMI_ID), (1, _PLAIN_ID)]:
        with suppress(DataError):
            *heads, tail = _OBJECT.split(written([Call(_NAME, _ARGUMENTS, identifier)] * count))
            opening = re.search(r"<[^>]+>|\[\w+\]|\S+", heads[0].partition(_NAME)[0]) if heads else None
            if opening and [head.count(_NAME) for head in heads] == [1] * count:
                between = _pattern(heads[1]) if count > 1 else None
                return CallSyntax(opening[0], _pattern(heads[0]), between, _pattern(tail))
    return None


def _pattern(text: str) -> re.Pattern[str]:
    """For this text with any name and id, and with any whitespace between its words and signs."""
    words = re.findall("|".join([*map(re.escape, _WILDCARDS), r"\w+", r"\S"]), text)
    return re.compile(r"\s*".join(["", *(_WILDCARDS.get(x) or re.escape(x) for x in words), ""]))


class TemplateReader:
    """A `ReplyReader`. Calls come at the end, and what only looked like a call then comes as text.

    `prompt` is the end of the prompt's text, where some templates open the reasoning themselves.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: str, syntax: CallSyntax | None) -> None:
        self._text, self._syntax = Detokenizer(tokenizer), syntax
        self.thinking = prompt.rstrip().endswith(_THINK)
        self._start: str | None = None if self.thinking else ""  # while it may still become <think>
        self._trim = self.thinking  # whether leading whitespace is the template's
        self._thought = Until([_THOUGHT], trim=True)
        self._content = Until([syntax.opening] if syntax else [], trim=bool(syntax))

    def add(self, token: int) -> list[Event]:
        return self._read(self._text.add(token))

    def finish(self) -> list[Event]:
        events, rest = self._read(self._text.flush()), self._start or self._content.held
        if self.thinking:
            events.append(("reasoning", self._thought.held))
        elif self._syntax and self._content.found:
            calls, rest = self._syntax.read(rest)
            events += [("call", call) for call in calls]
        return [event for event in (*events, ("content", rest)) if event[1]]

    def _read(self, text: str) -> list[Event]:
        if self._start is not None:
            self._start = text = self._start + text
            if text.lstrip().startswith(_THINK):
                text, self.thinking, self._trim = text.partition(_THINK)[2], True, True
            elif _THINK.startswith(text.lstrip()):
                return []
            self._start = None
        thought = ""
        if self.thinking:
            thought, text = self._thought.add(self._trimmed(text)), ""
            if self._thought.found:
                text, self.thinking, self._trim = self._thought.held.partition(_THOUGHT)[2], False, True
        content = "" if self.thinking else self._content.add(self._trimmed(text))
        return [event for event in (("reasoning", thought), ("content", content)) if event[1]]

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._trim else text
        self._trim &= not text
        return text
