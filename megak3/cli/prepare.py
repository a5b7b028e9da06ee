"""`megak3 prepare`: text to token files."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

import tyro

from megak3.cli.signals import unwinding_on_sigterm
from megak3.errors import ConfigError, DataError

_BYTES_PER_WORKER = 8_000_000  # less input than this does not repay starting a process
_BAD_SHOWN = 10
_PLAIN_INTERVAL = 10.0  # seconds between progress lines in a log


def prepare(
    files: tyro.conf.Positional[list[Path]],
    *,
    tokenizer: str,
    out: Path | None = None,
    chat: bool = False,
    pairs: bool = False,
    ignore: tuple[str, ...] = (),
    show: int = 0,
    format: Literal["auto", "text", "jsonl", "parquet"] = "auto",
    field: str = "text",
    image_field: str | None = "images",
    max_patches: int = 65536,
    document: Literal["file", "paragraph", "line"] = "file",
    glob: str = "*",
    valid_fraction: float = 0.0,
    eos: str | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
) -> None:
    """Tokenise text into OUT.bin and OUT.idx, for `megak3 train --data.train OUT`.

    Args:
        files: Files or folders. `.gz`, `.zst` and `.bz2` files are decompressed.
        tokenizer: `bytes`, a Hub name, a tokenizer.json, a tiktoken.model, or a folder that holds one:
            a model's, a run's, a checkpoint's or an exported adapter's.
        out: The prefix of the files to write. Earlier files of that name are replaced on success.
        chat: Read OpenAI's, ShareGPT's or Alpaca's conversations, to train on the assistant's turns only.
        pairs: Read `chosen` and `rejected` conversations, for DPO.
        ignore: With --chat or --pairs, the keys of records and messages to leave out.
        show: Print this many records as the model will see them. Without --out, nothing else is done.
        format: `auto` goes by the name: .jsonl, .ndjson and .json are JSON, and unknown endings are text.
        field: The JSONL key or Parquet column that holds the text.
        image_field: The key or column that lists image paths, and clips as lists of those. None ignores it.
        max_patches: Shrink larger images to about this many patches of 14 × 14; four patches make a token.
        document: What counts as one document in a text file. Blank lines separate paragraphs.
        glob: In folders, read only the files whose names match, such as '*.jsonl.gz'.
        valid_fraction: The share of documents that goes to OUT.valid, for `--data.valid`.
        eos: The special token that ends each document. Default: the tokenizer's own.
        skip_bad: Count and skip bad JSONL and Parquet records, where the default is to stop.
        workers: Tokenising processes. Default: up to one per core, by the size of the input.
    """
    import numpy as np

    from megak3.data import Corpus, load_tokenizer
    from megak3.data.prepare import Tally, first_records, prepare_corpus
    from megak3.data.preview import preview
    from megak3.data.records import Reader, find_files

    if not files:
        raise ConfigError(
            "name at least one file or folder: megak3 prepare FILES... --tokenizer T --out PREFIX"
        )
    if show < 0 or not (out or show):
        raise ConfigError("give --out PREFIX for the token files, or --show N with N above 0 to only look")
    if ignore and not (chat or pairs):
        raise ConfigError("--ignore needs --chat or --pairs")
    started = time.perf_counter()
    paths = find_files(files, glob)
    size = sum(path.stat().st_size for path in paths)
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        workers = 1 if tokenizer == "bytes" else min(cores, 1 + size // _BYTES_PER_WORKER)
    bad = empty = 0

    def on_bad(error: DataError) -> None:
        nonlocal bad
        bad += 1
        if bad <= _BAD_SHOWN:
            print(f"skipped {error}", file=sys.stderr)

    def on_progress(tally: Tally) -> None:
        nonlocal empty
        empty = tally.empty
        advance(tally.bytes_read)

    loaded = load_tokenizer(tokenizer, eos=eos)
    skip = on_bad if skip_bad else None
    ignore += ("images", "image") if image_field is None else ()
    reader = Reader(field, document, format, skip, image_field, max_patches, chat, pairs, ignore)
    number, encoding = 0, sys.stdout.encoding or "utf-8"
    for number, record in enumerate(islice(first_records(paths, reader, loaded), min(show, sys.maxsize)), 1):
        print(preview(number, record, loaded).encode(encoding, "backslashreplace").decode(encoding))
    if out is None:
        if not number:
            raise DataError("the files hold no record to show")
        return
    with unwinding_on_sigterm(), _progress(size) as advance:
        prefixes = prepare_corpus(
            paths,
            out,
            reader=reader,
            tokenizer=loaded,
            valid_fraction=valid_fraction,
            workers=workers,
            on_progress=on_progress,
        )

    seconds = time.perf_counter() - started
    print(f"Read {len(paths):,} file(s), {size / 1e6:,.1f} MB, at {size / 1e6 / seconds:,.1f} MB/s.")
    if bad or empty:
        print(f"Skipped {bad:,} bad and {empty:,} empty record(s).")
    for corpus in map(Corpus, prefixes):
        print(
            f"Wrote {corpus.prefix}.bin and .idx: {corpus.documents:,} document(s), {len(corpus):,} tokens."
        )
        if corpus.mask is not None:
            lengths = np.diff(corpus.document_ends(0, len(corpus)), prepend=0)
            print(
                f"Wrote {corpus.prefix}.mask: {np.count_nonzero(corpus.mask):,} tokens are the assistant's. "
                f"The longest {'pair' if pairs else 'conversation'} needs --data.seq-len {lengths.max()}; "
                "too long ones are left out."
            )
        if corpus.images:
            print(f"Wrote {corpus.images.path}: {corpus.images.frames:,} image(s) and frame(s).")
    if not valid_fraction and Path(f"{out}.valid.idx").exists():
        print(f"{out}.valid is from an earlier run, and may share documents with the new {out}.")
    flags = [
        f"--data.{name} {shlex.quote(str(p))}" for name, p in zip(("train", "valid"), prefixes, strict=False)
    ]
    print(f"Train with {' '.join(flags)} and a model.vocab_size of at least {loaded.vocab_size}.")


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A function to call with the bytes read so far: a bar on a terminal, plain lines elsewhere."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    console = Console(stderr=True)
    if console.is_terminal:
        columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task("Tokenising", total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    due = time.monotonic() + _PLAIN_INTERVAL

    def show(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PLAIN_INTERVAL
            print(f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB read", file=sys.stderr)

    yield show
