"""The MTP layer as a draft model during generation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from megak3.inference.cache import Pass
from megak3.inference.stages import FEATURES, ModelCopy
from megak3.kernels.packing import Packing
from megak3.layers import Batch
from megak3.layers.mtp import MTP
from megak3.parallel.collectives import own_share


class Drafter:
    """Position t of its cache pairs the model's features at t with token t + 1, so it is one token behind.

    The features that still lack their token are part of a sequence's state. All ranks make the same calls,
    since the embedding is on the first pipeline rank, but only the last has `sources` and runs the layer.
    """

    def __init__(self, copy: ModelCopy) -> None:
        self.copy, self.head, self.sequence = copy, copy.model.head, copy.mesh.sequence
        self.mtp = cast(MTP, self.head.mtp)

    def propose(
        self, now: Pass, single: Packing, last: Tensor, depth: int, choose: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """[sequences, depth]: tokens to follow the `last` ones, with which `now` is about to begin.

        `choose(n, hidden)` picks the nth. The draft's own output stands in for the model's features.
        """
        copy, tokens = self.copy, [last]
        if copy.last:
            pool, pages = now.state(FEATURES)
            features = pool[own_share(pages, self.sequence)]

        def guess(ahead: int, step: Pass, embedding: Tensor) -> Tensor:
            nonlocal features
            states = self._run(features, embedding, step, tokens[-1])
            features = self.mtp.own_features(states)
            return choose(ahead, copy.whole(self.mtp.output(states)))

        for ahead in range(depth):
            step = now.moved(ahead - 1, single)
            embedding = copy.embedding(step.batch(tokens[-1]))
            tokens.append(copy.from_last(partial(guess, ahead, step, embedding), last.shape, last.dtype))
        return torch.stack(tokens[1:], dim=1)

    def follow(self, now: Pass, batch: Batch, sources: Sequence[Tensor], counts: Tensor) -> None:
        """Replace any guesses by what the model saw in a pass, of which each sequence keeps `counts`."""
        if not (copy := self.copy).last:
            return
        embedding, firsts = sources[0], now.packing.offsets[:-1].long()
        features = copy.whole(self.mtp.features(self.head.mix, sources, self.head(sources, batch)))
        pool, pages = now.state(FEATURES)
        if now.prefill:  # each sequence's last position gets a stranger's token, until its own is known
            step, paired = now.moved(0), features
            embedding = own_share(copy.whole(embedding).roll(-1, 0), self.sequence)
        else:
            step, paired = now.moved(-1), features.roll(1, 0).index_put_((firsts,), pool[pages])
        pool[pages] = features[firsts + counts - 1]
        self._run(own_share(paired, self.sequence), embedding, step, batch.tokens)

    def _run(self, features: Tensor, embedding: Tensor, step: Pass, tokens: Tensor) -> Tensor:
        first = own_share(step.positions == 0, self.sequence)
        return self.mtp(features, embedding, step.batch(tokens), first)
