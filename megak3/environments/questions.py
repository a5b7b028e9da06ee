"""Questions with one right answer, from a file."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megak3.data.conversation import decoded, shown
from megak3.environments.files import records
from megak3.errors import DataError
from megak3.posttrain import Prompt


def question_prompts(path: str | Path, efforts: Iterable[str | None] = (None,)) -> list[Prompt]:
    """Each line's `question` at each effort, with its `answer` as text, and any `budget` and `domain`."""
    prompts, efforts = list[Prompt](), list(efforts)
    for place, record in records(Path(path), ("question", "answer", "budget", "domain")):
        try:
            question, answer = _text(record, "question"), _text(record, "answer").strip()
            domain = "" if record.get("domain") in (None, "") else _text(record, "domain").strip()
            budget = _budget(record.get("budget"))
            if prompts and (budget is None) != (prompts[0].budget is None):
                raise DataError("`budget` must be on all lines or on none, and the first line differs")
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        prompts += [
            Prompt([{"role": "user", "content": question}], answer, domain, x, budget) for x in efforts
        ]
    if not prompts:
        raise DataError(f"{path} has no question; write one on each line")
    return prompts


def _text(record: dict[str, Any], key: str) -> str:
    if key not in record:
        raise DataError(f"it needs its `{key}`; it has {list(record)[:12]}")
    value = record[key]
    # A table turns 391 into 391.0, which no reply would match.
    if isinstance(value, float) and value.is_integer():
        raise DataError(f'`{key}` is {value}; write it as the text that is meant, "{value:.0f}" or "{value}"')
    if isinstance(value, float) and ("e" in str(value) or math.isinf(value)):  # 0.00001 would become 1e-05
        raise DataError(f"`{key}` reads as {value}; write it in quotes, as the text that is meant")
    if type(value) not in (str, int, float) or value != value or not str(value).strip():
        raise DataError(f"`{key}` must be a text or a number, not {shown(value)}")
    return str(value)


def _budget(value: Any) -> int | None:
    if value in (None, ""):
        return None
    if isinstance(value, str) and re.fullmatch(r"\d+\.000", value.strip()):  # in much of Europe, thousands
        raise DataError(f"`budget` is {shown(value)}; write it with no point")
    if type(number := decoded(value)) not in (int, float) or number < 1 or number % 1:
        raise DataError(f"`budget` must be a whole number of tokens, not {shown(value)}")
    return int(number)
