"""Launches the Triton kernels, which run on any GPU since Ampere."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megak3.kernels.backend import chip
from megak3.kernels.kda import _any_decay_triton as any_decay
from megak3.kernels.kda._gradients_triton import gradients
from megak3.kernels.kda._prepare_triton import prepare
from megak3.kernels.kda._scan_triton import scan, scan_back
from megak3.kernels.kda._segments import Segments
from megak3.kernels.kda._tiles_triton import STEP_SCALE
from megak3.kernels.kda.plan import CHUNK
from megak3.kernels.kda.reference import is_bounded

DEEP_PIPELINE = 160 * 1024  # bytes of shared memory with which a scan loads two chunks ahead


class Portable:
    """Prepares all chunks at once, and then scans them. See `Kernels`."""

    def __init__(
        self, lower_bound: float | None, segments: Segments, inputs: Sequence[Tensor], backward: bool
    ) -> None:
        q, k, self.v, *rest = inputs
        self.segments, self.bounded, self.gpu = segments, is_bounded(lower_bound), chip(q.device)
        self.inputs = (q, k, *rest, segments.plan.chunks, lower_bound)
        self.sizes = {"H": segments.heads, "D": segments.dim}
        self.warps = segments.dim // 16  # one for each 16 rows of a tile
        self.grid = (segments.chunks * segments.heads,)
        self.signs, self.later, self.spans = _summing_matrices(q.dtype, q.device)

        q_in, k_in, k_out = (segments.per_chunk(segments.dim, CHUNK) for _ in range(3))
        decays = segments.per_chunk(segments.dim, dtype=torch.float32)
        scores = segments.per_chunk(CHUNK, CHUNK)
        self.prepared = (q_in, k_in, k_out, decays, scores)
        self.solves = segments.per_chunk(CHUNK, CHUNK) if backward else scores  # one compilation serves both
        results = (*self.prepared, self.solves, int(backward))
        if self.bounded:
            ahead = self.gpu.processors * 3 // 2  # how many programs ahead to prefetch
            prepare[self.grid](*self.inputs, self.signs, *results, ahead, **self.sizes)
        else:
            any_decay.prepare[self.grid](*self.inputs, self.spans, *results, **self.sizes, num_stages=1)

    def summarize(self, transitions: Tensor, added: Tensor) -> None:
        self._scan(last=added, transitions=transitions)

    def output(self, first: Tensor | None, last: Tensor | None, out: Tensor) -> None:
        self._scan(first=first, last=last, out=out)

    def summarize_back(self, d_out: Tensor, added: Tensor) -> None:
        self._scan_back(d_out, d_first=added)

    def gradients(
        self,
        d_out: Tensor,
        first: Tensor | None,
        d_last: Tensor | None,
        d_first: Tensor | None,
        room: Callable[[int], Tensor],
    ) -> tuple[Tensor, Tensor]:
        per_chunk, dim = self.segments.per_chunk, self.segments.dim
        states, written = per_chunk(dim, dim), per_chunk(CHUNK, dim)
        self._scan(first=first, solves=self.solves, states=states, written=written)
        del self.solves
        d_v, d_states = room(2), torch.empty_like(states)
        self._scan_back(d_out, d_last=d_last, d_first=d_first, d_v=d_v, d_states=d_states)
        del self.prepared

        d_a_log, d_dt_bias = (per_chunk(dim, dtype=torch.float32) for _ in range(2))
        tensors = (d_out, d_v, written, states, d_states, *map(room, (0, 1, 3, 4)), d_a_log, d_dt_bias)
        if self.bounded:
            constants, ahead = (self.signs, self.later), self.gpu.processors
            gradients[self.grid](
                *self.inputs, *constants, *tensors, ahead, **self.sizes, num_warps=self.warps
            )
        else:
            # Around a loop, Triton 3.6 asks for more of Blackwell's tensor memory than there is.
            unroll = 2 if self.gpu.architecture.startswith(("sm10", "sm11")) else None
            any_decay.gradients[self.grid](
                *self.inputs, self.spans, *tensors, **self.sizes, UNROLL=unroll, num_stages=1
            )
        return d_a_log, d_dt_bias

    def _scan(self, **given: Tensor | None) -> None:
        unused = dict.fromkeys(("solves", "first", "last", "transitions", "out", "states", "written"))
        grid = (self.segments.count * self.segments.heads * (2 if "transitions" in given else 1),)
        scan[grid](self.v, *self.prepared, self.segments.plan.segments, **unused | given, **self._options())

    def _scan_back(self, d_out: Tensor, **given: Tensor | None) -> None:
        unused = dict.fromkeys(("d_last", "d_first", "d_v", "d_states"))
        grid = (self.segments.count * self.segments.heads,)
        scan_back[grid](
            d_out, *self.prepared, self.segments.plan.segments, **unused | given, **self._options()
        )

    def _options(self) -> dict[str, int]:
        stages = 3 if self.gpu.shared_memory >= DEEP_PIPELINE else 2
        return {**self.sizes, "num_warps": self.warps, "num_stages": stages}


@functools.cache
def _summing_matrices(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Products with these sum over tokens: from the middle of a half chunk, to a chunk's end, and to cuts."""
    i, j = torch.arange(CHUNK, device=device)[:, None], torch.arange(CHUNK, device=device)
    signs = torch.where(i <= j, -0.5, 0.5) / STEP_SCALE.value * ((i < CHUNK // 2) == (j < CHUNK // 2))
    # For each token, the first token after its cut.
    cuts = [(j >> level | 1) << level for level in range(any_decay.LEVELS.value)]
    cuts += [torch.full_like(j, 0), torch.full_like(j, CHUNK)]
    spans = torch.stack([(i >= cut) != (i > j) for cut in cuts])
    return signs.to(dtype if dtype == torch.float32 else torch.float16), (i >= j).to(dtype), spans.to(dtype)
