"""QK-clip: after each step, shrink the MLA heads whose attention logits grew past a limit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megak3.layers import GatedMLA
from megak3.parallel import Group
from megak3.parallel.zero import Zero


def clip_attention(
    layers: Sequence[GatedMLA], zero: Zero, stage: Group, limit: float, valid: Tensor
) -> Tensor:
    """Scale the masters and this rank's shard of the values, unless the step is not `valid`.

    Returns the largest logit before clipping.
    """
    peaks = torch.cat([layer.take_peak() for layer in layers])
    stage.all_reduce(peaks, "max").wait()
    gammas = (limit / peaks).where(valid & (peaks > limit), 1.0)
    for layer, gamma in zip(layers, gammas.split([layer.config.num_heads for layer in layers]), strict=True):
        for parameter, scales in layer.row_scales(gamma):
            bucket = zero.bucket_of(parameter)
            masters = bucket.pieces(bucket.state["weight"], parameter)
            for master, value in zip(
                masters, bucket.pieces(bucket.shard(bucket.values), parameter), strict=True
            ):
                rows = scales[master.offset[0] : master.offset[0] + len(master.data), None]
                value.data.copy_(master.data.mul_(rows.to(master.data.device)))
    return peaks.max()
