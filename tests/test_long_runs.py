"""What a run meets over weeks: changed flags, a source that goes, a file system that fails, time limits."""

import builtins
import errno
import json
import os
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megak3 import CheckpointConfig, EvalConfig, train
from megak3.checkpoint import Checkpoint, checkpoints_in, files
from megak3.cli.recipe_flags import parse
from megak3.cli.train import Options
from megak3.engine import clock, stopping
from megak3.engine.objective import NextToken
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import export_hf
from megak3.model import LoraConfig
from tests.micro_recipe import quick
from tests.ranks import run_ranks
from tests.runs import assert_same_run, metrics, record, saved_steps, stored_state

RECIPE = quick()
SELDOM = replace(RECIPE, checkpoint=CheckpointConfig(every=0))


def optimizer(recipe, **changes):
    return replace(recipe, optimizer=replace(recipe.optimizer, **changes))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(replace(RECIPE, stop_at=2), folder / "begun")
    train(RECIPE, folder / "unbroken")
    return folder


@pytest.fixture
def begun(runs, tmp_path):
    return shutil.copytree(runs / "begun", tmp_path / "begun")


def test_run_json_has_the_settings_the_command_and_the_versions(runs):
    found = json.loads((runs / "begun/run.json").read_text(), parse_constant=pytest.fail)
    assert (found["version"], found["ended"], found["versions"]["torch"]) == (1, "stop_at", torch.__version__)
    assert found["settings"]["optimizer"]["lr"] == 0.01 and found["settings"]["block"] == "k3_block"
    assert found["command"] and record(runs / "unbroken")["ended"] == "finished"


def test_each_changed_setting_is_named_until_a_checkpoint_has_it(begun, caplog):
    changed = replace(optimizer(RECIPE, lr=0.1, grad_clip=float("inf")), mtp_weight=0.2, stop_at=3)
    train(changed, begun)
    assert [line.split()[1] for line in caplog.messages if line.startswith("Changed")] == [
        *("optimizer.lr", "optimizer.grad_clip", "stop_at", "mtp_weight")
    ]
    assert "optimizer.lr was 0.01 and is now 0.1" in caplog.text and "--optimizer.grad-clip" in caplog.text
    caplog.clear()
    train(replace(changed, stop_at=None), begun)
    assert caplog.messages == ["Changed: stop_at was 3 and is now None (--stop-at)"]
    assert [launch["step"] for launch in record(begun)["launches"]] == [0, 2, 3]


@pytest.mark.parametrize(
    ("text", "words"), [("{", "delete it"), ("[]", "delete it"), ('{"version": 2}', "upgrade")]
)
def test_a_run_json_that_cannot_be_used_is_named(begun, text, words):
    (begun / "run.json").write_text(text)
    with pytest.raises(CheckpointError, match=f"run.json.*{words}"):
        train(RECIPE, begun)


def test_more_steps_do_not_reopen_the_warm_up(tmp_path, caplog):
    short = replace(optimizer(RECIPE, schedule="wsd"), steps=100, stop_at=2)
    for steps, stop_at in [(100, 2), (2000, 3), (2000, 4)]:
        train(replace(short, steps=steps, stop_at=stop_at), tmp_path)
    assert [line["lr"] for line in metrics(tmp_path)] == [0.01] * 4 and "warm-up stays" in caplog.text
    train(replace(optimizer(short, warmup=0.5), steps=2000, stop_at=5), tmp_path)  # asked for
    assert "was 0.01 in step 4" in caplog.text and "5e-05 in step 5, in the warm-up" in caplog.text


def test_other_optimizer_state_is_refused_with_the_reason(begun, tmp_path):
    frozen = replace(RECIPE, freeze=("*.experts.*",))
    train(replace(frozen, stop_at=1), tmp_path / "frozen")
    for recipe, out, words in [
        (optimizer(RECIPE, method="adamw"), begun, "optimizer.method was muon and is now adamw"),
        (frozen, begun, r"freeze was \[\]"),
        (RECIPE, tmp_path / "frozen", r"freeze was \['"),
    ]:
        with pytest.raises(ConfigError, match=f"{words}.*optimizer state.*--init-from"):
            train(recipe, out)
    train(replace(frozen, freeze=("*.experts.*.weight",), stop_at=2), tmp_path / "frozen")  # the same tensors


