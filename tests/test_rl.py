"""RL and distillation: the objective, the rollouts, and their independence of layout and restarts."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from megak3 import (
    CheckpointConfig,
    DataConfig,
    EvalConfig,
    Layout,
    OptimizerConfig,
    Recipe,
    load_model,
    train,
)
from megak3.checkpoint.choice import checkpoints_in
from megak3.checkpoint.format import Checkpoint
from megak3.cli import main
from megak3.data import load_tokenizer
from megak3.engine.initial import with_initial_weights
from megak3.engine.trainer import Trainer
from megak3.errors import CheckpointError, ConfigError, DataError, TrainingError
from megak3.kernels.packing import Packing
from megak3.layers import IGNORE, Batch
from megak3.model import K3_SMALL
from megak3.parallel import Mesh
from megak3.posttrain import PolicyGradient, Prompt, Task, draft_training, reinforcement
from tests import architecture_recipes, micro_recipe
from tests.equivalence import RaggedFeed, row
from tests.ranks import run_ranks
from tests.runs import metrics, stored_state

MICRO = micro_recipe.recipe()
PROMPTS = [
    Prompt("xy"[n % 2] * (1 + n % 3), domain="xy"[n % 2], effort="low", budget=2 + n) for n in range(6)
]


def share_of_a(prompt, reply):
    return reply.content.count("a") / max(1, len(reply.content))


TASK = Task(PROMPTS, share_of_a, PROMPTS[:3], samples=2, finish=0.5, multiples={"low": 1.5})


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Two models: one writes a few of the letters a and b, and the other has begun to learn c."""
    folder = tmp_path_factory.mktemp("rl")
    for name, words, steps in (("ab", ["a", "bb", "ba", "abab", "b", "aabba"], 20), ("c", ["cc"], 3)):
        (folder / "text.jsonl").write_text("".join(f'{{"text": "{p}{w}"}}\n' for p in "xy" for w in words))
        main(["prepare", str(folder / "text.jsonl"), "--tokenizer", "bytes", "--out", str(folder / "text")])
        data = DataConfig((folder / "text",), seq_len=48, global_batch=1)
        recipe = replace(
            MICRO, data=data, optimizer=OptimizerConfig(lr=0.15), checkpoint=CheckpointConfig(10)
        )
        train(replace(recipe, steps=steps), folder / name)
    return folder


def rl(bases, task=TASK, **changes):
    settings = {"data": DataConfig(seq_len=12, global_batch=4, micro_batch=1), "init_from": bases / "ab"}
    return reinforcement(replace(MICRO, **settings | changes), task)


def trainer_of(recipe):
    recipe, weights = with_initial_weights(recipe)
    trainer = Trainer(recipe, Mesh())
    trainer.initialize(weights)
    return trainer


@pytest.mark.parametrize("signal", ["advantage", "teacher_log_prob"])
def test_the_objective_token_by_token(signal):
    ratios = torch.tensor([1.0, 0.6, 1.9, 0.4, 2.5, 0.4, 2.5, 1e300, 7.0], dtype=torch.float64)
    advantages = torch.tensor([0.5, -9.0, 9.0, 1.0, 1.0, -1.0, -1.0, 1.0, 1.0], dtype=torch.float64)
    log_probs = torch.full((9,), -3.0, dtype=torch.float64, requires_grad=True)
    extras = {
        "old_log_prob": -3 - ratios.log(),
        "reward": torch.ones(9),
        "domain": torch.tensor([-1] * 8 + [0]),
    }
    extras[signal] = advantages if signal == "advantage" else advantages - 3

    def head(sources, batch):
        return None

    head.log_probs = lambda hidden, targets: log_probs
    objective, batch = PolicyGradient(penalty=0.1, teacher_clip=2), replace(row([9], 0), extras=extras)
    loss, masked, *_ = objective.sums(head, [], batch)
    used = advantages if signal == "advantage" else advantages.clamp(-2, 2)
    gains = [r * a if 0.5 <= r <= 2 else 0 for r, a in zip(ratios[:8].tolist(), used.tolist(), strict=False)]
    logs = ratios[:8].log().tolist()
    assert masked == 5 and objective.counts(batch)[0] == 8
    assert loss.item() == pytest.approx(sum(0.1 * x * x for x in logs) - sum(gains))
    slopes = [0.2 * x - gain for x, gain in zip(logs, gains, strict=True)]
    assert torch.autograd.grad(loss, log_probs)[0].tolist() == pytest.approx([*slopes, 0])


