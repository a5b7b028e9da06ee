"""Jobs that hang, on loopback. Rank 0 holds the store, as it does when there is no torchrun."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megak3 import DataConfig, EvalConfig, Layout, progress, train
from megak3.checkpoint.staging import Staging
from megak3.engine import launch, sentry
from megak3.engine.blame import Report, blame
from megak3.engine.objective import NextToken
from tests.equivalence import RECIPE, RaggedFeed
from tests.ranks import CONTEXT
from tests.runs import free_port

TIMEOUT = 3
BASE = replace(RECIPE, model=replace(RECIPE.model, num_layers=2, mla_layers=(1,)), eval=EvalConfig(every=2))


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def sleep():
    time.sleep(1000)


def spin():
    while True:
        pass


def hold_the_gil():
    re.match("(a+)+b", "a" * 99)


def work_long():
    for _ in range(30):
        time.sleep(TIMEOUT / 10)
        progress.advance()


def spin_the_gpu():
    torch.cuda._sleep(1 << 40)


@dataclass
class Fault:
    action: object
    rank: int
    where: str

    def __call__(self, where):
        if where == self.where and int(os.environ["RANK"]) == self.rank:
            self.action()


class FaultyFeed(RaggedFeed):
    def __init__(self, fault, recipe, model):
        super().__init__(recipe, model)
        self.fault, self.step = fault, 0
        fault("start-up")

    def train(self, step):
        self.fault(f"data {step}")  # 0 is validation's
        vars(self.fault)["step"] = step
        return super().train(step)


class FaultyLoss(NextToken):
    def __init__(self, fault):
        super().__init__()
        vars(self)["fault"] = fault

    def sums(self, head, sources, batch):
        self.fault(f"loss {vars(self.fault).get('step')}")
        return super().sums(head, sources, batch)


def _rank(rank, size, port, recipe, fault, out, timeout):
    os.dup2(os.open(out / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_HOSTID=f"rank{rank}", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    if fault.where == "start-up":
        launch.SHORTEST_JOIN = 2 * timeout
    if recipe.device == "cuda":
        launch.SHORTEST_JOIN = 180  # for compiling
    rows, form = Staging.rows, dist.init_process_group
    Staging.rows = lambda *args: fault("save") or rows(*args)
    dist.init_process_group = lambda *args, **more: fault("joining") or form(*args, **more)
    train(replace(recipe, feed=partial(FaultyFeed, fault), objective=FaultyLoss(fault)), out, timeout=timeout)


def start(out, fault, size=2, recipe=BASE, timeout=TIMEOUT):
    out.mkdir(parents=True, exist_ok=True)
    job = size, free_port(), recipe, fault, out, timeout
    ranks = [CONTEXT.Process(target=_rank, args=(rank, *job), daemon=True) for rank in range(size)]
    for rank in ranks:
        rank.start()
    return ranks


def finish(ranks, out, seconds=400):
    """The exit statuses, and the watchdogs' lines."""
    deadline = time.monotonic() + seconds
    for rank in ranks:
        rank.join(deadline - time.monotonic())
    statuses = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    log = (out / "log").read_text()
    print(log)
    return statuses, "\n".join(re.findall("megak3 train: .*", log))


def assert_named(ranks, out, culprit, words):
    statuses, said = finish(ranks, out)
    assert all(statuses), statuses
    assert set(re.findall(r"rank (\d+)", said)) == {str(culprit)}
    assert re.search(f"rank {culprit} on {re.escape(socket.gethostname())} .*{words}", said)


def stacks_of(out, pattern):
    deadline = time.monotonic() + 30  # a sentry writes after it has ended its rank
    while not (files := list(out.glob(pattern))) or not files[0].read_text():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return files[0].read_text().partition("\n")[2]


PIPELINE = replace(BASE, layout=Layout(pp=2, ep=2))
HANGS = {
    "stopped": (
        Fault(stop, 1, "loss 2"),
        2,
        BASE,
        "stopped .* step 2, training, micro-batch 0, forward of head",
    ),
    "store's-host": (
        Fault(stop, 0, "data 2"),
        3,
        replace(BASE, data=DataConfig(seq_len=24, global_batch=3, micro_batch=1)),
        "stopped .* step 2, training, getting its batches",
    ),
    "spins": (
        Fault(spin, 2, "loss 2"),
        4,
        PIPELINE,
        "step 2, training, micro-batch 0, forward of head, in spin",
    ),
    "sleeps": (Fault(sleep, 0, "data 0"), 2, BASE, "stuck at step 2, validating, in sleep"),
    "holds-the-gil": (
        Fault(hold_the_gil, 1, "data 2"),
        2,
        BASE,
        "is frozen at step 2, training, getting its",
    ),
    "saving": (Fault(sleep, 1, "save"), 2, BASE, "stuck at step 3, saving"),
    "start-up": (Fault(sleep, 1, "start-up"), 2, BASE, "stuck at step 0, start-up, in sleep"),
    "joining": (Fault(stop, 1, "joining"), 2, BASE, "stopped .* step 0, start-up"),
    "alone": (Fault(sleep, 0, "data 2"), 1, BASE, "stuck at step 2, training, getting its batches, in sleep"),
}


