"""Starts the runs that the search wants, and records how they end."""

import fcntl
import logging
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from megak3.checkpoint.choice import FOLDER
from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError, TrainingError
from megak3.scaling.base import corpora_of, refuse_changes
from megak3.scaling.outcome import LOG, RECIPE, final_loss, last_words
from megak3.scaling.recipe_file import changes_for, source
from megak3.scaling.record import Record, write
from megak3.scaling.space import Trial

logger = logging.getLogger("megak3")

ATTEMPTS = 2  # in a row that save no step. The second rules out a bad node or a worn-out worker


class Runner(Protocol):
    jobs: int

    def active(self, runs: list[Path]) -> set[Path]:
        """Those that are queued or running."""

    def start(self, run: Path) -> None: ...

    def wait(self) -> None:
        """Until a run may have ended."""

    def close(self) -> None: ...


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    with (out / ".lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ConfigError(f"another sweep is at work in {out}; stop it, or name another --out") from None
        yield


class Driver:
    def __init__(self, record: Record, base: Recipe, out: Path, runner: Runner) -> None:
        self.record, self.base, self.out, self.runner = record, base, out, runner

    def folder(self, trial: Trial) -> Path:
        return self.out / "runs" / trial.name

    def complete(self, wanted: Callable[[], list[Trial]], *, keep_checkpoints: bool) -> None:
        """Until `wanted`, which may look at the record's losses, names only runs that have ended."""
        record, crashed = self.record, dict[Trial, str]()
        started, failures = dict[Trial, tuple[str, int]](), Counter[Trial]()
        while trials := [x for x in wanted() if x not in record.losses and x not in crashed]:
            active, news = self.runner.active(list(map(self.folder, trials))), False
            # The longest first, so that the last ones do not run alone.
            for trial in sorted(trials, key=lambda x: (record.space.flops(x), x.steps), reverse=True):
                if (run := self.folder(trial)) in active:
                    continue
                if self._collect(trial, keep_checkpoints):
                    news = True
                    continue
                if trial in started:
                    saved, log_size = started.pop(trial)
                    failures[trial] = 0 if _marks(run)[0] > saved else failures[trial] + 1
                    if failures[trial] >= ATTEMPTS:
                        crashed[trial], news = last_words(run, log_size), True
                        logger.warning("%s crashed: %s", trial.name, crashed[trial])
                        continue
                    logger.info("%s stopped early, and starts again", trial.name)
                if len(active) < self.runner.jobs:
                    write(run / RECIPE, source(record, trial, "One run of a sweep."))
                    started[trial] = _marks(run)
                    self.runner.start(run)
                    active.add(run)
            if not news:
                self.runner.wait()
        if crashed:
            trial, reason = next(iter(crashed.items()))
            raise TrainingError(
                f"{len(crashed)} run(s) crashed, and a crash is no data point. The first: {reason}\n"
                f"Its log is {self.folder(trial) / LOG}. Finished runs are kept, and the same command tries "
                "these again; --data.micro-batch and the --memory flags may change"
            )

    def _collect(self, trial: Trial, keep_checkpoints: bool) -> bool:
        record, run = self.record, self.folder(trial)
        if (loss := final_loss(run, record.identity | changes_for(record, trial))) is None:
            return False
        now = corpora_of(self.base)
        if changed := {name: record.identity[name] for name in now if record.identity[name] != now[name]}:
            shutil.rmtree(run)  # nothing says which of the two it read
            refuse_changes(self.out, changed, now)
        if not keep_checkpoints:
            shutil.rmtree(run / FOLDER, ignore_errors=True)
        record.losses[trial] = loss
        record.save(self.out)
        verdict = "ran" if trial.steps <= 2 else "diverged" if math.isinf(loss) else f"loss {loss:.4f}"
        logger.info("%3d  %s: %s", len(record.losses), trial.name, verdict)
        return True


def _marks(run: Path) -> tuple[str, int]:
    """Its newest checkpoint, and the length of its log."""
    size = 0
    with suppress(FileNotFoundError):
        size = (run / LOG).stat().st_size
    return max((path.name for path in (run / FOLDER).glob("step-*")), default=""), size
