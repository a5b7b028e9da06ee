"""What a run writes down, and what it says about slow ranks."""

import json
import logging
import re
import sys
import time
import types
from dataclasses import replace

import numpy as np
import pytest
import torch

from megak3 import Layout, LogConfig, train
from megak3.engine import display, stragglers
from megak3.engine.display import describe, progress_display
from megak3.engine.feed import TextFeed
from megak3.engine.hardware import GAUGES
from megak3.engine.launch import join_job
from megak3.engine.metrics import Logs
from megak3.engine.monitor import Monitor
from megak3.engine.stragglers import IN_A_ROW, Stragglers
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from tests.micro_recipe import recipe
from tests.ranks import run_ranks
from tests.runs import metrics


def write(out, steps, done=0, **config):
    with Logs(out, LogConfig(**config), done, {"seed": 7}) as logs:
        for step in steps:
            layers = {"grad_norm": {"head": float("nan")}, "expert_load": {"layers.1.ffn": [6, 0, 2, 0]}}
            logs.write({"step": step, "tokens": 10.0 * step}, layers if step % 2 == 0 else None)


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: [*lines[:2], b"\n", *lines[2:]],
        lambda lines: [b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n") for line in lines)],
        lambda lines: [lines[0], b'{"step": 2, "tok\n', *lines[1:]],
        lambda lines: [lines[0], b'{"step": 2, "tok', *lines[1:]],
        lambda lines: [lines[0], b"\0" * 50, *lines[1:]],
        lambda lines: [lines[0], b"[1]\nnull\n{}\n# \xff note\n", *lines[1:]],
        lambda lines: [*lines[:3], lines[3].rstrip()],
        lambda lines: [*lines[:4], lines[4][:9]],
    ],
    ids=["blank", "windows", "torn", "glued", "zeros", "foreign", "no-newline", "torn-end"],
)
def test_damage_to_the_metrics_loses_no_whole_line(damage, tmp_path):
    write(tmp_path, range(1, 7))
    path = tmp_path / "metrics.jsonl"
    whole = path.read_bytes()
    path.write_bytes(b"".join(damage(whole.splitlines(keepends=True))))
    write(tmp_path, [5, 6], done=4)
    assert path.read_bytes() == whole
    assert [line["total_tokens"] for line in metrics(tmp_path)] == [10, 30, 60, 100, 150, 210]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layers.jsonl", "metrics.jsonl"]


def test_tokens_so_far_count_a_released_log_and_own_up_to_a_gap(tmp_path, caplog):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "tokens": 7.0}\n{"step": 2, "tokens": 8.0}\n')
    write(tmp_path, [3], done=2)
    assert metrics(tmp_path)[-1]["total_tokens"] == 45 and not caplog.text
    write(tmp_path, [6], done=5)
    assert metrics(tmp_path)[-1]["total_tokens"] == 45 + 3 * 60 and "lacks steps 4 to 5" in caplog.text


def test_a_rollback_rewinds_the_files_and_wandb_gets_the_replayed_steps(tmp_path, monkeypatch):
    settings, logged, axes, updates = [], [], {}, []
    run = types.SimpleNamespace(
        config=types.SimpleNamespace(update=lambda record, allow_val_change: updates.append(record)),
        log=logged.append,
        define_metric=lambda name, step_metric: axes.update({name: step_metric}),
        finish=lambda exit_code: None,
    )
    wandb = types.SimpleNamespace(init=lambda **given: settings.append(given) or run)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    write(tmp_path, [1, 2, 3, 4, 2, 3], wandb="project")
    write(tmp_path, [3], done=2, wandb="project")
    assert [line["step"] for line in logged] == [1, 2, 3, 4, 2, 3, 3] and axes == {"*": "step"}
    assert (logged[1]["expert_imbalance/layers.1.ffn"], logged[1]["idle_experts/layers.1.ffn"]) == (3, 2)
    assert settings[0] == settings[1] and settings[0]["config"] == {"seed": 7}
    assert updates == [{"seed": 7}]  # a rollback adds skips to the record
    assert [(line["step"], line["total_tokens"]) for line in metrics(tmp_path)] == [(1, 10), (2, 30), (3, 60)]
    assert json.loads((tmp_path / "layers.jsonl").read_text())["grad_norm"] == {"head": None}


def test_wandbs_refusal_is_a_message_with_a_way_out(tmp_path, monkeypatch):
    def init(**_):
        raise LookupError("No API key configured.")

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init, Error=LookupError))
    with pytest.raises(ConfigError, match=r"log.wandb=project: No API key configured.\n.*WANDB_MODE=offline"):
        write(tmp_path, [1], wandb="project")