@pytest.mark.parametrize("name", HANGS)
def test_the_culprit_alone_is_named_and_every_rank_ends(name, tmp_path):
    fault, size, recipe, words = HANGS[name]
    assert_named(start(tmp_path, fault, size, recipe), tmp_path, fault.rank, words)
    assert f"in {fault.action.__name__}" in stacks_of(tmp_path, f"hangs/*/stacks_{fault.rank}.txt")
    if name in ("stopped", "spins"):
        (folder,) = {file.parent for file in tmp_path.glob("hangs/*/stacks_*")}
        assert len(list(folder.glob("stacks_*"))) == size


def _stop_among_threads(out, rank):
    guard = sentry.Sentry(timeout=1, start_up=30, tick=0.05, grace=0.05)
    guard.post(sentry.STEP, 0)
    guard.post(sentry.FOLDER, out)
    guard.post(sentry.RANK, rank)
    for _ in range(6):
        threading.Thread(target=sleep, daemon=True).start()
    stop()
    sleep()


def test_a_stopped_ranks_stack_is_read_before_it_runs_on(tmp_path):
    """Which thread wakes first is chance, hence several ranks."""
    for rank in range(8):
        CONTEXT.Process(target=_stop_among_threads, args=(tmp_path, rank), daemon=True).start()
    for rank in range(8):
        assert "in stop\n" in stacks_of(tmp_path, f"stacks_{rank}.txt")


def test_the_verdict_is_kept_if_the_rank_is_reaped_between_two_signals(tmp_path, monkeypatch):
    (rank := subprocess.Popen(["true"])).wait()
    monkeypatch.setattr(sentry.os, "getppid", lambda: rank.pid)
    monkeypatch.setattr(sentry, "select", SimpleNamespace(select=lambda *_: ([], [], [])))
    board = bytearray(sentry.FOLDER.stop)
    board[sentry.FOLDER], board[sentry.RANK] = sentry.padded(tmp_path, sentry.FOLDER), sentry.padded(3)
    sentry._watch(bytes(board), rank.pid, timeout=1, start_up=1, tick=1, grace=1)
    assert "rank 3" in (tmp_path / "stacks_3.txt").read_text()


def test_waiting_for_a_rank_that_is_at_work_is_no_hang(tmp_path):
    assert finish(start(tmp_path, Fault(work_long, 1, "data 2")), tmp_path) == ([0, 0], "")
    assert not (tmp_path / "hangs").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("action", "words"),
    [(stop, "stopped .* step 2"), (spin_the_gpu, "stuck at step 2, .* forward of head")],
    ids=["stop", "spin"],
)
def test_a_hang_on_nccl_is_named_while_the_hosts_run_ahead(action, words, tmp_path):
    from tests.test_gpu_training import ON_GPU

    ranks = start(tmp_path, Fault(action, 1, "loss 2"), 2, ON_GPU, timeout=8)
    assert_named(ranks, tmp_path, 1, words)
    assert b"all_reduce" in next(tmp_path.glob("hangs/*/nccl_trace_0")).read_bytes()


def waiting(group, size, **counts):
    return Report("host", "step 9", True, (group, size), counts)


def named(*job):
    return [int(rank) for rank in re.findall(r"rank (\d+)", blame(*job))]


def test_blame_among_2048_ranks():
    reports = {rank: waiting("world", 2048, world=5) for rank in range(2048)}
    assert named(2048, reports | {77: Report("host", "")}, {}) == [77]
    # A wait that does not show as one is told from a hang by the collective that the culprit has not begun.
    stuck = {rank: Report("host", "", collectives={"world": 5 - rank % 2}) for rank in (76, 77)}
    assert named(2048, reports | stuck, {}) == [77]
    assert named(2048, reports | {rank: waiting("tp/8", 2) for rank in (8, 9)}, {}) == [8, 9]
    assert "check the links" in blame(2048, reports, {})
    assert named(2048, reports | {3: waiting("dp/0", 64, world=4)}, {}) == [3]
    verdict = blame(2048, {rank: reports[rank] for rank in range(2040)}, {2040: Report("last", "step 8")})
    assert verdict.startswith("rank 2040 on last does not answer, and was last heard at step 8; rank 2041")
    assert verdict.endswith("and 4 more")
