"""A request's text, conversation and images, to tokens. What is too large is refused before it costs much."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megak3.data.chat import Xtml
from megak3.data.chat_format import chat_format
from megak3.data.conversation import Conversation, RecordReader
from megak3.data.pictures import MAX_PIXELS, Picture, declared_pixels, patches
from megak3.data.reply import Event, ReplyReader
from megak3.data.text_stream import Detokenizer
from megak3.data.tokenizer import Tokenizer
from megak3.layers.image import Grid, Image, Window, in_cells
from megak3.serve.errors import ApiError, check_length, too_long
from megak3.serve.schema import ChatBody
from megak3.serve.served import Served

_SLICE = 16384  # characters
# Notes on a conversation which say that part of the request would have no effect. Templates leave out
# names and earlier reasoning by design.
_LOST = ("the chat template leaves out", "K3's format has no use")
_BY_DESIGN = ("its `name`", "its `reasoning_content`")
_OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")  # rendering overwrites these


class Prompt(NamedTuple):
    ids: list[int]
    reader: Callable[[], ReplyReader | None]
    stop_ids: Sequence[int] = ()
    images: Sequence[Image] = ()


class PlainReader:
    """A `ReplyReader` for a text that is being continued."""

    thinking = False

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._text = Detokenizer(tokenizer, prompt)

    def add(self, token: int) -> list[Event]:
        return [("content", self._text.add(token))]

    def finish(self) -> list[Event]:
        return [("content", self._text.flush())]


def plain_prompt(given: str | list[int], tokenizer: Tokenizer, limit: int, param: str) -> Prompt:
    if isinstance(given, str):
        _check_text(given, tokenizer, limit, param)
    if not (ids := tokenizer.encode(given) if isinstance(given, str) else given):
        raise ApiError(f"`{param}` is empty", param)
    check_length(len(ids), limit, param)
    return Prompt(ids, partial(PlainReader, tokenizer, ids))


def chat_prompt(body: ChatBody, served: Served, limit: int) -> Prompt:
    form, notes = chat_format(served.tokenizer), list[str]()
    conversation = _conversation(body, served, limit)
    if conversation.tool_choice == "none" and not isinstance(form, Xtml):
        messages = [replace(message, tools=()) for message in conversation.messages]
        conversation = replace(conversation, messages=messages, tools=(), tool_choice=None)
    if conversation.chat_template_kwargs and not isinstance(form, Xtml):
        _check_variables(conversation, served.tokenizer)
    segments = form.render(conversation, notes, prompt=True)
    for note in notes:
        if note.startswith(_LOST) and not note.endswith(_BY_DESIGN):
            raise ApiError(f"{note}, so this model cannot take the request", code="unsupported_parameter")
    tools = bool(conversation.tools) or any(message.tools for message in conversation.messages)
    reader = partial(form.reader, segments, tools=tools)
    trial = reader()  # it refuses tools whose calls it could not read
    if trial.thinking and conversation.thinking is False:
        param = "reasoning_effort" if body.reasoning_effort else "chat_template_kwargs"
        raise ApiError(f"this model's chat template always thinks; do not turn that off in `{param}`", param)
    ids, _, pictures = form.encode(segments)
    check_length(len(ids), limit, "messages")
    stops = [form.stop, form.call_stop] if tools else [form.stop]
    return Prompt(ids, reader, stops, [_image(*placed) for placed in pictures])


def _conversation(body: ChatBody, served: Served, limit: int) -> Conversation:
    parts = [part for message in body.messages for part in message.content or ()]
    urls = [part.image_url.url for part in parts if part.image_url]
    if urls and not served.max_patches:
        raise ApiError("this model has no vision tower; leave out the images", "messages")
    if sum(map(declared_pixels, urls)) > MAX_PIXELS:
        raise ApiError(f"the images have more than {MAX_PIXELS:,} pixels in all; shrink them", "messages")
    if body.tool_choice == "required" and not (body.tools or any(x.tools for x in body.messages)):
        raise ApiError("`tool_choice` is required, but there are no `tools`", "tool_choice")
    kwargs = body.chat_template_kwargs
    for key in _OWN_VARIABLES:
        if kwargs.get(key) is not None:
            param = f"chat_template_kwargs.{key}"
            raise ApiError(f"`{param}` is not supported; leave it out", param, code="unsupported_parameter")
    settings = {
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "response_format": body.response_format,
        "reasoning_effort": _effort(body, served.effort),
        "chat_template_kwargs": {key: x for key, x in kwargs.items() if (key, x) != ("reasoning_effort", "")},
    }
    texts = [part.text for part in parts if part.text]
    texts += [json.dumps(x, ensure_ascii=False) for x in (body.tools, body.response_format, kwargs) if x]
    texts += [str(call.function.arguments) for x in body.messages for call in x.tool_calls or ()]
    _check_text("".join(texts), served.tokenizer, limit, "messages")
    reader = RecordReader(settings, Path(), served.max_patches)
    return reader.around([message.plain() for message in body.messages])[0]


def _effort(body: ChatBody, default: str | None) -> str | None:
    """Five fields speak of thinking, and must agree. One that only turns it on leaves the default effort."""

    def given(kind: type, *keys: str) -> dict[str, Any]:
        values = {f"chat_template_kwargs.{key}": body.chat_template_kwargs.get(key) for key in keys}
        return {name: x for name, x in values.items() if isinstance(x, kind)}

    named = {"reasoning_effort": body.reasoning_effort} | given(str, "reasoning_effort", "thinking_effort")
    efforts = {name: x for name, x in named.items() if x}
    thinks = {name: x.lower() != "none" for name, x in efforts.items()}
    thinks |= given(bool, "thinking", "enable_thinking")
    for said in (efforts, thinks):
        for (name, first), (other, second) in pairwise(said.items()):
            if first != second:
                raise ApiError(f"`{name}` contradicts `{other}`; send one", name)
    return next(iter(efforts.values()), default if all(thinks.values()) else None)


def _check_variables(conversation: Conversation, tokenizer: Tokenizer) -> None:
    """Rendering notes only whether all of them together are left out."""
    words = set(re.findall(r"\w+", " ".join(tokenizer.chat_templates.values())))
    for key in conversation.chat_template_kwargs:
        if key not in words:
            param = f"chat_template_kwargs.{key[:60]}"
            problem = f"the chat template leaves out `{param}`; check its spelling, or leave it out"
            raise ApiError(problem, param, code="unsupported_parameter")


def _check_text(text: str, tokenizer: Tokenizer, limit: int, param: str) -> None:
    """Megabytes take seconds to encode, so count in slices, and only until the answer is beyond doubt."""
    count = 0
    for start in range(0, len(text), _SLICE) if len(text) > 8 * limit else ():
        count += len(tokenizer.encode(text[start : start + _SLICE]))
        if count > 2 * limit:
            raise too_long(limit, f"the prompt has far more; shorten `{param}`", param)


def _image(start: int, picture: Picture) -> Image:
    pixels = patches(picture.frames, picture.size)
    grid = Grid(*pixels.shape[:3])
    return Image(in_cells(torch.from_numpy(pixels), grid), Window(grid, range(grid.cells)), start)
