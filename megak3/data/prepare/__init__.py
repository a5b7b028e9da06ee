"""Documents to token files, in shards that any number of workers share. Start reading in `job.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from megak3.data.inputs import Input
from megak3.data.prepare.job import run_job
from megak3.data.prepare.parts import whole_files
from megak3.data.prepare.tokenise import encode_piece
from megak3.data.records import Reader
from megak3.data.tokenizer import Tokenizer
from megak3.errors import DataError

__all__ = ["Tally", "encode_piece", "prepare_corpus"]


@dataclass
class Tally:
    """How far the reading has come. Empty records are counted at the end."""

    bytes_read: int = 0
    empty: int = 0


def prepare_corpus(
    files: Sequence[Path],
    out: Path,
    *,
    reader: Reader,
    tokenizer: Tokenizer,
    valid_fraction: float = 0.0,
    workers: int = 1,
    on_progress: Callable[[Tally], None] = lambda tally: None,
) -> list[Path]:
    """Write `out`, and `out`.valid if asked, and return them. `reader.on_bad` hears of the first ten."""
    if not (parts := whole_files([Input(path) for path in files])):
        raise DataError("the input holds no text")
    size = sum(part.size for part in parts)

    def advance(step: str, done: int, count: int) -> None:
        if step == "Tokenising":
            on_progress(Tally(size * done // count))

    prefixes, summary, _ = run_job(
        parts,
        out,
        reader=reader,
        tokenizer=tokenizer,
        valid_fraction=valid_fraction,
        workers=workers,
        on_progress=advance,
    )
    if reader.on_bad:
        for message in summary.skipped:
            reader.on_bad(DataError(message))
    on_progress(Tally(size, summary.empty))
    return prefixes