@pytest.mark.parametrize("form", ["run", "hf"])
def test_a_run_outlives_its_source_and_refuses_another(begun, tmp_path, form, caplog):
    source = begun if form == "run" else export_hf(begun, tmp_path / "hf") and tmp_path / "hf"
    tuned = replace(RECIPE, model=replace(RECIPE.model, hidden_size=8), init_from=source, steps=2)
    train(tuned, tmp_path / "unbroken")
    caplog.clear()
    train(replace(tuned, stop_at=1), tmp_path / "out")
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(
        ConfigError, match=f"began with --init-from {source} .* --init-from {moved} would not"
    ):
        train(replace(tuned, init_from=moved), tmp_path / "out")
    with pytest.raises(ConfigError, match=f"--init-from {source} is left out"):
        train(replace(tuned, init_from=None), tmp_path / "out")
    train(tuned, tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    assert Checkpoint(checkpoints_in(tmp_path / "out")[0]).tokenizer_dir
    assert caplog.text.count("replaces the router biases") == 1


@pytest.mark.parametrize(
    "recipe",
    [optimizer(RECIPE, bias_momentum=1.0), optimizer(RECIPE, lr=0), replace(RECIPE, freeze=("*.gate.*",))],
)
def test_no_warning_where_the_source_keeps_its_biases(runs, tmp_path, recipe, caplog):
    train(replace(recipe, init_from=runs / "begun", steps=1), tmp_path)
    assert not caplog.messages


@contextmanager
def failing(fragment, code, times):
    """The first `times` readings of a path that ends in `fragment` fail. Yields the paths that were read."""
    seen, left = [], iter(range(times))

    def faulty(function):
        def call(path, *args, **kwargs):
            seen.append(str(path))
            if str(path).endswith(fragment) and next(left, None) is not None:
                raise OSError(code, os.strerror(code), str(path))
            return function(path, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "PAUSES", (0.001, 0.001))
        for owner, name in [(builtins, "open"), (Path, "read_bytes"), (os, "listdir")]:
            patch.setattr(owner, name, faulty(getattr(owner, name)))
        yield seen


FILES = [
    "checkpoints",
    "run.json",
    "2/checkpoint.json",
    "2/weight.json",
    "2/weight.jsonl",
    "2/momentum-00000.bin",
]


@pytest.mark.parametrize(("name", "code"), [*zip(FILES, [errno.ESTALE, errno.EIO] * 3, strict=True)])
def test_a_read_error_is_retried_and_if_it_lasts_nothing_is_renamed(begun, name, code):
    before = sorted(begun.glob("checkpoints/*")), metrics(begun)
    with failing(name, code, 99), pytest.raises(CheckpointError, match=f"{name}: .*Nothing was changed"):
        train(RECIPE, begun)
    with failing(name, code, 2):
        train(replace(RECIPE, stop_at=2), begun)
    assert (sorted(begun.glob("checkpoints/*")), metrics(begun)) == before


def faults_on_the_last_rank(source, out):
    def attempt(name, code, times, recipe, folder):
        with failing(name, code, times * dist.get_rank()) as seen:
            train(recipe, folder)
        return seen

    with pytest.raises(CheckpointError, match="rank 0 reads it whole"):
        attempt("2/weight-00000.bin", errno.ENOENT, 99, RECIPE, source)
    still = replace(optimizer(RECIPE, lr=0), init_from=source, steps=1)
    attempt("2/weight-00000.bin", errno.ENOENT, 99, still, out / "missing")
    attempt("2/checkpoint.json", errno.ENOENT, 99, still, out / "unseen")
    seen = attempt("2/weight-00000.bin", errno.ESTALE, 1, still, out / "hiccup")
    return [Path(path).name for path in seen if path.startswith(str(source)) and path.endswith(".bin")]


def test_ranks_make_one_choice_whatever_one_of_them_sees(begun, tmp_path):
    def weights(run):
        return {name: value for name, value in stored_state(run).items() if name.startswith("weight")}

    newest = weights(begun)
    for read in run_ranks(2, faults_on_the_last_rank, begun, tmp_path):
        assert set(read) == {"weight-00000.bin"} and len(read) < 0.8 * len(newest)
    assert saved_steps(begun) == [1, 2]
    shutil.rmtree(checkpoints_in(begun)[0])
    for name, expected in [("hiccup", newest), ("missing", weights(begun)), ("unseen", weights(begun))]:
        torch.testing.assert_close(weights(tmp_path / name), expected, rtol=0, atol=0)


def with_clocks_that_differ(out):
    train(
        replace(RECIPE, steps=2, checkpoint=CheckpointConfig(0, 9, 1e-9 if dist.get_rank() else 99)),
        out / "a",
    )
    os.environ["SLURM_JOB_END_TIME"] = str(
        int(time.time() + (clock.EXIT_SECONDS if dist.get_rank() else 9999))
    )
    train(SELDOM, out / "b")


def test_one_rank_s_clock_saves_or_stops_for_all(tmp_path, runs, monkeypatch):
    run_ranks(2, with_clocks_that_differ, tmp_path)
    assert saved_steps(tmp_path / "a") == [1, 2]
    assert (saved_steps(tmp_path / "b"), record(tmp_path / "b")["ended"]) == ([1], "time limit")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time() + 9999)))
    train(SELDOM, tmp_path / "b")
    assert_same_run(tmp_path / "b", runs / "unbroken", 1e-8)


