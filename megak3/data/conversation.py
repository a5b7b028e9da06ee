"""Records in the shapes that people have (OpenAI's, ShareGPT's, Alpaca's), to one plain form.

Reading a key takes it out of a copy of its record or message, so whatever is left over can be named.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megak3.data.pictures import IMAGE_MARK, MAX_PATCHES, Picture, picture_of
from megak3.errors import DataError

Json = Mapping[str, Any]
Part = str | Picture

JSON_TYPES: dict[type, str] = {str: "string", int: "number", float: "number", bool: "boolean"}
JSON_TYPES |= {type(None): "null", dict: "object", list: "array"}
HISTORY = ("messages", "conversations", "conversation", "chat")
REPLIES = ("output", "completion", "response", "answer")
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected")

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response"], "tool"),
}
_WEIGHTS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_UNSUPPORTED = ("audio", "audios", "video", "videos", "documents", "mask", "train_detail", "kto_tag")
_PRINTED_TURNS = re.compile(  # what pandas and `datasets` put into a CSV cell
    rf"(?=.*'(role|from)': '({'|'.join(_ROLES)})')\[\{{'\w+': .*\}}\]", re.DOTALL
)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json | str
    """A string is what did not parse as JSON."""
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    """system, user, assistant or tool."""
    content: Sequence[Part] = ()
    name: str = ""
    reasoning_content: str = ""
    tool_calls: Sequence[Call] = ()
    tool_call_id: str | None = None
    tools: Sequence[Json] = ()
    """Further tools, which a system message declares."""
    trained: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Json] = ()
    thinking: bool | None = None
    """None leaves it to the chat format."""
    reasoning_effort: str | None = None
    tool_choice: str | None = None
    response_format: Json | None = None
    chat_template_kwargs: Json = field(default_factory=dict)


class Fields:
    """A JSON object whose keys are taken one by one. Tables fill absent keys with null."""

    def __init__(self, owner: Json, ignore: Collection[str] = ()) -> None:
        self.left = {key: x for key, x in owner.items() if x is not None and key not in ignore}

    def take(self, *keys: str, kind: type = object) -> Any:
        """The value under any of these names, or None. An array or object may be JSON in a string."""
        found = {key: self.left.pop(key) for key in keys if key in self.left}
        filled = {key: x for key, x in found.items() if not _empty(x)}
        if not filled:
            return next((x for x in found.values() if isinstance(x, kind)), None)
        (key, value), *others = filled.items()
        if other := next((name for name, x in others if x != value), None):
            raise DataError(f"its `{key}` and `{other}` differ; choose between them with --ignore KEY")
        value = decoded(value) if kind in (list, dict) else value
        if value is not None and not isinstance(value, kind):
            raise DataError(f"`{key}` must be a JSON {JSON_TYPES[kind]}, not {shown(value)}")
        return value

    def objects(self, *keys: str) -> list[Json]:
        key = next((key for key in keys if key in self.left), "")
        return objects(self.take(*keys), key)

    def weight(self) -> bool | None:
        key = next((key for key in _WEIGHTS if key in self.left), "")
        value, masked = self.take(*_WEIGHTS), self.take("masked", kind=bool)
        if _empty(value):
            return None if masked is None else not masked
        if (number := decoded(value.lower()) if isinstance(value, str) else value) not in (0, 1):
            raise DataError(
                f"`{key}` must be 0 (left out of the loss) or 1, not {shown(value)}; "
                f"to train in full whatever it says, pass --ignore {key}"
            )
        return bool(number) and not masked

    def unread(self) -> list[str]:
        return [key for key, value in self.left.items() if not _empty(value)]


class RecordReader:
    """Reads one record. `notes` then says what it held that the model will not see."""

    def __init__(
        self,
        record: Json,
        folder: Path = Path(),
        max_patches: int = MAX_PATCHES,
        ignore: Collection[str] = (),
    ) -> None:
        self.fields, self.notes = Fields(record, ignore), list[str]()
        self._keys, self._folder, self._max_patches, self._ignore = list(record), folder, max_patches, ignore

    def conversation(self) -> Conversation:
        """To learn from."""
        if pair := [key for key in (*CHOSEN, *REJECTED) if key in self.fields.unread()]:
            raise DataError(f"it has `{pair[0]}`; read it with --pairs, or pass --ignore {' '.join(pair)}")
        turns = self.fields.objects(*HISTORY) or self.instruction()
        if turns and _role(turns[-1]) not in ("assistant", "call"):
            turns += as_turns(self.fields.take(*REPLIES), "assistant")
        if not turns:
            raise DataError(
                f"it has no `messages`, `conversations`, `instruction` or `prompt`, only {self._keys[:12]}; "
                "leave out --chat for plain text"
            )
        label = self.fields.left.get("label")
        if decoded(label.lower() if isinstance(label, str) else label) == 0:  # as False does
            raise DataError("its `label` marks a bad reply; to learn it all the same, pass --ignore label")
        (conversation,) = self.around(turns)
        if not any(message.role == "assistant" for message in conversation.messages):
            raise DataError(f"it has no assistant message to learn from, and no `{'` or `'.join(REPLIES)}`")
        return conversation

    def instruction(self) -> list[Json]:
        """The turns before the reply, in a record that keeps them in columns."""
        fields = self.fields
        # Where there is an `instruction`, a `prompt` is usually that text in some model's template.
        names = [
            key for key in ("instruction", "prompt", "question", "query", "input") if fields.left.get(key)
        ]
        if not names:
            return []
        asked = fields.take(names[0])
        if isinstance(asked, str) and (more := fields.take("input", "context", kind=str)):
            asked = f"{asked}\n\n{more}"
        turns: list[Json] = []
        for past in fields.take("history", kind=list) or []:
            if isinstance(past, list) and len(past) == 2:
                turns += [*as_turns(past[0], "user"), *as_turns(past[1], "assistant")]
            else:
                turns += objects([past], "history")
        prompt = as_turns(asked, "user")
        awaits = prompt and _role(prompt[-1]) not in ("assistant", "call")
        if awaits and any(key in fields.left for key in REPLIES):
            # As in TRL, whose shape this is, the replies inside a prompt are only context.
            prompt = [{**x, "masked": Fields(x, self._ignore).weight() is not True} for x in prompt]
        return turns + prompt

    def around(self, *versions: Sequence[Json]) -> list[Conversation]:
        """Each list of turns, with the record's system prompt, images and settings."""
        fields = self.fields
        given = decoded(fields.take("images", "image") or [])
        images = [self._picture(x) for x in (given if isinstance(given, list) else [given]) if x is not None]
        system = as_turns(fields.take("system", "system_prompt", "system_message") or None, "system")
        settings, trained = self._settings(), fields.weight() is not False
        self._name_unread(fields, "")
        found = []
        for turns in versions:
            lead, messages = self.messages(system), self.messages(turns)
            messages = _with_images(messages if messages[: len(lead)] == lead else lead + messages, images)
            messages = messages if trained else [replace(x, trained=False) for x in messages]
            found.append(replace(settings, messages=[_trimmed(x, settings.tools) for x in messages]))
        return found

    def messages(self, turns: Sequence[Json]) -> list[Message]:
        messages: list[Message] = []
        for message in map(self._message, turns):
            last = messages[-1] if messages else None
            if message.role != "call":
                messages.append(message)
            elif last and last.role == "assistant" and last.trained == message.trained:
                messages[-1] = replace(last, tool_calls=[*last.tool_calls, *message.tool_calls])
            else:
                messages.append(replace(message, role="assistant"))
        return messages

    def _settings(self) -> Conversation:
        fields, kwargs = self.fields, Fields(self.fields.take("chat_template_kwargs", kind=dict) or {})
        for key in ("thinking", "enable_thinking", "reasoning_effort", "thinking_effort"):
            if key in kwargs.left and key not in self._ignore:
                if fields.left.get(key, kwargs.left[key]) != kwargs.left[key]:
                    self.notes.append(f"its `{key}` is not read, since `chat_template_kwargs` has another")
                fields.left[key] = kwargs.left.pop(key)
        thinking = fields.take("thinking", "enable_thinking", kind=bool)
        effort = (fields.take("reasoning_effort", "thinking_effort", kind=str) or "").lower() or None
        if effort == "none":
            thinking, effort = False, None
        tools = fields.objects("tools", "available_tools")
        tools += [{"type": "function", "function": x} for x in fields.objects("functions")]
        choice = fields.take("tool_choice", "function_call") or "auto"
        if choice not in ("auto", "required", "none"):
            raise DataError(
                f"`tool_choice` must be auto, required or none, not {shown(choice)}; "
                "--ignore tool_choice function_call leaves it out"
            )
        form = decoded(fields.take("response_format")) or "text"
        form = _declared(form) if isinstance(form, dict) else {"type": form}
        if form.get("type") not in ("text", "json_object", "json_schema"):
            raise DataError(f"`response_format` must be text, json_object or json_schema, not {shown(form)}")
        choice, form = None if choice == "auto" else choice, None if form["type"] == "text" else form
        return Conversation((), _declared(tools), thinking, effort, choice, form, _plain(kwargs.left))

    def _message(self, turn: Json) -> Message:
        fields = Fields(turn, self._ignore)
        given = fields.take("role", "from", kind=str)
        if not (role := _ROLES.get((given or "").strip().lower())):
            raise DataError(f"a message's `role` must be system, user, assistant or tool, not {given!r}")
        content, name = (
            fields.take("content", "value", "text", "refusal"),
            fields.take("name", kind=str) or "",
        )
        more: dict[str, Any] = {}
        if role == "call":
            more["tool_calls"], content = list(map(self._call, objects(content, given))), ""
        elif role == "assistant":
            thought = fields.take("reasoning_content", "reasoning", "thinking", kind=str) or ""
            more["reasoning_content"], content = self._without_thinking(thought, content)
            calls = fields.objects("tool_calls", "function_call", "function_calls")
            more["tool_calls"] = list(map(self._call, calls))
        elif role == "tool":
            more["tool_call_id"] = _id(fields.take("tool_call_id"))
            if isinstance(content, dict | int | float) or _is_data(content):
                content = json.dumps(_plain(content), ensure_ascii=False)
        elif role == "system":
            more["tools"] = _declared(fields.objects("tools", "functions"))
        weight, replies = fields.weight(), role in ("assistant", "call")
        if weight and not replies:
            self.notes.append(f"only the assistant's turns are learned, whatever a {role} message's weight")
        pictures = fields.take("images", "image") or []
        message = Message(
            role, list(self._parts(content)), name, trained=replies and weight is not False, **more
        )
        if not (any(message.content) or any(more.values()) or pictures):
            if others := fields.unread():
                raise DataError(
                    f"its {role} message has no `content`; rename `{others[0]}` if that holds it, "
                    f"or else pass --ignore {' '.join(others)}"
                )
            if message.trained and content is None:
                raise DataError("its assistant message has no `content`")
            if message.trained:
                self.notes.append("an empty reply is learned as it is; a `weight` of 0 would leave it out")
            elif role == "user":
                self.notes.append("a user message is empty")
        self._name_unread(fields, "a message's ")
        pictures = [self._picture(x) for x in (pictures if isinstance(pictures, list) else [pictures])]
        return _with_images([message], pictures, role)[0] if pictures else message

    def _parts(self, content: Any) -> Iterator[Any]:
        """Texts and pictures, and None in the place of one of the record's `images`."""
        for part in content if isinstance(content, list) else [] if content is None else [content]:
            if isinstance(part, str):
                yield from [part] if part else []
                continue
            fields = Fields(part if isinstance(part, dict) else {}, self._ignore)
            kind = fields.take("type", kind=str) or next(iter(fields.unread()), None)
            if kind in ("text", "input_text", "output_text", "refusal"):
                if (text := fields.take("text", "refusal", "content", "value", kind=str)) is None:
                    raise DataError(f"the part {shown(part)} of a `content` has no `text`")
                yield from [text] if text else []
            elif kind in ("image", "image_url", "input_image"):
                source = fields.take("image", "image_url", "url", "path")
                if not source and isinstance(index := fields.take("index"), int):
                    yield index
                else:
                    yield self._picture(source) if source else None
            else:
                raise DataError(f"`content` must be a string, or text and image_url parts, not {shown(part)}")
            self._name_unread(fields, "a content part's ")

    def _call(self, call: Json) -> Call:
        outer = Fields(call, ("type", "index", *self._ignore))
        function, number = outer.take("function", kind=dict), _id(outer.take("id", "call_id"))
        fields = Fields(function, self._ignore) if function else outer
        name, given = fields.take("name", kind=str), fields.left.pop("arguments", None)
        given = fields.take("parameters", "args", "input") if given is None else given
        arguments = decoded(decoded(given.strip() or None) if isinstance(given, str) else given)
        lost = arguments is None and (fields.unread() or outer.unread())
        if not name or lost or not isinstance(arguments, dict | str | None):
            raise DataError(
                f"the tool call {shown(call)} needs a `name`, and a JSON object as its `arguments`"
            )
        for owner in (outer, fields):
            self._name_unread(owner, "a tool call's ")
        return Call(name, given if isinstance(arguments, str) else _plain(arguments or {}), number)

    def _without_thinking(self, thought: str, content: Any) -> tuple[str, Any]:
        """The reasoning, with that of any `thinking` parts, and the other parts."""
        if not isinstance(content, list):
            return thought, content
        inner = [x for x in content if isinstance(x, dict) and x.get("type") in ("thinking", "reasoning")]
        for fields in (Fields(part, ("type", *self._ignore)) for part in inner):
            thought += fields.take("thinking", "reasoning", "text", "content", kind=str) or ""
            self._name_unread(fields, "a content part's ")
        return thought, [part for part in content if part not in inner]

    def _picture(self, source: Any) -> Picture:
        return picture_of(source, self._folder, self._max_patches)

    def _name_unread(self, fields: Fields, owner: str) -> None:
        for key in fields.unread():
            if key in _UNSUPPORTED:
                raise DataError(f"{owner}`{key}` is not supported; to train without it, pass --ignore {key}")
            self.notes.append(f"{owner}`{key}` is not read; rename it if it matters, or pass --ignore {key}")


