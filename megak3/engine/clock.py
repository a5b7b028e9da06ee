"""Saves by elapsed time, and a stop ahead of Slurm's time limit. Any one rank's clock decides for all."""

import math
import os
import time
from collections import deque

from megak3.checkpoint import RunDirectory
from megak3.data.agreement import warn
from megak3.engine.recipe import Recipe

EXIT_SECONDS = 10.0
SLOW_DISK = 1e8  # bytes a second for each rank, until a save has been measured


class Clock:
    def __init__(self, recipe: Recipe, directory: RunDirectory, state_bytes: int) -> None:
        self.recipe, self.directory, self.state_bytes = recipe, directory, state_bytes
        self.end = _job_end()
        self.validation: float | None = None
        """Seconds that the last one took."""
        self._steps: deque[float] = deque(maxlen=8)
        self._saved = time.monotonic()

    def note_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def note_save(self) -> None:
        self._saved = time.monotonic()

    def save_is_due(self) -> bool:
        """Whether one more step would leave more than `checkpoint.minutes` of work unsaved."""
        if self.directory.busy:  # a slow disk must not make every step wait for a save
            self.note_save()
            return False
        return time.monotonic() - self._saved + max(self._steps) > 60 * self.recipe.checkpoint.minutes

    def time_is_up(self, step: int) -> bool:
        """Whether the step after `step`, and a save of it, might not end in time."""
        needed = max(self._steps)
        if self.recipe.validates(step + 1):
            guess = needed * self.recipe.eval.batches / 2
            needed += guess if self.validation is None else self.validation
        save = self.directory.save_seconds or self.state_bytes / SLOW_DISK
        return time.time() + 1.1 * needed + 2 * save + EXIT_SECONDS > self.end  # it may queue behind another


def _job_end() -> float:
    text = os.environ.get("SLURM_JOB_END_TIME", "0")
    if not text.isdecimal() or 0 < int(text) < time.time():  # as when the limit was raised after the start
        warn(f"SLURM_JOB_END_TIME={text} is not a time to come, so the run will not stop ahead of it")
        return math.inf
    return int(text) or math.inf
