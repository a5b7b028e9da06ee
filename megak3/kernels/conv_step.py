"""The short convolution a few tokens at a time, on tails that lie in pages. It has no autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.kernels.backend import choose, wide

__all__ = ["conv_decode", "keep_tails"]


def conv_decode(
    x: Tensor, weight: Tensor, tails: Tensor, pages: Tensor, splits: int, *, tentative: bool = False
) -> tuple[Tensor, ...]:
    """`short_conv` of x [sequences, count, channels], each after its `tails[pages]`, as [tokens, ...].

    The tails move on in place, unless the tokens are `tentative`.
    """
    (channels, taps), reach = weight.shape, weight.shape[1] - 1
    if x.shape[2] != channels or tails.shape[1:] != (reach, channels) or channels % splits:
        raise ValueError(
            f"x is {tuple(x.shape)} and a tail {tuple(tails.shape[1:])}, for {taps} taps of {channels} "
            f"channels in {splits} splits"
        )
    if _fused(x, taps):
        from megak3.kernels._triton.conv_step import steps

        out = x.new_empty(splits, len(x) * x.shape[1], channels // splits)
        steps(x, weight.contiguous(), tails, pages, None, out, not tentative)
        return out.unbind()
    rows = torch.cat([tails[pages].to(x.dtype), x], dim=1)
    if not tentative:
        tails[pages] = rows[:, x.shape[1] :].to(tails.dtype)
    out = F.silu((rows.to(wide(x.dtype)).unfold(1, taps, 1) * weight).sum(3)).to(x.dtype).flatten(0, 1)
    return tuple(part.contiguous() for part in out.chunk(splits, dim=1))


def keep_tails(x: Tensor, tails: Tensor, pages: Tensor, counts: Tensor) -> None:
    """After a tentative `conv_decode`: move each tail on by its sequence's first `counts` tokens."""
    if _fused(x, tails.shape[1] + 1):
        from megak3.kernels._triton.conv_step import steps

        return steps(x, None, tails, pages, counts.contiguous(), None, True)
    at = counts[:, None] + torch.arange(tails.shape[1], device=x.device)
    tails[pages] = torch.cat([tails[pages], x.to(tails.dtype)], dim=1).take_along_dim(at[..., None], 1)


def _fused(x: Tensor, taps: int) -> bool:
    reason = None if taps == 4 else f"the kernels have 4 taps, not {taps}"
    return choose("short_conv", x, triton=reason) == "triton"
