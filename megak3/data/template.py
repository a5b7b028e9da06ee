"""Conversations in a tokenizer's own chat template.

A template does not say which part is the assistant's, nor what it leaves out. Both are found by rendering
the conversation again with something changed.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from megak3.data.agreement import warn
from megak3.data.chat import Encoded, Markup, Segment
from megak3.data.conversation import Call, Conversation, Message, common_length
from megak3.data.reply import Reply, ReplyReader, whole_reply
from megak3.data.sandbox import ANCHOR, BREAK, GENERATION, compile_template
from megak3.data.template_reply import CallSyntax, TemplateReader, learn_calls
from megak3.data.tokenizer import HIDDEN, Tokenizer
from megak3.errors import DataError

_MARKS = re.compile(f"[{HIDDEN}{BREAK}{GENERATION}{ANCHOR}]")
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")  # what <think> and <tool_call> have in common is the reply's
_NOTHING = Conversation(())
_SETTINGS = (
    "tools",
    "thinking",
    "reasoning_effort",
    "tool_choice",
    "response_format",
    "chat_template_kwargs",
)
_LOST = (
    "the chat template rewrites turns so that no reply can be found; mark them in it with {% generation %}"
)


class Template:
    """A `ChatFormat`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._templates = {name: compile_template(x) for name, x in tokenizer.chat_templates.items()}
        added = sorted((name for name in tokenizer.specials if name.strip()), key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})")
        self._text_arguments = False
        question, reply = Message("user", ["Hi"]), Message("assistant", [ANCHOR])
        try:  # some templates print a call's arguments as they are, and so want them as JSON
            call = Message("assistant", tool_calls=[Call("f", {"k": "v"}, "a" * 9)])
            self._text_arguments = "{'k'" in self._text(Conversation([question, call]))
        except DataError:
            self._text_arguments = True
        # Some end the last reply with one token, and earlier ones with another.
        talks = [question, reply], [question, reply, question]
        last, earlier = (self._added.search(self._text(Conversation(x)).partition(ANCHOR)[2]) for x in talks)
        self._ends = [found[0] for found in (last, earlier) if found and last]
        self.stop = tokenizer.special(self._ends[0]) if self._ends else tokenizer.eos_id
        if not self._ends:
            warn(
                "the chat template writes no special token after a reply, so nothing teaches a model to stop"
            )

    def render(self, conversation: Conversation, notes: list[str], *, prompt: bool = False) -> list[Segment]:
        if any(not isinstance(part, str) for x in conversation.messages for part in x.content):
            raise DataError("images need K3's chat format, and this tokenizer has a template of its own")
        marked = self._text(conversation, prompt, notes)
        whole = marked.replace(GENERATION, "")
        for key in dict.fromkeys(self._dropped(conversation, prompt, marked)):
            if not prompt:
                raise DataError(f"the chat template leaves out {key}")
            notes.append(f"the chat template leaves out {key.partition(';')[0]}")
        if not prompt and any(x.reasoning_content.strip() not in whole for x in conversation.messages):
            notes.append("the chat template leaves out the reasoning of some turns, so that is not learned")
        bounds = [0, *([] if prompt else self._bounds(conversation, marked)), len(whole)]
        segments = []
        for number, (start, stop) in enumerate(pairwise(bounds)):
            for at, piece in enumerate(self._added.split(whole[start:stop])):
                content = Markup(piece) if at % 2 else piece.replace(BREAK, "")
                segments += [Segment(content, number % 2 == 1)] if piece else []
        return segments

    def alike(self, pair: Sequence[Conversation]) -> Sequence[Conversation]:
        return pair

    def encode(self, segments: Sequence[Segment]) -> Encoded:
        """All at once, as transformers does. A token that straddles the start of a reply is the reply's."""
        encode, special = self.tokenizer.encode_mixed, self.tokenizer.special
        pieces = [special(x.name) if isinstance(x, Markup) else str(x) for x, _ in segments]
        ids, mask = encode(pieces), list[bool]()
        anchor = latest = before = 0  # a special piece, where merges restart, and the tokens before it
        for number, (earlier, later) in enumerate(pairwise(segments)):
            latest = number if isinstance(pieces[number], int) else latest
            if earlier.trained == later.trained:
                continue
            if latest > anchor:
                anchor, before = latest, before + len(encode(pieces[anchor : latest + 1])) - 1
            own = encode(pieces[anchor : number + 1])
            same = common_length(own, ids[before : before + len(own)])
            mask += [earlier.trained] * (before + same - len(mask))
        return Encoded(ids, mask + [segments[-1].trained] * (len(ids) - len(mask)), [])

    def read(self, ids: Sequence[int], *, thinking: bool) -> Reply:
        question = Conversation([Message("user", ["Hi"])], thinking=thinking or None)
        return whole_reply(TemplateReader(self.tokenizer, self._text(question, prompt=True), None), ids)

    def reader(self, prompt: Sequence[Segment], *, tools: bool) -> ReplyReader:
        if tools and not self._call_syntax:
            raise DataError(
                "the chat template does not write a tool call as a name and then a JSON object, "
                "so the model's calls cannot be read; leave out `tools`"
            )
        end = "".join(x.name if isinstance(x, Markup) else str(x) for x, _ in prompt[-4:])
        return TemplateReader(self.tokenizer, end, self._call_syntax if tools else None)

    @cached_property
    def call_stop(self) -> int:
        """Some templates end a turn of calls with a token of its own."""
        for count in (2, 1):
            with suppress(DataError):
                text = self._calling([Call("f", {"k": "v"}, "a" * 9)] * count).rstrip()
                marks = [x for x in self._added.findall(text) if x not in self.tokenizer.words]
                if self.stop in map(self.tokenizer.special, marks):
                    break
                if marks and text.endswith(marks[-1]) and marks.count(marks[-1]) == 1:
                    return self.tokenizer.special(marks[-1])
                break
        return self.stop

    @cached_property
    def _call_syntax(self) -> CallSyntax | None:
        end = self.tokenizer.decode([self.call_stop])
        return learn_calls(lambda calls: self._calling(calls).partition(end)[0])

    def _calling(self, calls: Sequence[Call]) -> str:
        """A turn that makes these calls, from where it parts from one that answers."""
        function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools, question = [{"type": "function", "function": function}], Message("user", ["Hi"])
        replies = Message("assistant", [ANCHOR]), Message("assistant", tool_calls=calls)
        plain, text = (self._part(Conversation([question, x], tools), 2, prompt=False) for x in replies)
        return text[len(_OPEN_TAG.sub("", text[: common_length(plain, text)])) :]

    def _text(self, conversation: Conversation, prompt: bool = False, notes: list[str] | None = None) -> str:
        names = {name: getattr(conversation, name) for name in _SETTINGS[1:-1]}
        names |= {"enable_thinking": conversation.thinking, **conversation.chat_template_kwargs}
        names = {name: value for name, value in names.items() if value is not None}
        names |= {"messages": list(map(self._message, conversation.messages)), "documents": None}
        names |= {"tools": conversation.tools or None, "add_generation_prompt": prompt}
        names = self.tokenizer.named_tokens | self._escaped(names, notes)
        template = self._templates.get("tool_use" if conversation.tools else "") or self._templates["default"]
        try:
            return template.render(names)
        except Exception as error:  # a template can fail as any Python expression can
            raise DataError(f"the tokenizer's chat template fails: {error}") from None

    def _message(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {name: getattr(message, name) for name in ("name", "tool_call_id", "tools")}
        fields |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], message.reasoning_content)
        fields["tool_calls"] = calls = []
        for call in message.tool_calls:
            arguments = call.arguments
            if self._text_arguments and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
            calls.append(({"id": call.id} if call.id else {}) | function)
        return {"role": message.role, "content": _content(message)} | {k: x for k, x in fields.items() if x}

    def _escaped(self, value: Any, notes: list[str] | None) -> Any:
        """With a break in each spelling of a special token. `notes` marks the user's own conversation."""
        if isinstance(value, dict):
            return {self._escaped(key, notes): self._escaped(x, notes) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(x, notes) for x in value]
        if not isinstance(value, str):
            return value
        if notes is not None and (mark := _MARKS.search(value)):
            raise DataError(f"its text holds U+{ord(mark[0]):X}, which is no character; remove it")

        def escape(found: re.Match[str]) -> str:
            name, plain = found[0], found[0] in self.tokenizer.words
            if notes is not None:
                fate = "becomes that token, since it is not marked special" if plain else "stays plain text"
                notes.append(f"{name} in a message {fate}")
            return name if plain else name[0] + BREAK + name[1:]

        return self._added.sub(escape, value)

    def _dropped(self, conversation: Conversation, prompt: bool, text: str) -> Iterator[str]:
        """What makes no difference to the text."""
        messages = conversation.messages

        def idle(**changes: Any) -> bool:
            try:
                return self._text(replace(conversation, **changes), prompt) == text
            except DataError:
                return False

        def ignorable(key: str) -> str:
            return f"its `{key}`; to train without that, pass --ignore {key}"

        for key in _SETTINGS:
            others = [None, False] if key == "thinking" else [getattr(_NOTHING, key)]
            others += ["?"] if key == "reasoning_effort" else []  # it may be the template's default
            implied = key == "thinking" and conversation.reasoning_effort
            if getattr(conversation, key) and not implied and all(idle(**{key: x}) for x in others):
                yield ignorable(key)
        for key in ("tool_calls", "reasoning_content", "tools", "name"):
            blank: dict[str, Any] = {key: getattr(Message(""), key)}
            without = [x if x.role == "tool" else replace(x, **blank) for x in messages]
            if any(getattr(x, key) for x in messages if x.role != "tool") and idle(messages=without):
                yield ignorable(key)
        for number, message in enumerate(messages):
            if _content(message).strip() not in text and idle(messages=_changed(messages, number, ANCHOR)):
                yield f"the content of message {number + 1} ({message.role}); remove or move that text"

    def _bounds(self, conversation: Conversation, marked: str) -> Iterator[int]:
        """The start and the end of each reply that is learned."""
        messages, whole = conversation.messages, marked.replace(GENERATION, "")
        replies = [number for number, message in enumerate(messages) if message.role == "assistant"]
        blocks = list(accumulate(map(len, marked.split(GENERATION)[:-1])))
        for count, number in enumerate(replies):
            if messages[number].trained and len(blocks) == 2 * len(replies):
                yield from blocks[2 * count : 2 * count + 2]
            elif messages[number].trained:
                yield (start := self._start(conversation, number, whole))
                yield self._stop(conversation, number, whole, start)

    def _start(self, conversation: Conversation, number: int, whole: str) -> int:
        if not number:
            raise DataError("it begins with a reply, and a chat template needs a message before that")
        asked = self._part(conversation, number, prompt=True)
        if whole.startswith(asked):
            return len(asked)
        # Earlier turns may lose their reasoning, say. What follows the last message's text is comparable.
        anchored, at = self._anchored(conversation, number - 1, whole)
        tail = self._part(anchored, number, prompt=True).partition(ANCHOR)[2]
        start = at + len(_OPEN_TAG.sub("", tail[: common_length(tail, whole[at:])]))
        cut = (x.start() for x in self._added.finditer(whole, at, start + 256) if x.start() < start < x.end())
        return next(cut, start)

    def _stop(self, conversation: Conversation, number: int, whole: str, start: int) -> int:
        """After the token that ends the turn. What separates turns is never the model's to write."""
        through = self._part(conversation, number + 1, prompt=False)
        stable = whole.startswith(through)
        limit = len(through) if stable else self._anchored(conversation, number + 1, whole)[1]
        for end in self._ends:
            if (at := (whole.rfind if stable else whole.find)(end, start, limit)) >= 0:
                return at + len(end)
        if not stable:
            raise DataError(_LOST)
        return max(start, len(through.rstrip()))

    def _part(self, conversation: Conversation, count: int, *, prompt: bool) -> str:
        first = replace(conversation, messages=conversation.messages[:count])
        return self._text(first, prompt).replace(GENERATION, "")

    def _anchored(self, conversation: Conversation, number: int, whole: str) -> tuple[Conversation, int]:
        """The conversation with a mark after one message's text, and where that falls in `whole`."""
        text = _content(conversation.messages[number])
        kept = text.rstrip()
        messages = _changed(conversation.messages, number, kept + ANCHOR + text[len(kept) :])
        anchored = replace(conversation, messages=messages)
        before, found, after = self._part(anchored, len(messages), prompt=False).partition(ANCHOR)
        if not found or before + after != whole:
            raise DataError(_LOST)
        return anchored, len(before)


def _content(message: Message) -> str:
    return "".join(map(str, message.content))


def _changed(messages: Sequence[Message], number: int, text: str) -> list[Message]:
    return [replace(x, content=[text]) if at == number else x for at, x in enumerate(messages)]
