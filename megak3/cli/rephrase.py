"""`megak3 rephrase`: documents rewritten through a model's endpoint, and checked."""

import json
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tyro

from megak3.cli.tables import print_table
from megak3.data.agreement import warn
from megak3.data.pictures import IMAGE_MARK
from megak3.data.records import Format, Reader, TextUnit, training_files
from megak3.data.shards import Executor, run_shards
from megak3.endpoint import Endpoint
from megak3.errors import ConfigError, DataError
from megak3.rephrasing.checks import Check
from megak3.rephrasing.prompts import STYLES, VIEWPOINTS, read_styles
from megak3.rephrasing.report import Report, write_report
from megak3.rephrasing.rewrite import Settings
from megak3.rephrasing.shard import Job, run_shard
from megak3.rephrasing.store import Store, identity_of


def rephrase(
    files: tyro.conf.Positional[list[Path]],
    *,
    endpoint: str,
    model: str,
    out: Path,
    key_variable: str | None = None,
    kind: Literal["knowledge", "math"] = "knowledge",
    styles: Path | None = None,
    versions: int = 1,
    seed: int = 0,
    chunk_size: int = 2000,
    attempts: int = 3,
    verify: bool = False,
    skip_checks: tuple[Check, ...] = (),
    min_accepted: float = 0.05,
    temperature: float = 0.7,
    max_tokens: int = 4096,
    extra_body: str = "{}",
    concurrency: int = 16,
    retries: int = 8,
    timeout: float = 600.0,
    format: Format = "auto",
    field: str = "text",
    document: TextUnit = "file",
    glob: str = "*",
    skip_bad: bool = False,
    shard_size: int = 20_000_000,
    workers: int = 1,
    executor: Executor = Executor(),  # noqa: B008
) -> None:
    """Rewrite documents in varied styles, and keep those whose numbers, names and formulas are unchanged.

    Args:
        files: Files or folders, as for `megak3 prepare`.
        endpoint: What comes before /chat/completions, such as http://127.0.0.1:8000/v1.
        model: The model's name at that endpoint.
        out: A folder for the accepted texts, as JSONL. The same command resumes it.
        key_variable: The name of the environment variable that holds the endpoint's key.
        kind: Which built-in styles and viewpoints to use. Those of `math` are learning notes.
        styles: Your own in their place: a JSONL file with a `name` and a `prompt` on each line.
        versions: Rewritings of each document.
        seed: With a document's text, it chooses the styles and the seeds of the requests.
        chunk_size: Characters that are rewritten at a time.
        attempts: Tries at a chunk. If all are rejected, that version of the document is given up.
        verify: Also ask the model whether each rewriting states the same facts. It doubles the requests.
        skip_checks: Checks to leave out.
        min_accepted: Stop if a smaller share of the versions is accepted, judged from the 50th on.
        temperature: The sampling temperature.
        max_tokens: The longest reply, reasoning included.
        extra_body: Further keys of each request, as a JSON object. A null leaves out `seed` or `temperature`.
        concurrency: Requests that each worker keeps open.
        retries: Of a request, after 408, 429, 5xx, a lost connection or a broken reply.
        timeout: Seconds for which the server may be silent.
        format: `auto` goes by each file's name.
        field: The key or column that holds the text.
        document: What counts as one document in a text file. Blank lines separate paragraphs.
        glob: In folders, read only the files whose names match, such as '*.jsonl.gz'.
        skip_bad: Count and skip bad records, where the default is to stop.
        shard_size: Characters of input in a shard. It is fixed when the job begins.
        workers: Processes, each of which takes a shard at a time.
        executor: Where the workers run.
    """
    if not files:
        raise ConfigError("name at least one file or folder: megak3 rephrase FILES... --endpoint URL ...")
    if not 0 <= min_accepted <= 1:
        raise ConfigError(f"--min-accepted {min_accepted} must be from 0 to 1")
    if min(shard_size, workers) < 1:
        raise ConfigError("--shard-size and --workers must be at least 1")
    body = _object(extra_body)
    limits: dict[str, Any] = {"concurrency": concurrency, "retries": retries, "timeout": timeout}
    server = Endpoint(
        endpoint, model, key_variable=key_variable, max_tokens=max_tokens, settings=body, **limits
    )
    server.check()
    settings = Settings(
        model=model,
        styles=read_styles(styles) if styles else STYLES[kind],
        viewpoints={} if styles else VIEWPOINTS[kind],
        versions=versions,
        seed=seed,
        chunk_size=chunk_size,
        attempts=attempts,
        verify=verify,
        skip_checks=tuple(sorted(set(skip_checks))),
        temperature=temperature,
        max_tokens=max_tokens,
        extra_body=body,
    )
    if inside := [path for path in files if out.resolve().is_relative_to(path.resolve())]:
        raise ConfigError(f"--out {out} is within the input {inside[0]}; name a folder outside it")
    (store := Store(out.absolute())).require_own()
    reader = Reader(field, document, format, _skipped if skip_bad else None, image_field=None)
    paths, reader = training_files(files, glob, reader, "rephrasings")
    job = Job(store, settings, server, min_accepted)
    # Before a mistyped --model is recorded. A cluster's workers may reach a server that this node cannot.
    if executor.kind == "local" and not store.job.exists():
        job.try_server()
    identity = identity_of(paths, reader, settings)
    stage = partial(store.stage, paths, reader, identity, shard_size)
    run_shards(stage, 1, store.state / "reading", workers=1)
    plan = store.resume(identity)
    print(f"{plan['documents']:,} document(s) in {plan['shards']:,} shard(s).", flush=True)
    if plan["bad"] or plan["empty"]:
        print(f"Skipped {plan['bad']:,} bad and {plan['empty']:,} empty record(s).")
    if plan["marked"]:
        warn(f"{plan['marked']:,} document(s) have an {IMAGE_MARK} mark, but their images are left behind")
    try:
        run_shards(
            partial(run_shard, job),
            plan["shards"],
            store.state / "shards",
            workers=workers,
            executor=executor,
        )
    finally:
        _show(report := write_report(store, plan["shards"]), plan["documents"] * versions)
    store.unfinished.unlink(missing_ok=True)
    if not report.accepted:
        raise DataError("no version was accepted; read the report, and try another model with a new --out")
    print(f"Tokenise them with: megak3 prepare {shlex.quote(str(out))} --tokenizer T --out PREFIX")


def _object(text: str) -> dict[str, Any]:
    try:
        if isinstance(body := json.loads(text), dict):
            return body
    except ValueError:
        pass
    raise ConfigError("""--extra-body must be a JSON object, such as '{"top_p": 0.9}'""")


def _skipped(error: DataError) -> None:
    print(f"skipped {error}", file=sys.stderr)


def _show(report: Report, total: int) -> None:
    if rows := [(x, f"{count:,}", f"{report.given_up[x]:,}") for x, count in report.replies.most_common()]:
        print_table(("Rejected for", "Replies", "Versions given up"), rows)
        print(f"Examples are in {report.path}.")
    left = total - report.accepted - report.given_up.total()
    print(f"Accepted {report.accepted:,} of {total:,} version(s){f'; {left:,} are unfinished' * bool(left)}.")
