"""What the layers get to know about the tokens that they work on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing

IGNORE = -100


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
    """Further [tokens, ...] inputs of the objective."""
    replay: bool = False
    """This forward pass repeats an earlier one to rebuild activations, so it must not add to statistics."""

    @staticmethod
    def join(rows: Sequence["Batch"]) -> "Batch":
        return Batch(
            torch.cat([row.tokens for row in rows]),
            torch.cat([row.targets for row in rows]),
            Packing((length for row in rows for length in row.packing.lengths), rows[0].packing.device),
            {name: torch.cat([row.extras[name] for row in rows]) for name in rows[0].extras},
        )

    def to(self, device: torch.device) -> "Batch":
        """Upload from the host, without waiting for the GPU."""
        return replace(
            self,
            tokens=upload(self.tokens, device),
            targets=upload(self.targets, device),
            packing=Packing(self.packing.lengths, device),
            extras={name: upload(extra, device) for name, extra in self.extras.items()},
        )
