"""Messages to tokens and back, for one prompt. What the model sampled is never tokenised again."""

import base64
import io
import json
import math
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import PIL.Image

from megak3.data import Tokenizer
from megak3.data.chat_format import chat_format
from megak3.data.conversation import Call, Json, Message, decoded
from megak3.data.pictures import Picture, as_png
from megak3.errors import ConfigError, DataError
from megak3.posttrain.environment import Turn
from megak3.posttrain.harness import Harness
from megak3.posttrain.task import Prompt, rendered
from megak3.posttrain.tools import NAME

_GREETING = {"role": "user", "content": "Hi"}
_DEEPEST = 64  # levels of a call's arguments; templates and copies recurse


class Piece(NamedTuple):
    """Tokens that the model is given."""

    ids: list[int]
    pictures: Sequence[tuple[int, Picture]] = ()
    """Each with the index of its first placeholder."""


class Dialogue:
    """A prompt of plain text has no chat format: all that follows it is plain text too."""

    def __init__(self, prompt: Prompt, harness: Harness, tokenizer: Tokenizer) -> None:
        self.prompt, self.harness, self.tokenizer = prompt, harness, tokenizer
        self.plain = isinstance(prompt.text, str)
        own = [{"role": "user", "content": prompt.text}] if isinstance(prompt.text, str) else prompt.text
        self._given = [*[{"role": "system", "content": harness.system}] * bool(harness.system), *own]
        self._opened: tuple[Any, Piece] | None = None

    def given(self) -> list[Json]:
        """The system prompt and the prompt, with their images inline."""
        if self.plain:
            return list(self._given)
        return list(map(_plain_message, rendered(self._given, self.prompt.effort, self.tokenizer).messages))

    def opening(self, messages: Sequence[Json] = (), tools: Sequence[Json] = ()) -> Piece:
        """A new context: the prompt and these messages, up to where the model writes."""
        if not self._opened or self._opened[0] != (messages, tools):  # a group's episodes begin alike
            self._opened = (list(messages), list(tools)), self._opening(messages, tools)
        return self._opened[1]

    def after(self, turn: Turn, messages: Sequence[Json], tools: Sequence[Json]) -> Piece:
        """From the turn's stop token to where the model writes again, with these messages between."""
        if self.plain:
            return self._text(messages)
        form, calls = chat_format(self.tokenizer), [Call(call.name, {}) for call in turn.calls]
        before = [_GREETING, message_of(Turn("", "" if calls else "Hi", calls), 0)]
        answers = [
            x | {"tool_call_id": call_id(0, n)} if x["role"] == "tool" else x
            for n, x in enumerate(map(dict, messages))
        ]
        end = form.call_stop if calls else form.stop
        count = self._encode(before, tools, prompt=False).ids.count(end)
        ids, pictures = self._encode([*before, *answers], tools)
        ends = [at + 1 for at, token in enumerate(ids) if token == end]
        if not 0 < count <= len(ends):
            raise DataError("the chat template ends a turn differently once another follows it")
        return Piece(ids[ends[count - 1] :], [(at - ends[count - 1], x) for at, x in pictures])

    def read(
        self, tokens: Sequence[int], log_probs: Sequence[float], stopped: bool, tools: Sequence[Json]
    ) -> Turn:
        text = tokens[:-1] if stopped else tokens
        if not tools:
            return Turn(*self.prompt.read(text, self.tokenizer), (), tokens, log_probs, stopped)
        segments = rendered([_GREETING], self.prompt.effort, self.tokenizer, tools=tools).segments
        reader = chat_format(self.tokenizer).reader(segments, tools=True)
        events = [event for token in text for event in reader.add(token)] + reader.finish()
        reasoning, content, calls = (
            [x for kind, x in events if kind == name] for name in ("reasoning", "content", "call")
        )
        calls = list(map(_writable, calls))
        return Turn("".join(reasoning), "".join(content), calls, tokens, log_probs, stopped)

    def stops(self, tools: Sequence[Json]) -> set[int]:
        """Besides the prompt's own."""
        return {chat_format(self.tokenizer).call_stop} if tools else set()

    def _opening(self, messages: Sequence[Json], tools: Sequence[Json]) -> Piece:
        if self.plain and (tools or self.harness.system):
            raise ConfigError("tools and a system prompt need a conversation; give the prompt as messages")
        if self.plain:
            return Piece(self.prompt.encode(self.tokenizer) + self._text(messages).ids)
        piece = self._encode([*self._given, *messages], tools)
        as_given = not (messages or tools or self.harness.system or piece.pictures)
        return Piece(self.prompt.encode(self.tokenizer)) if as_given else piece  # a subclass has its say

    def _text(self, messages: Sequence[Json]) -> Piece:
        if not all(isinstance(message["content"], str) for message in messages):
            raise DataError("images need a conversation; give the prompt as messages")
        # After a special token, since some tokenizers put a space before the start of a text.
        texts = [message["content"] for message in messages]
        return Piece(self.tokenizer.encode_mixed([self.tokenizer.eos_id, *texts])[1:])

    def _encode(self, messages: Sequence[Json], tools: Sequence[Json], *, prompt: bool = True) -> Piece:
        segments = rendered(messages, self.prompt.effort, self.tokenizer, tools=tools, prompt=prompt).segments
        ids, _, pictures = chat_format(self.tokenizer).encode(segments)
        return Piece(ids, pictures)


