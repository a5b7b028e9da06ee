"""How the fused kernels cut packed documents into chunks, and into segments that are scanned in parallel."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing

CHUNK = 64
SHORTEST_SEGMENT = 16  # chunks; below this, joining segments costs more than scanning them in turn


@dataclass(frozen=True)
class Plan:
    """int32 tables on the device. No chunk or segment crosses a document boundary."""

    chunks: Tensor  # [chunks, 2]: first token, tokens
    segments: Tensor  # [segments, 4], longest first: rank by position, first chunk, first token, tokens
    documents: Tensor  # [documents + 1]: bounds, in segments

    @property
    def split(self) -> bool:
        return len(self.segments) >= len(self.documents)


def segment_chunks(packing: Packing, heads: int, processors: int, worth: float) -> int:
    """The most chunks in a segment: whole documents, unless one is `worth` times a processor's share."""
    counts = [-(-length // CHUNK) for length in packing.lengths]
    share = max(-(-sum(counts) // max(processors // heads, 1)), SHORTEST_SEGMENT)
    return share if max(counts) > worth * share else max(counts)


def count_segments(packing: Packing, heads: int, processors: int, worth: float) -> int:
    return len(_cut(packing, segment_chunks(packing, heads, processors, worth) * CHUNK)[0])


def make_plan(packing: Packing, heads: int, processors: int, worth: float) -> Plan:
    starts, lengths = _cut(packing, CHUNK)
    segment_starts, segment_lengths = _cut(packing, segment_chunks(packing, heads, processors, worth) * CHUNK)
    first_chunks = np.searchsorted(starts, segment_starts)
    segments = np.stack([np.arange(len(first_chunks)), first_chunks, segment_starts, segment_lengths], 1)
    tables = (
        np.stack([starts, lengths], 1),
        segments[np.argsort(-segment_lengths, kind="stable")],
        np.searchsorted(segment_starts, packing.bounds),
    )
    return Plan(*(upload(torch.from_numpy(table).int(), packing.device) for table in tables))


def _cut(packing: Packing, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of the pieces when each document is cut every `size` tokens."""
    starts = np.concatenate([np.arange(a, b, size) for a, b in pairwise(packing.bounds)])
    return starts, np.diff(starts, append=packing.tokens)
