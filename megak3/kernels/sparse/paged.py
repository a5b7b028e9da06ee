"""Selection and sparse attention over keys that lie in pages, without autograd."""

import torch
from torch import Tensor

from megak3.kernels.backend import choose, ledger, wide
from megak3.kernels.paged import Paged
from megak3.kernels.sparse import reference
from megak3.kernels.sparse.attention import key_widths, too_many
from megak3.kernels.sparse.indexer import MOST_KEPT, SCORED_PAIRS
from megak3.kernels.sparse.plan import GATHERED_PAIRS
from megak3.kernels.sparse.selection import queries_at_once


def paged_sparse_attention(
    q: Tensor,
    up: Tensor,
    index: tuple[Tensor, Tensor],
    pools: tuple[Paged, Paged],
    places: tuple[Tensor, Tensor],
    top_k: int,
) -> Tensor:
    """`select_keys` and then `sparse_attention`, for new tokens that the pages hold already.

    index: the indexer's queries and weights. pools: the latents and the indexer's keys.
    places: each query's sequence, and its position there.
    """
    (latents, index_keys), (sequences, positions) = pools, places
    top_k = min(top_k, latents.longest)
    reason = f"the kernel keeps up to {MOST_KEPT:,} keys" if top_k > MOST_KEPT else None
    match choose("paged_sparse_attention", q, triton=reason or too_many(max(q.shape[1], index[0].shape[1]))):
        case "reference":
            blocks = zip(*(x.split(reference.ROWS) for x in (q, *index, sequences, positions)), strict=True)
            return torch.cat([_reference(up, pools, top_k, *block) for block in blocks])
        case "meta":
            out = q.new_empty(*q.shape[:2], up.shape[1] - key_widths(q, latents.pool, up)[0])
            scored = 2 * index[0].numel() * latents.longest
            ledger().launch(
                [q, up, out], index=scored, gathered=4 * q.shape[:2].numel() * top_k * up.shape[2]
            )
            return out
    from megak3.kernels.sparse._gathered import attend_paged

    size = min(queries_at_once(SCORED_PAIRS, latents.longest), queries_at_once(GATHERED_PAIRS, top_k))
    blocks = zip(*(x.split(size) for x in (q, *index, sequences, positions)), strict=True)
    outs = [attend_paged(up, latents, index_keys, top_k, *block) for block in blocks]
    return torch.cat(outs) if len(outs) > 1 else outs[0]


def _reference(up: Tensor, pools: tuple[Paged, Paged], top_k: int, *block: Tensor) -> Tensor:
    (latents, index_keys), (q, index_queries, weights, sequences, positions) = pools, block
    dtype, (own, _), rank = wide(q.dtype), key_widths(q, latents.pool, up), up.shape[2]

    def rows(paged: Paged, ids: Tensor) -> Tensor:
        at, size = ids.clamp_min(0).long(), paged.pool.shape[1]
        found = paged.pool[paged.table[sequences[:, None], at // size], at % size]
        return found.where((ids >= 0)[..., None], 0).to(dtype)

    columns = torch.arange(latents.longest, device=q.device)
    visible = columns <= positions[:, None]
    logits = index_queries.to(dtype) @ rows(index_keys, columns.where(visible, -1)).mT
    ids = reference.best((logits.relu() * weights[..., None]).sum(1), visible, top_k)

    kept, up = rows(latents, ids), up.to(dtype)
    absorbed = torch.einsum("thk,hkr->thr", q[..., :own].to(dtype), up[:, :own])
    logits = torch.cat([absorbed, q[..., own:].to(dtype)], 2) @ kept.mT * q.shape[2] ** -0.5
    mixed = logits.where((ids >= 0)[:, None], -torch.inf).softmax(2) @ kept[..., :rank]
    return torch.einsum("thr,hvr->thv", mixed, up[:, own:]).to(q.dtype)
