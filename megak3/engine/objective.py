"""What a run minimises."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from megak3.layers import IGNORE, Batch
from megak3.layers.vocabulary import Head


class Objective(Protocol):
    """A weighted sum of terms. Each is a sum over the whole step's tokens divided by the whole step's count,
    so no way of spreading the tokens over ranks or micro-batches can change it.
    """

    @property
    def terms(self) -> Mapping[str, float]:
        """Each term's name in the metrics, and its weight: 0 for one that is only logged."""

    def counts(self, batch: Batch) -> Sequence[float]:
        """The terms' denominators for a whole micro-batch, which is still on the host."""

    def sums(self, head: Head, sources: Sequence[Tensor], batch: Batch) -> Sequence[Tensor]:
        """The terms' numerators over this rank's tokens. `head(sources, batch)` gives the hidden states."""


class NextToken:
    """Mean cross-entropy over the positions that have a target."""

    @property
    def terms(self) -> Mapping[str, float]:
        return {"loss": 1.0}

    def counts(self, batch: Batch) -> Sequence[float]:
        return [int((batch.targets != IGNORE).sum())]

    def sums(self, head: Head, sources: Sequence[Tensor], batch: Batch) -> Sequence[Tensor]:
        return [-head.log_probs(head(sources, batch), batch.targets).sum()]
