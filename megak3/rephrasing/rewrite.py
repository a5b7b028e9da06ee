"""One version of one document: chunk after chunk, each checked, and all or nothing."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megak3.endpoint import Completion
from megak3.errors import ConfigError
from megak3.rephrasing import prompts
from megak3.rephrasing.checks import Check, Rejection, check, has_prose
from megak3.rephrasing.chunks import split

Ask = Callable[[str, int], Completion]
"""Gives the reply to a prompt under a seed."""

_THOUGHT = re.compile(r"\A\s*<think>.*?</think>", re.S)  # which a server without a reasoning parser leaves in


@dataclass(frozen=True)
class Settings:
    """All that decides the results. Each field is a flag of `megak3 rephrase`."""

    model: str
    styles: Mapping[str, str]
    viewpoints: Mapping[str, str]
    versions: int
    seed: int
    chunk_size: int
    attempts: int
    verify: bool
    skip_checks: tuple[Check, ...]
    temperature: float
    max_tokens: int
    extra_body: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name, least in {"versions": 1, "chunk_size": 100, "attempts": 1, "temperature": 0}.items():
            if not least <= (value := getattr(self, name)) < 2**31:
                raise ConfigError(f"--{name.replace('_', '-')} {value} must be at least {least}")


class Rejected(NamedTuple):
    reason: str
    detail: str
    chunk: int
    original: str
    reply: str


@dataclass
class Version:
    style: str
    viewpoint: str | None
    text: str | None = None
    """None if it was given up, for the last of the reasons in `rejected`."""
    rejected: list[Rejected] = field(default_factory=list)


def rewrite(document: str, number: int, settings: Settings, ask: Ask) -> Version:
    identity = f"{settings.seed} {digest(document)}"
    style, viewpoint = prompts.choose(settings.styles, settings.viewpoints, identity, number)
    instruction = f"{settings.styles[style]} {settings.viewpoints.get(viewpoint or '', '')}".strip()
    version, parts, context, rewritten = Version(style, viewpoint), [], "", False
    for place, chunk in enumerate(filter(str.strip, split(document, settings.chunk_size)), 1):
        part = chunk = chunk.strip("\r\n").rstrip()
        if has_prose(chunk):
            replies = set[str]()
            for attempt in range(settings.attempts):
                seed = int(digest(f"{identity} {number} {place} {attempt}")[:7], 16)
                part, fault = _attempt(chunk, context, instruction, settings, ask, seed)
                if not fault:
                    break
                version.rejected.append(Rejected(*fault, place, chunk, part))
                if part in replies or attempt + 1 == settings.attempts:  # a greedy server repeats itself
                    return version
                replies.add(part)
            rewritten = True
        parts.append(part)
        context = _end(f"{context}\n\n{part}", settings.chunk_size // 2)
    if rewritten:
        version.text = "\n\n".join(parts)
    else:
        version.rejected.append(Rejected("no prose", "", 1, document[: settings.chunk_size], ""))
    return version


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _attempt(
    chunk: str, context: str, instruction: str, settings: Settings, ask: Ask, seed: int
) -> tuple[str, Rejection | None]:
    reply, finish = ask(prompts.request(instruction, chunk, context), seed)
    if finish == "refused":
        return "", Rejection("refused request", reply)
    if finish == "length":
        return reply, Rejection("cut off", f"by --max-tokens {settings.max_tokens} or the server's context")
    reply = _THOUGHT.sub("", reply).strip()
    told = f"{prompts.GO_ON} {instruction} {prompts.RULES}"
    fault = check(chunk, reply, context=context, instruction=told, skip=settings.skip_checks)
    if settings.verify and not fault:
        verdict = _THOUGHT.sub("", ask(prompts.VERIFY.format(source=chunk, reply=reply), seed).text)
        if not re.match(r"\W*yes\b", verdict, re.I):
            fault = Rejection("model's verdict", verdict.strip()[:300])
    return reply, fault


def _end(text: str, size: int) -> str:
    """It starts at a word, so that no part of a number or name passes for a whole one."""
    return (text if len(text) <= size else re.sub(r"\A[^\s，。]*.", "", text[-size:], flags=re.S)).strip()
