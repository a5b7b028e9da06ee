"""Which rank encodes which image of a step, and where the tokens go. Every rank derives the same plan."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from megak3.layers.image import Grid, Window


class Item(NamedTuple):
    """What all ranks know about an image: the `number`-th of a data-parallel replica's step."""

    replica: int
    number: int
    shown: Window
    micro_batch: int
    start: int
    piece: int
    """The tokens of that micro-batch that each rank of its sequence group holds."""


class Share(NamedTuple):
    """The cells of an item that global rank `rank` encodes."""

    rank: int
    item: Item
    window: Window
    split: bool


class Delivery(NamedTuple):
    """Cells of a share, and where their tokens lie on the first pipeline stage."""

    cells: range
    rank: int
    position: int


def assign(
    items: Sequence[Item], cost: Callable[[Grid], int], ranks: int, sequence_ranks: int, limit: int
) -> list[Share]:
    """Dearest first, each to whoever has least. Items above `limit` patches go to a whole sequence group.

    A rank's shares come in the order in which it encodes them: split ones first, and then by frames.
    """
    ordered = sorted(items, key=lambda item: -cost(item.shown.grid))
    limit = limit if sequence_ranks > 1 else max((item.shown.grid.patches for item in items), default=0)
    shares, groups = [], [(0, first) for first in range(0, ranks, sequence_ranks)]
    for item in (item for item in ordered if item.shown.grid.patches > limit):
        (load, first), grid = groups[0], item.shown.grid
        heapq.heapreplace(groups, (load + cost(grid) // sequence_ranks, first))
        count = -(-grid.cells // sequence_ranks)
        for n in range(sequence_ranks):
            shares.append(Share(first + n, item, Window(grid, range(n * count, (n + 1) * count)), True))
    loads = sorted((load, first + n) for load, first in groups for n in range(sequence_ranks))
    for item in (item for item in ordered if item.shown.grid.patches <= limit):
        (load, rank), grid = loads[0], item.shown.grid
        heapq.heapreplace(loads, (load + cost(grid), rank))
        shares.append(Share(rank, item, Window(grid, range(grid.cells)), False))
    return sorted(shares, key=lambda share: (share.rank, not share.split, share.window.grid.frames))


def passes(shares: Sequence[Share], limit: int) -> list[list[Share]]:
    """Pack one rank's shares, in order: at most `limit` patches at a time, all with as many frames."""
    packs: list[list[Share]] = []
    room = frames = 0
    for share in shares:
        if share.split or share.window.patches > room or share.window.grid.frames != frames:
            packs.append([])
            room, frames = 0 if share.split else limit, share.window.grid.frames
        packs[-1].append(share)
        room -= share.window.patches
    return packs


def deliveries(share: Share, sequence_ranks: int) -> Iterator[Delivery]:
    item, shown = share.item, share.item.shown.cells
    cell, stop = max(share.window.cells.start, shown.start), min(share.window.cells.stop, shown.stop)
    while cell < stop:
        member, position = divmod(item.start + cell - shown.start, item.piece)
        count = min(stop - cell, item.piece - position)
        yield Delivery(range(cell, cell + count), item.replica * sequence_ranks + member, position)
        cell += count
