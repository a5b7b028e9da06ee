"""`megak3 profile` on CPU ranks."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megak3 import Layout
from megak3.cli import main
from megak3.cli.profile import _command
from megak3.cli.recipe_flags import parse
from megak3.cli.train import Options
from megak3.engine.stopwatch import Stopwatch, own_seconds
from megak3.planner.jobs import open_jobs

# Under tp, the last rank runs out of memory in its second step.
RECIPE = """
from dataclasses import replace
import torch
from tests.equivalence import RECIPE, RaggedFeed

class Feed(RaggedFeed):
    def __init__(self, recipe, model):
        super().__init__(recipe, model)
        self.doomed = model.mesh.tp.index == 1

    def train(self, step):
        if self.doomed and step == 2:
            raise torch.OutOfMemoryError("no room for <b>this</b>")
        return super().train(step)

def recipe():
    return replace(RECIPE, model=replace(RECIPE.model, num_layers=2, mla_layers=(1,)), feed=Feed)
"""


@pytest.fixture
def recipe(tmp_path):
    (path := tmp_path / "my <i>recipe.py").write_text(RECIPE)
    return str(path)


def test_every_legal_layout_is_a_row(recipe, tmp_path, capsys):
    out = tmp_path / "out"
    main(["profile", recipe, "--nproc", "2", "--out", str(out), "--repeats", "2", "--traces", "--seed", "7"])
    result = json.loads((out / "profile.json").read_text())
    rows = {row["name"]: row for row in result["layouts"]}
    assert set(rows) == {"dp=2", "dp=2 ep=2", "cp=2", "cp=2 ep=2", "pp=2", "tp=2", "tp=2 ep=2"}
    ran, failed = result["layouts"][:5], result["layouts"][5:]
    assert [(row["status"], row["layout"]["tp"]) for row in failed] == [("out of memory", 2)] * 2
    assert [row["tokens_per_s"] for row in ran] == sorted((row["tokens_per_s"] for row in ran), reverse=True)

    for row in ran:
        assert {"compute kda", "compute mla", "compute moe", "optimizer"} <= row["split"].keys()
        for axis, part in [("pp", "bubble"), ("cp", "wait cp"), ("ep", "wait ep")]:
            assert (part in row["split"]) == (axis in row["sent_bytes"]) == (row["layout"][axis] > 1)
    first, last = ([run[0][0] for run in runs] for runs in rows["pp=2"]["timeline"])
    assert "".join(last) == "fbfbfbfbo" and "".join(first).replace("ff", "f").replace("bb", "b") == "fbfbfbo"
    events = json.loads((out / "traces/pp=2.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "forward head"} == {1}

    words = shlex.split(result["command"])
    assert words[:6] == ["torchrun", "--nproc-per-node", "2", "-m", "megak3", "train"]
    winner, _ = parse("train", Options, words[6:])
    assert (winner.layout, winner.seed) == (Layout(**ran[0]["layout"]), 7)
    assert result["command"] in capsys.readouterr().out

    page, tags, texts = HTMLParser(), {}, []
    page.handle_starttag, page.handle_data = (
        lambda tag, attributes: tags.update({tag: attributes}),
        texts.append,
    )
    page.feed((out / "report.html").read_text())
    assert "rect" in tags and not {"b", "script", "link", "img"} & tags.keys()
    assert "no room for <b>this</b>" in "".join(texts) and f"{recipe} on 2 rank(s)" in texts


def test_under_a_launcher_the_sweep_also_outlives_a_failure(recipe, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    words = ["profile", recipe, "--out", str(tmp_path), "--repeats", "1"]
    layouts = ["--layouts", "tp=2", "pp=2,vp=2,zero=2"]
    subprocess.run(
        [*launcher, "-m", "megak3", *words, *layouts], check=True, cwd=os.path.dirname(__file__) + "/.."
    )
    rows = json.loads((tmp_path / "profile.json").read_text())["layouts"]
    assert [(row["name"], row["status"]) for row in rows] == [
        ("pp=2 vp=2 zero=2", "ok"),
        ("tp=2", "out of memory"),
    ]


def misbehave(how):
    if dist.get_rank() == 1 and how == "hang":
        time.sleep(600)
    if dist.get_rank() == 1 and how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
    return dist.get_rank()


def test_a_hang_or_a_kill_costs_one_job():
    with open_jobs(2) as jobs:
        outcomes = [
            jobs.run(partial(misbehave, how), "cpu", limit)
            for how, limit in [("killed", 200), ("hang", 1), ("", 200)]
        ]
    assert [outcome.status for outcome in outcomes] == ["out of memory", "timed out", "ok"]
    assert outcomes[-1].results == [0, 1]


def test_nested_spans_are_counted_once(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 3, 7, 8, 10]).__next__)
    watch = Stopwatch(torch.device("cpu"))
    with watch.recording() as spans, watch.span("forward", "kda"), watch.span("wait", "tp"):
        pass
    monkeypatch.undo()
    assert own_seconds(spans) == {("wait", "tp"): 4, ("forward", "kda"): 3, ("other", "step"): 3}


def test_a_sweep_leaves_out_layouts_that_lack_the_policys_ranks(monkeypatch, tmp_path):
    swept = []
    monkeypatch.setattr("megak3.cli.profile.sweep", lambda _, __, layouts, **___: swept.extend(layouts) or [])
    main(f"profile k3-tiny --device cpu --nproc 4 --memory.recompute moe@1 --out {tmp_path}".split())
    assert {layout.pp for layout in swept} == {2, 4}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--layouts xp=2", "'xp' is not one of pp, vp"),
        ("--layouts zero=3", "zero must be 1 or 2"),
        ("--layouts pp=two", "pp must be a whole number"),
        ("--layouts dp=4", "leaves dp=2"),
        ("--layouts pp=2 tp=3", "must divide"),
        ("--timeout 0", "timeout=0"),
        ("--timeout 1e300", "timeout=1e+300"),
        ("--layout.dispatch symmetric", "needs CUDA GPUs"),
        ("--layouts ep=2,dispatch=symmetric", "needs CUDA GPUs"),
        ("--memory.recompute mo", "names 'mo'"),
        ("--memory.recompute moe@2", "from 0 up to 1"),
        ("--memory.recompute moe@1 --layouts pp=2 ep=2", "layout.pp=1"),
        ("--data.train nowhere", "nowhere"),
    ],
)
def test_bad_requests_start_nothing(words, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(
            [
                "profile",
                "k3-tiny",
                "--device",
                "cpu",
                "--nproc",
                "2",
                "--out",
                str(tmp_path / "out"),
                *words.split(),
            ]
        )
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_on_a_gpu_events_time_the_parts(tmp_path):
    main(["profile", "k3-small", "--model.num-layers", "2", "--out", str(tmp_path)])
    (row,) = json.loads((tmp_path / "profile.json").read_text())["layouts"]
    assert row["device"] == torch.cuda.get_device_name() and row["peak_bytes"] > 0
    assert min(row["split"].values()) >= 0 and row["split"]["compute kda"] > 0
    assert row["timeline"][0][-1][2] <= sum(row["split"].values()) + 1e-9


def test_the_winners_command_leaves_out_cuda_graphs_that_train_would_refuse():
    recipe, _ = parse("train", Options, ["k3-tiny", "--cuda-graphs", "--dtype=bfloat16", "--device=cpu"])
    assert _command("k3-tiny", recipe, 1) == "megak3 train k3-tiny --dtype bfloat16 --device cpu"


def test_a_layout_that_train_would_refuse_is_not_measured(tmp_path):
    layouts = "ep=2", "ep=2,dispatch=symmetric,node-size=1"
    flags = "--nproc", "2", "--repeats", "1", "--out", str(tmp_path), "--layouts", *layouts
    main(["profile", str(Path(__file__).with_name("micro_recipe.py")), *flags])
    ran, refused = json.loads((tmp_path / "profile.json").read_text())["layouts"]
    assert ran["status"] == "ok" and "span nodes of 1" in refused["error"]
