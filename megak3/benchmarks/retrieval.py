"""Scores answers by teacher forcing, under any layout."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from megak3.engine.forward import forward_pass
from megak3.layers import Batch
from megak3.model import Model
from megak3.parallel.collectives import all_gather, own_share


def score_retrieval(model: Model, rounds: Iterable[list[Batch]], depths: int, length: int) -> dict[str, Any]:
    """By depth, on every rank. Rows have `length` positions, and `extras["depth"]` marks their answers.

    An answer is right if each of its tokens is the likeliest, which is when greedy decoding would write it.
    """
    mesh = model.mesh

    def at_head(sources: list[Tensor], batch: Batch) -> Tensor:
        depth, hidden = batch.extras["depth"], model.head(sources, batch)
        (asked,) = (depth >= 0).nonzero(as_tuple=True)
        sums = torch.zeros(3, len(depth) // length * depths, dtype=torch.float64, device=mesh.device)
        if len(asked):
            # Every rank gets the few states that matter, since each has only a slice of the vocabulary.
            states = hidden.new_zeros(len(asked), hidden.shape[1])
            own = own_share(depth, mesh.sequence) >= 0
            states[own_share((depth >= 0).cumsum(0) - 1, mesh.sequence)[own]] = hidden[own]
            mesh.sequence.all_reduce(states).wait()
            logits = all_gather(model.head.logits(states).T.double(), mesh.tp).T
            targets = batch.targets[asked]
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            terms = torch.stack([torch.ones_like(losses), logits.argmax(1) != targets, losses])
            sums.index_add_(1, asked // length * depths + depth[asked], terms)
        tokens, wrong, loss = sums.unflatten(1, (-1, depths))
        return torch.stack([tokens > 0, (tokens > 0) & (wrong == 0), loss]).sum(1)

    totals = torch.zeros(3, depths, dtype=torch.float64, device=mesh.device)
    for batches in rounds:
        found = forward_pass(model, batches, at_head)
        totals += sum(found, torch.zeros_like(totals)) * (mesh.sequence.index == 0)
    mesh.world.all_reduce(totals).wait()
    counts, right, loss = totals
    return {
        "accuracy": (right / counts).tolist(),
        "interval": list(map(wilson_interval, right.tolist(), counts.tolist())),
        "answer_loss": (loss / counts).tolist(),
    }


def wilson_interval(right: float, count: float) -> list[float]:
    """At 95%. A standard error would be zero just where few probes say least: with all right, or none."""
    z = 1.96
    middle, half = right + z * z / 2, z * math.sqrt(right * (count - right) / count + z * z / 4)
    return [min(1.0, max(0.0, (middle + sign * half) / (count + z * z))) for sign in (-1, 1)]
