"""The formulas and code blocks of one text that another lacks."""

import re
from textwrap import dedent

from megak3.rephrasing.chunks import CODE, MATH
from megak3.rephrasing.numbers import plain

_TERM = (
    r"[(|]{0,4}-?(?:\d+(?:[.,]\d+)*[A-Za-z]{0,2}|[A-Za-zα-ω]{1,2}|[a-z]{3,4}(?=\(\w\)))"
    r"(?:\(\w\))?(?![A-Za-z\d])[)|]*"
)
_BARE = re.compile(rf"(?<![\w\\]){_TERM}(?: ?(?:[<>!]=|[-+−*×·/÷^=<>≤≥≠]) ?{_TERM}|(?<=\))(?=\(){_TERM})+")
_RELATION = re.compile("[=<>≤≥≠]")
_LONE = re.compile(r"-?(?:\w|\\[A-Za-z]+|(?:\\?[\d.,%])*)")  # a symbol or a number is no formula
_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in {
        r"\\(?:begin|end)\{[a-z*]+\}|\\(?:label|tag)\{[^}]*\}|\\(?:left|right|q?quad|displaystyle)\b": " ",
        r"\\[dt]frac": r"\\frac",
        r"\\leq?\b|<=": "≤",
        r"\\geq?\b|>=": "≥",
        r"\\neq?\b|!=": "≠",
        r"\\(?:cdot|times)(?![a-z])|[×·]": "*",
        r"[−–]": "-",
        r"\\div(?![a-z])|÷": "/",
        r"(?<=\d),(?=\d{3})": "",
        r"(?:\\[,;! ()\[\]\\]|[\s$&])+": " ",
        r"\{ ?(\w) ?\}": r" \1 ",
    }.items()
]


def unbacked(text: str, other: str) -> list[str]:
    """Spaces, delimiters and LaTeX's synonyms do not count. Any rearrangement does."""
    blocks = {_code(block) for block in CODE.finditer(other)}
    missing = [block[2].strip() for block in CODE.finditer(text) if _code(block) not in blocks]
    text, other = plain(CODE.sub("", text)), _normal(plain(other))
    marked = [x[0] for x in MATH.finditer(text) if not _LONE.fullmatch(_normal(x[0]).strip())]
    bare = [x for x in _BARE.findall(MATH.sub(";", text)) if _RELATION.search(x)]
    return missing + [x for x in marked + bare if not _occurs(x, other)]


def _occurs(formula: str, text: str) -> bool:
    """It may be part of a longer one, but an equation splits no term: 3x = 6 does not back up x = 6."""
    formula = _normal(formula).replace(" ", "").strip(".,;()")
    before, after = (x.isalnum() and bool(_RELATION.search(formula)) for x in (formula[:1], formula[-1:]))
    pattern = " *".join(map(re.escape, formula))
    return bool(re.search(r"(?<![A-Za-z\d])" * before + pattern + r"(?![A-Za-z\d]|\.\d)" * after, text))


def _code(block: re.Match[str]) -> tuple[str, ...]:
    return tuple(line.rstrip() for line in dedent(block[2]).splitlines() if line.strip())


def _normal(text: str) -> str:
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    return text
