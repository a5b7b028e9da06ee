"""Starts workers on a cluster, through datatrove's Slurm and Ray executors."""

import importlib.util
import logging
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from megak3.errors import ConfigError

logger = logging.getLogger(__name__)

_POLL = 2.0  # seconds
_PLAIN = re.compile(r"[\w.,:=@%&|*/\[\]+-]+", re.A)


def require_sbatch_options(options: Iterable[str]) -> None:
    if odd := [x for x in options if not re.match(r"[a-z][a-z-]*(=.|\Z)", x)]:
        raise ConfigError(f"--executor.sbatch {odd[0]!r} is no option of the form name or name=value")


@dataclass(frozen=True)
class Executor:
    """Where the workers run. On a cluster, every node must see the input and --out under the same paths."""

    kind: Literal["local", "slurm", "ray"] = "local"
    """`slurm` submits a job array of --workers tasks. `ray` joins this node's cluster, or RAY_ADDRESS."""
    partition: str | None = None
    """Slurm's."""
    time: str = "24:00:00"
    """Slurm's limit for a worker."""
    memory_gb: int = 4
    """To ask of Slurm or Ray for each worker."""
    sbatch: tuple[str, ...] = ()
    """More options for sbatch, without their dashes, as in account=lab."""

    def __post_init__(self) -> None:
        if self.kind != "slurm" and (self.partition or self.sbatch):
            raise ConfigError("--executor.partition and --executor.sbatch need --executor.kind slurm")
        if self.memory_gb < 1:
            raise ConfigError(f"--executor.memory-gb {self.memory_gb} must be at least 1")
        if self.kind == "slurm" and not self.partition:
            raise ConfigError("--executor.kind slurm needs --executor.partition; `sinfo` lists them")
        require_sbatch_options(self.sbatch)
        if odd := [x for x in (str(self.partition), self.time, *self.sbatch) if not _PLAIN.fullmatch(x)]:
            raise ConfigError(f"--executor: datatrove's script cannot hold {odd[0]!r}; give a plain word")
        needed = {"local": [], "slurm": ["datatrove"], "ray": ["datatrove", "ray"]}[self.kind]
        if not all(map(importlib.util.find_spec, needed)):
            extra = "ray" if self.kind == "ray" else "curate"
            raise ConfigError(f"--executor.kind {self.kind} needs an extra: pip install 'megak3[{extra}]'")
        if self.kind == "slurm" and not shutil.which("sbatch"):
            raise ConfigError("--executor.kind slurm needs sbatch on the PATH; run this on a login node")

    def run(
        self, serve: Callable[[int], None], workers: int, logs: Path, finished: Callable[[], int], count: int
    ) -> None:
        """Calls `serve(worker)` for each, until they end or `count` shards are finished."""
        from loguru import logger as datatrove_logger

        datatrove_logger.disable("datatrove")
        settings = {
            "pipeline": [partial(_step, serve, os.getcwd())],
            "tasks": workers,
            "logging_dir": str(logs),
            "mem_per_cpu_gb": self.memory_gb,
        }
        if self.kind == "slurm":
            self._on_slurm(settings, lambda: finished() == count)
        else:
            _on_ray(settings, finished)

    def _on_slurm(self, settings: dict[str, Any], all_finished: Callable[[], bool]) -> None:
        from datatrove.executor import SlurmPipelineExecutor

        if not re.fullmatch(r"[\w./+=@,-]+", logs := settings["logging_dir"]):
            raise ConfigError(
                f"datatrove's Slurm script cannot hold the path {logs!r}; choose a plainer --out"
            )
        executor = SlurmPipelineExecutor(
            **settings,
            time=self.time,
            partition=str(self.partition),
            job_name="megak3",
            qos="",
            max_array_size=-1,
            env_command=f'export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"',
            sbatch_args=dict(option.partition("=")[::2] for option in self.sbatch),
        )
        vars(executor)["launch_merge_stats"] = tuple  # that job would outlive the folder of logs
        try:
            executor.launch_job()
        except subprocess.CalledProcessError as error:
            raise ConfigError("sbatch refused the job; check the --executor flags and --workers") from error
        job = str(executor.job_id)
        logger.info("Slurm job %s has %d worker(s)", job, settings["tasks"])
        try:
            while not all_finished() and _is_queued(job):
                time.sleep(_POLL)
        finally:  # also the tasks that have yet to start
            subprocess.run(["scancel", "--quiet", job], check=False)
        while _is_queued(job):
            time.sleep(_POLL)


def _is_queued(job: str) -> bool:
    """A controller that does not answer has not ended the job."""
    reply = subprocess.run(["squeue", "--noheader", "--jobs", job], capture_output=True, text=True)
    return "Invalid job id" not in reply.stderr if reply.returncode else bool(reply.stdout.strip())


def _on_ray(settings: dict[str, Any], poll: Callable[[], object]) -> None:
    import ray
    from datatrove.executor import RayPipelineExecutor

    if ours := not ray.is_initialized():
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise ConfigError("no Ray cluster answers; run `ray start --head`, or set RAY_ADDRESS") from error
    thread = ThreadPoolExecutor(1)
    try:
        running = thread.submit(RayPipelineExecutor(**settings).run)
        while not wait([running], _POLL).done:
            poll()
        running.result()
    finally:
        if ours:
            ray.shutdown()
        thread.shutdown(wait=False)


def _step(serve: Callable[[int], None], directory: str, data: object, rank: int, world_size: int) -> None:
    os.chdir(directory)  # the user's paths may be relative
    serve(rank)
