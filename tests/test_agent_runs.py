"""Multi-turn RL on the real engine: no layout, restart or slow tool changes its result."""

import os
import random
import signal
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from megak3 import (
    CheckpointConfig,
    DataConfig,
    Layout,
    OptimizerConfig,
    Recipe,
    load_model,
    train,
)
from megak3.checkpoint.choice import checkpoints_in
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.layers import IGNORE
from megak3.model import K3_SMALL
from megak3.parallel import Mesh
from megak3.posttrain import Context, Environment, PolicyGradient, Prompt, Task, reinforcement
from tests.ranks import run_ranks
from tests.runs import metrics
from tests.test_rl import MICRO, TASK, assert_same_run, bases, rl, trainer_of  # noqa: F401


class Diary(Environment):
    """Keeps the replies, in a file while it is paused. It answers after a random while."""

    def __init__(self, prompt, fatal=None):
        super().__init__(prompt)
        self.text, self.turns, self.fatal = "", 0, fatal

    def step(self, turn):
        time.sleep(random.SystemRandom().random() / 50)
        if self.fatal and len(checkpoints_in(self.fatal)) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        self.text, self.turns = self.text + turn.content, self.turns + 1
        return "xy"[len(self.text) % 2] if self.turns < 3 else None

    def reward(self, trajectory):
        return self.text.count("a") / 4

    def pause(self, folder):
        (folder / "text").write_text(self.text)
        return self.turns

    async def resume(self, state, folder):
        self.text, self.turns = (folder / "text").read_text(), state


def agent(bases, fatal=None, **changes):  # noqa: F811
    prompts = [Prompt(x) for x in ("x", "y", "xx")]
    task = Task(prompts, None, prompts, 2, 0.5, environment=partial(Diary, fatal=fatal))
    settings = {"data": DataConfig(seq_len=32, global_batch=4), "checkpoint": CheckpointConfig(1, keep=2)}
    return rl(bases, task, **settings | changes)


@pytest.fixture(scope="module")
def whole(bases, tmp_path_factory):  # noqa: F811
    train(agent(bases, checkpoint=CheckpointConfig(0)), out := tmp_path_factory.mktemp("whole"))
    return out


def test_a_kill_in_mid_episode_resumes_to_the_same_result(bases, whole, tmp_path):  # noqa: F811
    with pytest.raises(RuntimeError, match=r"exits: \[-9\]"):
        run_ranks(1, train, agent(bases, fatal=tmp_path), tmp_path)
    assert any(x.read_text() for x in (tmp_path / "paused").glob("00000002/*/files/text"))
    train(agent(bases), tmp_path)
    assert_same_run(tmp_path, whole, 1e-10)
    assert max(line["turns"] for line in metrics(whole)) == 3
    assert sorted(os.listdir(tmp_path / "rollouts")) == sorted(os.listdir(whole / "rollouts"))
    assert sorted(os.listdir(whole / "paused")) == ["00000003", "00000004"]


@pytest.mark.parametrize(
    "layout", [Layout(pp=2, tp=2, ep=2), Layout(cp=2, ep=4, zero=2)], ids=["pp-tp", "dp-cp"]
)
def test_layouts_give_one_processs_run(layout, bases, whole, tmp_path):  # noqa: F811
    run_ranks(4, train, agent(bases, layout=layout, stop_at=2), tmp_path)
    train(agent(bases), tmp_path)
    assert_same_run(tmp_path, whole, 1e-8)


def shuffled_by_rank(bases, out):  # noqa: F811
    prompts = [Prompt("x"), Prompt("y")][:: 1 - 2 * torch.distributed.get_rank()]
    with pytest.raises(ConfigError, match="ranks have different prompts"):
        train(rl(bases, Task(prompts, None, (), 2, environment=Diary), layout=Layout(pp=2)), out)


def test_ranks_whose_prompts_differ_are_refused(bases, tmp_path):  # noqa: F811
    run_ranks(2, shuffled_by_rank, bases, tmp_path)


def test_a_small_cache_changes_nothing_and_later_turns_reuse_their_prefix(bases):  # noqa: F811
    recipe = agent(bases)
    task = recipe.feed.args[0]
    feeds = [trainer_of(rl(bases, replace(task, cache_tokens=n), data=recipe.data)).feed for n in (None, 32)]
    for step in 1, 2:
        roomy, tight = ([x.tokens.tolist() for x in feed.train(step)] for feed in feeds)
        assert roomy == tight
    feed = trainer_of(rl(bases, replace(task, finish=1), data=recipe.data)).feed
    feed.train(1)
    assert feed._engine.prefilled <= 4 * (2 + 2 * 2)  # a prompt, and twice a stop token and a letter


