"""The names that a text holds, told by their capitals."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import combinations, zip_longest
from typing import NamedTuple

from megak3.rephrasing.chunks import ABBREVIATIONS, FULL_STOP, LITERAL

# Often capitalised, and no names.
COMMON = frozenset(
    """a about above according across after again against all along also although among an and another answer
    any are around as at back be because been before behind being below between both but by can consider
    could despite did do does during each either even every example few finally first for from further
    furthermore given had has have he hence her here him his how however i idea if imagine in indeed inside
    instead into is it its just key last later let like look many me meanwhile more moreover most much must
    my near neither nevertheless next no nor not note nothing now of often oh ok okay on once one only or
    other our out over overall per perhaps picture question rather recall remember second see several she
    should since sir so some soon step still such suppose take than that the their them then there therefore
    these they think this those though through throughout thus to today together too toward under unless
    unlike until up upon was we well were what when where whereas whether which while who whose why will with
    within without would yes yesterday yet you your two three four five six seven eight nine ten""".split()  # noqa: SIM905
) | {word.lower() for word in ABBREVIATIONS}

_WORD = re.compile(r"《[^》\n]{1,40}》|[^\W\d_\u2e80-\ud7ff]+")  # Chinese has no capitals, but marks titles
_OPENING = re.compile(rf"{FULL_STOP}|[!?:\n。“‘|•—]|(?<!\S)[\"']|\s[-–]\s|\d[.)]")
_HEADING = re.compile(r"^[ \t]*#+ .*|^[ \t>*\d.-]*\*\*[^*\n]+(?::\*\*|\*\*:|\*\*[ \t]*$)", re.M)
_INFLECTED = re.compile("(?:[^siu]s|ly|ing|ed|ion)$")
_ENDINGS = {"s": [""], "n": [""], "an": ["", "o"], "ian": ["", "a", "y", "ium"], "i": [""], "ese": ["", "a"]}


class Names(NamedTuple):
    firm: list[str]
    words: set[str]
    """All of the text's, in the forms that may back up a name."""
    openers: dict[str, str]
    """Words that open a sentence and might be names, each with the word after it."""
    initials: set[tuple[str, str]]
    """The words of long names, each with what that name may be shortened to."""


def names(text: str) -> Names:
    text = re.sub(r"\b(?:[A-Z]\.){2,}", lambda found: found[0].replace(".", ""), text)
    text = "".join(x for x in unicodedata.normalize("NFKD", text) if not unicodedata.combining(x))
    found = Names([], {form for word in _WORD.findall(text) for form in _forms(word)}, {}, set())
    for run in re.findall(r"[A-Z][a-z]+(?: (?:of |and |for |the )*[A-Z][a-z]+)+", text):
        words = [word for word in run.split() if word.lower() not in COMMON]
        for start, stop in combinations(range(min(len(words), 8) + 1), 2):
            short = "".join(word[0] for word in words[start:stop])
            found.initials.update((word, short) for word in words[start:stop])
    text = _HEADING.sub("", LITERAL.sub(" x ", text))  # a heading may have a capital on every word
    matches, end = list(_WORD.finditer(text)), 0
    for match, after in zip_longest(matches, matches[1:]):
        word, opens, end = match[0], not end or _OPENING.search(text, end, match.start() + 1), match.end()
        if len(word) < 2 or word.islower() or (word.istitle() and word.lower() in COMMON):
            continue
        if word[0] == "《" or word[1:] != word[1:].lower() or (word[0].isupper() and not opens):
            found.firm.append(word)
        elif word[0].isupper() and after and not _INFLECTED.search(word):
            found.openers[word] = after[0]
    return found


def unbacked(stated: Names, *others: Names) -> list[str]:
    def backed(word: str, other: Names) -> bool:
        return (
            not other.words.isdisjoint(_forms(word))
            or any(word == short for _, short in other.initials)
            or any(word == part and short in other.firm for part, short in stated.initials)
        )

    return [x for x in dict.fromkeys(stated.firm) if not any(backed(x, other) for other in others)]


def exchanged(source: Names, reply: Names) -> tuple[list[str], list[str]]:
    """A capital proves nothing at a sentence's start, unless "Curie found" has become "Bohr found"."""
    lost = {after: word for word, after in source.openers.items() if reply.words.isdisjoint(_forms(word))}
    new = {after: word for word, after in reply.openers.items() if source.words.isdisjoint(_forms(word))}
    return [lost[after] for after in lost if after in new], [new[after] for after in lost if after in new]


def _forms(word: str) -> Iterator[str]:
    """So that Europe backs up Europeans, though Austria does not back up Australia."""
    yield (word := word.casefold())
    for ending, stems in _ENDINGS.items():
        for form in (word, word.removesuffix("s")):
            if form.endswith(ending) and len(form) - len(ending) > 3:
                yield from (form.removesuffix(ending) + stem for stem in stems)
