import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from megak3.data.shards import Executor, run_shards
from megak3.errors import ConfigError, DataError


def note(folder, shard):
    if (folder / f"bad{shard}").exists():
        raise DataError(f"file {shard}, line 1: bad")
    if (folder / f"fatal{shard}").exists():
        raise ConfigError("no server")
    if (folder / f"deadly{shard}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if (folder / f"stall{shard}").exists():
        (folder / f"stall{shard}").rename(folder / "stalled")
        time.sleep(600)
    with open(folder / "ran", "a") as file:
        file.write(f"{shard}\n")


def run(folder, **settings):
    run_shards(partial(note, folder), 7, folder / "work", **settings)


def ran(folder):
    return sorted(map(int, (folder / "ran").read_text().split()))


@pytest.mark.parametrize("workers", [1, 3])
def test_bad_shards_are_named_and_only_they_run_again(tmp_path, workers):
    (tmp_path / "bad1").touch()
    (tmp_path / "bad5").touch()
    with pytest.raises(DataError, match=r"file 1, line 1: bad\nfile 5, line 1: bad\n5 of 7"):
        run(tmp_path, workers=workers)
    for bad in tmp_path.glob("bad*"):
        bad.unlink()
    seen = []
    run(tmp_path, workers=workers, on_progress=seen.append)
    assert ran(tmp_path) == list(range(7))
    assert (seen[0], seen[-1]) == (5, 7)


def test_other_errors_end_the_work(tmp_path):
    (tmp_path / "fatal2").touch()
    with pytest.raises(ConfigError, match="no server"):
        run(tmp_path, workers=1)
    assert ran(tmp_path) == [0, 1]


def test_a_killed_worker_is_reported(tmp_path):
    (tmp_path / "deadly0").touch()
    with pytest.raises(DataError, match="a worker was killed"):
        run(tmp_path, workers=2)


def test_a_second_node_waits_for_a_held_shard_and_takes_it_over(tmp_path):
    (tmp_path / "stall2").touch()
    code = f"from tests.test_shards import *; run(Path({str(tmp_path)!r}), workers=1)"
    other = subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    try:
        while not (tmp_path / "stalled").exists():
            assert other.poll() is None
            time.sleep(0.02)
        run(tmp_path, workers=1, on_progress=lambda finished: finished == 6 and other.kill())
    finally:
        other.kill()
        other.wait()
    assert (tmp_path / "ran").read_text().split() == list("0134562")


SBATCH = """#!/bin/bash
script=${@: -1}
grep -q -- '--partition=nope' $script && exit 1
cp $script $(dirname $0)/script
for task in $(seq 0 $(sed -n 's/.*--array=0-//p' $script)); do
    SLURM_ARRAY_TASK_ID=$task SLURM_NODELIST=here bash $script >/dev/null 2>&1
done
echo Submitted batch job 7
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Scripts in place of Slurm's commands, which run an array's tasks at once."""
    pytest.importorskip("datatrove", reason="needs the `curate` extra")
    (programs := tmp_path / "bin").mkdir()
    rest = {"srun": 'shift 3; exec "$@"', "squeue": "", "scancel": "", "scontrol": "echo here"}
    for name, text in {"sbatch": SBATCH, **{x: f"#!/bin/bash\n{body}\n" for x, body in rest.items()}}.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    return programs


def test_slurm_runs_datatroves_script_and_reports_its_workers_errors(tmp_path, slurm):
    (tmp_path / "bad3").touch()
    with pytest.raises(DataError, match=r"^file 3, line 1: bad\n6 of 7"):
        run(
            tmp_path,
            workers=2,
            executor=Executor("slurm", "cpu", sbatch=("account=lab", "exclusive", "export=A=b")),
        )
    assert ran(tmp_path) == [0, 1, 2, 4, 5, 6]
    assert (
        "#SBATCH --account=lab\n#SBATCH --exclusive\n#SBATCH --export=A=b\n" in (slurm / "script").read_text()
    )


def test_what_slurm_cannot_take_is_refused(tmp_path, slurm):
    with pytest.raises(ConfigError, match="sbatch refused"):
        run(tmp_path, workers=1, executor=Executor("slurm", "nope"))
    with pytest.raises(ConfigError, match="plainer --out"):
        run(tmp_path / "a b", workers=1, executor=Executor("slurm", "cpu"))
    with pytest.raises(ConfigError, match="cannot hold 'comment=a b'"):
        Executor("slurm", "cpu", sbatch=("comment=a b",))
    for settings in ({}, {"partition": "a\nb"}, {"partition": "a", "sbatch": ("--account=x",)}):
        with pytest.raises(ConfigError, match="--executor"):
            Executor("slurm", **settings)
