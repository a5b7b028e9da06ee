"""The formulas and code blocks of one text that another lacks."""

import re
from textwrap import dedent

from megak3.rephrasing.chunks import CODE, MATH
from megak3.rephrasing.numbers import plain

_TERM = r"[(|]{0,4}-?(?:\d+(?:[.,]\d+)*[A-Za-z]{0,2}|[A-Za-zα-ω]{1,2})(?:\(\w\))?(?![A-Za-z\d])[)|]*"
_BARE = re.compile(rf"(?<![\w\\]){_TERM}(?: ?(?:[<>!]=|[-+−*×·/÷^=<>≤≥≠]) ?{_TERM}|(?<=\))(?=\(){_TERM})+")
_RELATION = re.compile("[=<>≤≥≠]")
_OPERATOR = re.compile(r"[-+*/^=<>≤≥≠]|\\(?:frac|sqrt|sum|prod|int|lim|in|subset)")
_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in {
        r"\\(?:begin|end)\{[a-z*]+\}|\\(?:label|tag)\{[^}]*\}|\\(?:left|right|q?quad|displaystyle)\b": "",
        r"\\[dt]frac": r"\\frac",
        r"\\leq?\b|<=": "≤",
        r"\\geq?\b|>=": "≥",
        r"\\neq?\b|!=": "≠",
        r"\\(?:cdot|times)(?![a-z])|[×·]": "*",
        r"[−–]": "-",
        r"\\div(?![a-z])|÷": "/",
        r"(?<=\d),(?=\d{3})|\\[,;! ()\[\]\\]|[\s$&]": "",
        r"\{(\w)\}": r"\1",
    }.items()
]


def unbacked(text: str, other: str) -> list[str]:
    """Spaces, delimiters and LaTeX's synonyms do not count. Any rearrangement does."""
    blocks = {_code(block) for block in CODE.finditer(other)}
    missing = [block[2].strip() for block in CODE.finditer(text) if _code(block) not in blocks]
    text, other = plain(CODE.sub("", text)), _normal(plain(other))
    marked = [x[0] for x in MATH.finditer(text) if _OPERATOR.search(_normal(x[0]).lstrip("-"))]
    bare = [x for x in _BARE.findall(MATH.sub(";", text)) if _RELATION.search(x)]
    return missing + [x for x in marked + bare if _normal(x).strip(".,;()") not in other]


def _code(block: re.Match[str]) -> tuple[str, ...]:
    return tuple(line.rstrip() for line in dedent(block[2]).splitlines() if line.strip())


def _normal(text: str) -> str:
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    return text