def prompt_of(
    turns: Sequence[Json], max_patches: int = MAX_PATCHES, **settings: Any
) -> tuple[Conversation, list[str]]:
    """The conversation of these messages and record keys, and the notes on it."""
    reader = RecordReader(settings, max_patches=max_patches)
    return reader.around(objects(list(turns), "messages"))[0], reader.notes


def as_turns(value: Any, role: str) -> list[Json]:
    """A column's text as one message of this role, or the messages that it holds."""
    inner = decoded(value)
    if isinstance(value, str) and value.startswith("[{'") and _PRINTED_TURNS.fullmatch(value):
        raise DataError(f"{shown(value)} is messages as Python prints them; save them as JSON or Parquet")
    items = inner if isinstance(inner, list) else [inner]
    # A text may itself be JSON that has a `from` or a `role`.
    turns = [x for x in items if isinstance(x, dict) and {"role", "from"} & set(x)]
    if turns and turns == items and (inner is value or all(map(_role, turns))):
        return objects(inner, role)
    if isinstance(value, list) and len(value) > 1 and all(isinstance(x, str) for x in value):
        raise DataError(
            f"it has {len(value)} texts for one {role} message, {shown(value)}; "
            "keep one, join them, or write each as a message with a `role`"
        )
    return [] if value is None else [{"role": role, "content": str(value) if type(value) is int else value}]


