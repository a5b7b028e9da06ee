"""OpenAI-style conversations to XTML, K3's chat format, and the model's replies back to text.

Every segment is tokenised by itself, and only the format's own markup becomes a special token.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from megak3.data.pictures import MAX_PATCHES, Picture, inline_picture, picture_ids, read_pictures
from megak3.data.tokenizer import Tokenizer
from megak3.errors import DataError

EFFORTS = ("low", "high", "max")
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_JSON_TYPES: dict[type, str] = {str: "string", int: "number", float: "number", bool: "boolean"}
_JSON_TYPES |= {type(None): "null", dict: "object", list: "array"}


class Markup(NamedTuple):
    name: str


OPEN, CLOSE, SEP, END = (Markup(f"<|{name}|>") for name in ("open", "close", "sep", "end_of_msg"))
Content = str | Markup | Picture
Json = Mapping[str, Any]


class Segment(NamedTuple):
    content: Content
    trained: bool = False


class Encoded(NamedTuple):
    ids: list[int]
    trained: list[bool]
    pictures: list[tuple[int, Picture]]
    """Each with the index of its first placeholder."""


class Reply(NamedTuple):
    reasoning: str
    content: str


def render(
    messages: Sequence[Json],
    *,
    tools: Sequence[Json] = (),
    thinking: bool = True,
    effort: str | None = "max",
    prompt: bool = False,
    folder: Path = Path(),
    max_patches: int = MAX_PATCHES,
) -> list[Segment]:
    """With `prompt`, the result ends in an open assistant turn. `effort=None` leaves that message out."""
    if effort not in (*EFFORTS, None):
        raise DataError(f"the reasoning effort {effort!r} must be one of {', '.join(EFFORTS)}")
    lead: list[Content] = []
    if tools:
        declared = json.dumps(list(tools), separators=(",", ":"), sort_keys=True, ensure_ascii=False)
        lead += _message([_TOOLS.format(declared)], role="system", type="tool-declare")
    if thinking and effort:
        lead += _message([_EFFORT.format(effort)], role="system", type="thinking-effort")
    segments = [Segment(content) for content in lead]
    for message, attributes in _turns(messages):
        body = list(_body(message.get("content"), folder, max_patches))
        if attributes["role"] == "assistant":
            segments += _assistant(message, body, attributes, thinking)
        else:
            segments += map(Segment, _message(body, **attributes))
    if prompt:
        segments += map(
            Segment, [*_open("message", role="assistant"), *_open("think" if thinking else "response")]
        )
    return segments


def render_record(record: Json, folder: Path, max_patches: int = MAX_PATCHES) -> list[Segment]:
    """A line of training data. Unless it says, it is in thinking mode if it has an effort or reasoning."""
    messages, effort = _objects(record, "messages"), record.get("reasoning_effort")
    if not messages:
        raise DataError(f"it has no `messages`, only {list(record)[:12]}; leave out --chat for plain text")
    if record.get("images"):
        raise DataError('put its `images` into the messages, as {"type": "image_url", "image_url": PATH}')
    if (thinking := _field(record, "thinking", bool, None)) is None:
        thinking = bool(effort) or any(_reasoning(message) for message in messages)
    segments = render(
        messages,
        tools=_objects(record, "tools"),
        thinking=thinking,
        effort=None if effort == "off" else effort or "max",
        folder=folder,
        max_patches=max_patches,
    )
    if not any(segment.trained for segment in segments):
        raise DataError("it has no assistant message to learn from")
    return segments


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


def read_reply(ids: Iterable[int], tokenizer: Tokenizer, *, thinking: bool) -> Reply:
    """The `think` and `response` elements of what the model wrote after a generation prompt."""
    opens, closes, separates, ends = (tokenizer.special(markup.name) for markup in (OPEN, CLOSE, SEP, END))
    bodies: dict[str, list[int]] = {"think": [], "response": []}
    tag: list[int] = []
    into = bodies["think" if thinking else "response"]
    for token in ids:
        if token in (opens, closes, ends):
            tag = []
            into = tag if token == opens else []
        elif token == separates:
            into, tag = bodies.get(tokenizer.decode(tag), []), []
        else:
            into.append(token)
    return Reply(*(tokenizer.decode(body) for body in bodies.values()))


def _open(tag: str, /, **attributes: str) -> list[Content]:
    contents: list[Content] = [OPEN, tag]
    for key, value in attributes.items():
        contents += [f" {key}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [*contents, SEP]


def _element(tag: str, body: Iterable[Content], /, **attributes: str) -> list[Content]:
    return [*_open(tag, **attributes), *body, CLOSE, tag, SEP]


def _message(body: Iterable[Content], /, **attributes: str) -> list[Content]:
    return [*_element("message", body, **attributes), END]


def _turns(messages: Sequence[Json]) -> Iterator[tuple[Json, dict[str, str]]]:
    """Each message with its tag's attributes. Tool results are put in the order of their calls."""
    calls: list[Json] = []
    for role, group in groupby(messages, lambda message: message.get("role")):
        if role == "tool":
            yield from _results(list(group), calls)
            continue
        if role not in ("system", "developer", "user", "assistant"):
            raise DataError(f"a message's `role` must be system, user, assistant or tool, not {role!r}")
        for message in group:
            calls, name = _objects(message, "tool_calls"), _field(message, "name", str, "")
            attributes = {"role": "system" if role == "developer" else role}
            yield message, attributes | ({"name": name} if name else {})


