"""Attention to gathered latents, with the up-projection absorbed into the query and the output.

All heads then share one key, which is read once for all of them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from megak3.kernels.paged import Paged
from megak3.kernels.sparse import _gather_triton as kernels
from megak3.kernels.sparse._select_triton import best
from megak3.kernels.sparse.attention import key_widths
from megak3.kernels.sparse.plan import GATHERED_PAIRS
from megak3.kernels.sparse.selection import Keys, Selection, queries_at_once


def forward(
    q: Tensor, latents: Tensor, up: Tensor, keys: Keys, out: Tensor, lse: Tensor, mixed: Tensor
) -> None:
    """Fills the last three. `mixed` [queries, heads, rank] is the output before the values' projection."""
    absorbed = _absorbed(q, latents, up)
    weights, statistics = q.new_empty(*q.shape[:2], kernels.slots(keys)), kernels.tile_statistics(q, keys)
    kernels.products(kernels.SOFTMAX, absorbed, latents, keys, weights, statistics, q.shape[2] ** -0.5)
    kernels.mix(weights, latents, keys, mixed, (statistics, lse))
    _by_head(mixed.to(q.dtype), up[:, -out.shape[2] :].mT, out)


def backward(
    inputs: tuple[Tensor, ...],
    chunk: Selection,
    results: tuple[Tensor, ...],
    grads: tuple[Tensor | None, ...],
) -> None:
    """From (q, latents, up) and (lse, mixed, d_out). Fills q's gradient, and adds to the other two."""
    (q, latents, up), (lse, mixed, d_out), (d_q, d_latents, d_up) = inputs, results, grads
    (queries, heads, width), rank, keys = q.shape, up.shape[2], chunk.keys()
    own = key_widths(q, latents, up)[0]
    both, given = q.new_empty(queries, 2 * heads, latents.shape[1]), lse.new_empty(queries, 2, heads)
    _absorbed(q, latents, up, both[:, :heads])
    _by_head(d_out, up[:, own:], both[:, heads:, :rank])
    both[:, heads:, rank:], given[:, 0] = 0, lse
    kernels.row_dots(both[:, heads:], mixed, given[:, 1])

    factors = q.new_empty(queries, 2 * heads, kernels.slots(keys))
    kernels.products(kernels.GRADIENTS, both, latents, keys, factors, given, width**-0.5)
    d_absorbed = q.new_empty(queries, heads, latents.shape[1])
    kernels.mix(factors[:, :heads], latents, keys, d_absorbed)
    assert d_q is not None and d_latents is not None
    _by_head(d_absorbed[..., :rank], up[:, :own].mT, d_q[..., :own])
    d_q[..., own:] = d_absorbed[..., rank:]
    if d_up is not None:
        d_up[:, :own] += wide_product(q[..., :own].permute(1, 2, 0), d_absorbed[..., :rank].transpose(0, 1))
        d_up[:, own:] += wide_product(d_out.permute(1, 2, 0), mixed.to(q.dtype).transpose(0, 1))
    del d_absorbed
    kernels.add_by_key(d_latents, factors.mT @ both, keys, _seen(chunk))


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """A batched matmul whose float32 sums stay unrounded."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


def attend_paged(up: Tensor, latents: Paged, index_keys: Paged, top_k: int, *block: Tensor) -> Tensor:
    q, index_queries, weights, sequences, positions = (x.contiguous() for x in block)
    (queries, heads, _), counts = q.shape, positions + 1
    everything = torch.arange(latents.longest, dtype=torch.int32, device=q.device)
    keys = Keys(everything, torch.zeros_like(counts), counts, latents.longest, (index_keys.table, sequences))
    if latents.longest > top_k:
        scores, ids = weights.new_empty(queries, kernels.slots(keys)), everything.new_empty(queries, top_k)
        kernels.products(kernels.SCORES, index_queries, index_keys.pool, keys, scores, weights)
        best(scores, counts, ids)
        begin = torch.arange(0, ids.numel(), top_k, device=q.device)
        keys = Keys(ids.flatten(), begin, counts.clamp_max(top_k), top_k)
    out = q.new_empty(queries, heads, up.shape[1] - key_widths(q, latents.pool, up)[0])
    room = weights.new_empty(queries, heads), q.new_empty(queries, heads, up.shape[2])
    forward(q, latents.pool, up, keys._replace(pages=(latents.table, sequences)), out, *room)
    return out


def mass(q: Tensor, latents: Tensor, up: Tensor, selection: Selection, probes: Tensor) -> Tensor:
    size = queries_at_once(
        GATHERED_PAIRS, selection._replace(ids=None).reach() // 32
    )  # only tiles' sums are kept
    return torch.cat([_mass(q, latents, up, selection, some) for some in probes.split(size)])


def _mass(q: Tensor, latents: Tensor, up: Tensor, selection: Selection, probes: Tensor) -> Tensor:
    absorbed, latents, logs = _absorbed(q[probes], latents, up), latents.contiguous(), []
    for keys in selection.keys(probes), selection._replace(ids=None).keys(probes):
        statistics = kernels.tile_statistics(absorbed, keys).zero_()
        kernels.products(kernels.SOFTMAX, absorbed, latents, keys, None, statistics, q.shape[2] ** -0.5)
        logs.append((statistics[:, :, 0] * math.log(2) + statistics[:, :, 1].log()).logsumexp(1))
    return (logs[0] - logs[1]).exp().mean(1)


class IndexerLoss(torch.autograd.Function):
    """The gradients are made with the loss, so that no query's probabilities outlive its chunk."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, selection, differentiate = arguments
        queries, weights, index_keys, q, latents, up, lse = (x.contiguous() for x in tensors)
        differentiate = differentiate and any(ctx.needs_input_grad)
        total = weights.new_zeros(())
        if differentiate:
            d_queries, d_weights = torch.empty_like(queries), torch.empty_like(weights)
            d_keys = torch.zeros_like(index_keys, dtype=torch.float32)
        for chunk in selection.chunks(GATHERED_PAIRS):
            rows, keys = chunk.within(selection), chunk.keys()
            target, scores = weights.new_empty(2, len(keys.counts), kernels.slots(keys))
            absorbed = _absorbed(q[rows], latents, up)
            kernels.products(kernels.MEAN, absorbed, latents, keys, target, lse[rows], q.shape[2] ** -0.5)
            kernels.products(kernels.SCORES, queries[rows], index_keys, keys, scores, weights[rows])
            real = chunk.row.real[chunk.first : chunk.stop] if chunk.row.padding else None
            total += kernels.divergence(target, scores, keys.counts, real).sum()
            if differentiate:
                gates = q.new_empty(*queries[rows].shape[:2], scores.shape[1])
                kernels.products(kernels.GATES, queries[rows], index_keys, keys, gates, scores)
                kernels.mix(gates, index_keys, keys, gated := d_queries[rows])
                kernels.row_dots(queries[rows], gated, d_weights[rows])
                gated *= weights[rows, :, None]
                weighted = (queries[rows] * weights[rows, :, None]).to(q.dtype)
                kernels.add_by_key(d_keys, gates.mT @ weighted, keys, _seen(chunk))
        if differentiate:
            ctx.save_for_backward(d_queries, d_weights, d_keys.to(index_keys.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(x * grad for x in ctx.saved_tensors), *[None] * 6


def _absorbed(q: Tensor, latents: Tensor, up: Tensor, out: Tensor | None = None) -> Tensor:
    own, rank = key_widths(q, latents, up)[0], up.shape[2]
    out = q.new_empty(*q.shape[:2], latents.shape[-1]) if out is None else out
    _by_head(q[..., :own], up[:, :own], out[..., :rank])
    out[..., rank:] = q[..., own:]
    return out


def _by_head(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))


def _seen(chunk: Selection) -> range:
    return range(next(chunk.documents())[0], chunk.stop)
