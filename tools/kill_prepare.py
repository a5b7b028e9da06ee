"""Kill `megak3 prepare` again and again, and then share a job among commands. The bytes must not change."""

import gzip
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tyro


def write_input(folder: Path, megabytes: int) -> None:
    """One large JSONL file, a Parquet file, a compressed file and many small texts."""
    chance = random.Random(0)
    texts = [chance.randbytes(chance.randrange(1, 2000)).hex() for _ in range(500 * megabytes)]
    lines, part = [json.dumps({"text": x}) + "\n" for x in texts], len(texts) // 10
    folder.mkdir()
    (folder / "a.jsonl").write_text("".join(lines[: 6 * part]))
    pq.write_table(pa.table({"text": texts[6 * part : 9 * part]}), folder / "b.parquet", row_group_size=200)
    (folder / "c.jsonl.gz").write_bytes(gzip.compress("".join(lines[9 * part :]).encode(), 1))
    for number, text in enumerate(texts[:300]):
        (folder / f"d{number}.txt").write_text(text)


def start(source: Path, out: Path, workers: int) -> subprocess.Popen[bytes]:
    command = [
        sys.executable,
        "-m",
        "megak3",
        "prepare",
        str(source),
        "--tokenizer",
        "bytes",
        "--out",
        str(out),
    ]
    command += ["--valid-fraction", "0.05", "--workers", str(workers)]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
    )


def finish(*commands: subprocess.Popen[bytes]) -> None:
    for command in commands:
        error = command.communicate()[1]
        if command.returncode:
            sys.exit(f"prepare failed:\n{error.decode()}")


def digests(out: Path) -> dict[str, str]:
    files = (x for x in out.parent.rglob("[!.]*") if x.is_file())
    return {str(x.relative_to(out.parent)): hashlib.sha256(x.read_bytes()).hexdigest() for x in files}


def finished(out: Path, step: str) -> float:
    """The share of that step which is done."""
    with suppress(OSError, StopIteration):
        job = next(out.parent.glob(f".{out.name}.prepare/job-*/job.size")).parent
        done = (job / step / "finished").read_bytes().count(b"\1")
        return done / (job / "job.plan").read_bytes().count(b"\n") if step == "tokenising" else min(done, 1)
    return 0


def kill_repeatedly(source: Path, out: Path, kills: int, workers: int) -> None:
    later = ["choosing", "splitting", "counting", "joining"][-(kills // 2) :][: kills // 2]
    first = kills - len(later)
    moments = [("tokenising", (n + 1) / (first + 1)) for n in range(first)] + [(x, 1.0) for x in later]
    for number, (step, share) in enumerate(moments):
        before, command = 0.0, start(source, out, workers)
        for line in command.stderr if number and command.stderr else ():
            if line.startswith(b"Going on"):  # it is past its start, even if the moment has come already
                break
        while command.poll() is None and (before := finished(out, step)) < share:
            time.sleep(0.001)
        with suppress(ProcessLookupError):
            (os.killpg if number % 2 else os.kill)(command.pid, signal.SIGKILL)
        error = command.communicate()[1]
        if command.returncode != -signal.SIGKILL:
            sys.exit(f"prepare ended before kill {number + 1}; try more --megabytes\n{error.decode()}")
        done = f"{before:.0%} of" if step == "tokenising" else "a first piece of"
        print(
            f"kill {number + 1}: {'all its processes' if number % 2 else 'the command'}, after {done} {step}"
        )
    finish(start(source, out, workers))


def main(megabytes: int = 100, kills: int = 10, workers: int = 2, commands: int = 3) -> None:
    """Compare with one undisturbed process, with scratch files under TMPDIR.

    Args:
        megabytes: Of input.
        kills: Every other one leaves the workers to notice that the command is gone.
        workers: Of each command that is killed.
        commands: How many then share one job, with one worker each.
    """
    with tempfile.TemporaryDirectory() as scratch:
        source, plain, killed, shared = (Path(scratch, x) for x in ("in", "plain/c", "killed/c", "shared/c"))
        write_input(source, megabytes)
        finish(start(source, plain, 1))
        kill_repeatedly(source, killed, kills, workers)
        finish(*[start(source, shared, 1) for _ in range(commands)])
        for name, out in ((f"{kills} kills", killed), (f"{commands} commands at once", shared)):
            if digests(out) != digests(plain):
                sys.exit(f"{name}: the files differ, or work files are left")
            print(f"{name}: all {len(digests(out))} files are the same")


if __name__ == "__main__":
    tyro.cli(main)
