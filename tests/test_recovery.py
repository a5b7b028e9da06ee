"""Blow-ups and loss spikes: good checkpoints stay, and a run can go back and leave out data."""

import math
import random
import shutil
from dataclasses import replace

import pytest
import torch

from megak3 import CheckpointConfig, Layout, RecoveryConfig, Stage, train
from megak3.checkpoint import RunDirectory
from megak3.cli import recipe_flags
from megak3.cli.train import Options
from megak3.engine.feed import TextFeed
from megak3.engine.health import Health
from megak3.engine.objective import NextToken
from megak3.engine.trainer import Trainer
from megak3.errors import CheckpointError, ConfigError, TrainingError
from megak3.hf import export_hf
from megak3.parallel import Mesh
from tests.micro_recipe import quick
from tests.ranks import run_ranks
from tests.runs import assert_same_run, metrics, record, saved_steps

RECIPE = quick()
ASKED = []


class Spy(TextFeed):
    def train(self, step):
        batches = super().train(step)
        ASKED.append((step, batches[0].tokens.tolist()))
        return batches


class BadBatches(NextToken):
    """Multiplies the loss of some batches."""

    def __init__(self, batches, factor):
        self.batches, self.factor = batches, factor

    def sums(self, head, sources, batch):
        (total,) = super().sums(head, sources, batch)
        return [total * self.factor if ASKED[-1][0] in self.batches else total]


def with_bad(batches, factor, **changes):
    return replace(RECIPE, feed=Spy, objective=BadBatches(batches, factor), **changes)


def set_aside(out):
    return sorted(int(path.name.split("-")[3]) for path in out.glob("checkpoints/set-aside-*"))


