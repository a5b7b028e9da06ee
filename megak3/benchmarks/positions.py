"""The loss by position in the document, under any layout."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megak3.data import Corpus
from megak3.data.source import text_row
from megak3.engine.forward import forward_pass
from megak3.layers import IGNORE, Batch
from megak3.model import Model
from megak3.parallel.collectives import all_gather

_FEWEST_LONG = 8  # documents, so that one outlier does not stand for the long ones


class DocumentRows:
    """Each document once, from its start and up to `seq_len` tokens. Ordinary rows begin anywhere."""

    def __init__(self, corpus: Corpus, seq_len: int, vocab_size: int) -> None:
        self._corpus, self._seq_len, self._vocab_size = corpus, seq_len, vocab_size
        self.tokenizer_dir = corpus.tokenizer_dir
        self.fingerprint: dict[str, Any] = {"seq_len": seq_len, **corpus.fingerprint}
        ends, start = corpus.document_ends(0, len(corpus)), 0
        self._spans: list[tuple[int, int]] = []
        while start < len(corpus):
            first, beyond = np.searchsorted(ends, [start, start + seq_len], "right")
            end = int(ends[max(first, beyond - 1)])
            self._spans.append((start, min(end - start, seq_len)))
            start = end
        self.rows = len(self._spans)

    def row(self, index: int) -> Batch:
        return text_row(self._corpus, self._spans[index : index + 1], self._seq_len, self._vocab_size)


def bin_edges(seq_len: int) -> list[int]:
    """0, 8, 12, 16, 24, 32, 48 and so on: two bins to each doubling."""
    steps = (size << shift for shift in range(seq_len.bit_length()) for size in (8, 12))
    return [0, *(edge for edge in steps if edge < seq_len), seq_len]


def loss_by_position(model: Model, rounds: Iterable[list[Batch]], seq_len: int) -> dict[str, Any]:
    """On every rank. `all` covers every document, and `long` the same long ones in each of its bins."""
    mesh, edges = model.mesh, bin_edges(seq_len)

    def at_head(sources: list[Tensor], batch: Batch) -> Tensor:
        return -all_gather(model.head.log_probs(model.head(sources, batch), batch.targets), mesh.sequence)

    moments = np.zeros((len(edges) - 1, len(edges) - 1, 6))
    for batches in rounds:
        found = forward_pass(model, batches, at_head)
        if found and mesh.sequence.index == 0:
            for batch, losses in zip(batches, found, strict=True):
                _add(moments, batch, losses.double().cpu().numpy(), edges)
    mesh.world.all_reduce(totals := torch.from_numpy(moments).to(mesh.device)).wait()
    moments = totals.cpu().numpy()
    reaching = np.einsum("iik->ik", moments)[::-1, 0].cumsum()[::-1]  # documents that reach each bin
    last = int(np.flatnonzero(reaching >= min(_FEWEST_LONG, reaching[0]))[-1])
    return {"all": _bins(moments.sum(0), edges), "long": _bins(moments[last:, : last + 1].sum(0), edges)}


def _add(moments: np.ndarray, batch: Batch, losses: np.ndarray, edges: Sequence[int]) -> None:
    """`moments[last, bin]` sums over the documents whose last target is in the bin `last`."""
    bounds, bins = np.array(batch.packing.bounds), len(edges) - 1
    (at,) = np.nonzero(batch.targets.numpy() != IGNORE)
    document = np.searchsorted(bounds, at, "right") - 1
    cell = document * bins + np.searchsorted(edges, at - bounds[document], "right") - 1
    n, loss = (np.bincount(cell, x, (len(bounds) - 1) * bins).reshape(-1, bins) for x in (None, losses[at]))
    terms = np.stack([n > 0, n, loss, n * n, n * loss, loss * loss], axis=-1)
    np.add.at(moments, ((n > 0) * np.arange(bins)).max(1), terms)


def _bins(moments: np.ndarray, edges: Sequence[int]) -> list[dict[str, Any]]:
    """The standard error takes documents as the samples, since a document's tokens are not independent."""
    found = []
    for number, (documents, n, loss, nn, nl, ll) in enumerate(moments.tolist()):
        if documents:
            mean = loss / n
            squares = max(0.0, ll - 2 * mean * nl + mean * mean * nn)
            stderr = math.sqrt(squares * documents / (documents - 1)) / n if documents > 1 else None
            place = {"start": edges[number], "stop": edges[number + 1]}
            found.append(
                place | {"loss": mean, "stderr": stderr, "tokens": int(n), "documents": int(documents)}
            )
    return found
