"""Conversations to XTML, K3's chat format.

Every segment is tokenised by itself, and only the format's own markup becomes a special token.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from megak3.data.conversation import JSON_TYPES, Call, Conversation, Json, Message, RecordReader, decoded
from megak3.data.pictures import MAX_PATCHES, Picture, picture_ids
from megak3.data.reply import MARKUP, Reply, ReplyReader, XtmlReader, read_reply
from megak3.data.tokenizer import Tokenizer
from megak3.errors import DataError

EFFORTS = ("low", "medium", "high", "max")
TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
CHOICE = "The system is invoked with `tool_choice={}`.\nYou MUST {} tools in the next message."
CHOICES = {"required": "call", "none": "NOT call any"}
FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"


class Markup(NamedTuple):
    name: str


OPEN, CLOSE, SEP, END = map(Markup, MARKUP)
Content = str | Markup | Picture


class Segment(NamedTuple):
    content: Content
    trained: bool = False


class Encoded(NamedTuple):
    ids: list[int]
    trained: list[bool]
    pictures: list[tuple[int, Picture]]
    """Each with the index of its first placeholder."""


class Xtml:
    """A `ChatFormat`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.stop = self.call_stop = tokenizer.special(END.name)

    def render(self, conversation: Conversation, notes: list[str], *, prompt: bool = False) -> list[Segment]:
        return _render(conversation, notes, prompt)

    def alike(self, pair: Sequence[Conversation]) -> Sequence[Conversation]:
        return [replace(x, thinking=any(map(_thinks, pair))) for x in pair]

    def encode(self, segments: Sequence[Segment]) -> Encoded:
        return encode(segments, self.tokenizer)

    def read(self, ids: Sequence[int], *, thinking: bool) -> Reply:
        return read_reply(ids, self.tokenizer, thinking=thinking)

    def reader(self, prompt: Sequence[Segment], *, tools: bool) -> ReplyReader:
        return XtmlReader(self.tokenizer, thinking=prompt[-2].content == "think")


def render(
    messages: Sequence[Json],
    *,
    tools: Sequence[Json] = (),
    thinking: bool = True,
    effort: str | None = "max",
    prompt: bool = False,
    folder: Path = Path(),
    max_patches: int = MAX_PATCHES,
    **settings: Any,
) -> list[Segment]:
    """With `prompt`, the result ends in an open assistant turn. `effort=None` leaves that message out."""
    settings |= {"tools": list(tools), "thinking": thinking, "reasoning_effort": effort or "off"}
    return _render(RecordReader(settings, folder, max_patches).around(messages)[0], [], prompt)


def render_record(record: Json, folder: Path, max_patches: int = MAX_PATCHES) -> list[Segment]:
    """A line of training data."""
    return _render(RecordReader(record, folder, max_patches).conversation(), [], False)


def encode(segments: Iterable[Segment], tokenizer: Tokenizer) -> Encoded:
    ids: list[int] = []
    mask: list[bool] = []
    pictures = []
    for content, trained in segments:
        if isinstance(content, Picture):
            own, first = picture_ids(content, tokenizer)
            pictures.append((len(ids) + first, content))
        else:
            own = tokenizer.encode(content) if isinstance(content, str) else [tokenizer.special(content.name)]
        ids += own
        mask += [trained and not isinstance(content, Picture)] * len(own)
    return Encoded(ids, mask, pictures)


def _thinks(conversation: Conversation) -> bool:
    """Unless it says, a conversation is in thinking mode if it has an effort or reasoning."""
    if conversation.thinking is not None:
        return conversation.thinking
    return bool(conversation.reasoning_effort) or any(x.reasoning_content for x in conversation.messages)


def _render(conversation: Conversation, notes: list[str], prompt: bool) -> list[Segment]:
    thinking, effort = _thinks(conversation), conversation.reasoning_effort or "max"
    if effort not in (*EFFORTS, "off"):
        raise DataError(f"the `reasoning_effort` {effort!r} must be one of {', '.join(EFFORTS)}")
    if conversation.chat_template_kwargs:
        notes.append(
            f"K3's format has no use for `chat_template_kwargs` {[*conversation.chat_template_kwargs]}"
        )
    if not thinking and _thinks(replace(conversation, thinking=None)):
        notes.append("`thinking` is false, so any `reasoning_content` and `reasoning_effort` are left out")
    segments = (
        _system("tool-declare", TOOLS.format(_compact(conversation.tools))) if conversation.tools else []
    )
    if thinking and effort != "off":
        segments += _system("thinking-effort", EFFORT.format(effort))
    turns = list(_turns(conversation.messages))
    replies = [number for number, (message, _) in enumerate(turns) if message.role == "assistant"]
    for number, (message, attributes) in enumerate(turns):
        if message.role == "assistant":
            segments += _options(conversation) if number == replies[-1] and not prompt else []
            segments += _assistant(message, attributes, thinking, notes)
            continue
        if message.content or not message.tools:
            segments += map(Segment, _message(message.content, **attributes))
        if message.tools:
            segments += _system("tool-declare", MORE_TOOLS.format(_compact(message.tools)))
    if prompt:
        opening = [*_open("message", role="assistant"), *_open("think" if thinking else "response")]
        segments += [*_options(conversation), *map(Segment, opening)]
    return segments


