"""Episodes as one page, which runs nothing and loads nothing."""

import json
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import jinja2

from megak3.data.conversation import common_length
from megak3.posttrain.digest import COLUMNS, Digest, Place
from megak3.posttrain.journal import Record

ROOM = 20_000_000  # bytes of episodes
ROWS = 50
REASONS = 20

_IMAGE = re.compile(r"data:image/[\w.+-]+;base64,[A-Za-z0-9+/=]+")
# Control codes, lone surrogates, and marks that hide or reorder text.
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def page(title: str, digest: Digest, places: Sequence[Place]) -> Iterator[str]:
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {"parts": _parts, "text": _text, "gist": _gist}
    rows = digest.rows(ROWS)
    rewards = [row.reward for row in rows if row.reward is not None]
    pieces = pages.from_string(
        resources.files(__package__).joinpath("page.html").read_text("utf-8")
    ).generate(
        title=title,
        digest=digest,
        columns=COLUMNS,
        rows=rows,
        scale=(min([0, *rewards]), max([0, *rewards])),
        reasons=digest.reasons.most_common(REASONS),
        shown=len(places),
        groups=[(place, _shared(records), records) for place, records in digest.groups(places)],
    )
    return map(visible, pieces)


def _shared(records: Sequence[Record]) -> int:
    """How many messages all of these begin with, before the model's first."""
    first = records[0]["messages"]
    own = [n for n, x in enumerate(first) if x["role"] == "assistant" and x.get("weight") != 0]
    return min([*own, *(common_length(first, record["messages"]) for record in records)])


def _parts(content: str | list[Any]) -> Iterator[tuple[bool, str]]:
    """Whether each is an image, and its URL or its text. Only an inline image is one."""
    for part in [content] if isinstance(content, str) else content:
        match part:
            case {"image_url": {"url": str(url)}} if _IMAGE.fullmatch(url):
                yield True, url
            case {"text": text} | text:
                yield False, _text(text)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _gist(messages: Sequence[Record], role: str) -> str:
    """The start of that role's last message."""
    content = next((x["content"] for x in reversed(messages) if x["role"] == role), "")
    return " ".join("[image]" if is_image else text for is_image, text in _parts(content))[:160]