@pytest.mark.parametrize(("dtype", "keep"), [("float32", 1), ("float64", 2)])
def test_a_blow_up_is_not_saved_and_a_sound_rate_goes_on_from_the_good_state(tmp_path, dtype, keep):
    sound = replace(RECIPE, dtype=dtype, steps=3, checkpoint=CheckpointConfig(1, keep))
    train(replace(sound, stop_at=2), tmp_path / "run")
    with pytest.raises(TrainingError, match=r"at step 3, the weights .* resumes from step 2"):
        train(replace(sound, optimizer=replace(sound.optimizer, lr=1e30)), tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [1, 2][-keep:]
    train(sound, tmp_path / "run")
    train(sound, tmp_path / "unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    "changes", [{"max_skipped": 3, "steps": 9}, {"steps": 5}, {"steps": 9, "stop_at": 5}]
)
def test_steps_that_stay_nan_fail_the_run_and_push_out_nothing(tmp_path, changes):
    with pytest.raises(TrainingError, match=r"3 steps in a row, up to 5.* step 2.*--recovery.skip 3-5"):
        train(with_bad(range(3, 9), math.nan, **changes), tmp_path)
    assert (saved_steps(tmp_path), set_aside(tmp_path)) == ([1, 2], [4])


def test_a_nan_in_the_very_last_step_fails_every_time_and_loses_nothing(tmp_path):
    for _ in range(2):  # as torchrun would restart it
        with pytest.raises(TrainingError, match=r"the last step, 2, .*--recovery.from-step 1"):
            train(with_bad([2], math.nan, steps=2), tmp_path)
    assert saved_steps(tmp_path) == [1, 2]


@pytest.mark.parametrize(("value", "mxfp4"), [(math.nan, False), (1e300, False), (-math.inf, True)])
def test_export_refuses_weights_that_are_not_finite(tmp_path, value, mxfp4):
    model = replace(RECIPE.model, moe=replace(RECIPE.model.moe, expert_width=32, latent_size=32))
    trainer = Trainer(replace(RECIPE, model=model), Mesh())
    trainer.initialize()
    state = trainer.state()
    piece = next(piece for piece in state["weight"] if ".experts.3." in piece.part.name)
    piece.data[1, 1] = value
    with RunDirectory(tmp_path / "run", Mesh().world, keep=1) as directory:
        directory.save(1, state, config=model, meta={}, tokenizer_dir=None)
    with pytest.raises(CheckpointError, match=f"{piece.part.name} .* not finite"):
        export_hf(tmp_path / "run", tmp_path / "hf", mxfp4=mxfp4)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.fixture(scope="module")
def skipped(tmp_path_factory):
    """Five steps, on batches 1, 2, 5, 6 and 7."""
    out = tmp_path_factory.mktemp("skipped")
    train(replace(RECIPE, steps=5, recovery=RecoveryConfig(skip=("3-4",))), out)
    return out


def test_going_back_once_more_with_wide_output_is_no_restart(tmp_path):
    again = replace(RECIPE, steps=5, stop_at=2, recovery=RecoveryConfig(from_step=0))
    mla = replace(again.model.mla, wide_output=True)
    wide = replace(again, model=replace(again.model, mla=mla))
    for recipe, aside in [(again, 0), (again, 0), (wide, 2), (wide, 2)]:
        train(recipe, tmp_path)
        assert len(list(tmp_path.glob("checkpoints/set-aside-*"))) == aside


def test_a_spike_is_reported_and_its_advice_is_followed_once(tmp_path, skipped, caplog):
    spiky = with_bad([3, 4], 9, steps=5, recovery=RecoveryConfig(patience=2))
    train(replace(spiky, stop_at=4), tmp_path)
    assert "--recovery.from-step 2 --recovery.skip 3-4" in caplog.text
    assert saved_steps(tmp_path) == [1, 2, 4]

    advised = replace(spiky, recovery=RecoveryConfig(from_step=2, skip=("3-4",)))
    train(replace(advised, stop_at=3), tmp_path)
    train(replace(advised, stop_at=4), tmp_path)
    assert set_aside(tmp_path) == [4] and "does not go back again" in caplog.text
    (aside,) = tmp_path.glob("checkpoints/set-aside-*")
    assert len(metrics(aside)) == 4
    run_ranks(2, train, replace(RECIPE, steps=5, layout=Layout(ep=2, zero=2)), tmp_path)  # without the flag
    assert_same_run(tmp_path, skipped, 1e-8)


def test_a_run_that_ends_in_a_young_spike_says_so(tmp_path, caplog):
    train(with_bad([3, 4], 9, steps=4), tmp_path)
    assert "for 2 steps" in caplog.text and "--recovery.from-step 2 --recovery.skip 3-4" in caplog.text


def test_flags_leave_a_recipes_code_as_it_is(monkeypatch):
    spiky = with_bad([3], 9, curriculum=(Stage(after=2, seq_len=32),))
    monkeypatch.setattr(recipe_flags, "load_recipe", lambda name: spiky)
    parsed, _ = recipe_flags.parse("train", Options, ["spiky", "--recovery.skip", "3"])
    assert vars(parsed.objective) == vars(spiky.objective)
    assert parsed == replace(spiky, recovery=RecoveryConfig(skip=("3",)))


@pytest.mark.parametrize("factor", [9, math.nan])
def test_a_run_rolls_back_by_itself_on_all_ranks(tmp_path, skipped, factor):
    recovery = RecoveryConfig(rollbacks=1, patience=2)
    run_ranks(2, train, with_bad([3, 4], factor, steps=5, recovery=recovery), tmp_path)
    assert record(tmp_path)["settings"]["recovery"]["skip"] == ["3-4"]
    assert_same_run(tmp_path, skipped, 1e-8)


def test_rollbacks_reach_the_start_and_have_a_limit(tmp_path):
    recovery, seldom = RecoveryConfig(rollbacks=1, patience=1), CheckpointConfig(every=0)
    with pytest.raises(TrainingError, match=r"after 1 rollback.* starts again"):
        train(with_bad([2, 4], 9, steps=2, recovery=recovery, checkpoint=seldom), tmp_path / "hopeless")
    train(with_bad([2], 9, steps=2, recovery=recovery, checkpoint=seldom), tmp_path / "run")
    train(replace(RECIPE, steps=2, recovery=RecoveryConfig(skip=("1-2",))), tmp_path / "expected")
    assert_same_run(tmp_path / "run", tmp_path / "expected")


def test_skips_take_later_batches_and_leave_stages_at_their_steps(tmp_path):
    def batches(name, **changes):
        ASKED.clear()
        train(replace(RECIPE, feed=Spy, **changes), tmp_path / name)
        return list(ASKED)

    plain = batches("plain", steps=4)
    found = batches(
        "skips", steps=3, recovery=RecoveryConfig(skip=("2", "3")), curriculum=(Stage(2, seq_len=8),)
    )
    assert found[:2] == [plain[0], plain[3]]
    assert (found[2][0], len(found[2][1])) == (5, 8)
    assert [line.get("batch") for line in metrics(tmp_path / "skips")] == [None, 4, 5]


@pytest.mark.parametrize(
    ("recovery", "words"),
    [
        (RecoveryConfig(skip=("6",)), "was trained on; go back before them"),
        (RecoveryConfig(from_step=4, skip=("1",)), "was trained on; go back before them"),
        (RecoveryConfig(from_step=2), "no checkpoint of step 2; it has 4, 5"),
    ],
)
def test_what_cannot_be_done_is_refused_and_moves_nothing(skipped, recovery, words):
    before = record(skipped)
    with pytest.raises(ConfigError, match=words):
        train(replace(RECIPE, steps=9, recovery=recovery), skipped)
    assert saved_steps(skipped) == [4, 5] and record(skipped) == before


@pytest.mark.parametrize("seed", range(20))
def test_steps_take_the_batches_that_are_left_in_order(seed):
    rng = random.Random(seed)
    ranges = [(first, first + rng.randrange(6)) for first in rng.choices(range(1, 40), k=seed % 7)]
    recovery = RecoveryConfig(skip=tuple(f"{first}-{last}" for first, last in ranges))
    left = [n for n in range(1, 99) if not any(first <= n <= last for first, last in ranges)]
    assert [recovery.batch(step) for step in range(1, 41)] == left[:40]


@pytest.mark.parametrize("word", ["0", "5-3", "a-b", "-4", "1:9", ""])
def test_a_malformed_range_is_refused(word):
    with pytest.raises(ConfigError, match=r"recovery.skip"):
        RecoveryConfig(skip=(word,))


@pytest.mark.parametrize("noise", [0.01, 1.0])
def test_noise_is_no_spike_and_a_jump_is(noise):
    health, generator = Health(), torch.Generator().manual_seed(0)
    losses = 2 + 8 / torch.arange(1, 2001) ** 0.5 + noise * torch.randn(2000, generator=generator)
    runs = []
    for step, loss in enumerate([*losses.tolist(), *[3 + 10 * noise] * 10], 1):
        health.observe(step, {"loss": loss, "grad_norm": 1.0}, RecoveryConfig.spike)
        runs.append(health.suspect)
    assert max(runs[:2000]) < 3 and runs[-1] == 10


def test_a_run_whose_checkpoints_are_gone_starts_again_only_when_asked(tmp_path):
    train(replace(RECIPE, stop_at=2), tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(CheckpointError, match=r"has saved before.*--recovery.from-step 0"):
        train(RECIPE, tmp_path)
    assert len(metrics(tmp_path)) == 2
    train(replace(RECIPE, stop_at=1, recovery=RecoveryConfig(from_step=0)), tmp_path)
    assert saved_steps(tmp_path) == [1]


def test_a_resume_that_cannot_train_names_the_flag_at_fault(tmp_path, caplog):
    train(replace(RECIPE, stop_at=1), tmp_path)
    with pytest.raises(CheckpointError, match=f"to resume it, give --out {tmp_path}$"):
        train(RECIPE, tmp_path / "checkpoints")
    with caplog.at_level("INFO", "megak3"):
        train(replace(RECIPE, stop_at=1), tmp_path)
    assert "raise or drop --stop-at" in caplog.text


@pytest.mark.parametrize(("changes", "ended"), [({"stop_at": 2}, "stop_at"), ({"steps": 1}, "finished")])
def test_going_back_without_training_leaves_the_run_at_that_step(tmp_path, changes, ended):
    recipe = replace(RECIPE, steps=3, checkpoint=CheckpointConfig(every=1))
    train(recipe, tmp_path)
    train(replace(recipe, recovery=RecoveryConfig(from_step=2), **changes), tmp_path)
    assert saved_steps(tmp_path) == [line["step"] for line in metrics(tmp_path)] == [1, 2]
    assert record(tmp_path)["ended"] == ended
