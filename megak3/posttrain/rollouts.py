"""The feed of RL and of on-policy distillation: episodes that the live model plays."""

import json
import logging
import math
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megak3.checkpoint import RunDirectory
from megak3.checkpoint.choice import checkpoints_in, step_of
from megak3.data import load_tokenizer
from megak3.engine.recipe import Recipe
from megak3.engine.record import changes
from megak3.engine.spare import SpareMemory
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import open_weights
from megak3.hf.side_files import VOCABULARIES, side_files, stops_in
from megak3.inference import Engine
from megak3.inference.checks import check_generation
from megak3.inference.stages import largest
from megak3.kernels.backend import report_slow_path
from megak3.layers import Batch
from megak3.model import Model
from megak3.model.architecture import Adapt
from megak3.posttrain import journal, paused
from megak3.posttrain.batches import Document, micro_batches, pack, spread, with_reference, with_teachers
from megak3.posttrain.checks import folder_like, warn_of_dropout, warn_of_mistakes
from megak3.posttrain.episode import Group
from megak3.posttrain.exchange import from_all, from_first, is_first
from megak3.posttrain.policy import PolicyGradient
from megak3.posttrain.problems import Problems, budget_of
from megak3.posttrain.sampler import Sampler
from megak3.posttrain.tally import all_failed, shares, tally
from megak3.posttrain.task import Task
from megak3.posttrain.teachers import Teachers
from megak3.posttrain.workers import Workers

logger = logging.getLogger("megak3")

_VERSION = 2  # in version 1, an episode is one turn
WORKERS = 64


def reinforcement(recipe: Recipe, task: Task, objective: PolicyGradient | None = None) -> Recipe:
    """`recipe`, changed to learn from the task's rewards, or from its teachers if it has any."""
    domains = tuple(sorted({prompt.domain_name for prompt in (*task.prompts, *task.held_out)} - {""}))
    objective = replace(objective or PolicyGradient(), domains=domains)
    if type(objective) is PolicyGradient:  # a subclass may give its own sums
        objective = replace(objective, logs_mismatch=True)
    if bool(getattr(objective, "kl", 0)) != bool(task.reference):
        raise ConfigError("the task's reference and PolicyGradient's kl need each other; set both or neither")
    adapt = partial(_adapt, recipe.adapt)
    return replace(recipe, feed=partial(Rollouts, task, domains), objective=objective, adapt=adapt)


def _adapt(first: Adapt | None, model: Model) -> None:
    """Parts that get no gradient here must not wither under weight decay."""
    if first:
        first(model)
    check_generation(model)
    model.freeze(p for idle in (model.head.mtp, model.vision) if idle for p in idle.parameters())


