"""What all layers have in common."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from megak3.kernels.sparse.selection import kept_pairs
from megak3.layers.batch import Batch
from megak3.parallel.phase import Graph, Phase
from megak3.parallel.sharding import sharding_of

Outputs = TypeVar("Outputs", Tensor, tuple[Tensor, ...])


@dataclass(frozen=True)
class Size:
    """A layer's size over all ranks, and the multiply-adds of its forward pass."""

    parameters: int = 0
    active: int = 0
    """Parameters that one token uses."""
    per_token: int = 0
    per_pair: int = 0
    """For each query and each key that it attends to."""
    per_scored: int = 0
    """Under sparse attention, for each query and each key that it could keep. This has no backward pass."""
    per_kept: tuple[tuple[int, int], ...] = ()
    """For each sparse layer: the most keys that a query keeps, and what `per_pair` is for those."""

    def __add__(self, other: "Size") -> "Size":
        return Size(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def training_flops(self, lengths: Sequence[int]) -> int:
        """Forward and backward over documents of these lengths; recomputation does not count."""
        kept = sum(
            layers * width * kept_pairs(n, top_k)
            for (top_k, width), layers in Counter(self.per_kept).items()
            for n in lengths
        )
        squares = sum(n * n for n in lengths)
        return 6 * (self.per_token * sum(lengths) + kept) + (3 * self.per_pair + self.per_scored) * squares


class Layer(nn.Module):
    """A mixer or feed-forward layer maps (x [this rank's tokens, hidden], batch) to a tensor like x."""

    kind = "layer"
    """Its name in memory policies and profiles."""

    def phases(self, batch: Batch) -> list[Phase]:
        """`forward` in parts, for a layer whose transfers other work could hide."""
        return [Graph(lambda x: self(x, batch))]

    def runs(self, cls: type["Layer"]) -> bool:
        """Whether a call does just what `cls.forward` does: no subclass, patch or hook comes between."""
        hooks = self._forward_hooks, self._forward_pre_hooks, self._backward_hooks, self._backward_pre_hooks
        return getattr(self.forward, "__func__", None) is cls.forward and not any(hooks)

    def size(self) -> Size:
        return _size_of_contents(self)


def is_stock(module: nn.Module) -> bool:
    """Neither another class, nor a replaced `forward`, nor a hook."""
    homes = type(module).__module__, getattr(module.forward, "__globals__", {}).get("__name__", "")
    changed = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
    return not changed and all(home.startswith(("megak3.", nn.Module.__module__)) for home in homes)


def _size_of_contents(module: nn.Module) -> Size:
    """Layers speak for themselves, also from inside a container such as `nn.ModuleList`."""
    size = sum(
        (x.size() if isinstance(x, Layer) else _size_of_contents(x) for x in module.children()), Size()
    )
    for parameter in module.parameters(recurse=False):
        sharding = sharding_of(parameter)
        count = sum(math.prod(part.shape) for part in sharding.parts)
        size += Size(count, count, count if sharding.rule in ("muon", "adamw") else 0)
    return size


class Unit(Layer):
    """The grain of pipeline stages, ZeRO buckets and memory policies. A model is a list of units.

    A unit reads every closed block and then, unless that was just closed, the previous unit's output.
    """

    closes = False
    """Its output is a closed AttnRes block, which all later units read."""

    def forward(self, sources: Sequence[Tensor], batch: Batch) -> Tensor:
        return sources[-1]

    def phases(self, batch: Batch) -> list[Phase]:
        return [Graph(lambda *sources: self(sources, batch))]


@dataclass(eq=False)
class Rebuild:
    function: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    used: bool = False
    """The store has chosen to call it in backward."""
    versions: tuple[int, ...] = ()
    """PyTorch's counts of in-place changes at the call: the inputs', and then the outputs'."""

    def still_gives(self, index: int, output: Tensor) -> bool:
        """Whether neither that output nor an input has been changed in place since."""
        if not self.versions:
            return True
        places = [*range(len(self.inputs)), len(self.inputs) + index]
        return [x._version for x in (*self.inputs, output)] == [self.versions[place] for place in places]


def movable(x: Tensor) -> None:
    """Note that only this unit keeps these integers, so that the activation store may offload them too."""
    vars(x.untyped_storage())["movable"] = True


def rebuildable(function: Callable[..., Outputs], *inputs: Tensor) -> Outputs:
    """`function(*inputs)`, with a note that it is cheap to run again.

    The activation store decides whether backward gets the result from memory or from `function`.
    """
    outputs = function(*inputs)
    if torch.is_grad_enabled():
        results: tuple[Tensor, ...] = outputs if isinstance(outputs, tuple) else (outputs,)
        versions = tuple(x._version for x in (*inputs, *results))
        rebuild, given = Rebuild(function, inputs, versions=versions), [x.untyped_storage() for x in inputs]
        for index, output in enumerate(results):
            if (storage := output.untyped_storage()) not in given:
                vars(storage)["rebuild"] = rebuild, index  # on the storage, so that views inherit it
    return outputs
