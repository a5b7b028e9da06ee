"""Runs on this machine. A worker trains one run after another, so CUDA starts and kernels load only once."""

import fcntl
import gc
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from megak3.engine.launch import pick_device
from megak3.engine.run import train
from megak3.engine.watchdog import DEFAULT_TIMEOUT
from megak3.errors import Megak3Error, TrainingError
from megak3.processes import follow_parent, usable_cores
from megak3.recipes import load_recipe
from megak3.scaling.outcome import LOG, RECIPE

Explain = Callable[[Exception], str | None]


@dataclass
class _Worker:
    process: Any
    pipe: Connection
    run: Path | None = None


class Local:
    def __init__(self, jobs: int | None, gpus: int, explain: Explain) -> None:
        """Workers are dealt out to `gpus` GPUs. `explain` words an error that needs no traceback."""
        cores = usable_cores()
        self.jobs, self._explain = jobs or gpus or cores, explain
        self._threads = int(os.environ.get("OMP_NUM_THREADS", max(1, cores // self.jobs)))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = (visible.split(",") if visible else list(map(str, range(gpus))))[:gpus]
        self._workers: dict[int, _Worker] = {}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, "megak3.cli.guards"])

    def active(self, runs: list[Path]) -> set[Path]:
        for slot, worker in list(self._workers.items()):
            try:
                if worker.pipe.poll():
                    worker.run = worker.pipe.recv()
            except (EOFError, OSError):
                self._workers.pop(slot).process.join()
        return {worker.run for worker in self._workers.values() if worker.run}

    def start(self, run: Path) -> None:
        for slot in (
            set(range(self.jobs)) - self._workers.keys()
        ):  # all at once: idle ones get ready meanwhile
            ours, theirs = self._context.Pipe()
            gpu = self._gpus[slot % len(self._gpus)] if self._gpus else None
            arguments = theirs, dict(os.environ), gpu, self._threads, self._explain
            self._workers[slot] = _Worker(self._context.Process(target=_serve, args=arguments), ours)
            self._workers[slot].process.start()
            theirs.close()
        worker = next(worker for _, worker in sorted(self._workers.items()) if not worker.run)
        worker.run = run
        with suppress(OSError):  # it has died, which `active` will see
            worker.pipe.send(run)

    def wait(self) -> None:
        wait([worker.pipe for worker in self._workers.values()])

    def close(self) -> None:
        """Runs in progress save first."""
        for worker in self._workers.values():
            worker.pipe.close()
            if worker.process.pid:
                worker.process.terminate()
        for worker in self._workers.values():
            if worker.process.pid:
                worker.process.join()
        self._workers = {}


def _serve(
    pipe: Connection, environment: dict[str, str], gpu: str | None, threads: int, explain: Explain
) -> None:
    follow_parent(lambda: os.kill(os.getpid(), signal.SIGTERM))  # so that its run saves
    os.environ.update(environment)
    torch.set_num_threads(threads)
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("megak3").setLevel(logging.INFO)
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        with suppress(Exception):  # the first run meets the error again, and has a log for it
            torch.zeros(1, device=pick_device("cuda"))
    compiled: set[object] = set()
    with suppress(EOFError, OSError):
        while _train(pipe.recv(), compiled, explain):
            gc.collect()
            if torch.cuda.is_initialized():  # other workers may share the GPU
                torch.cuda.empty_cache()
            pipe.send(None)
    os._exit(0)


def _train(run: Path, compiled: set[object], explain: Explain) -> bool:
    """Whether this process is still fit for another run."""
    with (run / LOG).open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        fcntl.lockf(log, fcntl.LOCK_EX)  # a killed sweep's worker may still be saving this run
        sys.orig_argv = ["megak3", "train", str(run / RECIPE), "--out", str(run)]  # for run.json
        warm_up = os.environ.get("MEGAK3_WARM_UP")
        try:
            recipe = load_recipe(str(run / RECIPE))
            if recipe.model in compiled:
                os.environ["MEGAK3_WARM_UP"] = "0"
            compiled.add(recipe.model)
            train(recipe, run, timeout=DEFAULT_TIMEOUT)
        except Exception as error:
            if message := str(error) if isinstance(error, Megak3Error) else explain(error):
                print(f"megak3 train: {message}", file=sys.stderr)
            else:
                traceback.print_exc()
            return isinstance(error, TrainingError)
        finally:
            os.environ.pop("MEGAK3_WARM_UP", None)
            os.environ.update({"MEGAK3_WARM_UP": warm_up} if warm_up else {})
            sys.stdout.flush()
            sys.stderr.flush()
    return True