def test_drafted_rollouts_are_on_policy_and_carry_their_routes(bases):  # noqa: F811
    recipe = agent(bases)
    task = replace(recipe.feed.args[0], draft=2, finish=1)
    trainer = trainer_of(rl(bases, task, data=recipe.data, model=replace(MICRO.model, mtp=True)))
    for batch in trainer.feed.train(1):
        assert batch.extras["routes"].min() >= 0
        free = replace(batch, extras={})
        for each in batch, free:
            log_probs = trainer.model.head.log_probs(trainer.model.hidden(each), batch.targets)
            torch.testing.assert_close(batch.extras["old_log_prob"], log_probs, rtol=0, atol=1e-10)


def test_equal_rewards_move_no_weight(bases):  # noqa: F811
    task = replace(TASK, reward=lambda *_: 0.1, samples=3, finish=1, prompts=[Prompt("x")], held_out=())
    trainer = trainer_of(rl(bases, task, data=DataConfig(seq_len=64, global_batch=3), dtype="float32"))
    before = {name: x.clone() for name, x in trainer.model.state_dict().items()}
    assert trainer.step(1)["cut_off"] == 0
    with trainer.model.inference():
        torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


def test_the_kl_term_is_measured_against_the_reference(bases):  # noqa: F811
    data = DataConfig(seq_len=12, global_batch=4, micro_batch=4)
    base = replace(MICRO, data=data, init_from=bases / "ab")
    trainer = trainer_of(reinforcement(base, replace(TASK, reference=bases / "c"), PolicyGradient(kl=0.5)))
    (batch,), reference = trainer.feed.train(1), load_model(bases / "c", dtype="float64")
    generated = batch.targets != IGNORE
    gap = (
        reference.head.log_probs(reference.hidden(replace(batch, extras={})), batch.targets)
        - batch.extras["old_log_prob"]
    )[generated]
    assert float(trainer.backprop([batch])["kl"]) == pytest.approx(
        float((gap.exp() - gap - 1).mean().detach())
    )


class Chatter(Environment):
    def reset(self):
        self.tokens = [*self.prompt.text.encode()]
        return Context(self.tokens, 24)

    def step(self, turn):
        self.tokens = [*self.tokens, *turn.tokens, *b" Go on. "]
        return Context(self.tokens, 24) if len(self.tokens) < 100 else None

    def reward(self, trajectory):
        return sum(self.tokens) % 2


def chatting(recipe, device, **changes):
    task = Task([Prompt("Some text. ")], environment=Chatter, tokenizer="bytes", **changes)
    trainer = Trainer(reinforcement(recipe, task), Mesh(device=device))
    trainer.initialize()
    return trainer


@torch.no_grad()
def log_probs_of(model, batch):
    batch = batch.to(model.mesh.device)
    return model.head.log_probs(model.hidden(batch), batch.targets)[batch.targets != IGNORE].double().cpu()


def sampled_log_probs(batch):
    return batch.extras["old_log_prob"][batch.targets != IGNORE].double().cpu()


def test_under_qat_the_sampler_rounds_wherever_the_trainer_does():
    model = replace(MICRO.model, moe=replace(MICRO.model.moe, expert_width=32, latent_size=32))
    data = DataConfig(seq_len=160, global_batch=2, micro_batch=2)
    trainer = chatting(replace(MICRO, model=model, data=data, qat=True), "cpu", samples=2)
    (batch,) = trainer.feed.train(1)
    torch.testing.assert_close(
        sampled_log_probs(batch), log_probs_of(trainer.model, batch), rtol=0, atol=1e-10
    )


SMALL = Recipe(
    replace(K3_SMALL, num_layers=4),
    DataConfig(seq_len=160, global_batch=16, micro_batch=16),
    OptimizerConfig(lr=1e-5),
)


@pytest.mark.gpu
@pytest.mark.parametrize("qat", [False, True])
def test_replayed_routes_bring_the_trainer_closer_to_the_sampler(qat):
    def mismatch(replay):
        trainer = chatting(replace(SMALL, qat=qat), "cuda", replay_routes=replay)
        results = [trainer.step(step) for step in (1, 2)]
        assert all(x["turns"] >= 3 and x["cache_hits"] > 0.5 for x in results)
        assert not (replay and any(x["masked"] for x in results))
        return sum(float(x["mismatch"]) for x in results) / 2

    replayed = mismatch(True)
    assert replayed < mismatch(False) / 2
    assert qat or replayed < 0.02  # QAT's floor is higher: see the next test


@pytest.mark.gpu
@pytest.mark.parametrize("qat", [False, True])
def test_the_sampler_is_as_close_to_float64_as_the_trainer(qat):
    """Under QAT, bfloat16's noise flips MXFP8 roundings, which triples both distances, in plain torch too."""
    trainer = chatting(replace(SMALL, qat=qat), "cuda")
    (batch,) = trainer.feed.train(1)
    exact = chatting(replace(SMALL, qat=qat, dtype="float64"), "cpu").model
    exact.load_state_dict(trainer.model.state_dict())
    expected = log_probs_of(exact, batch)
    sampled, trained = sampled_log_probs(batch), log_probs_of(trainer.model, batch)
    assert (sampled - expected).abs().mean() < 1.25 * (trained - expected).abs().mean()
