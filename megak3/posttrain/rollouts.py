"""The feed of RL and of on-policy distillation: responses that the live model writes."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from megak3.data import load_tokenizer
from megak3.data.agreement import common_tokenizer
from megak3.data.order import draw, shuffled
from megak3.engine.forward import forward_pass
from megak3.engine.load import load_share
from megak3.engine.recipe import Recipe
from megak3.errors import CheckpointError, ConfigError, TrainingError
from megak3.hf import open_weights
from megak3.hf.side_files import side_files, stops_in
from megak3.inference.checks import check_generation
from megak3.inference.generation import Sample, generate
from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing
from megak3.layers import IGNORE, Batch
from megak3.model import Architecture, Model, k3_block
from megak3.model.architecture import Adapt
from megak3.parallel import Group
from megak3.posttrain.policy import PolicyGradient
from megak3.posttrain.task import Prompt, Task
from megak3.progress import advance

_VERSION = 1
_TRAIN, _VALID, _ORDER = range(3)  # independent random numbers


def reinforcement(recipe: Recipe, task: Task, objective: PolicyGradient | None = None) -> Recipe:
    """`recipe`, changed to learn from the task's rewards, or from its teachers if it has any."""
    domains = tuple(sorted({prompt.domain for prompt in (*task.prompts, *task.held_out)} - {""}))
    return replace(
        recipe,
        feed=partial(Rollouts, task, domains),
        objective=replace(objective or PolicyGradient(), domains=domains),
        adapt=partial(_adapt, recipe.adapt),
    )


def _adapt(first: Adapt | None, model: Model) -> None:
    """Parts that get no gradient here must not wither under weight decay."""
    if first:
        first(model)
    layout = model.mesh.layout
    if split := [f"layout.{axis}={n}" for axis in ("pp", "tp", "cp") if (n := getattr(layout, axis)) > 1]:
        raise ConfigError(f"RL runs under data and expert parallelism only, not {', '.join(split)}")
    check_generation(model)
    model.freeze(p for idle in (model.head.mtp, model.vision) if idle for p in idle.parameters())


@dataclass
class _Group:
    """The responses to the run's `number`th prompt."""

    number: int
    prompt: Prompt
    samples: list[Sample]
    rewards: list[float] | None = None
    """Set once all samples are done."""

    def progress(self) -> list[Any]:
        return [self.rewards, [[s.tokens, s.log_probs, s.stopped] for s in self.samples]]

    def take(self, progress: list[Any]) -> None:
        self.rewards, samples = progress
        for sample, saved in zip(self.samples, samples, strict=True):
            sample.tokens, sample.log_probs, sample.stopped = saved


class _Response(NamedTuple):
    prompt: Prompt
    sample: Sample
    reward: float
    advantage: float


