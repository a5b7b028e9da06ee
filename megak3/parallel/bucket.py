"""Parameters laid end to end in one flat buffer, of which each replica owns an equal shard."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from megak3.kernels.backend import wide
from megak3.kernels.qat import round_weights, trains_in_mxfp4
from megak3.parallel.group import Pending
from megak3.parallel.sharding import Piece, sharding_of

ALIGNMENT = 128  # elements: keeps every parameter and shard aligned for vector loads and TMA


class Bucket:
    """The parameters share a dtype, an update rule and a group of replicas, and become views of `values`."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        first = parameters[0]
        self.rule, self.group = sharding_of(first).rule, sharding_of(first).replicas
        *starts, total = accumulate((_round_up(p.numel(), ALIGNMENT) for p in parameters), initial=0)
        self.starts = dict(zip(parameters, starts, strict=True))
        self.shard_size = _round_up(total, ALIGNMENT * self.group.size) // self.group.size
        self.values = first.new_zeros(self.shard_size * self.group.size)
        for parameter in parameters:
            parameter.data = self.view(self.values, parameter)

        self.state: dict[str, Tensor] = {}  # the optimizer's shards: the master "weight", and its moments
        self.grad = self.whole_grad = torch.empty(0)  # this rank's shard, and what backward adds to
        self.gathering = Pending()

    def new_shard(self, *, on_host: bool) -> Tensor:
        dtype, device = wide(self.values.dtype), self.values.device
        if on_host and device.type == "cuda":
            return torch.zeros(self.shard_size, dtype=dtype, pin_memory=True)
        return torch.zeros(self.shard_size, dtype=dtype, device=device)

    def view(self, whole: Tensor, parameter: nn.Parameter) -> Tensor:
        start = self.starts[parameter]
        return whole[start : start + parameter.numel()].view(parameter.shape)

    def shard(self, whole: Tensor) -> Tensor:
        return whole[self.group.index * self.shard_size : (self.group.index + 1) * self.shard_size]

    def pieces(self, shard: Tensor, parameter: nn.Parameter | None = None) -> Iterator[Piece]:
        """Name the contents of a shard, or only those that belong to `parameter`."""
        for each in self.starts if parameter is None else [parameter]:
            yield from sharding_of(each).pieces(shard, self.group.index * self.shard_size - self.starts[each])

    def gather(self) -> None:
        """Start sending this rank's shard of `values` to the other replicas. Under QAT, round it first."""
        shard = self.shard(self.values)
        for parameter in filter(trains_in_mxfp4, self.starts):  # the alignment keeps MXFP4's blocks whole
            start = self.starts[parameter] - self.group.index * self.shard_size
            round_weights(shard[max(start, 0) : max(start + parameter.numel(), 0)])
        self.gathering = self.group.all_gather(self.values, shard)


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
