"""Quality rules, in sets by the kind of text."""

import re
from collections.abc import Sequence
from functools import cache, partial

from datatrove.data import Document
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.filters.base_filter import BaseFilter

from megak3.curation.settings import RuleSet
from megak3.curation.structure import STRUCTURE, Rule
from megak3.curation.words import SpacedWords, Text
from megak3.errors import ConfigError

# UTF-8 that was read as Latin-1 or Windows-1252. Other forms must come in a row, since sound text has "ß«".
_LATER_BYTE = f"[\x80-\xbf{bytes(range(0x80, 0xA0)).decode('cp1252', 'ignore')}]"
_MISREAD = f"(?:[Â-ß]{_LATER_BYTE}|[à-ï]{_LATER_BYTE}{{2}})"
_MOJIBAKE = re.compile(f"[ÂÃÐÑ][\x80-\xbf]|â€|[ä-é][\x80-\xbf]{{2}}|{_MISREAD}(?={_MISREAD})")
_GENERATED = re.compile(r"(?i)auto-?generated|automatically generated|generated\b.*\bdo not edit")


def symbols(text: Text) -> str | None:
    """Tables and formulas are full of symbols, so the bar is low, and a ruler counts as one."""
    start = text.raw[:5000]
    if sum(map(str.isalnum, start)) > 0.1 * len(start):
        return None
    marks = re.sub(r"(\W)\1+", r"\1", "".join(text.raw.split()))
    share = sum(map(str.isalnum, marks)) / len(marks)
    return f"{share:.0%} of it is letters or digits" if share < 0.1 else None


def mojibake(text: Text) -> str | None:
    count = 0 if text.raw.isascii() else len(_MOJIBAKE.findall(text.raw))
    return f"{count:,} characters were decoded wrongly" if count >= max(5, 0.02 * len(text.raw)) else None


def repetition(text: Text) -> str | None:
    share = len(text.shingles) / max(1, len(text.grams))
    if len(text.grams) >= 100 and share < 0.1 and text.letter_share > 0.7:
        return f"{share:.0%} of its five-word runs are distinct"
    return None


def long_lines(text: Text) -> str | None:
    mean = sum(map(len, text.lines)) / len(text.lines)
    return f"its mean line has {mean:,.0f} characters" if mean > 100 and len(text.raw) > 1000 else None


def generated(text: Text) -> str | None:
    found = _GENERATED.search("\n".join(line[:300] for line in text.lines[:5]))
    return f"its head says {found[0]!r}" if found else None


@cache
def _web_filters(unspaced: bool) -> dict[str, BaseFilter]:
    """Without the English stop words and the cap on length. A Chinese character is less than a word."""
    words = SpacedWords()
    repeats = {"top_n_grams": (), "dup_n_grams": ((10, 0.15), (20, 0.1))} if unspaced else {}
    return {
        "gopher-repetition": GopherRepetitionFilter(language=words, **repeats),
        "gopher-quality": GopherQualityFilter(
            max_doc_words=None,
            min_stop_words=None,
            min_avg_word_length=None if unspaced else 3,
            language=words,
        ),
        "fineweb": FineWebQualityFilter(short_line_length=10 if unspaced else 30, language=words),
    }


def _web(name: str, text: Text) -> str | None:
    verdict = _web_filters(text.unspaced_share > 0.02)[name].filter(
        Document(text.raw.replace("\r\n", "\n"), "")
    )
    return verdict[1] if isinstance(verdict, tuple) else None


_GENERAL: dict[str, Rule] = {"symbols": symbols, "mojibake": mojibake, "repetition": repetition}
_QUALITY: dict[str, dict[str, Rule]] = {
    "general": _GENERAL,
    "code": _GENERAL | {"long-lines": long_lines, "generated": generated},
    "web": _GENERAL | {x: partial(_web, x) for x in ("gopher-repetition", "gopher-quality", "fineweb")},
}


def chosen_rules(name: RuleSet, skipped: Sequence[str]) -> list[tuple[str, str, Rule]]:
    """Each with its step and its name, in the order in which they are tried."""
    steps = {} if name == "none" else {"structure": STRUCTURE, "quality": _QUALITY[name]}
    names = [rule for rules in steps.values() for rule in rules]
    if unknown := [rule for rule in skipped if rule not in names]:
        raise ConfigError(f"--skip-rules {unknown[0]} is not in --rules {name}, which has {names}")
    return [(step, x, rule) for step, rules in steps.items() for x, rule in rules.items() if x not in skipped]