@pytest.mark.parametrize(
    ("left", "step", "save", "up"),
    [
        (1000, 1, 100, False),
        (1000, 4, 100, True),
        (1000, 1, 300, True),
        (500, 1, 1, True),
        (-50, 1, 1, False),
    ],
)
def test_the_time_limit_allows_for_a_step_its_validation_and_a_save(monkeypatch, left, step, save, up):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time() + left)))
    directory = type("Directory", (), {"save_seconds": save, "busy": False})
    timer = clock.Clock(replace(RECIPE, eval=EvalConfig(every=5, batches=4)), directory, 0)
    timer.note_step(500)
    assert timer.time_is_up(step) == up
    assert not timer.save_is_due()
    timer.note_step(31 * 60)
    assert timer.save_is_due()


class Stalls(NextToken):
    """In the `call`-th pass, the last rank gets SIGTERM, and waits for a checkpoint before it goes on."""

    def __init__(self, call, out, dies):
        self.calls, self.out, self.dies = iter(range(call - 1, -99, -1)), out, dies

    def sums(self, head, sources, batch):
        if next(self.calls) == 0 and head.mesh.rank == head.mesh.world.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
            while not checkpoints_in(self.out):
                threading.Event().wait(0.05)
            if self.dies:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().sums(head, sources, batch)


def train_impatiently(recipe, out):
    stopping.PATIENCE, stopping.POLL = 0.1, 0.1
    train(recipe, out)


def test_sigterm_in_a_step_that_cannot_finish_saves_the_step_before(tmp_path, runs):
    with pytest.raises(RuntimeError):
        run_ranks(
            2, train_impatiently, replace(SELDOM, objective=Stalls(3, tmp_path, True)), tmp_path, timeout=90
        )
    assert saved_steps(tmp_path) == [2]
    train(SELDOM, tmp_path)
    assert_same_run(tmp_path, runs / "unbroken", 1e-8)


@pytest.mark.parametrize(("every", "steps"), [(0, [1, 2]), (1, [1])])
def test_a_long_step_or_validation_that_does_finish_is_saved_too(tmp_path, every, steps):
    slow = replace(SELDOM, objective=Stalls(2, tmp_path, False), eval=EvalConfig(every, batches=1))
    run_ranks(2, train_impatiently, slow, tmp_path, timeout=90)
    assert (saved_steps(tmp_path), record(tmp_path)["ended"]) == (steps, "signal")
    assert len(metrics(tmp_path)) == steps[-1]


def test_model_flags_that_a_source_overrules_are_named(runs, caplog):
    start = ["k3-tiny", "--init-from", str(runs / "begun")]
    parse("train", Options, [*start, "--model.mtp", "--model.no-draft", "--model.indexer.top-k", "4"])
    assert not caplog.messages
    parse("train", Options, [*start, "--model.hidden-size=96", "--model.no-mtp"])
    assert "do nothing: --model.hidden-size --model.no-mtp" in caplog.text


def test_mtp_settings_that_have_no_effect_are_named(tmp_path, caplog):
    def run(name, source=None, **model):
        caplog.clear()
        recipe = replace(RECIPE, model=replace(RECIPE.model, **model), mtp_weight=0.5, init_from=source)
        train(replace(recipe, steps=1), tmp_path / name)
        return caplog.text

    assert "mtp_weight does nothing" in run("plain")
    assert not run("draft", mtp=True, draft=True)
    assert "has fc_delta, and keeps it" in run("again", tmp_path / "draft", mtp=True)


def test_a_source_that_now_leads_elsewhere_is_named(runs, tmp_path, caplog):
    (link := tmp_path / "latest").symlink_to(runs / "begun")
    for steps in (1, 2):
        train(replace(RECIPE, init_from=link, steps=steps), tmp_path / "out")
    assert "not read" not in caplog.text
    link.unlink()
    link.symlink_to(runs / "unbroken")
    train(replace(RECIPE, init_from=link, steps=2), tmp_path / "out")
    assert f"is now {runs / 'unbroken'}, which is not read" in caplog.text


def test_lora_names_a_base_that_its_run_will_delete_and_a_changed_freeze(runs, tmp_path, caplog):
    for name in ("unbroken", "begun"):
        recipe = replace(RECIPE, init_from=runs / name, lora=LoraConfig(2), stop_at=1)
        train(recipe, tmp_path / name)
        assert ("it will delete" in caplog.text) == (name == "begun")
    with pytest.raises(ConfigError, match=r"freeze was \[\] and is now"):
        train(replace(recipe, freeze=("*.experts.*",)), tmp_path / "begun")