def _options(conversation: Conversation) -> list[Segment]:
    """They come after the history, so that a server's cache of it survives a change in them."""
    segments, choice, form = [], conversation.tool_choice, conversation.response_format
    if choice:
        segments += _system("tool-choice", CHOICE.format(choice, CHOICES[choice]))
    if form:
        text, schema = FORMAT.format(form["type"]), decoded(form.get("json_schema"))
        if form["type"] == "json_schema":
            if not isinstance(schema, dict):
                raise DataError(
                    "a `response_format` of type json_schema needs an object as its `json_schema`"
                )
            text += SCHEMA.format(_compact(decoded(schema.get("schema", schema))))
        segments += _system("response-format", text)
    return segments


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True, ensure_ascii=False)


def _open(tag: str, /, **attributes: str) -> list[Content]:
    contents: list[Content] = [OPEN, tag]
    for key, value in attributes.items():
        contents += [f" {key}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [*contents, SEP]


def _element(tag: str, body: Iterable[Content], /, **attributes: str) -> list[Content]:
    return [*_open(tag, **attributes), *body, CLOSE, tag, SEP]


def _message(body: Iterable[Content], /, **attributes: str) -> list[Content]:
    return [*_element("message", body, **attributes), END]


def _system(kind: str, text: str) -> list[Segment]:
    return list(map(Segment, _message([text], role="system", type=kind)))


def _turns(messages: Sequence[Message]) -> Iterator[tuple[Message, dict[str, str]]]:
    """Each message with its tag's attributes. Tool results are put in the order of their calls."""
    calls: Sequence[Call] = ()
    for role, group in groupby(messages, lambda message: message.role):
        if role == "tool":
            yield from _results(list(group), calls)
            continue
        for message in group:
            calls = message.tool_calls
            yield message, {"role": role} | ({"name": message.name} if message.name else {})


def _results(results: list[Message], calls: Sequence[Call]) -> Iterator[tuple[Message, dict[str, str]]]:
    """A result belongs to the first open call that has its id, or else its name."""
    waiting, places = dict(enumerate(calls)), {}
    for result in results:
        if result.tool_call_id and any(call.id for call in calls):
            fitting = [n for n, call in waiting.items() if call.id == result.tool_call_id]
        else:
            fitting = [n for n, call in waiting.items() if call.name == result.name] or list(waiting)
        if not fitting:
            raise DataError("a tool message answers no open call of the assistant message before it")
        places[fitting[0]] = result
        del waiting[fitting[0]]
    for place in sorted(places):
        yield places[place], {"role": "tool", "tool": calls[place].name, "index": str(place + 1)}


def _assistant(
    message: Message, attributes: dict[str, str], thinking: bool, notes: list[str]
) -> list[Segment]:
    thought = message.reasoning_content
    body = _element("think", [thought if thought.strip() else ""]) if thinking else []
    body += _element("response", message.content)
    if message.content and str(message.content[0]).lstrip().startswith("<think>"):
        notes.append("<think> in a reply stays its text; K3 thinks what is under `reasoning_content`")
    calls, raw = list[Content](), set[int]()
    for number, call in enumerate(message.tool_calls, 1):
        arguments, named = _arguments(call), {"tool": call.name, "index": str(number)}
        if isinstance(call.arguments, str):
            notes.append("`arguments` that are not JSON are shown to the model, and left out of the loss")
            first = len(body) + len(_open("tools")) + len(calls) + len(_open("call", **named))
            raw |= set(range(first, first + len(arguments)))
        calls += _element("call", arguments, **named)
    body += _element("tools", calls) if calls else []
    contents = enumerate(_message(body, **attributes), -len(_open("message", **attributes)))
    return [Segment(x, message.trained and at >= 0 and at not in raw) for at, x in contents]


def _arguments(call: Call) -> list[Content]:
    if isinstance(call.arguments, str):
        return _element("json", [call.arguments], type="object")
    body = []
    for key, value in call.arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        body += _element("argument", [text], key=key, type=JSON_TYPES[type(value)])
    return body
