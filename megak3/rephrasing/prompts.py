"""What the model is asked."""

import json
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from megak3.data.records import read_objects
from megak3.errors import DataError

Kind = Literal["knowledge", "math"]

STYLES: dict[Kind, dict[str, str]] = {
    "knowledge": {
        "encyclopedia": "Rewrite the text as a neutral, exact encyclopedia entry.",
        "textbook": "Rewrite the text as a textbook passage that brings in each idea before it is used.",
        "plain": "Rewrite the text in plain words and short sentences.",
        "news": "Rewrite the text as a news report, with the most important fact first.",
        "lecture": "Rewrite the text as a lecture, spoken to a class.",
        "questions": "Rewrite the text as a series of questions, each followed by its full answer.",
    },
    "math": {
        "learning-note": "Rewrite the text as a learning note: what is to be found, the idea, and each step.",
        "worked-note": "Rewrite the text as a learning note that goes step by step and says why each holds.",
        "review-note": "Rewrite the text as a learning note that gives the result, then how it is reached.",
    },
}
VIEWPOINTS: dict[Kind, dict[str, str]] = {
    "knowledge": {
        "teacher": "Write as a teacher would for newcomers.",
        "expert": "Write as an expert would for colleagues.",
        "historian": "Write as a historian would, who cares how one thing led to another.",
        "reader": "Write as a curious reader would, who tells a friend about it.",
    },
    "math": {
        "student": "Write as a student would, who has just understood it.",
        "tutor": "Write as a tutor would, who guides a beginner.",
        "mathematician": "Write as a mathematician would, who cares why it is true.",
    },
}
RULES = (
    "Use your own words, in the same language as the text. Keep every fact, name and number, and add none. "
    "Copy formulas and code exactly. Reply with the new text alone."
)
GO_ON = "Your rewriting of the part before the text ends as follows. Go on from it, and do not repeat it."
VERIFY = (
    "<original>\n{source}\n</original>\n\n<rewriting>\n{reply}\n</rewriting>\n\n"
    "Does the rewriting state the same facts as the original, with none added, left out, negated or given "
    "to another person or thing? Answer YES or NO, and after NO name the difference."
)


def read_styles(path: Path) -> dict[str, str]:
    styles: dict[str, str] = {}
    for place, record in read_objects(path):
        name, prompt = record.get("name"), record.get("prompt")
        if set(record) != {"name", "prompt"} or not all(isinstance(x, str) and x for x in (name, prompt)):
            raise DataError(f'{place}: write a style as {{"name": "letter", "prompt": "Rewrite it as..."}}')
        if name in styles:
            raise DataError(f"{place}: the name {json.dumps(name)} is taken; give each style its own")
        styles[record["name"]] = record["prompt"]
    if not styles:
        raise DataError(f"{path} holds no style; write one on each line, or leave out --styles")
    return styles


def choose(
    styles: Mapping[str, str], viewpoints: Mapping[str, str], seed: str, version: int
) -> tuple[str, str | None]:
    """A document's versions use every style before one comes again, and every pair likewise."""
    generator = random.Random(seed)
    style_order = sorted(styles, key=lambda _: generator.random())  # unlike `shuffle`, stable across Pythons
    view_order = sorted(viewpoints, key=lambda _: generator.random())
    turn, place = divmod(version, len(styles))
    return style_order[place], view_order[(turn + place) % len(view_order)] if view_order else None


def request(instruction: str, chunk: str, context: str) -> str:
    before = f"{GO_ON}\n<before>\n{context}\n</before>\n\n" if context else ""
    return f"{instruction} {RULES}\n\n{before}The text:\n\n{chunk}"  # small models would copy tags
