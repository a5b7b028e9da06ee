"""`megak3 doctor` on CPU ranks: a sound job, and planted faults."""

import contextlib
import errno
import fcntl
import importlib.util
import io
import json
import os
import random
import re
import resource
import shutil
import time

import pytest
import torch
import torch.distributed as dist

from megak3 import Layout
from megak3.cli import main
from megak3.doctor import host
from megak3.doctor.training import tiny_recipe
from megak3.engine import capacity
from megak3.engine.layouts import layout_problem
from megak3.errors import ConfigError
from megak3.kernels import norm
from megak3.parallel import Group
from megak3.planner.hardware import Cluster, load_gpu
from megak3.planner.measured import Measured, load_measured
from megak3.recipes import k3
from tests.ranks import run_ranks
from tests.runs import RECIPE_FILE


def doctor(folder, flags, plants):
    """The status and the output of one rank, after the fault that `plants` has for it."""
    os.chdir(folder)
    host.VISIBLE_WITHIN = 0.3
    plants.get(dist.get_rank(), lambda: None)()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main(["doctor", *flags, "--device", "cpu"])
        except SystemExit as end:
            return end.code, output.getvalue()
    return 0, output.getvalue()


def examined(folder, ranks, flags=(), plants=None):
    """The status that all ranks share, and rank 0's lines about faults."""
    statuses, outputs = zip(*run_ranks(ranks, doctor, folder, flags, plants or {}), strict=True)
    print(outputs[0])
    assert len(set(statuses)) == 1 and not any(outputs[1:])
    return statuses[0], [line for line in outputs[0].splitlines() if line.startswith("FAULT")]


def test_a_sound_job_passes_and_plan_reads_its_network(tmp_path, capsys, caplog):
    layout = "--layout.pp 2 --layout.vp 2 --layout.ep 2 --layout.node-size 2 --layout.zero 2".split()  # noqa: SIM905
    assert examined(tmp_path, 4, ["k3-tiny", "--out", "run", *layout]) == (0, [])
    assert os.listdir(tmp_path / "run") == ["network.json"]
    measured = load_measured(path := tmp_path / "run/network.json")
    assert {"pp", "dp", "ep"} <= set(measured.axes_gb_s)

    capsys.readouterr()
    plan = ["plan", "k3-tiny", "--gpus", "4", "--top", "0", "--json", "--network-file", str(path)]
    main([*plan, "--network.latency-us=20"])
    assumed = json.loads(capsys.readouterr().out)["assumptions"]
    assert (assumed["network"]["node_gpus"], assumed["network"]["latency_us"]) == (2, 20)
    assert assumed["network"]["gbit_s"] == pytest.approx(10 * measured.between_gb_s)
    assert "measured on CPU ranks" in caplog.text


def slow():
    mm = torch.mm
    torch.mm = lambda *arguments, **out: time.sleep(0.01 * bool(out)) or mm(*arguments, **out)


def wrong_norm():
    reference = norm.rms_norm_reference
    norm.rms_norm_reference = lambda *arguments: reference(*arguments) * 1.0001


def few_files_and_a_folder_of_its_own():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    os.mkdir("elsewhere")
    os.chdir("elsewhere")


def test_each_planted_fault_is_laid_on_its_own_rank(tmp_path):
    status, faults = examined(
        tmp_path, 4, plants={1: slow, 2: wrong_norm, 3: few_files_and_a_folder_of_its_own}
    )
    assert status == 1
    faults = [line for line in faults if "slow: a tiny model" not in line]  # true of any rank on a busy host
    named = {(words[1], int(words[3])) for words in map(str.split, faults) if words[2] == "rank"}
    assert named == {("device", 1), ("training", 2), ("limits", 3), ("folder", 3)}
    assert "under pp=1 dp=4" in faults[-1]


def bad_sender():
    exchange = Group.exchange
    Group.exchange = lambda group, sends=(), receives=(): exchange(
        group, [(peer, x + 1) for peer, x in sends], receives
    )


def bad_arithmetic():
    matmul = torch.Tensor.__matmul__
    torch.Tensor.__matmul__ = lambda a, b: matmul(a, b) * (1.01 if a.dtype == torch.float32 else 1)