class Rollouts:
    """Every rank knows all groups in progress and generates for its share, so any layout can resume them."""

    def __init__(self, task: Task, domains: Sequence[str], recipe: Recipe, model: Model) -> None:
        self.task, self.domains, self.recipe, self.model, self.dp = (
            task,
            domains,
            recipe,
            model,
            model.mesh.dp,
        )
        self.per_step, rest = divmod(recipe.data.global_batch, task.samples)
        if rest:
            raise ConfigError(
                f"data.global_batch={recipe.data.global_batch} must be a multiple of the task's "
                f"samples={task.samples}"
            )
        if task.cache_tokens is not None and task.cache_tokens < recipe.data.seq_len:
            raise ConfigError(
                f"the task's cache_tokens={task.cache_tokens} must be at least "
                f"data.seq_len={recipe.data.seq_len}"
            )
        if recipe.curriculum or recipe.data.train:
            raise ConfigError("a task brings its own prompts; leave out data.train and the curriculum")
        stored = recipe.tokenizer_dir or (recipe.init_from and open_weights(recipe.init_from).tokenizer_dir)
        if not (spec := task.tokenizer or stored):
            raise ConfigError("the task needs a tokenizer: name one, or --init-from a model that has one")
        self.tokenizer = load_tokenizer(spec)
        self.tokenizer_dir = Path(spec) if Path(spec).is_dir() else None
        self.stop, digest = set(), 0
        for prompt in (*task.prompts, *task.held_out):
            self.stop.add(prompt.stop(self.tokenizer))
            ids = self._encode(prompt)
            digest = zlib.crc32(repr(ids).encode(), digest)
        self._own_stop = set(self.stop)
        self.stop |= {*([] if task.tokenizer else stops_in(side_files(Path(spec))))}
        self.identity = {"task.prompts (checksum)": digest, "task.samples": task.samples}
        self.teachers = {path: self._teacher(path) for path in task.teachers.values()}
        for each in (model, *self.teachers.values()):  # so that their log-probabilities are the sampler's
            each.head.known = self.tokenizer.vocab_size
        self.pool: list[_Group] = []
        self.begun = 0

    def train(self, step: int) -> list[Batch]:
        skipped = sum(last - first + 1 for first, last in self.recipe.recovery.ranges if last == step - 1)
        self.begun += skipped * self.per_step
        while len(self.pool) < math.ceil(self.per_step / self.task.finish):
            self.pool.append(self._group(self.begun))
            self.begun += 1
        self._generate(self.pool, self.per_step)
        chosen = {g.number: g for g in [g for g in self.pool if g.rewards is not None][: self.per_step]}
        self.pool = [group for group in self.pool if group.number not in chosen]
        return self._batches(list(chosen.values()))

    def valid(self) -> Iterator[list[Batch]]:
        size, seed = self.recipe.data.global_batch, self.recipe.seed
        prompts = self.task.held_out[: self.recipe.eval.batches * size]
        groups = [_Group(n, x, self._samples(x, [draw(seed, _VALID, n)])) for n, x in enumerate(prompts)]
        for start in range(0, len(groups), size):
            self._generate(some := groups[start : start + size], len(some))
            yield self._batches(some)

    def state(self) -> dict[str, Any]:
        pool = [[group.number, group.progress()] for group in self.pool]
        state = {"version": _VERSION, "begun": self.begun, "pool": pool, "stop": sorted(self.stop)}
        return json.loads(json.dumps(state))

    def restore(self, state: dict[str, Any]) -> None:
        if not state or state.get("version") != _VERSION:
            raise CheckpointError(
                "the checkpoint holds no rollouts that this megak3 can resume; use --init-from"
            )
        # A checkpoint's files may name more stop ids than those that the run began with.
        self.stop = set(state.get("stop", self._own_stop))
        self.begun, self.pool = state["begun"], [self._group(number) for number, _ in state["pool"]]
        for group, (_, progress) in zip(self.pool, state["pool"], strict=True):
            group.take(progress)

    def close(self) -> None:
        self.teachers.clear()

    def _teacher(self, path: str | Path) -> Model:
        weights, vocabulary = open_weights(path), self.model.config.vocab_size
        common_tokenizer([self.tokenizer_dir, weights.tokenizer_dir])
        if weights.config.vocab_size != vocabulary:
            raise ConfigError(f"the teacher {path} has {weights.config.vocab_size} tokens, not {vocabulary}")
        weights.drop_mtp()
        # A stock teacher stays stock. Any other gets the student's block, and if need be its `adapt`.
        block = k3_block if weights.label == {} else self.recipe.block
        adapted = weights.label and weights.label != Architecture(weights.config, block).describe()[0]
        adapt = self.recipe.adapt if adapted else None
        return load_share(weights, self.model.mesh, getattr(torch, self.recipe.dtype), block, adapt)

    def _encode(self, prompt: Prompt) -> list[int]:
        ids, room = prompt.encode(self.tokenizer), self.recipe.data.seq_len
        if not 0 < len(ids) < room:
            raise ConfigError(
                f"the prompt {str(prompt.text)[:40]!r} has {len(ids)} tokens; it needs at least one, "
                f"and room for a response within data.seq_len={room}"
            )
        return ids

    def _group(self, number: int) -> _Group:
        prompts, seed = self.task.prompts, self.recipe.seed
        epoch, index = divmod(number, len(prompts))
        prompt = prompts[shuffled(index, len(prompts), draw(seed, _ORDER, epoch))]
        keys = [draw(seed, _TRAIN, number, each) for each in range(self.task.samples)]
        return _Group(number, prompt, self._samples(prompt, keys))

    def _samples(self, prompt: Prompt, keys: list[int]) -> list[Sample]:
        ids = self._encode(prompt)
        limit = int(min(self.task.allowance(prompt), self.recipe.data.seq_len - len(ids)))
        return [Sample(ids, limit, key) for key in keys]

    def _generate(self, groups: list[_Group], wanted: int) -> None:
        """Go on until `wanted` of the groups are done, over all ranks."""
        busy = [group for group in groups if group.rewards is None]
        own, device = busy[self.dp.index :: self.dp.size], self.model.mesh.device

        def done() -> list[_Group]:
            return [group for group in own if all(sample.done for sample in group.samples)]

        def enough() -> bool:
            count = torch.tensor([len(done())])
            if self.dp.size > 1:
                self.dp.all_reduce(count := upload(count, device)).wait()
            return len(groups) - len(busy) + int(count) >= wanted

        samples, known = [s for group in own for s in group.samples], self.tokenizer.vocab_size
        room = self.task.cache_tokens
        generate(self.model, samples, stop=self.stop, until=enough, vocabulary=known, cache_tokens=room)
        for group in done():
            group.rewards = [self._reward(group.prompt, sample) for sample in group.samples]
        for rank, theirs in enumerate(_gather([group.progress() for group in own], self.dp, device)):
            for group, progress in zip(busy[rank :: self.dp.size], theirs, strict=True):
                group.take(progress)

    def _reward(self, prompt: Prompt, sample: Sample) -> float:
        if not sample.stopped:
            return -1.0
        reward = self.task.reward(prompt, prompt.read(sample.tokens[:-1], self.tokenizer))
        advance()
        if not (isinstance(reward, SupportsFloat) and math.isfinite(reward)):
            raise TrainingError(
                f"the reward function gave {reward!r} for {str(prompt.text)[:40]!r}, not a finite number"
            )
        return float(reward)

    def _batches(self, groups: list[_Group]) -> list[Batch]:
        """This replica's micro-batches. All replicas get as many, if need be with nothing in them."""
        responses = []
        for group in groups:
            rewards = group.rewards or []
            pairs = zip(group.samples, rewards, strict=True)
            responses += [_Response(group.prompt, s, r, r - sum(rewards) / len(rewards)) for s, r in pairs]
        size, own = self.recipe.data.micro_batch, responses[self.dp.index :: self.dp.size]
        starts = range(0, math.ceil(len(responses) / self.dp.size), size)
        return [self._micro_batch(own[start : start + size]) for start in starts]

    def _micro_batch(self, responses: list[_Response]) -> Batch:
        batch = self._pack(responses)
        if not self.teachers:
            return batch
        lengths, scores = torch.tensor(batch.packing.lengths), torch.zeros(batch.packing.tokens).double()
        for path, teacher in self.teachers.items():  # each runs on all ranks, which share its experts
            taught = [self.task.teacher(response.prompt) == path for response in responses]
            part = self._pack([r for r, own in zip(responses, taught, strict=True) if own])
            (log_probs,) = forward_pass(teacher, [part], partial(_log_probs, teacher))
            if any(taught):
                scores[torch.tensor(taught).repeat_interleave(lengths)] = log_probs.cpu().double()
        return replace(batch, extras={**batch.extras, "teacher_log_prob": scores})

    def _pack(self, responses: list[_Response]) -> Batch:
        """One document for each response. With none, a single token that has no target."""
        rows: list[tuple[int, int, float, float, float, int]] = []
        for prompt, sample, reward, advantage in responses:
            domain = self.domains.index(prompt.domain) if prompt.domain else len(self.domains)
            rows += [(token, IGNORE, 0, 0, 0, -1) for token in sample.prompt[:-1]]
            steps = zip([sample.prompt[-1], *sample.tokens], sample.tokens, sample.log_probs, strict=False)
            rows += [(*each, advantage, reward, -1) for each in steps]
            rows[-1] = (*rows[-1][:-1], domain)
        columns = torch.tensor(rows or [(0, IGNORE, 0, 0, 0, -1)], dtype=torch.float64).T.contiguous()
        extras = dict(zip(("old_log_prob", "advantage", "reward", "domain"), columns[2:], strict=True))
        lengths = [len(r.sample.prompt) + len(r.sample.tokens) - 1 for r in responses]
        return Batch(columns[0].long(), columns[1].long(), Packing.padded(lengths, columns.shape[1]), extras)


def _log_probs(model: Model, sources: list[Tensor], batch: Batch) -> Tensor:
    return model.head.log_probs(model.head(sources, batch), batch.targets)


def _gather(value: Any, group: Group, device: torch.device) -> list[Any]:
    """Every member's JSON value."""
    if group.size == 1:
        return [value]
    text = json.dumps(value).encode()
    group.all_reduce(longest := torch.tensor([len(text)], device=device), "max").wait()
    own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    group.all_gather(everyone := own.new_empty(group.size * len(own)), own).wait()
    return [json.loads(row.tobytes()) for row in everyone.cpu().view(group.size, -1).numpy()]
