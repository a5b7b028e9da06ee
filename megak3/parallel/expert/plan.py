"""From counts of rows to their places. Nothing here makes the host wait for the device.

counts [R, E]: the rows that each rank has for each expert. shares [R, E]: the rows that it computes.
An expert's rows stand in one queue, by the rank that has them, and ranks take their shares off it in order.
"""

import torch
from torch import Tensor


def home_shares(counts: Tensor) -> Tensor:
    """The shares without balancing: every row goes to its expert's home."""
    return torch.block_diag(*counts.sum(0).view(len(counts), 1, -1))


def overlap(mine: Tensor, theirs: Tensor, rank: int) -> Tensor:
    """How many of `rank`'s rows in one division of the queues fall to each rank in another, [R, E].

    (counts, shares) gives what it sends to each rank, and (shares, counts) what it receives.
    """
    start = mine[:rank].sum(0)
    ends = theirs.cumsum(0).clamp(start, start + mine[rank])
    return ends.diff(dim=0, prepend=start[None])


def transposition(sizes: Tensor, total: int) -> Tensor:
    """The index that turns blocks of sizes [A, B], stored in that order, into the order [B, A]."""
    return _spread(sizes.T, _starts(sizes.flatten()).view(sizes.shape).T, total)


def inverse(permutation: Tensor) -> Tensor:
    places = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(permutation).scatter_(0, permutation, places)


def places(counts: Tensor, shares: Tensor, rank: int, rows: int) -> tuple[Tensor, Tensor]:
    """When every rank has and computes `rows` rows: where `rank`'s go, and its row count in each slot.

    Slots [2 × E/R] are a rank's own experts, then its lender's. The rows are taken as sorted by expert,
    and each gets the address: computing rank × rows + place there.
    """
    size = len(counts)
    by_home = shares.view(size, size, -1)
    own = by_home.diagonal().T
    slots = torch.cat([own, by_home.sum(1) - own], 1)
    own_starts, spare_starts = _starts(slots.flatten()).view(size, 2, 1, -1).unbind(1)
    at_home = torch.eye(size, dtype=torch.bool, device=counts.device)[..., None]
    ahead = (counts[:rank].sum(0) - _starts(shares)).clamp_min(0)  # lower ranks' rows in the same share
    firsts = torch.where(at_home, own_starts, spare_starts).flatten(1) + ahead
    return _spread(overlap(counts, shares, rank).T, firsts.T, rows), slots[rank]


def _starts(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


def _spread(sizes: Tensor, firsts: Tensor, total: int) -> Tensor:
    """The ranges [first, first + size), one after another."""
    sizes = sizes.flatten()
    ends, rows = sizes.cumsum(0), torch.arange(total, device=sizes.device)
    return rows + (firsts.flatten() - ends + sizes)[torch.searchsorted(ends, rows, right=True)]