class Rollouts:
    """Between steps every rank knows all paused groups, so any layout can take them up."""

    def __init__(self, task: Task, domains: Sequence[str], recipe: Recipe, model: Model) -> None:
        self.task, self.domains, self.recipe, self.model, self.mesh = task, domains, recipe, model, model.mesh
        if task.missing:
            raise ConfigError(f"the task's prompts come from {task.missing}, which does not exist")
        self.per_step = groups_per_step(task, recipe)
        check_generation(model, task.draft)
        stored = recipe.tokenizer_dir or (recipe.init_from and open_weights(recipe.init_from).tokenizer_dir)
        if not (spec := task.tokenizer or stored):
            raise ConfigError("the task needs a tokenizer: name one, or --init-from a model that has one")
        self.tokenizer = load_tokenizer(spec)
        # Checkpoints take all of this folder's files, so it must not be a run or a checkpoint itself.
        self.tokenizer_dir = Path(spec) if any(Path(spec, x).is_file() for x in VOCABULARIES) else None
        shared = self.tokenizer_dir or folder_like(self.tokenizer, spec, recipe)
        self.problems = Problems(task, recipe, self.tokenizer, sees_images=model.config.vision is not None)
        if self.mesh.rank == 0:
            warn_of_mistakes(task, recipe)
            warn_of_dropout(model)
        self._own_stop = {prompt.stop(self.tokenizer) for prompt in self.problems.prompts}
        self.stop = self._own_stop | {*([] if task.tokenizer else stops_in(side_files(Path(spec))))}
        self.identity = {"task.prompts (checksum)": self.problems.checksum, "task.samples": task.samples}
        model.head.known = self.tokenizer.vocab_size  # so that its log-probabilities are the sampler's
        self._taught = list(dict.fromkeys(task.teachers.values()))
        scorers = [*self._taught, *[task.reference] * bool(task.reference)]
        self.teachers = Teachers(scorers, recipe, model, shared)  # type: ignore[arg-type]
        self._route_shape = _route_shape(model) if task.replay_routes else None
        self.pool: list[Group] = []
        self.begun, self.batch, self.idle = 0, 0, False
        self.directory: RunDirectory | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._workers: Workers | None = None
        self._engine: Engine | None = None
        self._metrics: dict[str, float] = {}
        self._first, self._told_idle, self._failing = True, False, 0

    def attach(self, directory: RunDirectory) -> None:
        self.directory = directory

    def borrow(self, spare: SpareMemory) -> None:
        self.teachers.spare = spare

    def train(self, step: int) -> list[Batch]:
        began, mesh = time.perf_counter(), self.mesh
        if self._first:
            self._check_agreement()
        self._tidy()
        self.batch = step
        skipped = sum(last - first + 1 for first, last in self.recipe.recovery.ranges if last == step - 1)
        with self._generating() as engine:
            if skipped:  # the paused groups are what the first of those batches would learn from
                self.pool, self.begun = [], self.begun + skipped * self.per_step
            while len(self.pool) < math.ceil(self.per_step / self.task.finish):
                self.pool.append(self.problems.training(self.begun, step))
                self.begun += 1
            counts = self._play(engine, self.pool, self.per_step)
        played = {x.number: x for x in self._own(self.pool)}
        judged = largest([int(x.judged and x.number in played) for x in self.pool], mesh.device, mesh.dp)
        chosen = [group for group, ready in zip(self.pool, judged, strict=True) if ready][: self.per_step]
        places = {group.number: place for place, group in enumerate(chosen)}
        left = from_all([x.stored() for n, x in played.items() if n not in places], mesh.dp, mesh.device)
        self.pool = sorted((self.problems.opened(x) for each in left for x in each), key=lambda x: x.number)
        own = {places[number]: group for number, group in played.items() if number in places}
        sums = self._report("train", list(own.values()), counts)
        self._failing = self._failing + 1 if all_failed(sums) else 0
        # With no reward to tell episodes apart, the optimizer would scale rounding noise up to a whole step.
        self.idle = not (sums["signal"] or self._taught) and type(self.recipe.objective) is PolicyGradient
        if self.idle and not self._told_idle and mesh.rank == 0:
            logger.warning("Step %d is the first to change no weight, since no prompt's rewards differ", step)
            self._told_idle = True
        waiting = sums.get("waiting", 0) / mesh.dp.size
        self._metrics = shares(sums) | {name: x for name, x in sums.items() if name.startswith("judge_")}
        self._metrics |= {
            "seconds_generating": time.perf_counter() - began - waiting,
            "seconds_waiting": waiting,
        }
        if sums.get("queued", 0) > mesh.dp.size and waiting > self._metrics["seconds_generating"] / 4:
            report_slow_path(
                "RL", "it waits for tools or rewards; the task's `workers` runs more of them at once"
            )
        return self._batches(own)

    def metrics(self) -> dict[str, Tensor]:
        values = torch.tensor(list(self._metrics.values()), dtype=torch.float64).to(self.mesh.device)
        self.mesh.world.all_reduce(values, "max").wait()  # the ranks' clocks differ
        return dict(zip(self._metrics, values, strict=True))

    def valid(self) -> Iterator[list[Batch]]:
        size = self.recipe.data.global_batch
        numbers = range(min(len(self.task.held_out), self.recipe.eval.batches * size))
        if not numbers:
            return
        own: list[Group] = []
        with self._generating() as engine:
            for start in range(0, len(numbers), size):
                groups = [self.problems.held_out(n, self.batch) for n in numbers[start : start + size]]
                self._play(engine, groups, len(groups), ["episodes"])
                own += self._own(groups)
        self._report("valid", own, {})
        for start in range(0, len(numbers), size):
            yield self._batches({x.number: x for x in own if start <= x.number < start + size})

    def state(self) -> dict[str, Any]:
        pool, budgets = [group.stored() for group in self.pool], list(self.problems.budgets.items())
        state = {"version": _VERSION, "begun": self.begun, "batch": self.batch, "stop": sorted(self.stop)}
        state["aims"] = self._aims()
        return json.loads(
            json.dumps(state | {"pool": pool, "budgets": budgets, "terms": self.problems.terms()})
        )

    def restore(self, state: dict[str, Any]) -> None:
        if not state or state.get("version") not in (1, _VERSION) or "pool" not in state:
            raise CheckpointError(
                "the checkpoint holds no rollouts that this megak3 can resume; use --init-from"
            )
        # A checkpoint's files may name more stop ids than those that the run began with.
        self.stop = set(state.get("stop", self._own_stop))
        self.begun, self.batch = state["begun"], state.get("batch", 0)
        self.problems.budgets = dict(state.get("budgets", ()))
        if state["version"] == 1:
            self.pool = [self.problems.migrated(number, *progress) for number, progress in state["pool"]]
        else:
            self.pool = list(map(self.problems.opened, json.loads(json.dumps(state["pool"]))))
        if changed := list(changes(state.get("terms", {}), self.problems.terms())):
            # A group must not compare old rewards with new, nor an environment get another's state.
            self.pool = [self.problems.training(group.number, group.born) for group in self.pool]
            if self.mesh.rank == 0:
                again = f". The {len(self.pool)} paused prompt(s) begin again" * bool(self.pool)
                logger.warning("Changed: %s%s", "; ".join(changed), again)
        now = self._aims()
        before = {name: aim for name, aim in state.get("aims", {}).items() if name in now}
        if self.mesh.rank == 0 and (changed := list(changes(before, now))):
            logger.warning("Changed: %s", "; ".join(changed))

    def close(self) -> None:
        self.teachers.close()
        self.teachers.spare.close()
        if self._workers:
            self._workers.close()
        if self._scratch:
            self._scratch.cleanup()
        self._workers = self._engine = self._scratch = None

    def _aims(self) -> dict[str, str]:
        """What decides the loss, but not the episodes, so paused ones outlast a change."""
        task = self.task
        teachers = {key: str(path) for key, path in sorted(task.teachers.items(), key=str)}
        aims = {"the task's teachers": str(teachers), "the task's reference": str(task.reference)}
        aims["the task's replay_routes"] = str(task.replay_routes)
        return aims | {f"the model in {path}": mark for path, mark in self.teachers.marks.items()}

    @contextmanager
    def _generating(self) -> Iterator[Engine]:
        """The cache exists only in here."""
        with self.teachers.spare.offloaded():
            self._engine = engine = self._engine or self._new_engine()
            engine.wake()
            self._measure(engine)
            yield engine
            engine.sleep()

    def _new_engine(self) -> Engine:
        task, data = self.task, self.recipe.data
        groups = math.ceil(math.ceil(self.per_step / task.finish) / self.mesh.dp.size)
        return Engine(
            self.model,
            cache_tokens=task.cache_tokens,
            host_tokens=task.host_tokens,
            sequences=None if task.cache_tokens else groups * task.samples,
            vocabulary=self.tokenizer.vocab_size,
            max_length=data.seq_len,
            draft=task.draft,
            eager_prefill=True,
            routes=bool(self._route_shape),
        )

    def _measure(self, engine: Engine) -> None:
        wanted = self.problems.unmeasured()
        size = max(1, self.recipe.data.global_batch // max(1, self.task.measure))
        if wanted and self.batch > 1 and self.begun:
            raise ConfigError(
                "the task's measure needs the starting model; set it in a new run, with --init-from"
            )
        for start in range(0, len(wanted), size):
            if self.mesh.rank == 0 and start % (size * 16) == 0:
                logger.info("Measuring budgets: %d/%d prompts", start, len(wanted))
            groups = list(map(self.problems.trial, wanted[start : start + size]))
            self._play(engine, groups, len(groups), [])
            tally(self._own(groups), {}, self.mesh, strict=not start)
            found = from_all(
                [(x.number, budget_of(x)) for x in self._own(groups)], self.mesh.dp, self.mesh.device
            )
            # A prompt whose episodes all failed keeps the limit that they had.
            self.problems.budgets |= {n: x or self.recipe.data.seq_len for each in found for n, x in each}

    def _own(self, groups: Sequence[Group]) -> Sequence[Group]:
        return groups[self.mesh.dp.index :: self.mesh.dp.size]

    def _play(
        self,
        engine: Engine,
        groups: Sequence[Group],
        wanted: int,
        scored: Collection[str] = ("episodes", "groups"),
    ) -> dict[str, float]:
        counts = getattr(self.task.group_reward, "counts", Counter())
        before, folder = Counter(counts), (self._root(), paused.folder_of(self.batch))
        sampler = Sampler(self.task, engine, self._threads(), groups, self.stop, folder, scored)
        sampler.run(wanted)
        queued = sampler.counts["queued"] + self._threads().take_queued()
        grown = {f"judge_{name}": count - before[name] for name, count in counts.items()}
        return from_first([{**sampler.counts, **grown, "queued": queued}], self.mesh)[0]

    def _threads(self) -> Workers:
        self._workers = self._workers or Workers(self.task.workers or WORKERS)
        return self._workers

    def _root(self) -> Path:
        if self.directory:
            return self.directory.path
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="megak3-")
        return Path(self._scratch.name)

    def _check_agreement(self) -> None:
        own = self.problems.checksum
        if sum(largest([own, -own], self.mesh.device, self.mesh.world)):
            raise ConfigError(
                "the ranks have different prompts, or another order of them. Each runs the recipe by itself, "
                "so seed its random numbers, and sort what comes from a set or a folder"
            )

    def _tidy(self) -> None:
        """Delete the paused environments that neither the pool nor a checkpoint needs."""
        first, self._first, directory = self._first, False, self.directory
        if first and directory and self.mesh.rank == 0:
            journal.forget_rollouts(directory.path, self.batch)
        if not self.task.environment:  # whatever `finish` is: an earlier job may have paused some
            return
        if self.mesh.rank == 0:
            steps = [*map(step_of, checkpoints_in(directory.path)), directory.begun] if directory else []
            kept = {self.batch, *map(self.recipe.recovery.batch, steps)}
            paused.prune(self._root(), kept, self.problems, self._threads())
        largest([0], self.mesh.device, self.mesh.world)  # nobody may pause into a folder that is still to go

    def _report(self, kind: str, own: Sequence[Group], counts: dict[str, float]) -> dict[str, float]:
        every, kept = self.task.rollouts_every, self.task.rollouts_kept
        if self.directory and is_first(self.mesh) and every and (kind == "valid" or self.batch % every == 0):
            journal.write_rollouts(self.directory.path, kind, self.batch, self.mesh.dp.index, own)
            if kept and self.mesh.rank == 0:
                journal.prune_rollouts(self.directory.path, kind, self.batch, kept)
        # At the start that is a fault in the recipe. Later it may be a service that soon comes back.
        strict = kind == "train" and (self.batch == 1 or self._failing + 1 >= self.recipe.max_skipped)
        return tally(own, counts, self.mesh, strict=strict)

    def _batches(self, groups: dict[int, Group]) -> list[Batch]:
        """This replica's micro-batches, given its own groups by their places among all."""
        documents, mesh = [], self.mesh
        for place, group in groups.items():
            prompt = group.rules.prompt
            domain = self.domains.index(prompt.domain_name) if prompt.domain_name else len(self.domains)
            teacher = self._taught.index(self.task.teacher(prompt)) if self._taught else 0  # type: ignore[arg-type]
            for n, (episode, advantage) in enumerate(zip(group.episodes, group.advantages(), strict=True)):
                if advantage is not None and episode.reward is not None:
                    at, last = place * len(group.episodes) + n, len(episode.segments) - 1
                    documents += [
                        Document(at, segment, advantage, episode.reward, domain if k == last else -1, teacher)
                        for k, segment in enumerate(episode.segments)
                    ]
        rows = micro_batches(spread(documents, mesh), self.recipe.data.micro_batch, mesh)
        batches = [pack(row, mesh, self._route_shape) for row in rows]
        if self.task.reference:
            batches = with_reference(batches, rows, self.teachers, self.task.reference)
        return with_teachers(batches, rows, self.teachers, self._taught)


def _route_shape(model: Model) -> tuple[int, int] | None:
    if len(counts := {router.config.top_k for router in model.number_routers()}) > 1:
        logger.warning("Routes are not replayed, since the MoE layers differ in top_k: %s", sorted(counts))
    return model.routes_shape() if len(counts) == 1 else None


def groups_per_step(task: Task, recipe: Recipe) -> int:
    count, rest = divmod(recipe.data.global_batch, task.samples)
    if rest:
        raise ConfigError(
            f"data.global_batch={recipe.data.global_batch} must be a multiple of the task's "
            f"samples={task.samples}"
        )
    if task.cache_tokens is not None and task.cache_tokens < recipe.data.seq_len:
        raise ConfigError(
            f"the task's cache_tokens={task.cache_tokens} must be at least data.seq_len={recipe.data.seq_len}"
        )
    if recipe.curriculum or recipe.data.train:
        raise ConfigError("a task brings its own prompts; leave out data.train and the curriculum")
    return count
