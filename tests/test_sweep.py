"""`megak3 sweep`: the command with a stand-in for training, real runs, and a scripted Slurm."""

import json
import math
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from megak3.cli import main
from megak3.cli import sweep as command
from megak3.cli.guards import explanation
from megak3.data.corpus import CorpusWriter
from megak3.data.shards import Executor
from megak3.engine.feed import TextFeed
from megak3.engine.record import settings_of
from megak3.errors import ConfigError, TrainingError
from megak3.parallel import Mesh
from megak3.recipes import load_recipe
from megak3.scaling import ladder, slurm
from megak3.scaling.driver import Driver
from megak3.scaling.local import Local
from megak3.scaling.record import read
from megak3.scaling.space import Trial
from tests.planted import Planted

BASE = """
from dataclasses import replace
from megak3.recipes import k3_tiny

def recipe():
    tiny = k3_tiny()
    return replace(
        tiny,
        model=replace(tiny.model, moe=replace(tiny.model.moe, num_experts=4)),
        data=replace(tiny.data, train=("train",), valid="valid", seq_len=16, global_batch=8, micro_batch=6),
        device="cpu",
    )
"""
OUT = "my 'sweep' 100%"


def corpus(prefix, tokens, seed):
    with CorpusWriter(prefix, 288) as writer:
        text = np.random.default_rng(seed).integers(20, size=tokens)
        writer.add(text, np.full(tokens // 100, 100), np.ones(tokens // 100, bool))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ladder, "WIDTHS", ladder.WIDTHS[:6])  # measuring all rungs takes a while
    (tmp_path / "base.py").write_text(BASE)
    corpus(tmp_path / "train", 50_000, 0)
    corpus(tmp_path / "valid", 3000, 1)


def sweep(*flags):
    ladder = "--widths", "16", "24", "32", "--schedules", "cosine", "--valid-tokens", "100"
    command.sweep(["base.py", "--out", OUT, *ladder, *flags])


class StandIn:
    """Ends each run at once, with the planted law's loss."""

    jobs = 4

    def __init__(self, out):
        self.out, self.started, self.fate = out, [], lambda run: None

    def start(self, run):
        if (words := self.fate(run)) is not None:
            return (run / "train.log").open("a").write(words)
        self.started.append(run.name)
        recipe = load_recipe(str(run / "recipe.py"))
        rates, data = recipe.optimizer, recipe.data
        settings = rates.schedule, recipe.model.hidden_size, rates.lr, data.global_batch, recipe.steps
        loss = self.planted()(Trial(*settings, recipe.seed)) / 2
        (run / "metrics.jsonl").write_text(json.dumps({"step": recipe.steps, "valid_loss": loss}))
        (run / "run.json").write_text(
            json.dumps({"version": 1, "settings": settings_of(recipe), "launches": []})
        )
        (run / "checkpoints/step-00000001").mkdir(parents=True)

    @cache  # noqa: B019
    def planted(self):
        return Planted(read(self.out / "sweep.json").space)

    def active(self, runs):
        return set()

    def wait(self):
        pass

    close = wait


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    runner = StandIn(tmp_path / OUT)
    monkeypatch.setattr(command, "Local", lambda *_: runner)
    return runner


def test_from_the_plan_to_a_checked_recipe(stand_in, tmp_path, capsys, caplog, monkeypatch):
    flags = "--schedules", "cosine", "wsd", "--optimizer.qk-clip", "inf", "--budget", "4x", "--check", "2"
    sweep(*flags, "--dry-run")
    assert "FLOPs in all" in capsys.readouterr().out and not stand_in.out.exists()
    assert "the longest run reads train" in caplog.text

    def interrupt(run):
        if len(stand_in.started) == 20:
            raise KeyboardInterrupt

    stand_in.fate = interrupt
    with pytest.raises(KeyboardInterrupt):
        sweep(*flags)
    stand_in.fate = lambda run: None
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        sweep(*flags)
    said, record = capsys.readouterr().out, read(stand_in.out / "sweep.json")
    assert sorted(stand_in.started) == sorted(trial.name for trial in record.losses)  # each once
    assert said.count("Held out: ") == 2 and "4× the compute" in said and "megak3[plot]" in said
    kept = {path.parent.name for path in stand_in.out.glob("runs/*/checkpoints")}
    assert kept == {trial.name for trial in record.checks[0].trials}
    for trial in record.losses:
        recipe = load_recipe(str(stand_in.out / "runs" / trial.name / "recipe.py"))
        assert recipe.optimizer.rate(trial.steps, trial.steps) == pytest.approx(5e-4)
        assert trial.batch % recipe.data.micro_batch == 0 and recipe.data.micro_batch <= 6

    (written,) = stand_in.out.glob("recipe-*.py")
    recipe, found = load_recipe(str(written)), json.loads((stand_in.out / "fit.json").read_text())
    assert recipe.optimizer.qk_clip == math.inf and f"{found['recipe']['loss'][0]:.4f}" in written.read_text()
    size, data = recipe.build_model(Mesh()).size, recipe.data
    spent = size.training_flops([data.seq_len]) * data.global_batch * recipe.steps
    assert spent == pytest.approx(4 * max(map(record.space.flops, record.space.cells)), rel=0.001)

    pytest.importorskip("matplotlib", reason="the plot needs the plot extra")
    (tmp_path / "elsewhere").mkdir()
    (stand_in.out / "sweep.json").rename(tmp_path / "elsewhere/sweep.json")
    for name in ("base.py", "train.bin", "valid.bin"):
        (tmp_path / name).unlink()
    main(["sweep", "fit", "elsewhere", "--budget", "4x"])
    assert json.loads((tmp_path / "elsewhere/fit.json").read_text()) == found
    assert (tmp_path / "elsewhere" / written.name).read_text() == written.read_text()
    assert (tmp_path / "elsewhere/sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_far_budget_is_doubted(stand_in, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    sweep("--budget", "1e24", "--moves", "1", "--min-lr", "0.004")
    said = capsys.readouterr().out
    assert "so far out" in said and "no rung spends" in said and "can hardly decay" in said


@pytest.fixture
def begun(stand_in):
    """A sweep that has crashed in its first tuning runs."""
    stand_in.fate = lambda run: "megak3 train: out of GPU memory\x1b[2J\n" if "-lr0.01-" in run.name else None
    with pytest.raises(TrainingError, match=r"2 run\(s\) crashed.*out of GPU memory\\x1b\[2J"):
        sweep()
    return read(stand_in.out / "sweep.json")


def test_a_crash_is_no_data_point_and_other_settings_do_not_mix(begun, stand_in, tmp_path):
    assert len(begun.losses) == 3 + 5 and all(trial.lr != 0.01 for trial in begun.losses)
    with pytest.raises(TrainingError, match="has not ended"):
        command.fit(stand_in.out)
    with pytest.raises(ConfigError, match=r"optimizer.weight_decay was 0.1 and is now 0.2"):
        sweep("--optimizer.weight-decay", "0.2")
    with pytest.raises(ConfigError, match="min_lr was"):
        sweep("--optimizer.lr", "0.01")

    def edit_the_base(run):
        (tmp_path / "base.py").write_text(BASE.replace('device="cpu"', 'device="cpu", dtype="float64"'))

    stand_in.fate = edit_the_base
    with pytest.raises(ConfigError, match="not trained with the sweep's settings: dtype was float32"):
        sweep("--data.micro-batch", "1")
    (tmp_path / "base.py").write_text(BASE)
    corpus(tmp_path / "train", 50_000, 2)
    with pytest.raises(ConfigError, match=r"data.train was \['50,000 tokens"):
        sweep()


def test_a_corpus_that_differs_only_in_its_middle_is_another(begun, tmp_path):
    text = np.random.default_rng(0).integers(20, size=50_000)
    text[25_000] += 1
    with CorpusWriter(tmp_path / "train", 288) as writer:
        writer.add(text, np.full(500, 100), np.ones(500, bool))
    with pytest.raises(ConfigError, match=r"cannot be compared.*data.train was"):
        sweep()


def test_a_deleted_record_is_rebuilt_only_for_the_same_corpora(begun, stand_in, tmp_path):
    (stand_in.out / "sweep.json").unlink()
    corpus(tmp_path / "train", 50_000, 2)
    with pytest.raises(ConfigError, match=r"data.train was"):
        sweep()
    corpus(tmp_path / "train", 50_000, 0)
    with pytest.raises(ConfigError, match="valid_tokens was 100"):
        sweep("--valid-tokens", "200")
    with pytest.raises(TrainingError, match="crashed"):
        sweep()
    assert read(stand_in.out / "sweep.json").losses == begun.losses and len(stand_in.started) == 8


def test_every_batch_size_validates_on_the_same_tokens(begun, stand_in):
    seen = {}
    for trial in begun.losses:
        recipe = load_recipe(str(stand_in.out / "runs" / trial.name / "recipe.py"))
        with closing(TextFeed(recipe, recipe.build_model(Mesh()))) as feed:
            targets = torch.cat([batch.targets for batches in feed.valid() for batch in batches])
        seen[trial.batch] = tuple(targets[targets >= 0].tolist())
    assert len(seen) > 1 and len(set(seen.values())) == 1 and 90 < len(seen[8]) < 112


def test_whole_documents_are_all_validated_on_though_their_padding_takes_more_rows(stand_in, tmp_path):
    with CorpusWriter(tmp_path / "short", 288) as writer:
        writer.add(np.arange(90), np.full(10, 9), np.ones(10, bool))
    sweep("--data.valid", "short", "--data.whole-documents")
    for trial in {x.batch: x for x in read(stand_in.out / "sweep.json").losses}.values():
        recipe = load_recipe(str(stand_in.out / "runs" / trial.name / "recipe.py"))
        with closing(TextFeed(recipe, recipe.build_model(Mesh()))) as feed:
            assert sum(int((x.targets >= 0).sum()) for batches in feed.valid() for x in batches) == 80


def test_real_runs_finish_diverge_crash_and_resume(begun, stand_in, tmp_path):
    def driver(runner):
        return Driver(begun, load_recipe("base.py"), stand_in.out, runner)

    good = Trial("wsd", 16, 0.02, 2, 12, 5)
    overflowing, blown_up = replace(good, lr=1e30, steps=8), replace(good, lr=8.0, steps=3)
    run = driver(None).folder(good)

    class Interrupted(Local):
        def wait(self):
            while not (run / "metrics.jsonl").exists():
                time.sleep(0.005)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), closing(Interrupted(1, 0, explanation)) as runner:
        driver(runner).complete(lambda: [good], keep_checkpoints=False)
    assert json.loads((run / "run.json").read_text())["ended"] == "signal"

    with closing(Local(1, 0, explanation)) as runner:
        driver(runner).complete(lambda: [good, overflowing, blown_up], keep_checkpoints=False)
        huge = replace(good, batch=2**40)
        with pytest.raises(TrainingError, match=r"crashed.*does not fit"):
            driver(runner).complete(lambda: [huge], keep_checkpoints=False)
    losses = read(stand_in.out / "sweep.json").losses
    assert losses[overflowing] == losses[blown_up] == math.inf and huge not in losses
    assert "Resuming after step" in (run / "train.log").read_text() and not (run / "checkpoints").exists()

    main(["train", str(run / "recipe.py"), "--out", "by-hand"])
    last = (tmp_path / "by-hand/metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["valid_loss"] == losses[good] < 5


def test_slurm_gets_each_run_once(tmp_path, monkeypatch):
    scripts = {
        "sbatch": r'printf "%s\n" "$@" >> calls; printf "%s\n" "$@" | sed -n "s/^--job-name=//p" >> queue',
        "squeue": "if [ ! -e asked ]; then touch asked; exit 1; fi; touch queue; cat queue",
        "srun": r'printf "%s\n" "$@"',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "PAUSES", (0, 0))
    monkeypatch.setattr(slurm.Slurm, "wait", lambda _: sys.exit())
    flags = "--executor.kind", "slurm", "--executor.gpus", "2", "--executor.sbatch", "comment=a; $(b)"

    def submitted():
        with pytest.raises(SystemExit):
            sweep(*flags)
        return (tmp_path / "calls").read_text().splitlines()

    first = submitted()
    assert first.count("--comment=a; $(b)") == first.count("--ntasks-per-node=2") == 3
    assert submitted() == first

    run = min((tmp_path / OUT / "runs").iterdir())
    assert f"--output={run}/train.log".replace("%", "%%") in first
    words = subprocess.run(["sh", run / "job.sh"], capture_output=True, text=True).stdout.splitlines()
    assert words[-4:] == ["train", str(run / "recipe.py"), "--out", str(run)]

    (tmp_path / "queue").write_text("")  # one job has finished, and two were lost
    (run / "metrics.jsonl").write_text('{"step": 2, "valid_loss": 5.0}\n')
    assert submitted().count("--open-mode=append") == 5
    assert list(read(tmp_path / OUT / "sweep.json").losses.values()) == [5.0]

    (tmp_path / "queue").write_text("")
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho invalid partition >&2; exit 1\n")
    with pytest.raises(ConfigError, match=r"sbatch refused .*invalid partition"):
        sweep(*flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--widths 100", "is no rung"),
        ("--seeds 1", "at least 2"),
        ("--check 1", "--budget"),
        ("--budget soon", "--budget soon"),
        ("--steps 5", "use --tokens-per-parameter"),
        ("--model.hidden-size 64", "use --widths"),
        ("--data.valid None", "add --data.valid"),
        ("--recovery.rollbacks 1", "leave out --recovery"),
        ("--layout.tp 2", "at width 16"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        sweep(*flags.split())
    assert not (tmp_path / OUT).exists()


def test_the_plan_warns_once_of_validating_on_the_training_corpus(stand_in, caplog):
    sweep("--dry-run")
    assert "is the same corpus" not in caplog.text
    sweep("--dry-run", "--data.valid", "./train")
    assert caplog.text.count("./train is the same corpus as train") == 1


def test_slurms_flags_need_slurm():
    with pytest.raises(ConfigError, match=r"need --executor\.kind slurm"):
        slurm.Executor(partition="gpu")


@pytest.mark.parametrize("option", ["--mem=1G", "mem 1G", "", "mem=", "Mem=1G", "mem_per_cpu=1G"])
def test_sbatch_options_are_written_as_for_the_data_commands(option):
    with pytest.raises(ConfigError, match="name or name=value"):
        slurm.Executor("slurm", sbatch=("exclusive", option))
    with pytest.raises(ConfigError, match="name or name=value"):
        Executor("slurm", "cpu", sbatch=("exclusive", option))


def test_a_record_is_never_trusted(begun, stand_in):
    path = stand_in.out / "sweep.json"
    stored = json.loads(path.read_text())
    for change, message in [({"version": 2}, "upgrade"), ({"changes": {"a=print()": 1}}, "damaged")]:
        path.write_text(json.dumps(stored | change))
        with pytest.raises(ConfigError, match=message):
            command.fit(path)
