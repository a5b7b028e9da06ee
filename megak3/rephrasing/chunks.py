"""Finds a text's formulas and code, and cuts the text into chunks around them."""

import re
from bisect import bisect_right
from collections.abc import Iterator

CODE = re.compile(r"^[ \t]*(```+|~~~+)[^`\n]*\n(.*?)^[ \t]*\1", re.M | re.S)
MATH = re.compile(
    r"\$\$(?:(?!\n\n)[^$]){1,4000}\$\$|\\\[.{1,4000}?\\\]|\\\(.{1,1000}?\\\)"
    r"|\\begin\{(?P<name>(?:equation|align|gather|multline|eqnarray)\*?)\}.{1,20000}?\\end\{(?P=name)\}"
    # The dollars of "$5 or $10" enclose no formula.
    r"|(?<![\\$])\$(?:(?=\S)[^$\n]{1,400}(?<![\s\\])| (?=[^$\n]{0,400}[=\\^])[^$\n]{1,400} )\$(?!\d)",
    re.S,
)
LITERAL = re.compile(f"{CODE.pattern}|{MATH.pattern}", re.M | re.S)
ABBREVIATIONS = "Mr Mrs Ms Dr Prof St Mt Gen Lt Sen Rev Fig Eq No vs cf al".split()  # noqa: SIM905
FULL_STOP = r"(?<!\b[^\W\d_])" + "".join(rf"(?<!\b{word})" for word in ABBREVIATIONS) + r"\."

# From the best place for a cut to the worst.
_ENDS = [
    re.compile(pattern)
    for pattern in (
        r"\n[ \t\r]*\n",
        rf"(?:{FULL_STOP}|[!?])[\"'”’)]*\s+(?![a-z])|[。！？।؟][”’」』）]*",
        r"\n",
        r"[,;:]\s|[，；：、]",
        r"\s",
        r"(?<![\d.,])(?=\D)|(?<=[^\d.,])",
    )
]


def split(text: str, size: int) -> list[str]:
    """Chunks that add up to `text`. A formula or code block is never cut, and a long one stands alone.

    Any other chunk has at most `size` characters, or 1.5 times that to keep a formula or code whole.
    """
    chunks, start = list[str](), 0
    for block in LITERAL.finditer(text):
        if len(block[0]) > size // 2:
            chunks += [*_cut(text[start : block.start()], size), block[0]]
            start = block.end()
    return [*chunks, *_cut(text[start:], size)]


def _cut(text: str, size: int) -> Iterator[str]:
    edges = [edge for block in LITERAL.finditer(text) for edge in (block.start() + 1, block.end())]
    start = 0
    while len(text) - start > size:
        low, high = start + size // 3, min(start + size, len(text) - size // 3)  # no scrap is left over
        places = (
            found.end()
            for pattern in _ENDS
            for found in reversed(list(pattern.finditer(text, low, high + 1)))
            if found.end() <= high and bisect_right(edges, found.end()) % 2 == 0
        )
        if not (end := next(places, 0)):
            end = edges[inside] if (inside := bisect_right(edges, high)) % 2 else high
        yield text[start:end]
        start = end
    if start < len(text):
        yield text[start:]
