"""MLA over selected keys."""

import torch
from torch import Tensor

from megak3.kernels.attention import PORTABLE_EFFORT, unsupported_widths
from megak3.kernels.backend import chip, choose, report_slow_path
from megak3.kernels.cost import Pass, kernel_cost
from megak3.kernels.sparse import reference
from megak3.kernels.sparse.plan import GATHERED_PAIRS, Segment, gather_price, segments
from megak3.kernels.sparse.selection import Selection

MOST_HEADS = 128

_PORTABLE_GATHERING = 2.2, 1.33  # as PORTABLE_EFFORT, for the gathering kernels


def sparse_attention(
    q: Tensor, latents: Tensor, up: Tensor, selection: Selection, *, wide_output: bool = False
) -> tuple[Tensor, Tensor]:
    """As `mla_attention`, for the selection's queries and over its keys.

    q: [queries, H, Dk + Ds]. latents: [the row's tokens, R + Ds], each latent and then its shared key.
    up: [H, Dk + Dv, R], which makes a head's keys and values of the latents.

    Returns the output [queries, H, Dv], and the log-sum-exps [queries, H], which have no gradient.
    """
    check_shapes(q, latents, up, selection)
    backend = choose("sparse_attention", q, triton=too_many(q.shape[1]))
    if backend == "reference":
        return reference.attention(q, latents, up, selection)
    own, shared = key_widths(q, latents, up)
    if reason := unsupported_widths(own, shared, up.shape[1] - own):
        report_slow_path("sparse_attention", f"short documents are gathered too, since {reason}")
    plan = segments(selection, 0 if reason else gather_price(q.shape[1]))
    if backend == "meta":
        return _cost(q, latents, up, selection, plan, wide_output)
    from megak3.kernels.sparse._fused import SparseAttention

    return SparseAttention.apply(q, latents, up, selection, plan, wide_output)


def key_widths(q: Tensor, latents: Tensor, up: Tensor) -> tuple[int, int]:
    """Of a head's own key, and of the shared key."""
    shared = latents.shape[-1] - up.shape[2]
    return q.shape[2] - shared, shared


def too_many(heads: int) -> str | None:
    return f"the kernels take up to {MOST_HEADS} heads, not {heads}" if heads > MOST_HEADS else None


def check_shapes(q: Tensor, latents: Tensor, up: Tensor, selection: Selection) -> None:
    queries, tokens = selection.stop - selection.first, selection.row.tokens
    if not (
        (q.ndim, latents.ndim, up.ndim) == (3, 2, 3)
        and (len(q), len(latents), len(up)) == (queries, tokens, q.shape[1])
        and latents.shape[1] >= up.shape[2]
        and 0 < key_widths(q, latents, up)[0] < up.shape[1]
        and (selection.ids is None or len(selection.ids) == queries)
        and q.dtype == latents.dtype == up.dtype
    ):
        raise ValueError(
            f"expected q [{queries}, H, Dk + Ds], latents [{tokens}, R + Ds] and up [H, Dk + Dv, R] of one "
            f"dtype; got {', '.join(f'{x.dtype} {list(x.shape)}' for x in (q, latents, up))}"
        )


def _cost(
    q: Tensor, latents: Tensor, up: Tensor, selection: Selection, plan: list[Segment], wide_output: bool
) -> tuple[Tensor, Tensor]:
    (queries, heads, width), rank = q.shape, up.shape[2]
    out = q.new_empty(queries, heads, up.shape[1] - key_widths(q, latents, up)[0])
    gathered = [x.queries for x in plan if x.origin is None]
    masked = [Selection(selection.row, x.origin, x.queries.stop) for x in plan if x.origin is not None]
    gathered_rows, masked_rows = (sum(x.stop - x.first for x in each) for each in (gathered, masked))
    dense = 2 * sum(x.pairs() for x in masked) * heads * (width + out.shape[2])
    pairs, projection = sum(x.pairs() for x in gathered), 2 * (gathered_rows + masked_rows) * up.numel()
    sparse = 2 * pairs * heads * (latents.shape[1] + rank)

    # The largest call's: P, dS and each pair's gradient of its key; or keys, values and their gradients.
    at_once, longest = min(pairs, GATHERED_PAIRS), max([x.stop - x.first for x in masked], default=0)
    scratch = max(at_once * heads, longest * heads * (up.shape[1] + width)) * q.itemsize
    more = max(at_once * (latents.shape[1] + 3 * heads) * q.itemsize, 3 * scratch) + 4 * latents.numel()
    hopper = chip(q.device).architecture == "sm90"
    masking, gathering = ((1, 1), (1, 1)) if hopper else (PORTABLE_EFFORT, _PORTABLE_GATHERING)
    ahead = {"attention": dense * masking[0], "gathered": sparse * gathering[0]}
    back = {"attention_backward": 2.6 * dense * masking[1], "gathered_backward": 2.5 * sparse * gathering[1]}
    passes = Pass(ahead | {"matmul": projection}, scratch), Pass(back | {"matmul": 3 * projection}, more)
    mixed = q.new_empty(gathered_rows, heads, rank, dtype=torch.float32 if wide_output else q.dtype)
    lse = q.new_empty(queries, heads, dtype=torch.float32)
    kept = q.new_empty(masked_rows, *out.shape[1:], dtype=torch.float32) if wide_output else out
    saved = [q, latents, up, selection.ids, kept, mixed, lse]
    return kernel_cost([q, latents, up], [out], passes, saved=saved)[0], lse
