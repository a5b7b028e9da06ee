"""The numbers that a text states, however it spells them."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

Value = tuple[Decimal | str, bool]
"""An amount, or a string like 3.11.7, and whether it is a percentage."""


class Number(NamedTuple):
    text: str
    readings: frozenset[Value]
    """The 5 of "5 to 9 million" may be 5 or 5,000,000."""
    firm: bool
    """False where it may be a mere word, as in "no one". It then backs up a number, but needs no backing."""


def _counted(words: str, start: int, step: int = 1) -> dict[str, int]:
    return {word: start + step * place for place, word in enumerate(words.split())}


_ORDINALS = (
    _counted("first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth", 1)
    | _counted("thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth", 13)
    | _counted("thirtieth fortieth fiftieth sixtieth seventieth eightieth ninetieth", 30, 10)
)
_SMALL = _counted("zero one two three four five six seven eight nine ten eleven twelve thirteen", 0)
_SMALL |= _counted("fourteen fifteen sixteen seventeen eighteen nineteen", 14)
_TENS = _counted("twenty thirty forty fifty sixty seventy eighty ninety", 20, 10)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "bn": 10**9, "十": 10, "百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
_AFTER_MONEY = {"k": 10**3, "m": 10**6, "b": 10**9}
_HAN = _counted("零 一 二 三 四 五 六 七 八 九", 0) | {"〇": 0, "两": 2}
_VARIANTS = str.maketrans("萬億兩\u066a\u066b\u066c", "万亿两%.,")  # traditional Chinese, and Arabic signs
_WORDS = _SMALL | _TENS | _ORDINALS | _HAN
_HINTS = {
    "half|halves|halved": "1 2 0.5 50%",
    "quarters?": "1 4 0.25 25%",
    "once|single|an?": "1",
    "both|twice|double[ds]?|pair|couple|squared?": "2",
    "triple[ds]?|thrice|trio|cubed?": "3",
    "decade": "10",
    "century": "100",
}

_UNIT = "|".join(word for word, value in _WORDS.items() if word.isascii() and 0 < value < 10)
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})[ -](?:{_UNIT})|{'|'.join(_SMALL | _TENS | _ORDINALS)})s?\b"
_SCALE = r"(?:dozen|hundred|thousand|million|billion|trillion|bn)\b"
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)\]}%+\-–−/.])[-–−]|(?<=[\u4e00-\u9fff])[-−]|\b(?:minus|negative)\s|零下|负)?"
    r"(?P<money>[$€£¥])?(?P<share>百分之)?(?:"
    r"(?P<dotted>\d+(?:\.\d+){2,})"
    r"|(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)\]])\.\d+)(?:e(?P<power>[-+]?\d{1,3})\b)?"
    rf"(?P<scale>(?:[\s-]?{_SCALE}| ?[百千万亿](?![米克瓦分])){{1,3}}|(?(money)[kmb]\b|(?!)))?"
    rf"|\b(?P<words>(?:{_BELOW_100}|(?:half )?a(?= {_SCALE})|{_SCALE})"
    rf"(?:(?: and a half)?[\s-]{_SCALE}(?:(?<!dozen)(?: and)?[\s-]{_BELOW_100})?){{0,9}}(?: and a half)?)"
    r"|(?P<han>(?![万亿])(?:(?!千[米克瓦])[零〇一二两三四五六七八九十百千万亿]){1,40})"
    r")(?P<percent>\s?\\?%|[\s-]?per\s?cent\b)?",
    re.I,
)
_MEASURE = re.compile("[个個年月日天次名位人岁米元倍种项条座本家届度吨]|公[里斤]|小时|分钟|世纪")
_RANGE = re.compile(r"\s?(?:[-–—~至到]|to|and|or)\s?")
_OPERAND = re.compile(rf"(?:[\d)$]|\b[a-z]|\b{_BELOW_100}|plus or) $", re.I)
# List numbering, the steps of a note, and footnote marks.
_LABEL = re.compile(
    r"^[ \t>#*_-]*\(?\d{1,2}(?:[.)](?=[\s*])|、)"
    r"|\b(?:step|note|part|question) \d{1,2}(?=\**(?:[:.)]| [-–—] |$))"
    r"|(?<=[.,;:])\[\d{1,3}\]|(?<=[:;,] )(?:and )?\(\d\)|(?<=\d):00\b",
    re.I | re.M,
)


def plain(text: str) -> str:
    """One spelling for full-width digits, raised digits and the spaces or braces between thousands."""
    text = text.translate(_VARIANTS)
    text = re.sub(r"(?<=\d)(?:[\u00a0\u2009\u202f]|\{,\}|\\,)(?=\d{3}(?!\d))", ",", text)
    # An ordinary space may also part two numbers, as in "on May 5 300 men".
    text = re.sub(r"\b\d{1,3}(?:(?: \d{3}){2,}| 0\d\d)\b", lambda x: x[0].replace(" ", ","), text)
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
    return unicodedata.normalize("NFKC", text.replace("，", ", "))


def numbers(text: str) -> list[Number]:
    text = plain(text)
    labels = {place for label in _LABEL.finditer(text) for place in range(*label.span())}
    matches, found = list(_NUMBER.finditer(text)), []
    for before, match, after in zip([None, *matches], matches, [*matches[1:], None], strict=False):
        readings = set(_readings(match))
        if after and _RANGE.fullmatch(text, match.end(), after.start()):
            scale = 1 if match["scale"] else _amount(f"1 {after['scale'] or ''}")
            amounts = [amount for amount, _ in readings if isinstance(amount, Decimal)]
            readings |= {(amount * scale, bool(after["percent"] or match["percent"])) for amount in amounts}
        if before and re.fullmatch(r"\d{4}[-–/]\d\d", years := text[before.start() : match.end()]):
            readings.add((Decimal(years[:2] + years[-2:]), False))
        firm = match.start() not in labels and _is_firm(match)
        found.append(Number(match[0].strip(), frozenset(readings), firm))
    for word in re.findall(r"\b(?:hundred|thousand|[mb]illion|trillion)s\b", text.lower()):
        found.append(Number(word, frozenset({(word, False)}), True))
    for pattern, values in _HINTS.items():
        if hint := re.search(rf"\b(?:{pattern})\b", text, re.I):
            hinted = frozenset((Decimal(x.rstrip("%")), "%" in x) for x in values.split())
            found.append(Number(hint[0], hinted, False))
    return found


def unbacked(stated: list[Number], others: list[Number]) -> list[str]:
    known = {reading for number in others for reading in number.readings}
    return list(dict.fromkeys(x.text for x in stated if x.firm and not x.readings & known))


def _readings(match: re.Match[str]) -> Iterator[Value]:
    percent = bool(match["percent"] or match["share"])
    if match["dotted"]:
        yield match["dotted"], percent
        return
    if match["han"] and len(match["han"]) > 1 and set(match["han"]) <= set(_HAN):  # a year, digit by digit
        amount = Decimal("".join(str(_HAN[x]) for x in match["han"]))
    elif match["digits"]:
        amount = _amount(f"1 {match['scale'] or ''}")
        digits = Decimal(f"{match['digits'].replace(',', '')}e{match['power'] or 0}")
        amount = digits if amount == 1 else digits * amount  # a product is rounded to 28 digits
    else:
        amount = _amount(match["words"] or match["han"])
    if match["sign"]:
        yield amount.copy_negate(), percent
    # "x minus 5" is "x - 5", whose 5 has no sign.
    operand = _OPERAND.search(match.string, max(0, match.start() - 20), match.start())
    if not match["sign"] or (operand and match["sign"].lower().startswith("minus")):
        yield amount, percent


def _amount(words: str) -> Decimal:
    parts: list[Decimal] = []  # 2,300,005 is [2000000, 300000, 5]
    for word in re.findall(r"[a-z]+|\w", words.lower().replace("and a half", "half")):
        if scale := (_SCALES | _AFTER_MONEY).get(word):
            smaller = [x for x in parts if x < scale]
            parts = [*(x for x in parts if x >= scale), sum(smaller, Decimal(not smaller)) * scale]
        elif word not in ("a", "and"):
            parts.append(Decimal((_WORDS | {"1": 1}).get(word, _WORDS.get(word[:-1], 0.5))))
    return sum(parts, Decimal())


def _is_firm(match: re.Match[str]) -> bool:
    if match["percent"] or match["share"]:
        return True
    if match["han"]:
        return match["han"] not in ("一", "两") and bool(_MEASURE.match(match.string, match.end()))
    words = (match["words"] or "").lower()
    return words.removesuffix("s") not in ("one", "first", "second", "zero")
