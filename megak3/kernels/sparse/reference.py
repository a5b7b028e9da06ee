"""Sparse attention and its indexer in plain torch: dense arithmetic under a mask, some queries at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megak3.kernels.backend import wide
from megak3.kernels.sparse.selection import Selection

ROWS = 256  # queries whose logits exist at once


def index_scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """[queries, keys]."""
    logits = torch.einsum("thd,sd->ths", q.to(weights.dtype), keys.to(weights.dtype))
    return (logits.relu() * weights[..., None]).sum(1)


def best(scores: Tensor, visible: Tensor, top_k: int) -> Tensor:
    """Each row's `top_k` best visible columns, rising, and then -1. Of equal scores, the earlier wins."""
    columns = scores.shape[1]
    ranked = scores.where(visible, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :top_k]
    ids = ranked.where(visible.gather(1, ranked), columns).sort(1).values
    return F.pad(ids.where(ids < columns, -1), (0, top_k - ids.shape[1]), value=-1).int()


def select(q: Tensor, weights: Tensor, keys: Tensor, queries: Selection, top_k: int) -> Tensor:
    found = []
    for rows, seen, block in _blocks(queries):
        ids = best(index_scores(q[rows], weights[rows], keys[seen]), _mask(block, seen), top_k)
        found.append((ids + seen.start).where(ids >= 0, -1))
    return torch.cat(found)


def attention(q: Tensor, latents: Tensor, up: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    def attend(
        q: Tensor, kv: Tensor, shared_key: Tensor, block: Selection, seen: slice
    ) -> tuple[Tensor, ...]:
        logits = _logits(q, kv, shared_key).where(_mask(block, seen)[:, None], -torch.inf)
        values = kv[..., q.shape[2] - shared_key.shape[1] :].to(logits.dtype)
        return torch.einsum("ths,shv->thv", logits.softmax(2), values).to(q.dtype), logits.detach().logsumexp(
            2
        )

    kv, shared_key = _expanded(latents, up)
    parts = [
        _recomputed(attend, q[rows], kv[seen], shared_key[seen], block, seen)
        for rows, seen, block in _blocks(selection)
    ]
    out, lse = (torch.cat(each) for each in zip(*parts, strict=True))
    return out, lse


def loss(index: tuple[Tensor, ...], q: Tensor, latents: Tensor, up: Tensor, selection: Selection) -> Tensor:
    kv, shared_key = _expanded(latents, up)

    def divergence(queries: Tensor, weights: Tensor, keys: Tensor, *where: Any) -> Tensor:
        rows, seen, block = where
        mask = _mask(block, seen)
        logits = _logits(q[rows], kv[seen], shared_key[seen]).where(mask[:, None], -torch.inf)
        target = logits.softmax(2).mean(1)
        guess = index_scores(queries, weights, keys).where(mask, -torch.inf).log_softmax(1).where(mask, 0)
        each = (torch.xlogy(target, target) - target * guess).sum(1)
        return each.where(block.row.real[block.first : block.stop], 0).sum()

    queries, weights, keys = index
    parts = [
        _recomputed(divergence, queries[rows], weights[rows], keys[seen], rows, seen, block)
        for rows, seen, block in _blocks(selection)
    ]
    return torch.stack(parts).sum()


def mass(q: Tensor, latents: Tensor, up: Tensor, selection: Selection, probes: Tensor) -> Tensor:
    kv, shared_key = _expanded(latents, up)
    found = []
    for rows, seen, block in _blocks(selection):
        own = probes[(probes >= rows.start) & (probes < rows.stop)] - rows.start
        visible, kept = (_mask(x, seen)[own, None] for x in (block._replace(ids=None), block))
        chances = _logits(q[rows][own], kv[seen], shared_key[seen]).where(visible, -torch.inf).softmax(2)
        found.append(chances.where(kept, 0).sum(2).mean(1))
    return torch.cat(found)


def _blocks(selection: Selection) -> Iterator[tuple[slice, slice, Selection]]:
    """Queries of one document, the keys that the last of them may see, and their part of the selection."""
    for origin, start, stop in selection.documents():
        for first in range(start, stop, ROWS):
            block = selection.part(first, min(first + ROWS, stop))
            yield block.within(selection), slice(origin, block.stop), block


def _mask(block: Selection, seen: slice) -> Tensor:
    shape, device = (block.stop - block.first, seen.stop - seen.start), block.row.device
    if block.ids is None:
        return torch.ones(shape, dtype=torch.bool, device=device).tril(block.first - seen.start)
    columns = (block.ids.long() - seen.start).where(block.ids >= 0, shape[1])
    return torch.zeros(shape[0], shape[1] + 1, dtype=torch.bool, device=device).scatter(1, columns, True)[
        :, :-1
    ]


def _expanded(latents: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    rank = up.shape[2]
    return (latents[:, :rank] @ up.flatten(0, 1).T).unflatten(1, up.shape[:2]), latents[:, rank:]


def _logits(q: Tensor, kv: Tensor, shared_key: Tensor) -> Tensor:
    """[queries, heads, keys]."""
    own, dtype = q.shape[2] - shared_key.shape[1], wide(q.dtype)
    q = q.to(dtype) * q.shape[2] ** -0.5
    logits = torch.einsum("thd,shd->ths", q[..., :own], kv[..., :own].to(dtype))
    return logits + q[..., own:] @ shared_key.to(dtype).T


def _recomputed(function: Callable[..., Any], *arguments: object) -> Any:
    """Otherwise autograd would keep all blocks' logits, which are tokens × tokens."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