def test_rollouts_are_on_policy_and_rewarded_within_their_budgets(bases):
    task = replace(TASK, prompts=[Prompt("xx", effort="low", budget=2)], samples=16, finish=1)
    trainer = trainer_of(rl(bases, task, data=DataConfig(seq_len=12, global_batch=16, micro_batch=16)))
    (batch,), tokenizer = trainer.feed.train(1), load_tokenizer("bytes")
    log_probs = trainer.model.head.log_probs(trainer.model.hidden(batch), batch.targets)
    torch.testing.assert_close(batch.extras["old_log_prob"], log_probs, rtol=0, atol=1e-10)
    rewards = []
    for first, *response in (x.tolist() for x in batch.targets.split(batch.packing.lengths)):
        assert first == IGNORE and len(response) <= 3
        text = tokenizer.decode(response[:-1])
        rewards.append(text.count("a") / max(1, len(text)) if response[-1] == tokenizer.eos_id else -1)
    assert min(rewards) == -1 and max(rewards) > 0
    advantages = batch.extras["advantage"][batch.extras["domain"] >= 0]
    assert advantages.tolist() == pytest.approx([reward - sum(rewards) / 16 for reward in rewards])


def test_ids_without_text_are_neither_sampled_nor_trained():
    task = replace(TASK, tokenizer="bytes", samples=8)
    data, model = (
        DataConfig(seq_len=12, global_batch=32, micro_batch=32),
        replace(MICRO.model, vocab_size=384),
    )
    trainer = trainer_of(reinforcement(replace(MICRO, model=model, data=data), task))
    (batch,), head = trainer.feed.train(1), trainer.model.head
    hidden, weight = trainer.model.hidden(batch).detach().requires_grad_(), head.weight.requires_grad_(False)
    assert 256 < batch.targets.max() < 288
    actual, generated = head.log_probs(hidden, batch.targets), batch.targets != IGNORE
    torch.testing.assert_close(batch.extras["old_log_prob"], actual, rtol=0, atol=1e-10)
    expected = (hidden @ weight[:288].T).log_softmax(1)[generated, batch.targets[generated]]
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), hidden) for x in (actual, expected)))


def test_rollouts_stop_where_the_models_files_say_and_keep_to_that(bases, tmp_path):
    main(["export", str(bases / "ab"), str(base := tmp_path / "base")])
    (base / "generation_config.json").write_text(f'{{"eos_token_id": [{ord("a")}]}}')
    feed = trainer_of(rl(bases, init_from=base)).feed
    ends = [x.tolist() for batch in feed.train(1) for x in batch.targets.split(batch.packing.lengths)]
    assert any(x[-1] == ord("a") for x in ends) and not any(ord("a") in x[:-1] for x in ends)
    other = trainer_of(rl(bases)).feed
    other.restore(feed.state())
    assert other.stop == feed.stop


def test_rl_raises_the_reward(bases):
    task = replace(TASK, held_out=PROMPTS * 16, samples=8, finish=0.8)
    data = DataConfig(seq_len=12, global_batch=32, micro_batch=32)
    trainer = trainer_of(
        rl(bases, task, data=data, steps=12, eval=EvalConfig(), optimizer=OptimizerConfig(0.03))
    )
    before = trainer.validate()["valid_reward"]
    for step in range(1, 13):
        trainer.step(step)
    assert trainer.validate()["valid_reward"] > before + 0.4


def test_each_response_is_scored_by_its_own_teacher(bases):
    teachers = {"x": bases / "c", ("x", "low"): bases / "ab", "y": bases / "c"}
    recipe = rl(
        bases, replace(TASK, teachers=teachers), data=DataConfig(seq_len=12, global_batch=12, micro_batch=12)
    )
    (batch,) = trainer_of(recipe).feed.train(1)
    models = {
        ord("x"): load_model(bases / "ab", dtype="float64"),
        ord("y"): load_model(bases / "c", dtype="float64"),
    }
    columns = (batch.tokens, batch.targets, batch.extras["teacher_log_prob"])
    for tokens, targets, scores in zip(*(x.split(batch.packing.lengths) for x in columns), strict=True):
        log_probs, generated = models[int(tokens[0])](tokens[None])[0].log_softmax(1), targets != IGNORE
        torch.testing.assert_close(
            scores[generated], log_probs[generated].gather(1, targets[generated, None])[:, 0]
        )


