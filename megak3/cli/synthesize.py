"""`megak3 synthesize`: long documents whose answers need distant evidence."""

import shlex
import sys
from pathlib import Path
from typing import Literal

import tyro

from megak3.cli.signals import unwinding_on_sigterm
from megak3.data import load_tokenizer
from megak3.data.evidence import EVIDENCE
from megak3.data.records import Format, Reader, find_files, training_files
from megak3.errors import ConfigError, DataError
from megak3.synthesis.output import Synthesis, synthesize_corpus

_BAD_SHOWN = 10


def synthesize(
    files: tyro.conf.Positional[list[Path]],
    *,
    tokenizer: str,
    length: int,
    count: int,
    out: Path,
    kinds: tuple[Literal["keys", "chains", "order", "quotes", "images", "tasks"], ...] = (),
    tasks: tuple[Path, ...] = (),
    questions: int = 8,
    answers_only: bool = False,
    seed: int | None = None,
    format: Format = "auto",
    field: str = "text",
    image_field: str | None = "images",
    max_patches: int = 65536,
    document: Literal["file", "paragraph", "line"] = "file",
    glob: str = "*",
    eos: str | None = None,
    skip_bad: bool = False,
) -> None:
    """Join texts into long documents that end with questions, as token files for `train --data.train OUT`.

    Args:
        files: The texts and their images: files or folders, as for `prepare`.
        tokenizer: As for `prepare`.
        length: The most tokens in a document, with its images and its end-of-document token.
        count: How many documents to make.
        out: The prefix of the files to write. Only an earlier output of this command is replaced.
        kinds: The kinds of question, which share the documents equally. Default: all that the input allows.
        tasks: JSONL files of sub-tasks: records with a context, a question, an answer and perhaps images.
        questions: How many end each document, if they fit.
        answers_only: Write a mask, as for conversations, so that the loss covers only the answers.
        seed: Decides the keys and answers, so give each corpus its own. Default: one that the input and
            --length decide.
        format: As for `prepare`, and so are the flags below.
        field: The JSONL key or Parquet column that holds the text.
        image_field: The key or column that lists image paths. None ignores it.
        max_patches: Shrink larger images to about this many patches of 14 × 14; four patches make a token.
        document: What counts as one text in a text file.
        glob: In the folders among FILES, read only the files whose names match.
        eos: The special token that ends each document. Default: the tokenizer's own.
        skip_bad: Count and skip bad records, where the default is to stop.
    """
    if not files:
        raise ConfigError("name at least one file or folder of texts: megak3 synthesize FILES... --out OUT")
    plan, bad = Synthesis(length, count, kinds, questions, seed, answers_only), 0

    def on_bad(error: DataError) -> None:
        nonlocal bad
        if (bad := bad + 1) <= _BAD_SHOWN:
            print(f"skipped {error}", file=sys.stderr)

    reader = Reader(field, document, format, on_bad if skip_bad else None, image_field, max_patches)
    (paths, reader), task_paths = training_files(files, glob, reader, "text"), find_files(tasks, "*")
    with unwinding_on_sigterm():
        made = synthesize_corpus(
            paths, task_paths, out, plan, reader=reader, tokenizer=load_tokenizer(tokenizer, eos=eos)
        )
    if bad:
        print(f"Skipped {bad:,} bad record(s).")
    if made.long_tasks:
        print(f"Left out {made.long_tasks:,} sub-task(s) of more than three quarters of --length.")
    sizes = " to ".join(f"{size:,}" for size in sorted({min(made.lengths), max(made.lengths)}))
    print(f"Wrote {out}.bin and .idx: {count:,} document(s) of {sizes} tokens.")
    for kind, documents in made.documents.items():
        asked = made.questions[kind]
        fewer = f", since {questions} each did not fit" if asked < questions * documents else ""
        print(f"  {kind}: {documents:,} document(s) with {asked:,} question(s){fewer}")
    print(f"{out}{EVIDENCE} says where each answer and its evidence lie.")
    whole = "" if answers_only else " --data.whole-documents"  # rows of masked documents are always so
    print(
        f"Train with --data.train {shlex.quote(str(out))}{whole} and a --data.seq-len of at least {length}."
    )