def test_bad_arithmetic_a_bad_link_and_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    status, faults = examined(tmp_path, 2, ["--out", "file/run"], {0: bad_sender, 1: bad_arithmetic})
    expected = ["folder +rank 0 .*cannot write", "device +rank 1 .*not exact", "kernels +rank 1 .*wrong"]
    for pattern in (*expected, "links .*data from rank 0 .*changed", "training +under"):
        assert any(re.search(pattern, line) for line in faults), pattern
    assert status == 1 and not any(re.search("(device|kernels) +rank 0", line) for line in faults)


def unfit_to_train():
    def lockf(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, *rest: None if name == "wandb" else find_spec(name, *rest)
    fcntl.lockf, capacity.host_memory = lockf, lambda: 1000


def test_what_train_would_refuse_on_a_node_is_a_fault(tmp_path):
    status, faults = examined(tmp_path, 1, ["k3-tiny", "--log.wandb", "x"], {0: unfit_to_train})
    assert status == 1
    assert re.search("software .*wandb.*limits .*does not fit.*folder .*no POSIX locks", " ".join(faults))


def test_cuda_graphs_that_train_would_refuse_are_a_fault_with_every_reason(tmp_path):
    status, (fault,) = examined(tmp_path, 1, ["k3-tiny", "--cuda-graphs"])
    assert status == 1 and "dtype=float32, nor with a device other than a GPU" in fault


@pytest.mark.parametrize("flag", ["--data.valid=nowhere", "--data.valid-sets=code=nowhere"])
def test_validation_files_are_tried_beside_the_built_in_corpus(tmp_path, flag):
    status, (fault,) = examined(tmp_path, 1, ["k3-tiny", flag])
    assert status == 1 and "nowhere.idx" in fault


def test_a_run_that_has_begun_needs_no_source_and_a_checkpoint_is_no_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megak3.cli.doctor.examine", lambda *_: True)
    source, run, flags = str(tmp_path / "source"), tmp_path / "run", [str(RECIPE_FILE), "--stop-at", "1"]
    main(["train", *flags, "--out", source])
    main(["train", *flags, "--init-from", source, "--out", str(run)])
    shutil.rmtree(source)
    main(["doctor", *flags, "--init-from", source, "--out", str(run)])
    with pytest.raises(SystemExit):
        main(["doctor", *flags, "--out", str(run / "checkpoints/step-00000001")])
    assert "is a checkpoint" in capsys.readouterr().err


def test_the_tiny_model_suits_any_layout():
    chance = random.Random(0)
    for _ in range(20):
        pp, vp, tp, cp, dp = (chance.choice([1, 2, 3, 4, 8]) for _ in range(5))
        ep = chance.choice([n for n in range(1, 129) if dp * cp * tp % n == 0])
        layout, size = Layout(pp, vp if pp > 1 else 1, tp, cp, ep), pp * dp * cp * tp
        assert layout_problem(tiny_recipe(k3(), layout, size), size) is None, layout


def test_a_plan_moves_bytes_at_the_measured_rates():
    measured = Measured("a test", 4, 100.0, node_gb_s=300.0, between_gb_s=20.0, latency_us=5.0)
    cluster = measured.applied_to(Cluster(load_gpu("h100")))
    assert cluster.transfer_seconds(3e9, (0, 1), ring=False) == pytest.approx(0.01 + 5e-6)
    assert cluster.transfer_seconds(3e9, (0, 4), ring=False) == pytest.approx(0.15 + 5e-6)
    assert cluster.network.host_gb_s == 40  # it was not measured


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "cannot read"),
        ("[", "not a file like"),
        ('{"version": 2}', '"version": 1'),
        (
            '{"version": 1, "source": "", "node_gpus": 8, "host_gib": 1, "node_gb_s": NaN}',
            "node_gb_s must be",
        ),
    ],
)
def test_a_bad_network_file_is_named(tmp_path, text, reason):
    if text:
        (tmp_path / "network.json").write_text(text)
    with pytest.raises(ConfigError, match=reason):
        load_measured(tmp_path / "network.json")
