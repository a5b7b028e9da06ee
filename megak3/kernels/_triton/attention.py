"""Plans and launches the attention kernels. Nothing here compiles again when lengths change."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megak3.kernels._triton import attention_kernels as kernels
from megak3.kernels.backend import chip, report_slow_path, upload
from megak3.kernels.capture import eagerly
from megak3.kernels.packing import Packing

GROUP = 4  # heads in flight together: few enough for their keys to stay in the L2 cache
GLUON_WIDTHS = (128, 64, 128)  # a head's own key, the shared key, a value
GLUON_RELEASES = ("3.6.", "3.7.", "3.8.")  # Gluon is experimental: Triton 3.9 renames what we call


class Tiling(NamedTuple):
    step: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class Tilings(NamedTuple):
    block: int
    forward: Tiling
    keys: Tiling
    queries: Tiling
    spilled_queries: Tiling


HOPPER = Tilings(128, Tiling(64, 8, 3), Tiling(64, 8, 3), Tiling(64, 8, 3), Tiling(64, 8, 4))
# These two fit the 99 KiB of shared memory that the smallest recent GPUs have.
PORTABLE = Tilings(64, *[Tiling(32, 4, 2)] * 4)
FLOAT32 = Tilings(32, *[Tiling(16, 4, 1)] * 4)


class Plan(NamedTuple):
    """One job for each block of queries and of keys, longest first.

    A job is its block's start within the item, the item's first query and query count, its first key and
    key count, and how many query blocks (`slots`) and spill tiles the earlier items take.
    """

    query_jobs: Tensor
    key_jobs: Tensor
    slots: int
    tiles: int


def make_plan(q_packing: Packing, k_packing: Packing, causal: bool, block: int, device: torch.device) -> Plan:
    query_jobs, key_jobs, slots, tiles = [], [], 0, 0
    for i, (queries, keys) in enumerate(zip(q_packing.lengths, k_packing.lengths, strict=True)):
        item = (q_packing.bounds[i], queries, k_packing.bounds[i], keys, slots, tiles)
        query_jobs += [(start, *item) for start in range(0, queries, block)]
        key_jobs += [(start, *item) for start in range(0, keys, block)]
        blocks = len(query_jobs) - slots
        slots, tiles = slots + blocks, tiles + blocks * (blocks + 1) // 2
    query_jobs.sort(key=lambda job: job[0] if causal else job[4], reverse=True)  # by the keys it meets
    key_jobs.sort(key=lambda job: job[2] - job[0] if causal else job[2], reverse=True)  # by the queries
    tables = [upload(torch.tensor(jobs, dtype=torch.int32), device) for jobs in (query_jobs, key_jobs)]
    return Plan(tables[0], tables[1], slots, tiles)


def choose_kernels(q: Tensor, widths: tuple[int, int, int], causal: bool) -> tuple[Tilings, bool]:
    """The tilings, and whether the Gluon kernels do the forward pass and the key gradients."""
    if q.itemsize > 2:
        return FLOAT32, False
    if chip(q.device).architecture != "sm90" or sum(widths) > sum(GLUON_WIDTHS):
        report_slow_path("attention", "its large tiles need a Hopper GPU, and heads no wider than K3's")
        return PORTABLE, False
    gluon = causal and widths == GLUON_WIDTHS and q.dtype == torch.bfloat16
    if gluon and not triton.__version__.startswith(GLUON_RELEASES):
        report_slow_path(
            "mla_attention", f"its Gluon kernels are not written for Triton {triton.__version__}"
        )
        return HOPPER, False
    return HOPPER, gluon


class Call(NamedTuple):
    """Both passes of one call, each filling in its results."""

    q_packing: Packing
    k_packing: Packing
    causal: bool
    tilings: Tilings
    gluon: bool
    spill_bytes: int

    def plan(self, device: torch.device) -> Plan:
        choices = self.causal, self.tilings.block, device
        return self.q_packing.derived(
            ("attention", self.k_packing.lengths, *choices),
            lambda: make_plan(self.q_packing, self.k_packing, *choices),
        )

    def forward(
        self,
        inputs: tuple[Tensor, ...],
        out: Tensor,
        wide_out: Tensor | None,
        lse: Tensor,
        peak: Tensor,
        mask: Tensor | None = None,
    ) -> None:
        """`mask` [tokens + a block, words] has a bit for each position that a query attends to."""
        (q, kv, shared_key), (row, _, causal, tilings, gluon, _) = inputs, self
        (tokens, heads, width), plan = q.shape, self.plan(q.device)
        group = math.gcd(heads, GROUP)
        grid = (plan.slots * group, heads // group)
        arguments = (out, wide_out, lse, plan.query_jobs, tokens, width**-0.5, *_bits(mask), heads, group)
        if gluon:
            from megak3.kernels._triton import attention_sm90 as hopper

            hopper.forward[grid](*_gluon_operands(q, kv, shared_key, 128), *arguments, **hopper.OPTIONS)
        else:
            operands = _operands(q, kv, shared_key, tilings.block, tilings.forward.step)
            kernels.forward[grid](*operands, *arguments, causal, **tilings.forward.options)
        torch.amax(lse.where(row.real, -torch.inf) if row.padding else lse, 1, out=peak)

    def backward(
        self,
        saved: tuple[Tensor, ...],
        d_out: Tensor,
        grads: tuple[Tensor, ...],
        masks: tuple[Tensor | None, ...] = (None, None),
    ) -> None:
        """`masks` are the forward pass's, and its transpose within each document."""
        (q, kv, shared_key, out, lse), (d_q, d_kv, d_shared) = saved, grads
        *_, causal, tilings, gluon, spill_bytes = self
        (tokens, heads, width), block, plan = q.shape, tilings.block, self.plan(q.device)
        stats = lse.new_empty(heads * 2 * plan.slots * block)
        kernels.row_statistics[plan.slots * heads,](
            *(_tiles(out, block), _tiles(d_out, block), lse.contiguous(), stats),
            *(plan.query_jobs, tokens, plan.slots, heads, heads),
            num_warps=8,
        )

        room = spill_bytes // (plan.tiles * block * block * q.itemsize) if causal else 0
        batch = next((n for n in range(min(room, heads), 0, -1) if heads % n == 0), heads)
        spill = q.new_empty(batch * plan.tiles * block, block) if room else None
        keys, queries = tilings.keys, tilings.spilled_queries if room else tilings.queries
        if gluon:
            from megak3.kernels._triton import attention_sm90 as hopper

            keys_kernel, keys_options = hopper.backward_keys, hopper.OPTIONS
            for_keys = (
                *_gluon_operands(q, kv, shared_key, 64),
                hopper.describe(d_out.flatten(1), 64, 128),
                None if spill is None else hopper.describe(spill, 64, 64),
                hopper.describe(stats, 64),
            )
        else:
            keys_kernel, keys_options = kernels.backward_keys, {"CAUSAL": causal, **keys.options}
            for_keys = (
                *_operands(q, kv, shared_key, keys.step, block),
                _tiles(d_out, keys.step),
                None if spill is None else TensorDescriptor.from_tensor(spill, [block, keys.step]),
                stats,
            )
        for_queries = (
            *_operands(q, kv, shared_key, block, queries.step),
            _tiles(d_out, block),
            None if spill is None else TensorDescriptor.from_tensor(spill, [queries.step, block]),
            stats,
        )
        group = math.gcd(batch, GROUP)
        for first_head in range(0, heads, batch):
            common = (plan.slots, plan.tiles, first_head, width**-0.5, heads, group)
            keys_kernel[len(plan.key_jobs) * group, batch // group](
                *for_keys, d_kv, d_shared, plan.key_jobs, *common, *_bits(masks[1]), **keys_options
            )
            kernels.backward_queries[plan.slots * group, batch // group](
                *for_queries, d_q, plan.query_jobs, *common, *_bits(masks[0]), causal, **queries.options
            )


