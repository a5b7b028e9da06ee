"""Kill ranks of our own torchrun job at random moments, and check that it ends as an unbroken run does.

The job saves at every step, so many kills land inside a save. Linux only: it finds its ranks through /proc.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, with its tests

import torch

from megak3.checkpoint.files import PARTIAL
from tests.runs import RECIPE_FILE, metrics, one_node, stored_state, torchrun

STEPS_PER_KILL = 4


def start(out: Path, steps: int, restarts: int) -> subprocess.Popen[str]:
    flags = [
        "--steps",
        steps,
        "--checkpoint.every",
        1,
        "--checkpoint.keep",
        1,
        "--layout.ep",
        2,
        "--layout.zero",
        2,
    ]
    with out.with_suffix(".log").open("w") as log:
        launcher = [*one_node(2), f"--max-restarts={restarts}"]
        return torchrun("train", RECIPE_FILE, "--out", out, *flags, launcher=launcher, output=log)


def ranks_of(job: subprocess.Popen[str]) -> set[int]:
    return {int(pid) for pid in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()}


def kill_once(job: subprocess.Popen[str], out: Path, chance: random.Random, dead: set[int]) -> str:
    """Wait for new ranks, then for a random moment. Returns what the job was doing."""

    def wait_until(condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if job.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the job ended early or hung:\n{out.with_suffix('.log').read_text()[-4000:]}")
            time.sleep(0.002)

    def written() -> int:
        log = out / "metrics.jsonl"
        return log.stat().st_mtime_ns if log.exists() else 0

    def saving() -> bool:
        return any((out / "checkpoints").glob(f"{PARTIAL}*"))

    wait_until(lambda: len(ranks_of(job) - dead) == 2)
    ranks, moment = sorted(ranks_of(job) - dead), chance.choice(["start-up", "step", "step", "save", "save"])
    if moment == "start-up":
        time.sleep(chance.uniform(0, 3))
    else:
        for _ in range(2):  # the first change is the resumed job cutting the log back
            before = written()
            wait_until(lambda before=before: written() != before)
        if moment == "save":
            wait_until(saving)
        time.sleep(chance.uniform(0, 0.005 if moment == "save" else 0.15))
    doing = "starting" if moment == "start-up" else "saving" if saving() else "training"
    os.kill(chance.choice(ranks), signal.SIGKILL)
    dead.update(ranks)
    return doing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, steps, dead = random.Random(args.seed), STEPS_PER_KILL * args.kills + 20, set()
    with tempfile.TemporaryDirectory() as folder:
        killed, unbroken = Path(folder, "killed"), Path(folder, "unbroken")
        for out, kills in ((unbroken, 0), (killed, args.kills)):
            job = start(out, steps, kills)
            try:
                moments = Counter(kill_once(job, out, chance, dead) for _ in range(kills))
                if job.wait():
                    sys.exit(f"the job failed:\n{out.with_suffix('.log').read_text()[-4000:]}")
            finally:
                job.terminate()
        for read in (metrics, stored_state):
            torch.testing.assert_close(read(killed), read(unbroken), rtol=0, atol=0)
    print(f"{args.kills} kills ({dict(moments)}) in {steps} steps: metrics and state are bit-identical")


if __name__ == "__main__":
    main()
