"""What the layers get to know about the tokens that they work on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing
from megak3.layers.cache import Caches, LayerCache
from megak3.layers.image import Image
from megak3.layers.terms import Terms

IGNORE = -100


class VisualTokens(NamedTuple):
    positions: Tensor
    """[count] int64, among this rank's tokens."""
    features: Tensor
    """[count, hidden]: what the vision tower gave, to stand in for the embeddings there."""


@dataclass(frozen=True)
class Batch:
    """One row of packed documents: a sequence, or the sequences of a micro-batch joined end to end.

    Context- and tensor-parallel ranks all hold the whole row, and each layer takes its share.
    """

    tokens: Tensor
    """[tokens] int64."""
    targets: Tensor
    """[tokens] int64: what each position should predict, or IGNORE."""
    packing: Packing
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Further [tokens, ...] inputs of the objective, and `routes`: see `Model.check_routes`."""
    replay: bool = False
    """This forward pass repeats an earlier one to rebuild activations, so it must not add to statistics."""
    images: Sequence[Image] = ()
    visual: VisualTokens | None = None
    """The engine makes these from `images`."""
    mixer: Callable[[Any, Tensor], Tensor] | None = None
    """Runs, given the layer and its input, in place of KDA and MLA."""
    cache: Caches | None = None
    """The KV cache, during generation."""
    on_losses: Callable[[Tensor], None] | None = field(default=None, kw_only=True)
    """For logging: the objective shows it the loss of each of this rank's tokens."""
    terms: Terms | None = field(default=None, kw_only=True)
    """Only in a training step."""

    def add_term(self, name: str, total: Tensor, y: Tensor) -> Tensor:
        """Add a sum over this rank's tokens to one of the layer's `loss_terms`.

        The layer must go on with the result in place of `y`, which starts that term's backward pass.
        """
        return self.terms.add(name, total, y, replay=self.replay) if self.terms else y

    def cache_of(self, layer: Any) -> LayerCache | None:
        return self.cache.of(layer) if self.cache else None

    @staticmethod
    def join(rows: Sequence["Batch"]) -> "Batch":
        starts = accumulate((row.packing.tokens for row in rows), initial=0)
        return Batch(
            torch.cat([row.tokens for row in rows]),
            torch.cat([row.targets for row in rows]),
            Packing.join([row.packing for row in rows]),
            {name: torch.cat([row.extras[name] for row in rows]) for name in rows[0].extras},
            images=[
                replace(x, start=at + x.start)
                for row, at in zip(rows, starts, strict=False)
                for x in row.images
            ],
        )

    def to(self, device: torch.device) -> "Batch":
        """Upload from the host, without waiting for the GPU."""
        return replace(
            self,
            tokens=upload(self.tokens, device),
            targets=upload(self.targets, device),
            packing=self.packing.to(device),
            extras={name: upload(extra, device) for name, extra in self.extras.items()},
        )
