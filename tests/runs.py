"""Starts whole runs, and reads what they leave."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from megak3.checkpoint.choice import checkpoints_in
from megak3.checkpoint.format import Checkpoint
from megak3.checkpoint.load import read_checkpoint
from megak3.parallel.sharding import Part, Piece

ROOT = Path(__file__).parent.parent
RECIPE_FILE = Path(__file__).with_name("micro_recipe.py")
_TIMINGS = ("seconds", "tokens_per_s", "cache_hits")  # and what depends on which rank has a prompt


def metrics(out):
    """Each step's line, without its timings."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if not name.startswith(_TIMINGS)} for line in lines]


def stored_state(out):
    """All the tensors of a run's newest checkpoint, whole."""
    checkpoint = Checkpoint(checkpoints_in(out)[0])
    state = {
        kind: [
            Piece(
                Part(name, tuple(entry.shape), None),
                (0,) * len(entry.shape),
                torch.empty(entry.shape, dtype=torch.float64),
            )
            for name, entry in checkpoint.index(kind).items()
        ]
        for kind in checkpoint.kinds
    }
    read_checkpoint(checkpoint, state)
    return {f"{kind} {piece.part.name}": piece.data for kind, pieces in state.items() for piece in pieces}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(*arguments, launcher=(), output=subprocess.PIPE):
    """Start `torchrun LAUNCHER -m megak3 ARGUMENTS` on loopback."""
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--local-addr=127.0.0.1",
        *launcher,
        "-m",
        "megak3",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        env=environment,
        cwd=ROOT,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
    )


def one_node(ranks):
    return [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def saved_steps(out):
    return sorted(int(path.name.removeprefix("step-")) for path in checkpoints_in(out))


def assert_same_run(actual, expected, tolerance=0):
    torch.testing.assert_close(metrics(actual), metrics(expected), rtol=tolerance, atol=0)
    torch.testing.assert_close(
        stored_state(actual), stored_state(expected), rtol=tolerance, atol=tolerance / 100
    )


def record(out):
    return json.loads((out / "run.json").read_text())