def _results(results: list[Json], calls: list[Json]) -> Iterator[tuple[Json, dict[str, str]]]:
    known, places = [call.get("id") for call in calls], {}
    for position, result in enumerate(results):
        answers = result.get("tool_call_id") if any(known) else None
        place = position if answers is None else known.index(answers) if answers in known else len(calls)
        if place >= len(calls) or place in places:
            raise DataError("a tool message answers no open call of the assistant message before it")
        places[place] = result
    for place in sorted(places):
        yield places[place], {"role": "tool", "tool": _function(calls[place])[0], "index": str(place + 1)}


def _assistant(
    message: Json, response: list[Content], attributes: dict[str, str], thinking: bool
) -> list[Segment]:
    body = _element("think", [_reasoning(message)]) if thinking else []
    body += _element("response", response)
    calls = [x for number, call in enumerate(_objects(message, "tool_calls"), 1) for x in _call(call, number)]
    body += _element("tools", calls) if calls else []
    untrained, trained = len(_open("message", **attributes)), message.get("weight") != 0
    return [Segment(x, trained and at >= untrained) for at, x in enumerate(_message(body, **attributes))]


def _call(call: Json, number: int) -> list[Content]:
    name, arguments = _function(call)
    body = []
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        body += _element("argument", [text], key=key, type=_JSON_TYPES[type(value)])
    return _element("call", body, tool=name, index=str(number))


def _function(call: Json) -> tuple[str, Json]:
    function = _field(call, "function", dict, call)
    name, arguments = _field(function, "name", str, ""), function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not name or not isinstance(arguments, dict):
        raise DataError(f"the tool call {_shown(call)} needs a `name`, and a JSON object as its `arguments`")
    return name, arguments


def _reasoning(message: Json) -> str:
    keys = ("reasoning_content", "reasoning", "thinking")
    return next(filter(None, (_field(message, key, str, "") for key in keys)), "")


def _body(content: Any, folder: Path, max_patches: int) -> Iterator[Content]:
    text = ""
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str) or kind == "text":
            text += part if isinstance(part, str) else _field(part, "text", str, "")
        elif kind in ("image", "image_url"):
            yield text
            yield _picture(part.get(kind), folder, max_patches)
            text = ""
        else:
            raise DataError(f"`content` must be a string, or text and image_url parts, not {_shown(part)}")
    yield text


def _picture(source: Any, folder: Path, max_patches: int) -> Picture:
    source = source.get("url") if isinstance(source, dict) else source
    if isinstance(source, str) and source.startswith("data:"):
        return inline_picture(source, max_patches)
    if not isinstance(source, str) or "://" in source:
        raise DataError(f"the image {_shown(source)} must be a path or a data: URL; nothing is downloaded")
    return read_pictures(folder / source, max_patches)[0]


def _field(owner: Json, key: str, kind: type, default: Any) -> Any:
    """Tables fill absent fields with null, so that counts as absent."""
    if (value := owner.get(key)) is not None and not isinstance(value, kind):
        raise DataError(f"`{key}` must be a JSON {_JSON_TYPES[kind]}, not {_shown(value)}")
    return default if value is None else value


def _objects(owner: Json, key: str) -> list[Json]:
    items = _field(owner, key, list, [])
    if not all(isinstance(item, dict) for item in items):
        raise DataError(f"`{key}` must be an array of objects, not {_shown(items)}")
    return items


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:60]
