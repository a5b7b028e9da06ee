"""Users' text for a person to read: in reports, and as the records that `prepare --show` prints."""

import re
from collections.abc import Sequence
from itertools import groupby

from megak3.data.chat import Encoded
from megak3.data.tokenizer import Tokenizer

_PLACEHOLDERS = re.compile(r"(<\|media_pad\|>){2,}")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f⟦⟧]")  # a terminal would act on them, or they are ours


def printable(text: str, keep: str = "") -> str:
    """A document, or a file's name, cannot then drive a terminal or forge a line."""
    return "".join(x if x.isprintable() or x in keep else ascii(x)[1:-1] for x in text)


def preview(number: int, sequences: Sequence[Encoded], tokenizer: Tokenizer) -> str:
    """A heading and the text of each sequence, with ⟦ and ⟧ around the tokens that a mask selects."""
    lines = []
    for side, (ids, trained, _) in zip([", chosen", ", rejected"], sequences, strict=False):
        learned = f"{sum(trained):,} ⟦trained⟧" if any(trained) else "all trained"
        lines.append(f"--- record {number}{side * (len(sequences) > 1)}: {len(ids):,} tokens, {learned}")
        text, done, count = "", 0, 0
        for marked, run in groupby(trained):
            count += len(list(run))
            piece = tokenizer.decode(ids[:count])[done:]  # a token's text can depend on those before it
            done += len(piece)
            piece = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], piece)
            text += f"⟦{piece}⟧" if marked else piece
        lines.append(_PLACEHOLDERS.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text))
    return "\n".join(lines)
