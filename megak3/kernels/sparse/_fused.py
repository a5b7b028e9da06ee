"""Joins the masked and the gathered segments of one call to autograd."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megak3.kernels.sparse import _gathered
from megak3.kernels.sparse._masked import Masked
from megak3.kernels.sparse.attention import key_widths
from megak3.kernels.sparse.plan import GATHERED_PAIRS, Segment
from megak3.kernels.sparse.selection import Selection


class SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        latents: Tensor,
        up: Tensor,
        selection: Selection,
        plan: list[Segment],
        wide_output: bool,
    ) -> tuple[Tensor, Tensor]:
        q, latents, up = q.contiguous(), latents.contiguous(), up.contiguous()
        (queries, heads, _), widened = q.shape, wide_output and q.itemsize < 4
        out = q.new_empty(queries, heads, up.shape[1] - key_widths(q, latents, up)[0])
        lse, kept = q.new_empty(queries, heads, dtype=torch.float32), list[Tensor | None]()
        ctx.spans = [(x.queries.first, x.queries.stop, x.origin) for x in plan]
        ctx.selection = selection._replace(ids=None)
        for part, rows, origin in _calls(selection, ctx.spans):
            if origin is None:
                mixed = q.new_empty(*q[rows].shape[:2], up.shape[2], dtype=lse.dtype if widened else q.dtype)
                _gathered.forward(q[rows], latents, up, part.keys(), out[rows], lse[rows], mixed)
                kept += [mixed, None] * any(ctx.needs_input_grad)
            else:
                wide_out = lse.new_empty(part.stop - origin, *out.shape[1:]) if widened else None
                kept += [
                    wide_out,
                    Masked(q[rows], latents, up, part, origin).forward(out[rows], lse[rows], wide_out),
                ]
        ctx.mark_non_differentiable(lse)
        ctx.save_for_backward(q, latents, up, selection.ids, out, lse, *kept)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, latents, up, ids, out, lse, *kept = ctx.saved_tensors
        d_out, d_q = d_out.contiguous(), torch.empty_like(q)
        d_latents = torch.zeros_like(latents, dtype=torch.float32)
        d_up = torch.zeros_like(up, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        calls = _calls(ctx.selection._replace(ids=ids), ctx.spans)
        for (part, rows, origin), result, by_head in zip(calls, kept[::2], kept[1::2], strict=True):
            inputs, grads = (q[rows], latents, up), (d_q[rows], d_latents, d_up)
            if origin is None:
                _gathered.backward(inputs, part, (lse[rows], result, d_out[rows]), grads)
            else:
                result = out[rows] if result is None else result
                Masked(*inputs, part, origin).backward(result, by_head, d_out[rows], grads)
        return d_q, d_latents.to(q.dtype), None if d_up is None else d_up.to(q.dtype), None, None, None


def _calls(
    selection: Selection, spans: list[tuple[int, int, int | None]]
) -> Iterator[tuple[Selection, slice, int | None]]:
    for first, stop, origin in spans:
        segment = selection.part(first, stop)
        for part in segment.chunks(GATHERED_PAIRS) if origin is None else [segment]:
            yield part, part.within(selection), origin
