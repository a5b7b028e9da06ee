"""Trains the MTP layer into an EAGLE-3-style draft model, for a model that stays as it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError
from megak3.kernels.backend import wide
from megak3.kernels.linear import linear
from megak3.layers import IGNORE, Batch, GatedMLA, Layer, SparseMLA
from megak3.layers.mtp import MTP, first_rows, next_rows, next_targets
from megak3.layers.vocabulary import Head
from megak3.model import Model
from megak3.model.architecture import Adapt

QUERIES_AT_ONCE = 256
LOGITS_AT_ONCE = 2**25


def draft_training(recipe: Recipe, depth: int = 7) -> Recipe:
    """`recipe`, changed to train only a draft model, unrolled for `depth` tokens. Give it `init_from`."""
    model = replace(recipe.model, mtp=True, draft=True)
    adapt = partial(_freeze_all_but_the_draft, recipe.adapt)
    return replace(recipe, model=model, objective=DraftAcceptance(depth), adapt=adapt)


def _freeze_all_but_the_draft(first: Adapt | None, model: Model) -> None:
    if first:
        first(model)
    layout, mtp = model.mesh.layout, model.head.mtp
    if layout.tp * layout.cp > 1:
        raise ConfigError(
            f"draft training needs layout.tp and layout.cp of 1, not {layout.tp} and {layout.cp}"
        )
    if not (mtp and isinstance(mtp.mixer, GatedMLA)):
        raise ConfigError("draft training needs model.mtp, with GatedMLA as that layer's mixer")
    if isinstance(mtp.mixer, SparseMLA):
        raise ConfigError(
            "draft training unrolls dense attention, so it needs an MTP layer with no indexer; "
            "export the model without --mtp, and start from that export to get a new layer"
        )
    model.train_only(mtp)


@dataclass(frozen=True)
class DraftAcceptance:
    """The LK loss, −log Σ min(p, q): the sum is the chance that the model p accepts the draft q's token."""

    depth: int = 7

    def __post_init__(self) -> None:
        if self.depth < 1:
            raise ConfigError(f"the draft's depth={self.depth} must be at least 1")

    @property
    def terms(self) -> Mapping[str, float]:
        return {"loss": 1.0, "acceptance": 0.0}

    def counts(self, batch: Batch) -> Sequence[float]:
        return [sum(int(counted.sum()) for counted in self._counted(batch))] * 2

    def sums(self, head: Head, sources: Sequence[Tensor], batch: Batch) -> Sequence[Tensor]:
        sources = [source.detach() for source in sources]
        target, rows = head(sources, batch), max(1, LOGITS_AT_ONCE // len(head.weight))
        states, chances = unroll(head, sources, target, batch, self.depth), []
        for state, counted in zip(states, self._counted(batch), strict=True):
            target = next_rows(target, batch.packing, head.mesh.sequence)
            pairs = zip(state.split(rows), target.split(rows), strict=True)
            overlaps = [_Recomputed.apply(partial(_log_overlap, head.weight), *pair) for pair in pairs]
            chances.append(torch.cat(overlaps).where(counted, -torch.inf))
        logs = torch.cat(chances)
        return [-logs.where(logs != -torch.inf, 0).sum(), logs.detach().exp().sum()]

    def _counted(self, batch: Batch) -> list[Tensor]:
        """For each depth, the positions whose guess is about a token that is a target, in their document."""
        targets, masks = batch.targets, []
        for _ in range(self.depth):
            targets = next_targets(targets, batch.packing)
            masks.append(targets != IGNORE)
        return masks


def unroll(head: Head, sources: Sequence[Tensor], hidden: Tensor, batch: Batch, depth: int) -> list[Tensor]:
    """Entry j, at position t, predicts token t + j + 2 as the draft would after guessing j tokens right."""
    mtp, states = cast(MTP, head.mtp), []
    features, embedding = mtp.features(head.mix, sources, hidden), sources[0]
    first = first_rows(batch.packing, head.mesh.sequence)
    keys: list[Tensor] = []
    batch = replace(batch, mixer=partial(_attend, batch, keys, []))
    for step in range(depth):
        embedding = next_rows(embedding, batch.packing, head.mesh.sequence)
        state = mtp(features, embedding, batch, None if step else first)
        states.append(mtp.output(state))
        features = mtp.own_features(state)
    if len(keys) != depth:
        raise ConfigError(
            f"draft training unrolls GatedMLA's attention, so {type(mtp.mixer).__name__}.forward "
            "must call super().forward once, with the batch that it was given"
        )
    return states


def _attend(batch: Batch, keys: list[Tensor], values: list[Tensor], layer: Layer, x: Tensor) -> Tensor:
    """A query sees the first depth's keys up to its position, and the later depths' keys at its position."""
    mla, packing = cast(GatedMLA, layer), batch.packing
    q, latent, shared_key = mla.latents(x)
    q, kv = mla.up_queries(q), mla.up_keys_and_values(latent)
    keys.append(torch.cat([kv[..., : mla.config.key_dim], shared_key[:, None].expand(-1, mla.heads, -1)], 2))
    values.append(kv[..., mla.config.key_dim :])
    if len(keys) == 1:
        return GatedMLA.forward(mla, x, batch)  # a subclass's own `forward` is already running
    later_keys, later_values = (torch.stack(each, dim=2)[:, :, 1:] for each in (keys, values))
    positions = torch.arange(len(x), device=x.device)
    firsts = packing.offsets[torch.searchsorted(packing.offsets, positions, right=True) - 1]
    blocks = []
    for start in range(0, len(x), QUERIES_AT_ONCE):
        own = slice(start, start + QUERIES_AT_ONCE)
        past = slice(max(bound for bound in packing.bounds if bound <= start), own.stop)
        attend = partial(_attend_block, firsts[own, None], positions[own, None], positions[past])
        inputs = q[own], keys[0][past], values[0][past], later_keys[own], later_values[own]
        blocks.append(_Recomputed.apply(attend, *inputs))
    return mla.output(torch.cat(blocks).flatten(1), x)


def _attend_block(first: Tensor, last: Tensor, positions: Tensor, *inputs: Tensor) -> Tensor:
    q, keys, values, later_keys, later_values = (x.to(wide(x.dtype)) for x in inputs)
    q, visible = q * q.shape[2] ** -0.5, (first <= positions) & (positions <= last)
    logits = torch.einsum("qhd,khd->hqk", q, keys).where(visible, -torch.inf)
    weights = torch.cat([logits, (q[:, :, None] * later_keys).sum(3).transpose(0, 1)], dim=2).softmax(2)
    out = torch.einsum("hqk,khd->qhd", weights[..., : len(keys)], values)
    out = out + (weights[..., len(keys) :].transpose(0, 1)[..., None] * later_values).sum(2)
    return out.to(inputs[0].dtype)


def _log_overlap(weight: Tensor, draft: Tensor, target: Tensor) -> Tensor:
    log_q, log_p = (linear(x, weight, wide_output=True).log_softmax(1) for x in (draft, target))
    return torch.minimum(log_p, log_q).logsumexp(1)


class _Recomputed(torch.autograd.Function):
    """`function(*inputs)`, which backward runs again, so that its large intermediates are never kept."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        inputs = [x.detach().requires_grad_(needed) for x, needed in needs]
        with torch.enable_grad():
            ctx.function(*inputs).backward(grad)
        return None, *(x.grad for x in inputs)
