"""Softmax attention over packed tokens: causal for MLA, bidirectional for the vision tower."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.kernels.backend import chip, choose, wide
from megak3.kernels.cost import Pass, kernel_cost
from megak3.kernels.packing import Packing

__all__ = ["full_attention", "full_attention_reference", "mla_attention", "mla_attention_reference"]

# Causal backward spills the logit gradients of a batch of heads to scratch memory of at most this size, so
# that the query gradient takes one matmul in place of three. Rows too long for that recompute them.
SPILL_BYTES = 9 * 2**27
PORTABLE_EFFORT = 1.6, 1.25  # the small tiles' time on an H100 over the large ones', forward and backward
_PEAK_ROWS = 256  # queries whose logits the reference holds at once


def mla_attention(
    q: Tensor, kv: Tensor, shared_key: Tensor, packing: Packing, *, wide_output: bool = False
) -> tuple[Tensor, Tensor]:
    """Causal attention within each document, with logits scaled by (Dk + Ds)^-1/2.

    q: [T, H, Dk + Ds]. kv: [T, H, Dk + Dv], each head's keys and then its values.
    shared_key: [T, Ds], the last Ds key dimensions of every head; Ds may be 0.
    wide_output: backward reads a float32 copy of the output in place of the rounded one.

    Returns the output [T, H, Dv] and each head's largest row log-sum-exp [H] outside padding,
    which has no gradient.
    """
    if not (
        (q.ndim, kv.ndim, shared_key.ndim) == (3, 3, 2)
        and q.shape[:2] == kv.shape[:2]
        and len(q) == len(shared_key) == packing.tokens
        and 0 < q.shape[2] - shared_key.shape[1] < kv.shape[2]
    ):
        raise ValueError(
            f"expected q [T, H, Dk + Ds], kv [T, H, Dk + Dv] and shared_key [T, Ds] with T={packing.tokens}; "
            f"got {list(q.shape)}, {list(kv.shape)} and {list(shared_key.shape)}"
        )
    _check_dtypes(q, kv, shared_key)
    own = q.shape[2] - shared_key.shape[1]
    match choose("mla_attention", q, triton=unsupported_widths(own, shared_key.shape[1], kv.shape[2] - own)):
        case "reference":
            return mla_attention_reference(q, kv, shared_key, packing)
        case "meta":
            pairs = sum(length**2 for length in packing.lengths) / 2
            return _cost(q, kv, shared_key, pairs, wide_output, SPILL_BYTES)
    from megak3.kernels._triton.attention import Attention

    return Attention.apply(q, kv, shared_key, packing, packing, True, wide_output, SPILL_BYTES)


def full_attention(q: Tensor, k: Tensor, v: Tensor, q_packing: Packing, k_packing: Packing) -> Tensor:
    """Each query of item i attends to every key of item i, with logits scaled by D^-1/2.

    q: [Tq, H, D]. k, v: [Tk, H, D]. Returns [Tq, H, D].
    """
    if not (
        q.ndim == 3 and len(q) == q_packing.tokens and k.shape == v.shape == (k_packing.tokens, *q.shape[1:])
    ):
        raise ValueError(
            f"expected q [{q_packing.tokens}, H, D], and k and v [{k_packing.tokens}, H, D]; "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if len(q_packing.lengths) != len(k_packing.lengths):
        raise ValueError(
            f"q_packing has {len(q_packing.lengths)} items, but k_packing has {len(k_packing.lengths)}"
        )
    _check_dtypes(q, k, v)
    if (backend := choose("full_attention", q, triton=unsupported_widths(q.shape[2]))) == "reference":
        return full_attention_reference(q, k, v, q_packing, k_packing)
    kv, no_shared_key = torch.cat([k, v], dim=2), k.new_empty(len(k), 0)
    if backend == "meta":
        pairs = sum(a * b for a, b in zip(q_packing.lengths, k_packing.lengths, strict=True))
        return _cost(q, kv, no_shared_key, pairs, False, 0)[0]
    from megak3.kernels._triton.attention import Attention

    return Attention.apply(q, kv, no_shared_key, q_packing, k_packing, False, False, 0)[0]


def mla_attention_reference(
    q: Tensor, kv: Tensor, shared_key: Tensor, packing: Packing
) -> tuple[Tensor, Tensor]:
    own = q.shape[2] - shared_key.shape[1]
    k = torch.cat([kv[..., :own], shared_key[:, None].expand(-1, q.shape[1], -1)], dim=-1)
    out = _attend(q, k, kv[..., own:], packing, packing, causal=True)
    return out, _peak(q.detach(), k.detach(), packing)


def full_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, q_packing: Packing, k_packing: Packing
) -> Tensor:
    return _attend(q, k, v, q_packing, k_packing, causal=False)


def _cost(
    q: Tensor, kv: Tensor, shared_key: Tensor, pairs: float, wide_output: bool, spill_bytes: int
) -> tuple[Tensor, Tensor]:
    """`pairs` of a query and a key meet in each head."""
    tokens, heads, width = q.shape
    out = q.new_empty(tokens, heads, kv.shape[2] - width + shared_key.shape[1])
    kept = torch.empty_like(out, dtype=torch.float32) if wide_output and q.itemsize < 4 else out
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    efforts = (1, 1) if chip(q.device).architecture == "sm90" else PORTABLE_EFFORT
    ahead, back = (2 * pairs * heads * (width + out.shape[2]) * effort for effort in efforts)
    spills = pairs * q.itemsize <= spill_bytes  # otherwise backward computes the logits twice
    scratch = heads * shared_key.nbytes + spills * min(spill_bytes, heads * pairs * q.itemsize)
    backward = {"attention_backward": 2.6 * back} if spills else {"long_attention_backward": 3.6 * back}
    passes = Pass({"attention": ahead}), Pass(backward, scratch)
    (out,) = kernel_cost([q, kv, shared_key], [out], passes, saved=[q, kv, shared_key, kept, lse])
    return out, q.new_empty(heads, dtype=wide(q.dtype))


def _check_dtypes(*tensors: Tensor) -> None:
    if len({x.dtype for x in tensors}) > 1:
        raise ValueError(f"attention's inputs must share one dtype, not {[x.dtype for x in tensors]}")


def unsupported_widths(*widths: int) -> str | None:
    odd = [width for width in widths if width not in (0, 16, 32, 64, 128)]
    return f"a head width of {odd[0]} is not 16, 32, 64 or 128" if odd else None


def _attend(q: Tensor, k: Tensor, v: Tensor, q_packing: Packing, k_packing: Packing, causal: bool) -> Tensor:
    width = max(q.shape[2], v.shape[2])

    def items(x: Tensor, packing: Packing) -> tuple[Tensor, ...]:
        # With unequal widths, torch's CPU attention would hold every logit at once.
        padded = F.pad(x.to(wide(x.dtype)), (0, width - x.shape[2]))
        return padded.transpose(0, 1)[None].split(list(packing.lengths), dim=2)

    outs = [
        F.scaled_dot_product_attention(*item, is_causal=causal, scale=q.shape[2] ** -0.5)[0].transpose(0, 1)
        for item in zip(items(q, q_packing), items(k, k_packing), items(v, k_packing), strict=True)
    ]
    return torch.cat([out[..., : v.shape[2]] for out in outs]).to(q.dtype)


def _peak(q: Tensor, k: Tensor, packing: Packing) -> Tensor:
    q = (q.to(wide(q.dtype)) * q.shape[2] ** -0.5).transpose(0, 1)
    k = k.to(q.dtype).permute(1, 2, 0)
    future = q.new_full((_PEAK_ROWS, _PEAK_ROWS), -torch.inf).triu(1)
    peaks = [q.new_full((len(q),), -torch.inf)]
    for index, (first, length) in enumerate(zip(packing.bounds, packing.lengths, strict=False)):
        for start in range(first, first + length, _PEAK_ROWS) if index not in packing.padding else ():
            rows = min(_PEAK_ROWS, first + length - start)
            logits = q[:, start : start + rows] @ k[..., first : start + rows]
            logits[..., -rows:] += future[:rows, :rows]
            peaks.append(logits.logsumexp(-1).amax(-1))
    return torch.stack(peaks).amax(0)
