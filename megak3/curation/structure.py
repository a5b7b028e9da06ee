"""Checks for what is not a whole text: binary data, loops, runaway logs and files that were cut short.

Each returns what it saw, or None for a sound document.
"""

import json
import re
import zlib
from collections.abc import Callable

import numpy as np

from megak3.curation.words import Text

Rule = Callable[[Text], str | None]
LONG = 2000  # characters, below which an unfinished ending is not taken for truncation

_CONTROL = re.compile("[\0-\x07\x0e-\x1a\x1c-\x1f\x7f\ufffd]")  # not backspace and escape, which style text
_BASE64 = re.compile(r"(?<![\w+/=-])(?:[\w+/=-]{40,}\s*)+", re.ASCII)
_HEX = re.compile(r"[0-9a-fA-Fx\\,:\s]{32,}")
_STAMP = re.compile(r"\d\d:\d\d:\d\d|\b(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|FATAL)\b")
_VARIABLE = re.compile(r"\b\w*?\d\w*", re.ASCII)  # or one digit would mask a whole clause of Chinese
_CUT_NOTICE = re.compile(r"(?i)[\[(<][^\[(<\n]{0,30}\btruncated\b[^\n]{0,30}[\])>]\.*$|\ufffd$")
_FENCE = re.compile(r"^ {0,3}```[^`\n]*$", re.MULTILINE)
_LAST_QUOTES = re.compile(r'\b((?:def|class) \w+)[^\n]{0,200}:\r?\n *r?"""(?!(?s:.*?)""")')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NOT_PROSE = re.compile(r"[\s\[*•#-]|\w+\s\d+[.:]")
_SENTENCE_END = re.compile(r"[.!?](?=\s)|[。！？।؟]")
_FINISHED = re.compile(r"[.!?:…。！？：।؟][\"'”’»)\]」』）]*$")


def binary(text: Text) -> str | None:
    count = _CONTROL.subn("", text.raw)[1]
    if count >= 8 and count > 0.03 * len(text.raw):
        return f"{count / len(text.raw):.0%} of it is control or replacement characters"
    return None


def blob(text: Text) -> str | None:
    """Rulers, digits and DNA are long runs too, but lack the mix of characters."""
    base64 = sum(
        len(run)
        for run in _BASE64.findall(text.raw)
        if _share("[A-Z]", run) > 0.25 and _share("[a-z]", run) > 0.08 and _share(r"\d", run) > 0.02
    )
    hexadecimal = sum(
        len(run)
        for run in _HEX.findall(text.raw)
        if _share("[a-dfA-DF]", run) > 0.05 and _share(r"\d", run) > 0.2  # e is in decimal numbers too
    )
    size, name = max((base64, "base64"), (hexadecimal, "hexadecimal"))
    return f"{size / len(text.raw):.0%} of it is {name}" if size >= max(200, len(text.raw) / 2) else None


def _share(pattern: str, run: str) -> float:
    return len(re.findall(pattern, run[:10_000])) / len(run[:10_000])


def loop(text: Text) -> str | None:
    grams = text.grams
    if len(text.shingles) < 0.7 * len(grams):
        order = np.argsort(grams, kind="stable")
        period = int(np.bincount(np.diff(order)[np.diff(grams[order]) == 0]).argmax())
        breaks = np.flatnonzero(grams[period:] != grams[:-period])
        run = int(np.diff(breaks, prepend=-1, append=len(grams) - period).max()) - 1 + period
        if run >= max(60, 8 * period, len(grams) / 2):
            return f"{period:,} word(s) come {run // period:,} times in a row"
    if len(text.raw) > 500 + 100 * len(grams) and len(text.raw) > 25 * len(zlib.compress(text.raw.encode())):
        return "a few characters repeat throughout"
    return None


def log(text: Text) -> str | None:
    """Tables of figures have one form of line too, but few letters."""
    if len(text.lines) < 100:
        return None
    sample = [line[:300] for line in text.lines[:: len(text.lines) // 200 + 1]]
    forms = len({_VARIABLE.sub("0", line) for line in sample})
    stamped = sum(bool(_STAMP.search(line, 0, 80)) for line in sample) >= 0.8 * len(sample)
    if forms <= (0.5 if stamped else 0.03) * len(sample) and text.letter_share > (0.2 if stamped else 0.4):
        return f"{len(sample)} of its {len(text.lines):,} lines have {forms} form(s), numbers aside"
    return None


def truncated(text: Text) -> str | None:
    if len(raw := _COLOUR.sub("", text.raw).strip()) < LONG:
        return None
    if sign := _left_open(raw) or _stops_in_a_sentence(raw, text):
        return f"{sign}; it ends {raw[-50:]!r}"
    return None


def _left_open(raw: str) -> str | None:
    if _CUT_NOTICE.search(raw[-100:]):
        return "it ends with the mark of a cut"
    head = raw[:200].lower()
    if head.startswith(("<!doctype html", "<html")) and "</html>" not in raw.lower() and raw[-1] != ">":
        return "<html> is not closed"
    if r"\documentclass" in head and r"\begin{document}" in raw and r"\end{document}" not in raw:
        return r"\begin{document} is not closed"
    if len(_FENCE.findall(raw)) % 2 and not raw.endswith("```"):
        return "a code fence is not closed"
    if re.match(r'\[?\s*\{\s*"', head):
        try:
            json.loads(raw)
        except (ValueError, RecursionError):
            if raw.count("{") + raw.count("[") > raw.count("}") + raw.count("]"):
                return "its JSON is not closed"
    if raw.count('"""') % 2 and '"""' not in raw[-10:] and (last := _LAST_QUOTES.search(raw)):
        return f"the docstring after {last[1]!r} is not closed"
    for opening, closing in ("()", "[]", "{}"):
        late = raw.rfind(opening) > max(raw.rfind(closing), len(raw) - 200)
        if late and 0 < raw.count(opening) - raw.count(closing) < 6 and not _FINISHED.search(raw[-9:]):
            return f"its last {opening} is not closed"
    return None


def _stops_in_a_sentence(raw: str, text: Text) -> str | None:
    """Only in prose that finishes its other paragraphs. Names, links, lists and captions need no stop."""
    if not (raw[-1].isalpha() or raw[-1] in ",，、") or re.search(r"[/@]\S*$", raw[-80:]):
        return None
    *others, last = re.split(r"\n\s*\n", raw) if re.search(r"\n\s*\n", raw) else text.lines
    width = 20 if text.unspaced else 80
    if _NOT_PROSE.match(last) or (last.split()[-1][0].isupper() and not text.unspaced):
        return None
    if len(last) < width or len(_SENTENCE_END.findall(raw)) < len(raw) / 400:
        return None
    if len(last.rpartition("\n")[2]) < width and re.search(r"[.!?。]\s*\n[^\n]*$|\n\s*[-*•]", last):
        return None
    finished = [bool(_FINISHED.search(other.rstrip()[-9:])) for other in others if len(other) >= width]
    return "it stops inside a sentence" if sum(finished) >= 0.8 * len(finished) else None


STRUCTURE: dict[str, Rule] = {rule.__name__: rule for rule in (binary, blob, loop, log, truncated)}