class Attention(torch.autograd.Function):
    """Returns the output, and each head's largest log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor,
        shared_key: Tensor,
        q_packing: Packing,
        k_packing: Packing,
        causal: bool,
        wide_output: bool,
        spill_bytes: int,
    ) -> tuple[Tensor, Tensor]:
        (tokens, heads, width), shared = q.shape, shared_key.shape[1]
        value = kv.shape[2] + shared - width
        tilings, gluon = choose_kernels(q, (width - shared, shared, value), causal)
        ctx.call = Call(q_packing, k_packing, causal, tilings, gluon, spill_bytes)
        out = q.new_empty(tokens, heads, value)
        wide_out = torch.empty_like(out, dtype=torch.float32) if wide_output and q.itemsize < 4 else None
        lse, peak = (q.new_empty(shape, dtype=torch.float32) for shape in ((heads, tokens), (heads,)))
        eagerly(ctx.call.forward, (q, kv, shared_key), out, wide_out, lse, peak)
        ctx.mark_non_differentiable(peak)
        ctx.save_for_backward(q, kv, shared_key, out if wide_out is None else wide_out, lse)
        return out, peak

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, shared_key, *_rest = saved = ctx.saved_tensors
        d_q, d_kv = q.new_empty(q.shape), q.new_empty(kv.shape)
        d_shared = q.new_empty(len(kv), q.shape[1], shared_key.shape[1])
        eagerly(ctx.call.backward, saved, _addressable(d_out), (d_q, d_kv, d_shared))
        return d_q, d_kv, d_shared.sum(1), None, None, None, None, None


def _bits(mask: Tensor | None) -> tuple[Tensor | None, int]:
    return mask, 0 if mask is None else mask.shape[1]


def _operands(q: Tensor, kv: Tensor, shared_key: Tensor, q_rows: int, k_rows: int) -> tuple[Any, ...]:
    own, has_shared = q.shape[2] - shared_key.shape[1], shared_key.shape[1] > 0
    return (
        _tiles(q[..., :own], q_rows),
        _tiles(q[..., own:], q_rows) if has_shared else None,
        _tiles(kv[..., :own], k_rows),
        _tiles(shared_key[:, None], k_rows) if has_shared else None,
        _tiles(kv[..., own:], k_rows),
    )


def _gluon_operands(q: Tensor, kv: Tensor, shared_key: Tensor, k_rows: int) -> tuple[Any, ...]:
    from megak3.kernels._triton.attention_sm90 import describe

    q, kv, shared_key = (_addressable(x.flatten(1)) for x in (q, kv, shared_key))
    return (
        describe(q, 64, 128),
        describe(q, 64, 64),
        describe(kv, k_rows, 128),
        describe(shared_key, k_rows, 64),
    )


def _tiles(x: Tensor, rows: int) -> TensorDescriptor:
    """Describes x [tokens, heads, width] to the copy engine, in tiles of one head."""
    x = _addressable(x)
    (tokens, heads, width), (token_stride, head_stride, _) = x.shape, x.stride()
    return TensorDescriptor(x, [heads, tokens, width], [head_stride, token_stride, 1], [1, rows, width])


def _addressable(x: Tensor) -> Tensor:
    """The copy engine reads rows that are dense and start on 16-byte boundaries."""
    *strides, last = x.stride()
    aligned = x.data_ptr() % 16 == 0 and all(stride and stride * x.itemsize % 16 == 0 for stride in strides)
    return x if aligned and last == 1 else x.new_empty(x.shape).copy_(x)
