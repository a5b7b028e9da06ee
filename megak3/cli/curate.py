"""`megak3 curate`: filters, deduplicates and decontaminates documents."""

import shlex
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import tyro

from megak3.cli.signals import unwinding_on_sigterm
from megak3.curation.settings import Classifier, Evals, Filters, Matching, RuleSet
from megak3.data.formats import Format
from megak3.data.shards import Executor
from megak3.errors import ConfigError
from megak3.processes import usable_cores

_INTERVAL = 10.0  # seconds between progress lines


def curate(
    files: tyro.conf.Positional[list[Path]],
    *,
    out: Path,
    rules: RuleSet = "general",
    skip_rules: tuple[str, ...] = (),
    dedup: Literal["near", "exact"] = "near",
    similarity: float = 0.8,
    repeated_images: Literal["keep", "remove"] = "keep",
    valid_fraction: float = 0.0,
    valid_similarity: float | None = None,
    evals: Evals = Evals(),  # noqa: B008
    classifier: Classifier = Classifier(),  # noqa: B008
    format: Format = "auto",
    field: str = "text",
    image_field: str | None = "images",
    document: Literal["file", "paragraph", "line"] = "file",
    glob: str = "*",
    skip_bad: bool = False,
    workers: int | None = None,
    executor: Executor = Executor(),  # noqa: B008
) -> None:
    """Write the documents worth training on to OUT, for `megak3 prepare OUT`, and say why the others went.

    Args:
        files: Files or folders, as for `prepare`. Of a set of copies, the first in this order is kept.
        out: The folder to write. The same command goes on from where it stopped.
        rules: `general` removes only plain junk, of any language or kind. `web` and `code` add to it.
        skip_rules: Rules of that set to leave out, by their names in the report.
        dedup: `exact` keeps near-copies.
        similarity: The Jaccard similarity of five-word runs from which a document is a near-copy.
        repeated_images: What becomes of a record whose text is new, but whose images all came before.
        valid_fraction: The share of the kept documents that goes to OUT/valid.
        valid_similarity: Documents this similar stay on one side. Default: 0.5, or --similarity if less.
        format: `auto` goes by the name, or else by the first bytes.
        field: The key or column that holds the text.
        image_field: The key or column that lists image paths, and clips as lists of those. None ignores it.
        document: What counts as one document in a text file. Blank lines separate paragraphs.
        glob: In folders, read only the files whose names match, such as '*.jsonl.gz'.
        skip_bad: Count and skip bad records and the ends of damaged files, where the default is to stop.
        workers: Processes. They change no byte of the output. Default: one per core.
    """
    if not files:
        raise ConfigError("name at least one file or folder: megak3 curate FILES... --out DIR")
    if not field:
        raise ConfigError("--field is empty; name the key or column that holds the text")
    if workers is None:
        workers = usable_cores()
    if workers < 1:
        raise ConfigError(f"--workers {workers} must be at least 1")
    filters = Filters(rules, skip_rules, classifier, evals)
    together = min(0.5, similarity) if valid_similarity is None else valid_similarity
    matching = Matching(dedup, similarity, repeated_images, valid_fraction, together)
    if missing := [name for name in ("datatrove", "regex", "xxhash") if not find_spec(name)]:
        raise ConfigError(f"curate needs {missing[0]}: pip install 'megak3[curate]'")

    from megak3.curation.pipeline import curate_corpus
    from megak3.data.records import Reader

    due = time.monotonic() + _INTERVAL

    def on_progress(name: str, count: int, done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _INTERVAL
            print(f"{name}: {done:,} of {count:,} shard(s)", file=sys.stderr)

    with unwinding_on_sigterm():
        outcome = curate_corpus(
            files,
            out,
            reader=Reader(field, document, format, None, image_field),
            glob=glob,
            skip_bad=skip_bad,
            filters=filters,
            matching=matching,
            workers=workers,
            executor=executor,
            on_progress=on_progress,
        )
    print("\n".join(outcome["table"]), end="\n\n")
    for warning in outcome["warnings"]:
        print(f"Warning: {warning}.", file=sys.stderr)
    held_out = f" and {outcome['valid']:,} for validation" if outcome["valid"] else ""
    print(
        f"Wrote {outcome['train']:,} document(s) for training{held_out}. {out / 'report.txt'} has examples."
    )
    print(f"Tokenise them with: megak3 prepare {shlex.quote(str(out))} --tokenizer T --out PREFIX")
