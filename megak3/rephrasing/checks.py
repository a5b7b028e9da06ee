"""Whether a reply is a rewriting of its source, with the same facts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from megak3.rephrasing import formulas, names, numbers
from megak3.rephrasing.chunks import LITERAL

Check = Literal["numbers", "names", "formulas", "content", "copy", "length"]
"""Those that a user may turn off."""

_SHORTEST, _LONGEST, _SLACK = 0.5, 2.5, 200  # times the source's characters, and characters on top
_COPIED = 0.6  # of either text's runs of five words
_KEPT, _KEPT_OF_SENTENCE = 0.4, 0.15  # of the source's longer words
_OWN = 0.33  # of the reply's longer words
_TOPIC = 8  # longer words, below which a share of them says nothing
_FEWEST_WORDS = 5

_HAN = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_HAN}]|[^\W{_HAN}]+")
_TEXT = r"(?:text|passage|version|paragraph|document|article|excerpt|rewrite|rewriting|notes?)"
# Each counts only if the source does not have it too.
_SIGNS = {
    "garbled": r"[\x00-\x08\x0e-\x1f\ud800-\udfff\ufffd]|<\|\w+\|>|</?think>",
    "refusal": r"\A.{0,80}\bI(?: a|['’])m (?:sorry|unable|not able)|\bas an AI\b|\A.{0,20}(?:抱歉|我无法)"
    r"|\A.{0,80}\bI (?:can['’]?t|cannot|won['’]t|will not) (?:help|assist|re|comply|do|provide|fulfil)",
    "preamble": r"\A\W*(?:sure|certainly|of course|absolutely|好的|当然)[,!.，！]"
    rf"|\A\W*(?:okay, )?(?:here(?: is| are|['’]s)|below is)\b[^.\n]{{0,80}}(?:\b{_TEXT}\b|:\s*\n)|\A\W*以下是"
    rf"|\b(?:re(?:written|phrased|vised)|paraphrased|original|source) {_TEXT}\b"
    r"|\blet me know if\b|\bI hope (?:this|that) helps|\bI(?: have|['’]ve) (?:re(?:writ|phras)|kept)|改写后",
    "leaked prompt": r"</?(?:before|text|original|re(?:writ|phras|vis)\w+)>|\bthe text:"
    r"|\b(?:rewrite|rephrase) (?:the|this) text|\b(?:my|your) (?:own words|rewrit(?:e|ing))",
}


class Rejection(NamedTuple):
    reason: str
    detail: str = ""


def has_prose(text: str) -> bool:
    """Whether there is anything to rewrite."""
    return sum(word.isalpha() for word in _words(text)) >= _FEWEST_WORDS


def check(
    source: str, reply: str, *, context: str = "", instruction: str = "", skip: tuple[Check, ...] = ()
) -> Rejection | None:
    """The first fault of `reply`, if any.

    `context` is the accepted rewriting of what came before, whose facts the reply may mention again.
    `instruction` is what the model was told, which the reply may not repeat.
    """
    source, reply, context = (unicodedata.normalize("NFC", x) for x in (source, reply, context))
    if fault := next(_faults_of_form(source, reply, context, instruction, skip), None):
        return fault
    for kind, dropped, invented in _differences(source, reply, context):
        if f"{kind}s" not in skip and (dropped or invented):
            lost, new = (", ".join(x[:80] for x in found[:5]) for found in (dropped, invented))
            if lost and new:
                return Rejection(f"altered {kind}", f"lost {lost}; gained {new}")
            return Rejection(f"{'dropped' if lost else 'invented'} {kind}", lost or new)
    return None if "content" in skip else next(_faults_of_content(source, reply, context), None)


def _differences(source: str, reply: str, context: str) -> Iterator[tuple[str, list[str], list[str]]]:
    had, has = numbers.numbers(source), numbers.numbers(reply)
    known = had + numbers.numbers(context)
    # A stray "a" or "both" may stand for a number, but excuses no exchange of 1 for 2.
    lost, gained = (numbers.unbacked(x, [n for n in y if n.firm]) for x, y in ((had, has), (has, known)))
    if lost and gained:
        yield "number", lost, gained
    yield "number", numbers.unbacked(had, has), numbers.unbacked(has, known)
    yield "formula", formulas.unbacked(source, reply), formulas.unbacked(reply, f"{context}\n\n{source}")
    old, new = names.names(source), names.names(reply)
    yield "name", names.unbacked(old, new), names.unbacked(new, old, names.names(context))
    yield "name", *names.exchanged(old, new)


def _faults_of_form(
    source: str, reply: str, context: str, instruction: str, skip: tuple[Check, ...]
) -> Iterator[Rejection]:
    for reason, pattern in _SIGNS.items():
        for sign in re.finditer(pattern, reply, re.I):
            if sign[0].lower() not in source.lower() and not re.match(pattern, source, re.I):
                yield Rejection(reason, sign[0])
    old, new = _words(source), _words(reply)
    old_runs, new_runs = _runs(old, 8), _runs(new, 8)
    if leaked := [run for run in _runs(_words(instruction), 8) if run in new_runs and run not in old_runs]:
        yield Rejection("leaked prompt", " ".join(leaked[0]))
    for run, count in new_runs.most_common(1):
        if count > 2 + max(old_runs.values(), default=0):
            yield Rejection("repetition", f"{count} times: {' '.join(run)}")
    earlier = _runs(_words(context), 8).keys() - old_runs.keys()
    if len(earlier & new_runs.keys()) > max(10, min(len(earlier), len(new_runs)) / 2):
        yield Rejection("repetition", "of the text before it")
    sizes = f"{len(reply):,} characters for {len(source):,}"
    if not reply or ("length" not in skip and len(reply) < _SHORTEST * len(" ".join(source.split()))):
        yield Rejection("too short", sizes)
    if "length" not in skip and len(reply) > _LONGEST * len(source) + _SLACK:
        yield Rejection("too long", sizes)
    old_short, new_short = set(_runs(old, 5)), set(_runs(new, 5))
    share = max(_share(old_short, new_short), _share(new_short, old_short))
    if "copy" not in skip and share >= _COPIED:
        yield Rejection("copy", f"{share:.0%} of the runs of five words are the same")


def _faults_of_content(source: str, reply: str, context: str) -> Iterator[Rejection]:
    """Shared words are weak evidence, so these find only a reply that has strayed far."""
    old, new = _topic(source), _topic(reply)
    if len(old) >= _TOPIC and (share := _share(old, new)) < _KEPT:
        yield Rejection("dropped content", f"only {share:.0%} of the source's words are left")
    for sentence in re.split(r"(?<=[.!?])\s|[。！？]|\n\n", LITERAL.sub(" ", source)):
        if len(topic := _topic(sentence)) >= _TOPIC and _share(topic, new) < _KEPT_OF_SENTENCE:
            yield Rejection("dropped content", sentence[:200])
    # Explaining a formula takes words that its source never had.
    share = _share(new, old | _topic(context))
    if len(old) >= _TOPIC and share < _OWN and not (LITERAL.search(source) or "=" in source):
        yield Rejection("invented content", f"only {share:.0%} of its words are the source's")


def _words(text: str) -> list[str]:
    """Those of the prose. A Chinese character counts as one."""
    return _WORD.findall(LITERAL.sub(" ", text).lower())


def _runs(words: list[str], length: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(length)), strict=False))


def _topic(text: str) -> set[str]:
    """The longer words, without their endings."""
    return {x[:5] for x in _words(text) if x not in names.COMMON and (len(x) > 3 or not x.isascii())}


def _share(whole: set, other: set) -> float:
    return len(whole & other) / max(1, len(whole))
