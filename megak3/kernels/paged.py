"""MLA over latents that lie in pages, without autograd."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.kernels.backend import choose, ledger, wide
from megak3.kernels.packing import Packing

__all__ = ["Paged", "paged_attention", "paged_attention_reference"]


class Paged(NamedTuple):
    """One per-token tensor of some sequences. Places past a sequence's end hold anything, NaN included."""

    pool: Tensor
    """[pages, tokens in a page, ...]. A page is contiguous, but the pool is not."""
    table: Tensor
    """[sequences, width] int64: each sequence's pages."""
    starts: Tensor
    """[sequences] int64: the position of each sequence's first new token."""
    longest: int
    """No sequence has more tokens, its new ones included."""

    def gather(self, count: int) -> tuple[Tensor, Tensor]:
        """[sequences, longest, ...], and the rows that each of `count` new tokens sees, as a mask."""
        columns, size = torch.arange(self.longest, device=self.table.device), self.pool.shape[1]
        visible = columns <= (self.starts[:, None] + columns[:count])[..., None]
        rows = self.pool[self.table[:, columns // size], columns % size]
        return rows.where(visible[:, -1].view(*rows.shape[:2], *[1] * (rows.ndim - 2)), 0), visible


def paged_attention(q: Tensor, latents: Paged, packing: Packing, rank: int, scale: float) -> Tensor:
    """Causal attention of all heads to one key for each token, whose first `rank` entries are its value.

    q: [tokens, heads, width], for the new tokens, which `packing` divides among the sequences and which the
    pages hold already. Returns [tokens, heads, rank].
    """
    if q.shape[::2] != (packing.tokens, *latents.pool.shape[2:]) or len(latents.table) != len(
        packing.lengths
    ):
        raise ValueError(
            f"q is {tuple(q.shape)}, the pool {tuple(latents.pool.shape)} and the table "
            f"{tuple(latents.table.shape)}, for {packing.tokens} tokens of {len(packing.lengths)} sequences"
        )
    odd = rank not in (16, 32, 64, 128, 256, 512) or q.shape[2] - rank not in (0, 16, 32, 64)
    reason = "the kernel needs a rank from 16 to 512 and a shared key up to 64, as powers of two"
    match choose("paged_attention", q, triton=reason if odd else None):
        case "reference":
            return paged_attention_reference(q, latents, packing, rank, scale)
        case "meta":
            out, read = q.new_empty(*q.shape[:2], rank), len(packing.lengths) * latents.longest
            pairs = q.shape[0] * q.shape[1] * latents.longest
            ledger().launch(
                [q, q.new_empty(read, q.shape[2]), out], attention=2 * pairs * (q.shape[2] + rank)
            )
            return out
    from megak3.kernels._triton.paged import attend

    return attend(q.contiguous(), latents, packing, rank, scale)


def paged_attention_reference(q: Tensor, latents: Paged, packing: Packing, rank: int, scale: float) -> Tensor:
    def attend(q: Tensor, sequences: slice, count: int) -> Tensor:
        some = latents._replace(table=latents.table[sequences], starts=latents.starts[sequences])
        past, visible = some.gather(count)
        past = past.to(wide(q.dtype))[:, None].expand(-1, q.shape[1], -1, -1)
        queries = q.to(past.dtype).unflatten(0, (-1, count)).transpose(1, 2)
        out = F.scaled_dot_product_attention(queries, past, past, visible[:, None], scale=scale)
        return out[..., :rank].transpose(1, 2).flatten(0, 1).to(q.dtype)

    if len(set(packing.lengths)) == 1:
        return attend(q, slice(None), packing.lengths[0])
    return torch.cat([attend(x, slice(n, n + 1), len(x)) for n, x in enumerate(q.split(packing.lengths))])