def call_id(turn: int, index: int) -> str:
    return f"c{turn % 10**5:05d}{index % 1000:03d}"  # some templates insist on nine letters or digits


def message_of(turn: Turn, number: int) -> Json:
    calls = [Call(x.name, x.arguments, call_id(number, n)) for n, x in enumerate(turn.calls)]
    return _plain_message(Message("assistant", [turn.content], "", turn.reasoning, calls))


def content_of(observation: Any, most: int | None = None) -> str | list[Json]:
    """As a message holds it. Text loses its middle beyond `most` characters."""
    parts = observation if isinstance(observation, list | tuple) else [observation]
    if any(isinstance(part, PIL.Image.Image) for part in parts):
        return [
            _image_part(as_png(x))
            if isinstance(x, PIL.Image.Image)
            else {"type": "text", "text": content_of(x, most)}
            for x in parts
        ]
    as_json = partial(json.dumps, ensure_ascii=False, default=from_array)
    text = observation if isinstance(observation, str) else as_json(observation)
    text = text.encode(errors="replace").decode()  # a lone surrogate has no tokens
    if most is None or len(text) <= most:
        return text
    head, tail = text[: most - most // 2], text[len(text) - most // 2 :]
    return f"{head}\n[{len(text) - most:,} characters left out]\n{tail}"


def from_array(value: Any) -> Any:
    """For `json.dumps`. Numbers from a table or a model are NumPy's or torch's."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{reprlib.repr(value)} is not JSON; give a text, a number, a list or a dict")
    return value.tolist()


def _writable(call: Call) -> Call:
    """A garbled call is the model's mistake, so it must still be fit for a later context and a checkpoint."""
    arguments = call.arguments
    if isinstance(arguments, str):
        arguments = arguments if decoded(arguments) == arguments else f"? {arguments}"
    elif not _is_json(arguments):
        arguments = f"? {reprlib.repr(arguments)}"
    return replace(call, name=call.name if NAME.fullmatch(call.name) else "?", arguments=arguments)


def _is_json(value: Any, depth: int = _DEEPEST) -> bool:
    """Python's parser also lets NaN and half a surrogate pair through."""
    if isinstance(value, dict | list):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_json(x, depth - 1) for x in parts)
    if isinstance(value, str):
        return value.encode(errors="replace").decode() == value
    return not isinstance(value, float) or math.isfinite(value)


def _plain_message(message: Message) -> Json:
    content: Any = [
        {"type": "text", "text": x} if isinstance(x, str) else _image_part(x.frames[0])
        for x in message.content
    ]
    if all(isinstance(part, str) for part in message.content):
        content = "".join(map(str, message.content))
    calls = [
        {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
        for x in message.tool_calls
    ]
    more = {name: getattr(message, name) for name in ("name", "reasoning_content", "tool_call_id", "tools")}
    return {"role": message.role, "content": content} | {
        k: x for k, x in (more | {"tool_calls": calls}).items() if x
    }


def _image_part(file: bytes) -> Json:
    kind = PIL.Image.open(io.BytesIO(file)).get_format_mimetype()
    return {
        "type": "image_url",
        "image_url": {"url": f"data:{kind};base64,{base64.b64encode(file).decode()}"},
    }