def objects(value: Any, key: str) -> list[Json]:
    """Also one object, JSON in strings, and an object of arrays, which is how `datasets` keeps a Sequence."""
    value = decoded(value)
    if _empty(value):
        return []
    if isinstance(value, dict):
        columns = list(value.values())
        if all(isinstance(x, list) and len(x) == len(columns[0]) for x in columns):
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    items = [decoded(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise DataError(f"`{key}` must be an array of objects, not {shown(value)}")
    return [item for item in items if not _empty(item)]


def decoded(value: Any) -> Any:
    """What a string holds, if it is JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of what both begin with."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def shown(value: Any) -> str:
    return json.dumps(value, default=str)[:60]


def _role(turn: Json) -> str | None:
    return _ROLES.get(str(turn.get("role") or turn.get("from")).strip().lower())


def _empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_empty, value.values()))
    return value is None or value in ("", [])


def _is_data(content: Any) -> bool:
    """A tool's result that is an array of its own, and no list of parts."""
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image")
    return isinstance(content, list) and not any(
        isinstance(x, dict) and x.get("type") in kinds for x in content
    )


def _id(value: Any) -> str | None:
    return None if _empty(value) else str(value)


def _plain(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except TypeError as error:  # a Parquet timestamp, say, whose first spelling is lost
        raise DataError(f"{shown(value)} is not JSON ({error}); store it as JSON in a string") from None


def _declared(schema: Any) -> Any:
    """Without the nulls that a table fills in. JSON Schema has a use for null under these two keys only."""
    if isinstance(schema, dict):
        kept = {key: x for key, x in schema.items() if x is not None or key in ("default", "const")}
        return {key: x if key in ("default", "const") else _declared(x) for key, x in _plain(kept).items()}
    return [_declared(item) for item in schema] if isinstance(schema, list) else schema


def _trimmed(message: Message, tools: Sequence[Json]) -> Message:
    """A null argument that its tool does not declare was filled in by a table."""
    calls = []
    for call in message.tool_calls:
        for function in (tool.get("function", tool) for tool in tools):
            if isinstance(function, dict) and function.get("name") == call.name:
                schema = decoded(function.get("parameters"))
                known = schema.get("properties", schema) if isinstance(schema, dict) else None
                if isinstance(known, dict) and not isinstance(call.arguments, str):
                    kept = {key: x for key, x in call.arguments.items() if x is not None or key in known}
                    call = replace(call, arguments=kept)
        calls.append(call)
    return replace(message, tool_calls=calls) if calls else message


def _with_images(messages: list[Message], images: Sequence[Picture], role: str = "user") -> list[Message]:
    """Each image takes the place of a mark or of an empty image part. With neither, they come first."""
    rows: list[list[Any]] = [[] for _ in messages]
    for row, message in zip(rows, messages, strict=True):
        for part in message.content:
            texts = part.split(IMAGE_MARK) if images and isinstance(part, str) else [part]
            row += [x for text in texts for x in (None, text) if x != ""][1:]
    places = [(row, at) for row in rows for at, x in enumerate(row) if x is None or isinstance(x, int)]
    if images and not places:
        first = next((n for n, message in enumerate(messages) if message.role == role), 0)
        rows[first][:0] = images
    else:
        wanted = [number if row[at] is None else row[at] for number, (row, at) in enumerate(places)]
        if set(wanted) != set(range(len(images))):
            raise DataError(f"it has {len(places)} place(s) for an image, and {len(images)} in `images`")
        for (row, at), number in zip(places, wanted, strict=True):
            row[at] = images[number]
    return [replace(x, content=row) for x, row in zip(messages, rows, strict=True)] if images else messages
