"""A whole run: start or resume, then step, validate, log and save until the end or a signal."""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import torch

from megak3.checkpoint import RunDirectory
from megak3.engine.capacity import check_training_fits
from megak3.engine.clock import Clock
from megak3.engine.health import ruin, weights_rms
from megak3.engine.history import History
from megak3.engine.initial import describe
from megak3.engine.launch import join_job, world_size
from megak3.engine.layouts import check_stages
from megak3.engine.metrics import Metrics, Sink, check_loggers
from megak3.engine.monitor import Monitor
from megak3.engine.recipe import Recipe
from megak3.engine.resuming import outset
from megak3.engine.stopping import Save, Termination
from megak3.engine.warmup import ready_trainer
from megak3.engine.watchdog import watched
from megak3.errors import TrainingError

logger = logging.getLogger("megak3")


def train(recipe: Recipe, out: str | os.PathLike[str], *, timeout: float = 0) -> None:
    """Train into the directory `out`, or go on from its newest whole checkpoint. Every rank calls this.

    With a `timeout`, the process exits once the job has made no progress for that many seconds.
    """
    with watched(out, timeout) as meter, ExitStack() as stack:
        start = outset(recipe, Path(out))
        recipe = start.recipe
        check_stages(recipe, world_size(), recipe.last_step)  # earlier ones, once we know where we resume
        check_loggers(recipe.log)
        label, _ = describe(recipe)
        mesh = stack.enter_context(join_job(recipe.layout, recipe.device, timeout=timeout, meter=meter))
        check_training_fits(recipe, mesh)
        trainer = ready_trainer(recipe, mesh)
        stack.callback(lambda: trainer.feed.close())  # a rollback replaces the feed
        directory = stack.enter_context(RunDirectory(Path(out), mesh.world, keep=recipe.checkpoint.keep))
        Run(History(trainer, directory, start, label)).loop()


