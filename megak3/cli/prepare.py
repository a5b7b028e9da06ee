"""`megak3 prepare`: text to token files."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro

from megak3.cli.signals import unwinding_on_sigterm
from megak3.data.executors import Executor
from megak3.errors import ConfigError, DataError
from megak3.processes import usable_cores

if TYPE_CHECKING:
    from megak3.data.prepare.job import Prepared

_BYTES_PER_WORKER = 8_000_000  # less input than this does not repay starting a process
_CLUSTER_WORKERS = 64
_NAMES = {"jsonl": "JSON", "parquet": "Parquet", "csv": "CSV", "text": "plain text"}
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
    format: Literal["auto", "text", "jsonl", "parquet", "csv"] = "auto",
    field: str = "text",
    image_field: str | None = "images",
    max_patches: int = 65536,
    document: Literal["file", "paragraph", "line"] = "file",
    glob: str = "*",
    valid_fraction: float = 0.0,
    eos: str | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
    executor: Executor = Executor(),  # noqa: B008
) -> None:
    """Tokenise text into OUT.bin and OUT.idx, for `megak3 train --data.train OUT`.

    After a kill or an error, the same command goes on from its finished shards. Many nodes may share it.

    Args:
        files: Files, folders, or the output of `curate`. `.gz`, `.zst` and `.bz2` files are decompressed.
        tokenizer: `bytes`, a Hub name, a tokenizer.json, a tiktoken.model, or a folder that holds one:
            a model's, a run's, a checkpoint's or an exported adapter's.
        out: The prefix of the files to write. Earlier files of that name are replaced on success.
        chat: Read OpenAI's, ShareGPT's or Alpaca's conversations, to train on the assistant's turns only.
        pairs: Read `chosen` and `rejected` conversations, for DPO.
        ignore: With --chat or --pairs, the keys of records and messages to leave out.
        show: Print this many records as the model will see them. Without --out, nothing else is done.
        format: `auto` goes by each file's name, or else by its first bytes. `csv` also reads TSV.
        field: The key or column that holds the text.
        image_field: The key or column that lists image paths, and clips as lists of those. None ignores it.
        max_patches: Shrink larger images to about this many patches of 14 × 14; four patches make a token.
        document: What counts as one document in a text file. Blank lines separate paragraphs.
        glob: In folders, read only the files whose names match, such as '*.jsonl.gz'.
        valid_fraction: The share of documents that goes to OUT.valid, for `--data.valid`. Copies go along.
        eos: The special token that ends each document. Default: the tokenizer's own.
        skip_bad: Count and skip bad records and the rest of a damaged file, where the default is to stop.
        workers: Tokenising processes. Default: up to one per core, by the size of the input.
        executor: Where the workers run.
    """
    from megak3.data import load_tokenizer
    from megak3.data.inputs import find_inputs, split_warnings
    from megak3.data.prepare.job import run_job
    from megak3.data.prepare.parts import whole_files
    from megak3.data.prepare.tokenise import BAD_SHOWN, first_records
    from megak3.data.preview import preview
    from megak3.data.records import Reader

    if not files:
        raise ConfigError(
            "name at least one file or folder: megak3 prepare FILES... --tokenizer T --out PREFIX"
        )
    if show < 0 or not (out or show):
        raise ConfigError("give --out PREFIX for the token files, or --show N with N above 0 to only look")
    if ignore and not (chat or pairs):
        raise ConfigError("--ignore needs --chat or --pairs")
    started = time.perf_counter()
    unreadable: list[DataError] = []
    skip = unreadable.append if skip_bad else None
    parts = whole_files(inputs := find_inputs(files, glob, skip))
    for warning in split_warnings(inputs) if valid_fraction else ():
        print(f"Warning: {warning}.", file=sys.stderr)
    size = sum(part.size for part in parts)
    if workers is None:
        cores = usable_cores()
        work = size * (4 if chat or pairs else 1 / 8 if tokenizer == "bytes" else 1)
        workers = min(
            cores if executor.kind == "local" else _CLUSTER_WORKERS, 1 + int(work // _BYTES_PER_WORKER)
        )
    loaded = load_tokenizer(tokenizer, eos=eos)
    ignore += ("images", "image") if image_field is None else ()
    reader = Reader(field, document, format, skip, image_field, max_patches, chat, pairs, ignore)
    number, encoding = 0, sys.stdout.encoding or "utf-8"
    for number, record in enumerate(islice(first_records(parts, reader, loaded), min(show, sys.maxsize)), 1):
        print(preview(number, record, loaded).encode(encoding, "backslashreplace").decode(encoding))
    if out is None:
        if not number:
            raise DataError("the files hold no record to show")
        return
    with unwinding_on_sigterm(), _progress() as on_progress:
        prepared = run_job(
            parts,
            out,
            reader=reader,
            tokenizer=loaded,
            valid_fraction=valid_fraction,
            workers=workers,
            executor=executor,
            on_progress=on_progress,
        )

    (prefixes, summary, _), seconds = prepared, time.perf_counter() - started
    for message in [*unreadable[:BAD_SHOWN], *summary.skipped]:
        print(f"skipped {message}", file=sys.stderr)
    for note, place in summary.notes.items():
        reader.say(place, note)
    formats = ", ".join(
        f"{summary.formats[x]:,} as {name}" for x, name in _NAMES.items() if x in summary.formats
    )
    print(f"Read {len(parts):,} file(s), {size / 1e6:,.1f} MB, in {seconds:,.1f} s: {formats}.")
    for message in reader.unused_for(summary.formats.keys):
        print(f"{message}.")
    if image_field not in (None, "images") and not any(sizes["frames"] for sizes in summary.corpora):
        print(f"--image-field {image_field} gave no image.")
    if (bad := summary.bad + len(unreadable)) or summary.empty:
        print(f"Skipped {bad:,} bad and {summary.empty:,} empty record(s).")
    _describe(prepared, "pair" if pairs else "conversation" if chat else None, valid_fraction)
    flags = [
        f"--data.{name} {shlex.quote(str(p))}" for name, p in zip(("train", "valid"), prefixes, strict=False)
    ]
    print(f"Train with {' '.join(flags)} and a model.vocab_size of at least {loaded.vocab_size}.")


def _describe(prepared: "Prepared", kind: str | None, fraction: float) -> None:
    from megak3.data.prepare.publish import receipt_of

    prefixes, summary, up_to_date = prepared
    out, verb = prefixes[0], "Kept" if up_to_date else "Wrote"
    if up_to_date:
        print(f"{out} was made from this input with these flags. To make it again, delete {receipt_of(out)}.")
    for prefix, sizes in zip(prefixes, summary.corpora, strict=True):
        print(
            f"{verb} {prefix}.bin and .idx: {sizes['documents']:,} document(s), {sizes['tokens']:,} tokens."
        )
        if kind:
            print(
                f"{verb} {prefix}.mask: {sizes['trained']:,} tokens are the assistant's. "
                f"The longest {kind} needs --data.seq-len {sizes['longest']}; too long ones are left out."
            )
        if sizes["frames"]:
            print(f"{verb} {prefix}.images: {sizes['frames']:,} image(s) and frame(s).")
    share = summary.corpora[-1]["documents"] / sum(sizes["documents"] for sizes in summary.corpora)
    if summary.parted_copies:
        print(f"Too few documents differ, so {out}.valid holds copies of documents in {out}.")
    elif fraction and not fraction / 2 <= share <= fraction * 2:
        print(
            f"{out}.valid has {share:.2%} of the documents, since copies stay together and are not divided."
        )
    if summary.leaked:
        print(
            f"Warning: {summary.leaked:,} document(s) in {out} are copies of those in {out}.valid. "
            "Give all the inputs to one `megak3 curate`, and prepare only its folder.",
            file=sys.stderr,
        )
    if len(prefixes) == 1 and Path(f"{out}.valid.idx").exists():
        print(f"{out}.valid is from an earlier run, and may share documents with the new {out}.")


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A function to call with a step's name and progress: a bar on a terminal, plain lines elsewhere."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    if console.is_terminal:
        with Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True
        ) as bar:
            task = bar.add_task("Planning", total=None)

            def draw(step: str, done: int, count: int) -> None:
                if step != bar.tasks[0].description:
                    bar.reset(task, description=step, total=count, completed=done)
                bar.update(task, completed=done)

            yield draw
        return
    due = time.monotonic() + _PLAIN_INTERVAL

    def show(step: str, done: int, count: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PLAIN_INTERVAL
            print(f"{step}: {done:,} of {count:,} done", file=sys.stderr)

    yield show