def test_a_teacher_is_built_as_it_was_trained(bases, tmp_path, caplog):
    block, adapt = architecture_recipes.block, architecture_recipes.hooked().adapt
    made = {bases / "c": {}, tmp_path / "block": {"block": block}}
    made[tmp_path / "both"] = {"block": block, "adapt": adapt}
    data = DataConfig((bases / "text",), seq_len=48, global_batch=1)
    for path in list(made)[1:]:
        train(replace(MICRO, data=data, steps=1, **made[path]), path)
    task = replace(TASK, teachers=dict(zip("xyz", made, strict=True)))
    teachers = Trainer(rl(bases, task, block=block, adapt=adapt), Mesh()).feed.teachers
    assert "another architecture" not in caplog.text
    tokens = torch.tensor([*b"xabba"])
    for path, how in made.items():
        expected = load_model(path, dtype="float64", **how)(tokens[None])[0].log_softmax(1)[range(5), tokens]
        torch.testing.assert_close(
            teachers.log_probs(path, [Batch(tokens, tokens, Packing([5]))]), [expected]
        )
    with pytest.raises(CheckpointError, match="not stock K3"):
        Trainer(rl(bases, task), Mesh())


@pytest.mark.parametrize("source", [False, True])
def test_a_draft_for_random_weights_gets_a_warning(source, bases, tmp_path, caplog):
    recipe = replace(MICRO, feed=RaggedFeed, steps=1, init_from=bases / "ab" if source else None)
    train(draft_training(recipe, 2), tmp_path)
    assert ("random, frozen weights" in caplog.text) != source


@pytest.mark.parametrize("stage", ["rl", "draft"])
def test_a_stage_freezes_what_the_recipe_does_and_its_own_part(stage, bases):
    def experts(model):
        return {p for name, p in model.named_parameters() if ".experts." in name}

    changes = {"model": replace(MICRO.model, mtp=True), "adapt": lambda model: model.freeze(experts(model))}
    if stage == "rl":
        recipe = rl(bases, **changes)
    else:
        recipe = draft_training(replace(MICRO, feed=RaggedFeed, **changes), 2)
    trainer = trainer_of(recipe)
    model, before = trainer.model, {p: p.clone() for p in trainer.model.parameters()}
    trainer.step(1)
    with model.inference():
        changed = {p for p, old in before.items() if not p.equal(old)}
    mtp = set(model.head.mtp.parameters())
    own = set(before) - mtp if stage == "rl" else mtp
    assert own & experts(model)
    matrices = {p for p in own if p.ndim == 2 and len(p) > 1}
    assert matrices <= changed <= own - experts(model)


def assert_same_run(actual, expected, tolerance):
    torch.testing.assert_close(metrics(actual), metrics(expected), rtol=tolerance, atol=tolerance / 100)
    torch.testing.assert_close(
        stored_state(actual), stored_state(expected), rtol=tolerance, atol=tolerance / 100
    )


@pytest.mark.parametrize("distil", [False, True], ids=["rewards", "teachers"])
def test_a_run_resumes_its_paused_rollouts_exactly_and_on_two_ranks(distil, bases, tmp_path):
    task = (
        replace(TASK, teachers={"x": checkpoints_in(bases / "ab")[1], "y": bases / "c"}) if distil else TASK
    )
    whole, parts, ranks = (tmp_path / name for name in ("whole", "parts", "ranks"))
    train(rl(bases, task), whole)
    train(rl(bases, task, stop_at=1), parts)
    pool = Checkpoint(checkpoints_in(parts)[0]).meta["feed"]["pool"]
    assert any(x["phase"] == "writing" and x["segments"][0][1][0][1] for g in pool for x in g["episodes"])
    train(rl(bases, task), parts)
    assert_same_run(parts, whole, 0)
    run_ranks(2, train, rl(bases, task, stop_at=3, layout=Layout(ep=2, zero=2)), ranks)
    train(rl(bases, task), ranks)
    assert_same_run(ranks, whole, 1e-8)


def test_a_resume_names_what_else_decides_the_loss(bases, tmp_path, caplog):
    def said(step, path, objective, **changes):
        caplog.clear()
        task = replace(TASK, teachers=dict.fromkeys("xy", path), reference=path, **changes)
        train(reinforcement(rl(bases, stop_at=step), task, objective), tmp_path / "run")
        return [x for x in caplog.messages if x.startswith("Changed") and "stop_at" not in x]

    first, second, link = (
        PolicyGradient(kl=0.1),
        PolicyGradient([0.5, 3], np.float32(0.5), kl=0.7),
        tmp_path / "teacher",
    )
    link.symlink_to(bases / "ab")
    assert said(1, link, first) == said(2, link, first) == []
    link.unlink()
    link.symlink_to(bases / "c")
    (only,) = said(3, link, first)
    assert f"the model in {link} was step" in only
    text = " ".join(said(4, bases / "c", second, replay_routes=False))
    named = ["teachers was", "reference was", "replay_routes was True", "kl was 0.1 and is now 0.7", "ratios"]
    named.append("penalty was 0.01 and is now 0.5")
    assert all(x in text for x in named) and "None" not in text


