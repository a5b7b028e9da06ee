"""Layers that carry information from one token to another: attention, recurrences and convolutions."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from megak3.kernels.backend import upload
from megak3.kernels.conv import short_conv
from megak3.kernels.conv_step import conv_decode, keep_tails
from megak3.kernels.packing import Packing
from megak3.layers.base import Layer, rebuildable
from megak3.layers.batch import Batch
from megak3.layers.cache import CacheSpec, LayerCache
from megak3.parallel import Group
from megak3.parallel.collectives import all_gather, own_share
from megak3.parallel.context import convolution_halo, own_piece

Forward = TypeVar("Forward", bound=Callable[[Any, Tensor, Batch], Tensor])


class Mixer(Layer):
    """One `forward` serves training and generation. Only its core, where tokens meet, reads the KV cache."""

    ragged = False
    """It can continue sequences by different counts of tokens in one pass. Subclasses do not inherit this."""

    def cache_spec(self) -> CacheSpec | None:
        """What `batch.cache_of(self)` holds. Without it the layer trains, but does not generate."""
        return None


def replaceable(forward: Forward) -> Forward:
    """Let `Batch.mixer` run in place of this method. What a subclass does around it still happens."""

    @wraps(forward)
    def checked(self: Mixer, x: Tensor, batch: Batch) -> Tensor:
        return batch.mixer(self, x) if batch.mixer else forward(self, x, batch)

    return cast(Forward, checked)


def convolve(
    x: Tensor, taps: Tensor, row: Packing, group: Group, cache: LayerCache | None, *, splits: int = 1
) -> tuple[Tensor, ...]:
    """`short_conv`, continued from the earlier ranks of `group`, which splits the row, or from the cache.

    The layer declares a per-sequence "tail" of [taps − 1, channels].
    """
    reach = taps.shape[-1] - 1

    def run(x: Tensor, packing: Packing, history: Tensor | None = None) -> tuple[Tensor, ...]:
        return short_conv(x, taps.flatten(1), packing, splits=splits, history=history)

    if cache is None:
        piece, halo = own_piece(row, group), convolution_halo(x, reach, row, group)
        return rebuildable(lambda x: run(x, piece, halo), x)

    x = all_gather(x, group)
    if cache.prefill:
        at = row.offsets[1:, None] + torch.arange(-reach, 0, device=x.device)
        cache.start("tail", x[at.clamp_min(0)].where((at >= row.offsets[:-1, None])[..., None], 0))
        return tuple(own_share(t, group) for t in run(x, row))

    if cache.count == 1 or cache.tentative:
        steps, (pool, pages) = x.unflatten(0, (-1, cache.count)), cache.in_place("tail")
        if cache.tentative:
            cache.later(partial(keep_tails, steps, pool, pages))
        outputs = conv_decode(steps, taps.flatten(1), pool, pages, splits, tentative=cache.tentative)
        return tuple(own_share(t, group) for t in outputs)

    # Each sequence brings its tail along, so that all can be convolved as one document.
    joined, tails, places = row.derived(("windows", reach), lambda: _windows(row, reach))

    def slide(tail: Tensor, counts: Tensor | None) -> tuple[Tensor, Tensor]:
        if cache.count:
            rows = torch.cat([tail, x.unflatten(0, (len(tail), -1))], dim=1)
            if counts is None:
                return rows.flatten(0, 1), rows[:, cache.count :]
            rows = rows.flatten(0, 1)
        else:
            rows = x.new_empty(joined.tokens, x.shape[1])
            rows[tails], rows[places] = tail, x
        return rows, rows[tails + (row.offsets.diff() if counts is None else counts)[:, None]]

    outputs = run(cache.advance("tail", slide), joined)
    if cache.count:  # views, where each sequence has one token
        outputs = tuple(t.unflatten(0, (len(tails), -1))[:, reach:].flatten(0, 1) for t in outputs)
    return tuple(own_share(t if cache.count else t[places], group) for t in outputs)


def _windows(row: Packing, reach: int) -> tuple[Packing, Tensor, Tensor]:
    """The row with `reach` more places before each document; those places; and its own tokens' places."""
    shifts = reach * torch.arange(len(row.lengths))
    tails = (torch.tensor(row.bounds[:-1]) + shifts)[:, None] + torch.arange(reach)
    places = torch.arange(row.tokens) + (shifts + reach).repeat_interleave(torch.tensor(row.lengths))
    joined = Packing([row.tokens + tails.numel()], row.device)
    return joined, upload(tails, row.device), upload(places, row.device)
