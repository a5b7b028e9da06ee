"""`megak3 rollouts`."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, TextIO

from tyro.conf import Positional, arg

from megak3.checkpoint.files import partial_path
from megak3.cli.signals import unwinding_on_sigterm
from megak3.cli.tables import print_table
from megak3.errors import ConfigError, DataError
from megak3.posttrain.digest import COLUMNS, Digest, Filter
from megak3.posttrain.environment import Ending
from megak3.posttrain.journal import ROLLOUTS, File, Record, files_in
from megak3.posttrain.page import ROOM, page, visible

_ROWS, _REASONS = 20, 5


def rollouts(
    run: Annotated[Positional[Path], arg(metavar="RUN")],
    *,
    out: Path | None = None,
    steps: tuple[int, ...] = (),
    kind: tuple[Literal["train", "valid"], ...] = (),
    domain: tuple[str, ...] = (),
    ending: tuple[Ending, ...] = (),
    min_reward: float | None = None,
    max_reward: float | None = None,
    groups: int = 200,
) -> None:
    """Sum up an RL run's episodes by step, and write them as a page to read or as chats to learn from.

    Args:
        run: A run directory, or its rollouts folder. The run may still be going.
        out: FILE.html for a page, or FILE.jsonl for `prepare --chat`.
        steps: One step, or the first and the last.
        kind: Default: both for a page, and train for chats.
        domain: Only the prompts of these domains.
        ending: length and turns are cut-offs, error is a failure. Default: all for a page, stop for chats.
        min_reward: Only episodes with at least this reward. A failed one has none.
        max_reward: Only episodes with at most this reward.
        groups: The most groups that a page shows in full. Its summary counts all.
    """
    if out and out.suffix not in (".html", ".jsonl"):
        raise ConfigError(f"--out {out} must end in .html, for a page, or in .jsonl, for chats")
    if len(steps) > 2 or list(steps) != sorted(steps):
        raise ConfigError("--steps takes one step, or the first and then the last")
    if groups < 1 or any(x is not None and math.isnan(x) for x in (min_reward, max_reward)):
        raise ConfigError("--groups must be at least 1, and --min-reward and --max-reward numbers")
    if not (files := files_in(run / ROLLOUTS) or files_in(run)):
        raise DataError(
            f"{run} has no rollouts; name an RL run's directory, whose task's rollouts_every is not 0"
        )
    if out and out.resolve().parent == files[0].path.resolve().parent:
        raise ConfigError(f"--out {out} lies among the run's own rollouts; choose another folder")
    chosen = Filter(steps, kind, domain, ending, min_reward, max_reward)
    if not out:
        return _print(_digest(files, chosen))
    with unwinding_on_sigterm(), _replacing(out) as file:
        said = (
            _write_chats(file, files, chosen)
            if out.suffix == ".jsonl"
            else _write_page(file, run, files, chosen, groups)
        )
    print(f"Wrote {out}: {said}")


def _write_page(file: TextIO, run: Path, files: Sequence[File], chosen: Filter, most: int) -> str:
    _print(digest := _digest(files, chosen))
    places, title = digest.spread(most, ROOM), f"Rollouts of {run}"
    for name, value in vars(chosen).items():
        if value not in (None, ()):
            values = map(str, value if isinstance(value, tuple) else [value])
            title += f", {name.replace('_', ' ')} {(' to ' if name == 'steps' else ' or ').join(values)}"
    file.writelines(page(title, digest, places))
    return f"{len(places):,} of {len(digest.sizes):,} group(s) in full."


def _write_chats(file: TextIO, files: Sequence[File], chosen: Filter) -> str:
    """Without `rollout`, so `prepare` learns all that the user chose."""
    left_out = Counter[str]()

    def write(record: Record) -> None:
        if not (facts := record.pop("rollout"))["chat"]:
            left_out["of plain text or of an outside harness"] += 1
        elif not (chosen.kinds or facts["kind"] == "train"):
            left_out["held out (see --kind)"] += 1
        elif not (chosen.endings or facts["ending"] == "stop"):
            left_out["failed or cut off (see --ending)"] += 1
        elif not any(x["role"] == "assistant" and x.get("weight") != 0 for x in record["messages"]):
            left_out["with no turn of the model's"] += 1
        else:
            file.write(json.dumps(record) + "\n")

    digest = _digest(files, chosen, write)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
    if not (written := digest.episodes - left_out.total()):
        raise DataError(f"none of the episodes is a chat to learn from: {reasons}")
    return f"{written:,} chat(s)." + f" Left out: {reasons}." * bool(reasons)


def _digest(files: Sequence[File], chosen: Filter, each: Callable[[Record], None] | None = None) -> Digest:
    if not (digest := Digest(files, chosen, each)).episodes:
        raise DataError(
            f"no episode passes these filters; the run has steps {files[0].step} to {files[-1].step}"
        )
    return digest


def _print(digest: Digest) -> None:
    print_table(COLUMNS, [row.cells for row in digest.rows(_ROWS)])
    for reason, count in digest.reasons.most_common(_REASONS):
        print(f"{count:,} failed, first at step {digest.first_failed[reason]}:", *visible(reason).split())


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    if not path.parent.is_dir() or path.is_dir():
        raise ConfigError(f"--out {path} must be a file in a folder that exists")
    try:
        with (partial := partial_path(path)).open("w", encoding="utf-8") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
