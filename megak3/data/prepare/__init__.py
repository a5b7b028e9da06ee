"""Documents to token files, in shards that any number of workers share. Start reading in `job.py`."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from megak3.data.formats import Damaged
from megak3.data.inputs import Input
from megak3.data.prepare.job import run_job
from megak3.data.prepare.parts import Part, whole_files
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
    """Write `out`, and `out`.valid if asked, and return them. After an error, earlier files are as they were.

    `reader.on_bad` hears of every bad record, in order and in this process, before anything is written. That
    takes one more reading of the input. A damaged file is an error even then.
    """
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
        on_start=lambda: _tell_bad(parts, reader.using(tokenizer)),
        on_summary=lambda summary: on_progress(Tally(size, summary.empty)),
    )
    for note, place in summary.notes.items():
        (reader.on_note or reader.say)(place, note)
    return prefixes


def _tell_bad(files: Sequence[Part], reader: Reader) -> None:
    """The shards cannot: they are read elsewhere, in any order, or not at all if an earlier call did."""
    if (on_bad := reader.on_bad) is None:
        return

    def tell(error: DataError) -> None:
        if isinstance(error, Damaged):
            raise _Stop from DataError(f"cannot skip more than single records: {error}")
        try:
            on_bad(error)
        except Exception as raised:
            raise _Stop from raised

    careful = replace(reader, on_bad=tell, on_note=lambda place, note: None)
    try:
        for part in files:
            with part.open() as file:
                deque(careful.pieces(Path(part.path), file), maxlen=0)
    except _Stop as stop:
        raise cast(Exception, stop.__cause__) from None


class _Stop(Exception):
    """Carries an error out past the reader, which would take it for damage to the file, and go on."""
