"""Runs as Slurm jobs. A job is named after its run's folder, so the queue itself says what was submitted."""

import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megak3.data.executors import require_sbatch_options
from megak3.errors import ConfigError, TrainingError
from megak3.layers.config import require_positive
from megak3.scaling.outcome import LOG, RECIPE
from megak3.scaling.record import write

logger = logging.getLogger("megak3")

PAUSES = 1.0, 30.0  # the shortest and longest time between looks at the queue, in seconds
_TRIES = 5  # of squeue: a busy controller drops requests
_JOBS = 64
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True)
class Executor:
    kind: Literal["local", "slurm"] = "local"
    """Where the runs start. The other executor flags are Slurm's."""
    partition: str | None = None
    time: str | None = None
    """Each job's limit, as sbatch takes it. A run that reaches it saves, and is submitted again."""
    nodes: int = 1
    """For each run."""
    gpus: int = 1
    """On each of a run's nodes. With --device cpu, the number of ranks."""
    sbatch: tuple[str, ...] = ()
    """More options for sbatch, without their dashes, as in account=lab mem=64G."""

    def __post_init__(self) -> None:
        require_positive(self, "executor.")
        if self.kind == "local" and (self.partition or self.time or self.sbatch or self.ranks > 1):
            raise ConfigError("the --executor flags need --executor.kind slurm; a local run has one rank")
        require_sbatch_options(self.sbatch)

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus


class Slurm:
    def __init__(self, executor: Executor, jobs: int | None, out: Path, *, on_gpus: bool) -> None:
        if missing := [name for name in ("sbatch", "squeue") if not shutil.which(name)]:
            raise ConfigError(f"--executor.kind slurm needs {' and '.join(missing)} on the PATH")
        if "\\" in str(out.resolve()):
            raise ConfigError(f"Slurm cannot write logs under {out}, which has a backslash; rename --out")
        self.jobs, self._executor, self._on_gpus, self._pause = jobs or _JOBS, executor, on_gpus, PAUSES[0]

    def active(self, runs: list[Path]) -> set[Path]:
        for attempt in range(_TRIES):
            time.sleep(attempt**2 * PAUSES[0])
            # Without --all, jobs in a hidden partition would seem to have ended.
            answer = _call("squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%j")
            if not answer.returncode:
                names = set(answer.stdout.split())
                return {run for run in runs if _job_name(run) in names}
        raise TrainingError(
            f"squeue failed: {answer.stderr.strip()}\nJobs go on, and so does the same command"
        )

    def start(self, run: Path) -> None:
        executor, run = self._executor, run.resolve()
        launcher = ["srun", "--kill-on-bad-exit=1"] * (executor.ranks > 1)
        command = [*launcher, sys.executable, "-m", "megak3", "train", str(run / RECIPE), "--out", str(run)]
        write(run / "job.sh", f"#!/bin/sh\nexec {shlex.join(command)}")
        wishes = {
            "nodes": executor.nodes,
            "ntasks-per-node": executor.gpus,
            "gpus-per-node": executor.gpus if self._on_gpus else None,
            "partition": executor.partition,
            "time": executor.time,
        }
        answer = _call(
            "sbatch",
            *(f"--{name}={value}" for name, value in wishes.items() if value),
            *(f"--{option}" for option in executor.sbatch),
            f"--job-name={_job_name(run)}",  # last, since the sweep depends on these
            f"--output={str(run / LOG).replace('%', '%%')}",
            "--open-mode=append",
            str(run / "job.sh"),
        )
        if answer.returncode:
            raise ConfigError(
                f"sbatch refused {run.name}: {answer.stderr.strip()}\n"
                "Look at the --executor flags, or lower --jobs. Jobs that were submitted go on"
            )
        logger.info("%s: %s", run.name, answer.stdout.strip())
        self._pause = PAUSES[0]

    def wait(self) -> None:
        time.sleep(self._pause)
        self._pause = min(1.2 * self._pause, PAUSES[1])

    def close(self) -> None:
        """Jobs go on without the sweep."""


def _job_name(run: Path) -> str:
    return f"megak3-sweep-{hashlib.sha256(bytes(run.resolve())).hexdigest()[:12]}"


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    """The user's defaults must not hide jobs, nor a surrounding job's variables reach the new ones."""
    dropped = ("SQUEUE_", "SLURM_")
    environment = {x: value for x, value in os.environ.items() if not x.startswith(dropped) or x in _KEPT}
    return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
