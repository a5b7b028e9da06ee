"""The indexer's three ops: choosing keys, its loss, and how much of the attention its choice keeps."""

from typing import NamedTuple

import torch
from torch import Tensor

from megak3.kernels.backend import choose, ledger, upload
from megak3.kernels.cost import Pass, kernel_cost
from megak3.kernels.packing import Packing
from megak3.kernels.sparse import reference
from megak3.kernels.sparse.attention import check_shapes, too_many
from megak3.kernels.sparse.plan import GATHERED_PAIRS
from megak3.kernels.sparse.selection import Selection

SCORED_PAIRS = 2**28  # scores that exist at once, at 8 bytes each
MOST_KEPT = 8192
PROBES = 64  # queries of each document whose attention over all keys is computed


class Index(NamedTuple):
    """A query's score for a key is Σ weights[head] · relu(queries[head] · key)."""

    queries: Tensor
    """[queries, heads, width]."""
    weights: Tensor
    """[queries, heads], in at least float32."""
    keys: Tensor
    """[the row's tokens, width]."""


@torch.no_grad()
def select_keys(index: Index, row: Packing, first: int, top_k: int) -> Selection:
    """For the row's tokens from `first` on. Of keys with equal scores, the earlier wins."""
    q, weights, keys = index
    if weights.shape != q.shape[:2] or keys.shape != (row.tokens, q.shape[2]) or first + len(q) > row.tokens:
        raise ValueError(
            f"an index of shapes {[list(x.shape) for x in index]} does not fit a row of {row.tokens} tokens, "
            f"from token {first} on"
        )
    queries, top_k = Selection(row, first, first + len(q)), min(top_k, max(row.lengths))
    if queries.reach() <= top_k:
        return queries._replace(ids=queries.keys().table(top_k))
    match choose("select_keys", q, triton=unsupported(q.shape[2], top_k)):
        case "reference":
            ids = reference.select(q, weights, keys, queries, top_k)
        case "meta":
            ids = q.new_empty(len(q), top_k, dtype=torch.int32)
            scratch = q.new_empty(2 * min(SCORED_PAIRS, len(q) * queries.reach()), dtype=torch.float32)
            ledger().launch([q, weights, ids], index=2 * queries.pairs() * q[0].numel())
            del scratch
        case _:
            from megak3.kernels.sparse._select_triton import select

            ids = select(q, weights, keys, queries, top_k, SCORED_PAIRS)
    return queries._replace(ids=ids)


def unsupported(width: int, top_k: int) -> str | None:
    if width not in (16, 32, 64, 128):
        return f"an indexer's head width of {width} is not 16, 32, 64 or 128"
    return f"the kernel keeps up to {MOST_KEPT:,} keys" if top_k > MOST_KEPT else None


def indexer_loss(
    index: Index, q: Tensor, latents: Tensor, up: Tensor, lse: Tensor, selection: Selection
) -> Tensor:
    """KL(p ‖ softmax(scores)) over each query's kept keys, summed over the queries outside padding.

    p is the attention's mean over heads, from `sparse_attention`'s inputs and `lse`.
    Only `index` gets a gradient.
    """
    check_shapes(q, latents, up, selection)
    q, latents, up = q.detach(), latents.detach(), up.detach()
    match choose("indexer_loss", q, triton=too_many(max(q.shape[1], index.queries.shape[1]))):
        case "reference":
            return reference.loss(index, q, latents, up, selection)
        case "meta":
            # The gradients are made in the forward pass, and kept in place of the inputs.
            pairs, total = selection.pairs(), q.new_empty((), dtype=torch.float32)
            flops = 2 * pairs * (q.shape[1] * latents.shape[1] + 16 * index.queries[0].numel())
            scratch = min(pairs, GATHERED_PAIRS) * (index.keys.shape[1] + 2 * q.shape[1]) * q.itemsize
            passes = Pass({"gathered": flops}, scratch + 4 * index.keys.numel()), Pass()
            return kernel_cost(index, [total], passes, saved=[torch.empty_like(x) for x in index])[0]
    from megak3.kernels.sparse._gathered import IndexerLoss

    return IndexerLoss.apply(*index, q, latents, up, lse, selection, torch.is_grad_enabled())


def probes(row: Packing, top_k: int) -> list[tuple[int, int]]:
    """Evenly spaced queries that cannot keep all keys, each with the number of queries that it stands for."""

    def build() -> list[tuple[int, int]]:
        found = []
        for number, (origin, length) in enumerate(zip(row.bounds, row.lengths, strict=False)):
            if length > top_k and number not in row.padding:
                step = -(-(length - top_k) // PROBES)
                counts = [(at, min(step, length - at)) for at in range(top_k, length, step)]
                found += [(origin + at + count // 2, count) for at, count in counts]
        return found

    return row.derived(("probes", top_k), build)


@torch.no_grad()
def kept_mass(q: Tensor, latents: Tensor, up: Tensor, selection: Selection) -> Tensor:
    """The share of dense attention's probability that falls on the kept keys, as a mean over heads.

    It is summed over the queries that must drop keys, as estimated from the `probes` among them.
    """
    check_shapes(q, latents, up, selection)
    own = [x for x in probes(selection.row, selection.top_k) if selection.first <= x[0] < selection.stop]
    backend = choose("kept_mass", q, triton=too_many(q.shape[1]))
    if not own or backend == "meta":
        return q.new_zeros((), dtype=torch.float32)
    tokens, counts = upload(torch.tensor(own), q.device).T
    if backend == "reference":
        return (reference.mass(q, latents, up, selection, tokens - selection.first) * counts).sum()
    from megak3.kernels.sparse._gathered import mass

    return (mass(q, latents, up, selection, tokens - selection.first) * counts).sum()
