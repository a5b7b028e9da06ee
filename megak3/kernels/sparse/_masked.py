"""Sparse attention as dense attention under a mask, which has a bit for each query and key."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from megak3.kernels._triton.attention import Call, choose_kernels
from megak3.kernels._triton.shared import cdiv, power_of_2
from megak3.kernels.attention import SPILL_BYTES
from megak3.kernels.sparse._gathered import wide_product
from megak3.kernels.sparse.attention import key_widths
from megak3.kernels.sparse.selection import Selection, token_places

BLOCK = 128  # no attention kernel's tile is larger


class Masked:
    """One segment. Its tensors have the segment's queries, and the dense kernels' start at `origin`."""

    def __init__(self, q: Tensor, latents: Tensor, up: Tensor, queries: Selection, origin: int) -> None:
        self.queries, self.up, self.rows = queries, up, slice(origin, queries.stop)
        self.front, self.row = queries.first - origin, queries.row.window(origin, queries.stop)
        self.latent, shared_key = latents[self.rows].split([up.shape[2], latents.shape[1] - up.shape[2]], 1)
        kv = (self.latent @ up.flatten(0, 1).T).unflatten(1, up.shape[:2])
        self.inputs = self._filled(q), kv, shared_key
        own, shared = key_widths(q, latents, up)
        kernels = choose_kernels(q, (own, shared, up.shape[1] - own), True)
        self.call = Call(self.row, self.row, True, *kernels, SPILL_BYTES)

    def forward(self, out: Tensor, lse: Tensor, wide_out: Tensor | None) -> Tensor:
        """Returns the log-sum-exps as `backward` takes them. `wide_out` has rows for the whole call."""
        whole, by_head = self._filled(out), lse.new_empty(lse.shape[1], self.row.tokens)
        self.call.forward(
            self.inputs, whole, wide_out, by_head, lse.new_empty(len(by_head)), self._mask(False)
        )
        if self.front:
            out.copy_(whole[self.front :])
        lse.copy_(by_head.T[self.front :])
        return by_head

    def backward(self, out: Tensor, lse: Tensor, d_out: Tensor, grads: tuple[Tensor | None, ...]) -> None:
        """Fills q's gradient, and adds to those of the latents and of `up`."""
        (q, kv, shared_key), (d_q, d_latents, d_up) = self.inputs, grads
        assert d_q is not None and d_latents is not None
        whole, d_kv = self._filled(d_q), torch.empty_like(kv)
        d_shared = q.new_empty(*q.shape[:2], shared_key.shape[1])
        out = out if len(out) == len(q) else self._filled(out)
        masks = self._mask(False), self._mask(True)
        self.call.backward((*self.inputs, out, lse), self._filled(d_out), (whole, d_kv, d_shared), masks)
        if self.front:
            d_q.copy_(whole[self.front :])
        rank, d_kv = self.up.shape[2], d_kv.flatten(1)
        d_latents[self.rows, :rank] += d_kv @ self.up.flatten(0, 1)
        d_latents[self.rows, rank:] += d_shared.sum(1)
        if d_up is not None:
            d_up += wide_product(d_kv.T[None], self.latent[None]).view_as(d_up)

    def _filled(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, self.front, 0)) if self.front else x

    def _mask(self, by_key: bool) -> Tensor | None:
        """[tokens, words]: a row for each query or for each key, with a bit for each of the others."""
        ids, longest = self.queries.ids, max(self.row.lengths)
        if ids is None or longest <= ids.shape[1]:
            return None
        mask = ids.new_zeros(self.row.tokens + BLOCK, cdiv(longest, BLOCK) * BLOCK // 32)
        origins, top_k = token_places(self.row)[1], ids.shape[1]
        sizes = self.rows.start, self.front, top_k, mask.shape[1]
        _set_bits[self.row.tokens,](mask, ids, origins, *sizes, by_key, power_of_2(top_k))
        return mask


@triton.jit(do_not_specialize=["first", "front", "top_k", "words"], do_not_specialize_on_alignment=["ids"])
def _set_bits(mask, ids, origins, first, front, top_k, words, BY_KEY: tl.constexpr, SLOTS: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    """A token that only fills the call attends to the first key, so that its softmax is defined."""
    query, slots = tl.program_id(0), tl.arange(0, SLOTS)
    origin, filling = tl.load(origins + query), tl.where(slots == 0, first, -1)
    kept = tl.load(ids + (query - front).to(tl.int64) * top_k + slots, (query >= front) & (slots < top_k), -1)
    key = tl.where(query >= front, kept, filling) - first
    own = tl.full([SLOTS], 0, tl.int32) + query
    row, position = (key, own - origin) if BY_KEY else (own, key - origin)
    tl.atomic_or(mask + row * words + (position >> 5), 1 << (position & 31), key >= 0, sem="relaxed")