def test_what_cannot_work_is_refused(bases, tmp_path):
    for changes, message in [
        ({"samples": 3}, "multiple of the task's samples=3"),
        ({"samples": 2.0}, "samples is 2.0; give a whole number"),
        ({"cache_tokens": 1e4}, "cache_tokens is 10000.0; give a whole number"),
        ({"multiples": {}}, "effort='low'"),
        ({"teachers": {"x": bases / "ab"}}, "domain='y'"),
        ({"prompts": [Prompt("x" * 12)]}, "data.seq_len=12"),
        ({"prompts": [Prompt(math.nan)]}, "write Prompt"),
        ({"prompts": [Prompt(["x"])]}, "write Prompt"),
        ({"prompts": [Prompt("x", effort="low", budget="3")]}, "budget='3'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(rl(bases, replace(TASK, **changes)), tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    with pytest.raises(TrainingError, match="reward function gave nan"):
        train(rl(bases, replace(TASK, reward=lambda *_: math.nan)), tmp_path / "nan")


@pytest.mark.gpu
def test_rl_with_qat_through_the_fused_kernels(caplog):
    def reward(prompt, reply):
        return len(reply.content) / 256

    task = Task([Prompt("Some text. " * n) for n in (1, 2, 9)], reward, finish=0.5, tokenizer="bytes")
    recipe = Recipe(
        replace(K3_SMALL, num_layers=4),
        DataConfig(seq_len=160, global_batch=16, micro_batch=16),
        OptimizerConfig(lr=1e-5, bias_momentum=1),
        qat=True,
    )
    trainer = Trainer(reinforcement(recipe, task), Mesh(device="cuda"))
    trainer.initialize()
    for step in (1, 2):
        result = trainer.step(step)
        assert 0 < result["grad_norm"] < math.inf and result["masked"] < 0.05
    assert "slow path" not in caplog.text


def test_a_domain_that_a_step_lacks_has_no_reward_in_it(bases, tmp_path):
    train(rl(bases, data=DataConfig(seq_len=12, global_batch=2), steps=1), tmp_path)
    (line,) = metrics(tmp_path)
    assert [line[name] for name in ("reward_x", "reward_y") if name in line] == [line["reward"]]


def test_a_tokenizer_that_is_no_folder_is_held_to_the_models(bases, tmp_path, caplog):
    from tokenizers import Tokenizer, models

    def feed_of(tokenizer, teacher=None, any_tokenizer=False, **changes):
        teachers = dict.fromkeys("xy", teacher) if teacher else {}
        task = replace(TASK, prompts=[Prompt("x", domain="x")], held_out=(), multiples={})
        data = DataConfig(seq_len=12, global_batch=4, any_tokenizer=any_tokenizer)
        return trainer_of(
            rl(bases, replace(task, tokenizer=tokenizer, teachers=teachers), data=data, **changes)
        )

    words = Tokenizer(models.BPE({"x": 400} | {chr(0x4E00 + n): n for n in range(400)}, []))
    words.add_special_tokens(["<|endoftext|>"])
    main(["export", str(bases / "ab"), str(other := tmp_path / "other")])
    (other / "tokenizer_config.json").unlink()
    words.save(file := str(other / "tokenizer.json"))
    with pytest.raises(DataError, match="different tokenizers"):
        feed_of(file)
    with pytest.raises(ConfigError, match="has the id 400"):
        feed_of(file, init_from=None)
    with pytest.raises(DataError, match="different tokenizers"):
        feed_of("bytes", teacher=other)
    feed_of("bytes")
    assert "different tokenizers" not in caplog.text
    feed_of(None, teacher=other, any_tokenizer=True)
    assert "different tokenizers" in caplog.text


def test_what_a_task_leaves_unused_is_named(bases, caplog):
    caplog.set_level("INFO", "megak3")
    trainer_of(rl(bases))
    assert not caplog.text
    chat = np.array([{"role": "user", "content": "1 + 1"}, {"role": "assistant", "content": "two"}])
    teachers = {"x": bases / "ab", ("x", "lo"): bases / "c"}
    task = Task([Prompt(chat, domain="x", effort="low")], samples=1, teachers=teachers)
    trainer_of(rl(bases, task, data=DataConfig(valid="corpus", seq_len=512)))
    for text in ("do nothing: data.valid", "[('x', 'lo')] teach nothing", "a reply, such as 'two'"):
        assert text in caplog.text
    assert f"scores with {bases / 'ab/checkpoints/step-00000020'}" in caplog.text


def test_a_run_that_lends_its_tokenizer_lends_no_other_file(bases, tmp_path):
    train(rl(bases, replace(TASK, tokenizer=str(bases / "c")), steps=1), tmp_path)
    names = {path.name for path in (checkpoints_in(tmp_path)[0] / "tokenizer").iterdir()}
    assert "tokenizer.json" in names and not names & {"run.json", "metrics.jsonl"}
