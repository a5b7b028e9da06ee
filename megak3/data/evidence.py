"""Knows the corpora of `megak3 synthesize`, whose documents end in questions about their own text."""

import re
from collections.abc import Iterable
from pathlib import Path
from stat import S_ISREG
from typing import Any

from megak3.data.agreement import warn
from megak3.data.corpus import Corpus
from megak3.data.files import DataFile, status
from megak3.data.packed_rows import PackedRows

EVIDENCE = ".evidence.jsonl"
_TAIL = 1 << 24  # bytes, which hold the last line


def is_synthetic(corpus: Corpus) -> bool:
    """Its evidence must end where it does: `prepare` may have replaced the corpus since."""
    if not (found := status(path := Path(f"{corpus.prefix}{EVIDENCE}"))) or not S_ISREG(found.st_mode):
        return False
    file = DataFile(path)
    line = file[max(0, len(file) - _TAIL) : len(file)].rstrip().rpartition(b"\n")[2]
    last = re.search(rb'"start": (\d+), "tokens": (\d+)', line)
    return last is not None and int(last[1]) + int(last[2]) == len(corpus)


def warn_of_parted_questions(sources: Iterable[Any], remedy: str) -> None:
    """Rows of a corpus with a mask cut nothing, and have their own warning for what they leave out."""
    cut = {x.corpus.prefix: x.corpus for x in sources if not isinstance(x, PackedRows) or x.facts.too_long}
    if parted := [prefix for prefix, x in cut.items() if not x.is_chat and is_synthetic(x)]:
        warn(
            f"rows cut the synthetic documents of {', '.join(parted)}, which parts questions from their "
            f"evidence; {remedy} of at least the --length that `synthesize` was given"
        )