def test_plain_lines_have_the_time_and_an_eta(capsys, monkeypatch):
    line = {"loss": 1.5, "mfu": 0.412, "gpu_throttled_by_power": 1, "gpu_throttled_by_heat": 0}
    line |= {"total_tokens": 12345, "source_loss/code": 2.0}
    assert describe(line) == "loss 1.5000 | MFU 41.2% | 12,345 tokens so far | throttled by power"
    clock = types.SimpleNamespace(monotonic=lambda: now, strftime=lambda form: "NOW")
    monkeypatch.setattr(display, "time", clock)
    with progress_display(10, 112) as show:
        for step, now in ((11, 500.0), (12, 560.0)):  # noqa: B007
            show(line | {"step": step})
    lines = [f"step 11/112 | {describe(line)} | NOW", f"step 12/112 | {describe(line)} | NOW | ETA 1:40:00"]
    assert capsys.readouterr().out.splitlines() == lines


def findings(working, stages=1, heat=None, samples=IN_A_ROW):
    watcher = Stragglers([f"node{rank // 8}" for rank in range(len(working(0)))], stages, 1.1)
    flags = {} if heat is None else {"heat": np.array(heat)}
    return [text for n in range(samples) for text in watcher.sample(np.array(working(n)), 2.0, flags)]


def test_ranks_are_slow_only_beside_those_with_the_same_layers_and_only_if_it_lasts(monkeypatch):
    monkeypatch.setattr(stragglers, "PAUSE", 0)
    assert not findings(lambda n: [1, 1, 2, 2], stages=2)
    assert not findings(lambda n: [1, 2], stages=2)
    assert not findings(lambda n: [1, 1 + bool(n % 5), 1], samples=50)
    assert not findings(lambda n: [0.01, 0.02])  # too little of the step
    said = "persistently slow: rank 0 on node0 works for 1.3 s a step, its peers for 1 s"
    assert findings(lambda n: [1.3, 1, 2, 2], stages=2, samples=50) == [said]
    noise = np.random.default_rng(0).uniform(0.98, 1.02, (IN_A_ROW, 2048))
    working = np.linspace(1, 2, 32).repeat(64) * np.where(np.arange(2048) == 777, 1.2, 1)
    (text,) = findings(lambda n: working * noise[n], stages=32)
    assert re.findall(r"rank \d+ on \w+", text) == ["rank 777 on node97"]


def test_any_gpu_that_throttles_is_named():
    assert findings(lambda n: [1, 1, 1], heat=[0, 0, 1]) == [
        "1 of 3 GPU(s) throttled by heat: rank 2 on node0"
    ]


class SlowOnRank1(TextFeed):
    def train(self, step):
        time.sleep(0.5 * torch.distributed.get_rank())
        return super().train(step)


def warnings_of(function, *args):
    said = []
    logging.getLogger("megak3").addFilter(lambda record: said.append(record.getMessage()))
    return function(*args), said


def test_a_slow_rank_is_named_although_all_share_the_step_time(tmp_path):
    base = recipe()
    small = {"data": replace(base.data, global_batch=2), "model": replace(base.model, num_layers=1)}
    slow = replace(base, feed=SlowOnRank1, steps=IN_A_ROW + 4, **small)
    (_, first), (_, second) = run_ranks(2, warnings_of, train, slow, tmp_path)
    assert re.findall(r"persistently slow: (rank \d)", "".join(first + second)) == ["rank 1"]


def with_pretend_gpus():
    with join_job(Layout(), "cpu") as mesh:
        (trainer := Trainer(recipe(), mesh)).initialize()
        monitor, readings = Monitor(trainer), [(5, 9, 10, 300, 0, 0), (6, 7, 11, 200, 0, 1)][mesh.rank]
        gauges = dict(zip(GAUGES, readings, strict=True))
        monitor.gpu = types.SimpleNamespace(peak_flops=None, read=lambda: gauges)
        return [monitor.step(step, lambda: [mesh.rank, 0]) for step in range(1, IN_A_ROW + 2)][-1]


def test_gauges_are_the_largest_over_the_ranks():
    ((line, requests), said), _ = run_ranks(2, warnings_of, with_pretend_gpus)
    assert [line[name] for name in GAUGES] == [6, 9, 11, 300, 0, 1] and requests == [1, 0]
    assert "1 of 2 GPU(s) throttled by heat: rank 1 on" in "".join(said)


def test_the_number_of_a_batch_is_shown_whole():
    assert describe({"step": 9, "loss": 2.0, "batch": 11}) == "loss 2.0000 | batch 11"
