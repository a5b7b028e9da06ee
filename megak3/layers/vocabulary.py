"""The embedding and the output head. Both split the vocabulary by tp."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megak3.kernels.linear import accumulate_outer, linear
from megak3.kernels.loss import cross_entropy_sum, logit_statistics
from megak3.kernels.weight import weight_grad
from megak3.layers.base import Size, Unit
from megak3.layers.batch import IGNORE, Batch
from megak3.layers.mtp import MTP
from megak3.layers.residual import Mix
from megak3.layers.scope import Scope
from megak3.parallel.collectives import all_gather, all_to_all, own_share, reduce_scatter

SMALL_VOCABULARY = 1024  # up to this, the embedding's gradient is one matrix product


class Embedding(Unit):
    kind = "embedding"

    def __init__(self, vocab_size: int, pad_id: int | None, scope: Scope, *, closes: bool) -> None:
        super().__init__()
        self.mesh, self.pad_id, self.closes, tp = scope.mesh, pad_id, closes, scope.mesh.tp
        self.first = tp.index * scope.share("vocab_size", vocab_size, tp)
        self.weight = scope.matrix("embed_tokens", (vocab_size, scope.hidden_size), split=tp, rule="adamw")

    def forward(self, sources: Sequence[Tensor], batch: Batch) -> Tensor:
        tokens = own_share(batch.tokens, self.mesh.cp)
        rows = (tokens - self.first).clamp(0, len(self.weight) - 1)
        found = rows == tokens - self.first
        trained = found if self.pad_id is None else found & (tokens != self.pad_id)
        x = reduce_scatter(_Lookup.apply(self.weight, rows, found, trained), self.mesh.tp)
        # Not `index_copy`, which would keep the visual tokens for backward.
        return x.index_put((batch.visual.positions,), batch.visual.features) if batch.visual else x

    def size(self) -> Size:
        return Size(parameters=super().size().parameters)


class _Lookup(torch.autograd.Function):
    """Adds the gradient to the rows that were used, so no large table of zeros is ever made."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, found: Tensor, trained: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(rows, trained)
        return weight[rows].masked_fill_(~found[:, None], 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        rows, trained = ctx.saved_tensors

        def add_into(buffer: Tensor) -> None:
            # index_put_ adds repeated rows one by one, which is slow for a small vocabulary. On a GPU,
            # torch's own embedding backward adds them with atomics, so that runs would not repeat.
            wanted, on_cpu = grad.where(trained[:, None], 0), buffer.device.type == "cpu"
            if on_cpu and len(buffer) <= len(rows):
                wanted = wanted.to(buffer.dtype)
                buffer += torch.ops.aten.embedding_dense_backward(wanted, rows, len(buffer), -1, False)
            elif not on_cpu and len(buffer) <= SMALL_VOCABULARY:
                one_hot = rows[:, None] == torch.arange(len(buffer), device=rows.device)
                accumulate_outer(buffer, one_hot.to(grad.dtype), wanted)
            else:
                buffer.index_put_((rows,), wanted.to(buffer.dtype), accumulate=True)

        return weight_grad(ctx.weight, add_into), None, None, None


class Head(Unit):
    """Its forward gives the final hidden states; an objective turns those into a loss."""

    kind = "head"

    def __init__(self, mix: Mix, vocab_size: int, scope: Scope, mtp: MTP | None = None) -> None:
        super().__init__()
        self.mix, self.mesh, tp = mix, scope.mesh, scope.mesh.tp
        self.first = tp.index * scope.share("vocab_size", vocab_size, tp)
        self.weight = scope.matrix("lm_head", (vocab_size, scope.hidden_size), split=tp, rule="adamw")
        self.mtp, self.known = mtp, vocab_size
        """`log_probs` gives all probability to the first `known` ids. RL samples only those with text."""

    def forward(self, sources: Sequence[Tensor], batch: Batch) -> Tensor:
        return self.mix(sources)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """For this rank's tokens, given the whole row's `targets`; 0 where those are IGNORE."""
        mesh = self.mesh
        local = own_share(targets, mesh.cp) - self.first
        whole, known = all_gather(hidden, mesh.tp), self.known - self.first
        statistics = torch.stack(logit_statistics(whole, self.weight, local, known=known), dim=1)
        normaliser, target = all_to_all(statistics, mesh.tp).unflatten(0, (mesh.tp.size, -1)).unbind(2)
        log_probs = target.sum(0) - normaliser.logsumexp(0)
        return log_probs.where(own_share(targets, mesh.sequence) != IGNORE, 0)

    def cross_entropy(
        self, hidden: Tensor, targets: Tensor, on_losses: Callable[[Tensor], None] | None = None
    ) -> Tensor:
        """The sum of -`log_probs`. With the whole vocabulary at hand, that takes one matmul less."""
        if self.mesh.tp.size == 1:
            return cross_entropy_sum(
                hidden, self.weight, own_share(targets, self.mesh.cp), on_losses=on_losses
            )
        log_probs = self.log_probs(hidden, targets)
        if on_losses:
            on_losses(-log_probs.detach())
        return -log_probs.sum()

    def logits(self, hidden: Tensor) -> Tensor:
        """Over this rank's slice of the vocabulary."""
        return linear(hidden, self.weight)

    def size(self) -> Size:
        second_use = self.weight.numel() * self.mesh.tp.size if self.mtp else 0
        return super().size() + Size(per_token=second_use)
