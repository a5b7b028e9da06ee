"""Preference records, to two conversations that differ from some reply on."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megak3.data.conversation import (
    CHOSEN,
    HISTORY,
    REJECTED,
    Conversation,
    Json,
    RecordReader,
    as_turns,
    common_length,
)
from megak3.errors import DataError

_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF


def read_pair(reader: RecordReader) -> Sequence[Conversation] | tuple[str, str, str]:
    """The chosen and the rejected conversation; or for plain texts, their common start and their ends.

    A record of weight 0 has neither.
    """
    fields, keys = reader.fields, list(reader.fields.left)
    if isinstance(fields.left.get("input"), dict):  # OpenAI's
        fields.left |= fields.take("input")
    sides = [fields.take(*names) for names in (CHOSEN, REJECTED)]
    if None in sides:
        raise DataError(f"it needs a `chosen` and a `rejected`, and has only {keys[:12]}")
    if fields.weight() is False:
        return []
    if all(isinstance(side, str) for side in sides) and _is_transcript(fields.left.get("prompt")):
        said = fields.take("prompt")
        joint = "" if said.rstrip().endswith("Assistant:") else "\n\nAssistant: "
        sides = [said + joint + side for side in sides]
    versions = [_transcript(x) if _is_transcript(x) else as_turns(x, "assistant") for x in sides]
    read = [reader.messages(turns) for turns in versions]
    if all(messages[0].role in ("system", "user") for messages in read):
        prompt = []  # each side has it
    elif not (prompt := fields.objects(*HISTORY) or reader.instruction()):
        if not all(isinstance(side, str) for side in sides):
            raise DataError("it has no `prompt`, and its `chosen` and `rejected` do not both begin with one")
        reader.notes.append("a pair of texts with no `prompt` is taken as plain text, with no chat format")
        others = fields.unread()
        reader.around()
        if lost := " ".join(key for key in others if key not in fields.left):
            raise DataError(
                f"plain texts have no place for `{lost}`; add a `prompt`, or pass --ignore {lost}"
            )
        start = sides[0][: common_length(*sides)]
        start = start if sides[0] == sides[1] else re.sub(r"\s?\S*\Z", "", start)  # whole words
        if not start:
            raise DataError("it has no `prompt`, and its `chosen` and `rejected` do not begin alike")
        return start, sides[0][len(start) :], sides[1][len(start) :]
    if prompt and reader.messages(prompt[-1:])[0].role == read[0][0].role == "assistant":
        reader.notes.append("its prompt ends with a reply, so `chosen` and `rejected` are a second one")
    pair = reader.around(*(prompt + turns for turns in versions))
    shared = common_length(pair[0].messages, pair[1].messages)
    if pair[0] != pair[1] and any(
        x.messages[shared:][:1] == [] or not x.messages[shared].trained for x in pair
    ):
        raise DataError("its `chosen` and `rejected` must be the same up to a reply that each of them learns")
    return [
        replace(x, messages=[replace(m, trained=m.trained and n >= shared) for n, m in enumerate(x.messages)])
        for x in pair
    ]


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip("\n").startswith("Human:")


def _transcript(text: str) -> list[Json]:
    pieces = _SPEAKER.split(text.lstrip("\n"))
    return [{"role": role, "content": x} for role, x in zip(pieces[1::2], pieces[2::2], strict=True)]
