"""Parameters laid end to end in one flat buffer, of which each replica owns an equal shard."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from megak3.kernels.backend import wide
from megak3.kernels.weight import format_of
from megak3.parallel.group import Pending
from megak3.parallel.sharding import MOMENTS, Piece, sharding_of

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

        self.trained = self.rule in MOMENTS
        self.state: dict[str, Tensor] = {}  # the shards that are saved: "weight", and the optimizer's moments
        self.grad = self.whole_grad = torch.empty(0)  # this rank's shard, and what backward adds to
        self.gathering = Pending()
        self._grads: tuple[Tensor, dict[nn.Parameter, Tensor]] = self.whole_grad, {}

    def new_shard(self, *, on_host: bool) -> Tensor:
        dtype, device = wide(self.values.dtype), self.values.device
        if on_host and device.type == "cuda":
            return torch.zeros(self.shard_size, dtype=dtype, pin_memory=True)
        return torch.zeros(self.shard_size, dtype=dtype, device=device)

    def keep_exact(self, stored: Mapping[str, torch.dtype]) -> None:
        """Give an untrained bucket its "weight" state, for a source with tensors of these dtypes.

        That is `values` itself, unless it would round the source. The exact numbers then rest in host
        memory, only to be saved: a frozen weight leaves a run as it came. Other names come from the seed.
        """
        dtype, exact = self.values.dtype, wide(self.values.dtype)
        names = (part.name for parameter in self.starts for part in sharding_of(parameter).parts)
        narrows = dtype in (torch.bfloat16, torch.float16) and any(
            stored.get(name) != dtype for name in names
        )
        if (narrows or any(format_of(p).rounds for p in self.starts)) and not self.values.is_meta:
            zeros = np.zeros(self.shard_size * exact.itemsize, np.uint8)  # takes no memory until written
            self.state = {"weight": torch.from_numpy(zeros).view(exact)}
        else:
            self.state = {"weight": self.shard(self.values)}

    def view(self, whole: Tensor, parameter: nn.Parameter) -> Tensor:
        start = self.starts[parameter]
        return whole[start : start + parameter.numel()].view(parameter.shape)

    def grad_of(self, parameter: nn.Parameter) -> Tensor:
        """Its view of `whole_grad`. Making one costs the host as much as a launch, so it is kept."""
        if self._grads[0] is not self.whole_grad:
            self._grads = self.whole_grad, {}
        if (grad := self._grads[1].get(parameter)) is None:
            grad = self._grads[1][parameter] = self.view(self.whole_grad, parameter)
        return grad

    def shard(self, whole: Tensor) -> Tensor:
        return whole[self.group.index * self.shard_size : (self.group.index + 1) * self.shard_size]

    def pieces(self, shard: Tensor, parameter: nn.Parameter | None = None) -> Iterator[Piece]:
        """Name the contents of a shard, or only those that belong to `parameter`."""
        for each in self.starts if parameter is None else [parameter]:
            yield from sharding_of(each).pieces(shard, self.group.index * self.shard_size - self.starts[each])

    def gather(self) -> None:
        """Start sending this rank's shard of `values` to the other replicas."""
        shard = self.shard(self.values)
        for parameter in self.starts:
            start = self.starts[parameter] - self.group.index * self.shard_size
            format_of(parameter).on_update(shard[max(start, 0) : max(start + parameter.numel(), 0)])
        self.gathering = self.group.all_gather(self.values, shard)


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