class Run:
    def __init__(self, history: History) -> None:
        self.history, self.trainer, self.directory = history, history.trainer, history.directory
        self.recipe, self.mesh = history.recipe, history.trainer.mesh
        self.monitor = Monitor(self.trainer)
        size = sum(piece.data.nbytes for pieces in history.state.values() for piece in pieces)
        self.clock = Clock(self.recipe, self.directory, size)
        self.rollbacks = 0, 0  # the step gone back to, and how many times in a row

    def loop(self) -> None:
        recipe, history, path = self.recipe, self.history, self.directory.path
        if problem := ruin(history.health.rms):
            self._give_up(f"at step {history.step}, {problem}")
        if history.step >= recipe.last_step:
            if went_back := history.outset.from_step is not None:
                history.announce()
                with self.monitor.logs(path, history.step, history.record):
                    pass  # opening them drops the later steps' lines
            self._refuse_a_bad_end()
            if went_back:
                history.write(ended="finished" if history.step >= recipe.steps else "stop_at")
            flag = "--steps" if history.step >= recipe.steps else "or drop --stop-at"
            self._say(f"{path} is already at step {history.step}; raise {flag} to train further")
            return
        if recipe.curriculum:
            check_stages(recipe, self.mesh.world.size, history.step + 1)
        self._say(self._summary())
        history.announce()
        history.reserve()
        with (
            self.monitor.logs(path, history.step, history.record) as log,
            Termination(self.directory.peers) as termination,
        ):
            self.trainer.before_update, ended = termination.close, None
            while not ended:
                ended = self._advance(log, termination)
            with self.mesh.meter.doing("saving"):
                self.directory.wait()
        self._refuse_a_bad_end()
        history.write(ended=ended)
        self._say(f"Saved step {history.step} in {path}")
        if ended == "time limit":
            history.warn("Stopped ahead of Slurm's time limit (SLURM_JOB_END_TIME); the same command goes on")

    def _advance(self, log: Sink, termination: Termination) -> str | None:
        """One step, and all that follows from it. Returns why the run ends here, if it does."""
        recipe = self.recipe
        metrics, (signalled, late, due) = self._step(termination)
        log(metrics)
        self.directory.poll()
        step, every = self.history.step, recipe.checkpoint.every
        ends = {
            "finished": step == recipe.steps,
            "stop_at": step == recipe.last_step,
            "signal": signalled,
            "time limit": late,
        }
        ended = next((reason for reason, holds in ends.items() if holds), None)

        problem = self._trouble(last=step == recipe.last_step)
        if not problem and (ended or due or (every and step % every == 0)):
            with self.mesh.meter.doing("saving"):
                problem = self._save()
        if not problem:
            return ended
        self._recover(f"at step {step}, {problem}")
        return "signal" if signalled else "time limit" if late else None

    def _step(self, termination: Termination) -> tuple[Metrics, list[float]]:
        """Train and validate. Also says if any rank was signalled, is short of time, or wants a save."""
        recipe, history, clock = self.recipe, self.history, self.clock
        step, began = history.step + 1, time.monotonic()

        def wishes() -> list[float]:
            return [termination.requested, clock.time_is_up(step), clock.save_is_due()]

        def after_training() -> list[float]:
            clock.note_step(time.monotonic() - began)
            return wishes()

        with termination.window(self._rescue()):
            metrics, agreed = self.monitor.step(step, after_training)
        history.step = step
        history.skipped = 0 if math.isfinite(metrics["grad_norm"]) else history.skipped + 1
        if history.skipped:
            metrics["skipped"] = True
            history.warn(f"step {step} was skipped: its gradient is not finite")
        if (batch := history.recipe.recovery.batch(step)) != step:
            metrics["batch"] = batch
        if any(stage.after == step - 1 for stage in recipe.curriculum):
            history.health.losses = []  # another mix or length has another level
        history.health.observe(step, metrics, recipe.recovery.spike)

        if recipe.validates(step):
            began = time.monotonic()
            with termination.window(self._rescue()), self.mesh.meter.doing("validating"):
                metrics |= self.trainer.validate()
                termination.close()
                clock.validation = time.monotonic() - began
                largest = torch.tensor(wishes(), dtype=torch.float64, device=self.mesh.device)
                self.mesh.world.all_reduce(largest, "max").wait()
                agreed = largest.tolist()
            history.health.observe_validation(metrics)
        return metrics, agreed

    def _save(self) -> str | None:
        """Save this step, or else say what is wrong with it."""
        rms = weights_rms(self.trainer.zero, self.mesh)
        if not (problem := ruin(rms)):
            self.history.health.note_save(self.history.step, rms)
            self.history.saver()()
            self.clock.note_save()
        return problem

    def _rescue(self) -> Save | None:
        """What to do if SIGTERM comes and the next save is too far off."""
        if (step := self.history.step) == self.history.health.saved:
            return None
        save = self.history.saver()

        def rescue(agreed: Callable[[], bool]) -> None:
            self.history.warn(f"SIGTERM: saving step {step} now, in case the work in hand cannot finish")
            save(agreed=agreed)

        return rescue

    def _trouble(self, *, last: bool) -> str | None:
        """Why the run cannot go on from this step. A spike that is only to be reported is reported here."""
        health, recovery = self.history.health, self.recipe.recovery
        if health.not_finite >= self.recipe.max_skipped or (last and health.not_finite > 1):
            return (
                f"{health.not_finite} steps in a row, up to {self.history.step}, "
                "had a non-finite loss or gradient"
            )
        if not health.suspect:
            return None
        spike = f"the loss has been above {health.limit(recovery.spike):.4g} for {health.suspect} steps"
        if recovery.rollbacks and health.suspect >= recovery.patience:
            return spike
        if health.suspect == recovery.patience or (last and health.suspect > 1):
            self.history.warn(
                f"At step {self.history.step}, {spike}. The last good checkpoint is kept; to go back, add "
                f"--recovery.from-step {health.good} --recovery.skip {self._batches_since_good()}"
            )
        return None

    def _recover(self, problem: str) -> None:
        history, allowed = self.history, self.recipe.recovery.rollbacks
        good, skip = history.health.good, self._batches_since_good()
        done = self.rollbacks[1] if self.rollbacks[0] == good else 0
        if done >= allowed:
            self._give_up(problem + (f", after {done} rollback(s)" if done else ""), skip)
        self.rollbacks = good, done + 1
        history.warn(f"Going back to step {good} and leaving out batches {skip}: {problem}")
        history.roll_back(skip)

    def _give_up(self, problem: str, skip: str | None = None) -> NoReturn:
        good = self.history.health.good
        if good == self.history.step:  # the first release saved such states without looking
            way = "choose an earlier checkpoint with --recovery.from-step"
            raise TrainingError(f"{problem}; {way if good else 'look at --init-from or --model.init-std'}")
        self.history.set_aside(good)
        origin = f"resumes from step {good}, the last good one" if good else "starts again from step 1"
        other = f", or other data with --recovery.skip {skip}" if skip else ""
        raise TrainingError(f"{problem}. The same command {origin}: try a lower --optimizer.lr{other}")

    def _refuse_a_bad_end(self) -> None:
        if self.history.step >= self.recipe.steps and self.history.health.not_finite:
            raise TrainingError(
                f"the last step, {self.history.step}, had a non-finite loss or gradient. Its checkpoint is "
                f"saved, and may be sound; to go back, add --recovery.from-step {self.history.health.good}"
            )

    def _batches_since_good(self) -> str:
        batch = self.history.recipe.recovery.batch
        return f"{batch(self.history.health.good + 1)}-{batch(self.history.step)}"

    def _summary(self) -> str:
        size, mesh, step = self.trainer.model.size, self.mesh, self.history.step
        start = f"Resuming after step {step}" if step else "Starting"
        axes = ", ".join(
            f"{group.axis} {group.size}" for group in (mesh.pp, mesh.dp, mesh.cp, mesh.tp, mesh.ep)
        )
        return (
            f"{start}: {size.parameters:,} parameters ({size.active:,} active) in {self.recipe.dtype}, "
            f"on {mesh.world.size} {mesh.device.type} rank(s) ({axes})"
        )

    def _say(self, message: str) -> None:
        if self.mesh.rank == 0:
            logger.info("%s", message)
