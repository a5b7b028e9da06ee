"""Plans and launches the attention kernels. Nothing here compiles again when lengths change."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megak3.kernels import _attention_kernels as kernels
from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing

# Backward writes the logit gradients of some heads to scratch memory of at most this size, so that the
# query gradient is one matmul in place of three. Rows too long for that recompute them.
SPILL_BYTES = 9 * 2**27
GROUP = 8  # heads in flight together: few enough for their keys to stay in the L2 cache


class Tiling(NamedTuple):
    step: int
    warps: int
    stages: int


class Tilings(NamedTuple):
    block: int
    forward: Tiling
    keys: Tiling
    queries: Tiling
    spilled_queries: Tiling


HOPPER = Tilings(128, Tiling(64, 8, 4), Tiling(64, 8, 3), Tiling(64, 8, 3), Tiling(64, 8, 4))
SMALL = Tilings(32, *[Tiling(16, 4, 1)] * 4)  # fits any GPU's shared memory, in float32 too


class Plan(NamedTuple):
    """One job for each block of queries and of keys, longest first.

    A job is its block's start within the item, the item's first query and query count, its first key and
    key count, and how many query blocks (`slots`) and spill tiles the earlier items take.
    """

    query_jobs: Tensor
    key_jobs: Tensor
    slots: int
    tiles: int
    causal: bool
    tilings: Tilings


def plan(q: Tensor, q_packing: Packing, k_packing: Packing, causal: bool) -> Plan:
    on_hopper = q.is_cuda and torch.cuda.get_device_capability(q.device)[0] == 9
    tilings = HOPPER if on_hopper and q.itemsize == 2 else SMALL

    def build() -> Plan:
        query_jobs, key_jobs, slots, tiles = [], [], 0, 0
        for i, (queries, keys) in enumerate(zip(q_packing.lengths, k_packing.lengths, strict=True)):
            item = (q_packing.bounds[i], queries, k_packing.bounds[i], keys, slots, tiles % 2**31)
            query_jobs += [(start, *item) for start in range(0, queries, tilings.block)]
            key_jobs += [(start, *item) for start in range(0, keys, tilings.block)]
            blocks = len(query_jobs) - slots
            slots, tiles = slots + blocks, tiles + blocks * (blocks + 1) // 2
        query_jobs.sort(key=lambda job: job[0] if causal else job[4], reverse=True)
        key_jobs.sort(key=lambda job: job[2] - job[0] if causal else job[2], reverse=True)
        tables = (upload(torch.tensor(jobs, dtype=torch.int32), q.device) for jobs in (query_jobs, key_jobs))
        return Plan(next(tables), next(tables), slots, tiles, causal, tilings)

    return q_packing.derived(("attention", k_packing.lengths, causal, tilings, q.device), build)


class MLAAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, shared_key: Tensor, packing: Packing, wide_output: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.plan, ctx.own = plan(q, packing, packing, causal=True), q.shape[2] - shared_key.shape[1]
        out, kept, lse = _forward(
            ctx.plan, q, kv[..., : ctx.own], kv[..., ctx.own :], shared_key, wide_output
        )
        ctx.save_for_backward(q, kv, shared_key, kept, lse)
        peak = lse.amax(1)
        ctx.mark_non_differentiable(peak)
        return out, peak

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, *rest = ctx.saved_tensors
        d_q, d_kv, d_shared = _backward(ctx.plan, q, kv[..., : ctx.own], kv[..., ctx.own :], *rest, d_out)
        return d_q, d_kv, d_shared.sum(1), None, None


class FullAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, q_packing: Packing, k_packing: Packing) -> Tensor:
        ctx.plan = plan(q, q_packing, k_packing, causal=False)
        out, _, lse = _forward(ctx.plan, q, k, v, k[:, 0, :0], wide_output=False)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        d_q, d_kv, _ = _backward(ctx.plan, q, k, v, k[:, 0, :0], out, lse, d_out)
        return d_q, *d_kv.chunk(2, dim=2), None, None


def _forward(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, shared_key: Tensor, wide_output: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the copy of it that backward reads, and each row's log-sum-exp [heads, tokens]."""
    tokens, heads, width = q.shape
    out = q.new_empty(tokens, heads, v.shape[2])
    wide_out = torch.empty_like(out, dtype=torch.float32) if wide_output and q.itemsize < 4 else None
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    tiling, group = plan.tilings.forward, _largest_divisor(heads, GROUP)
    kernels.forward[len(plan.query_jobs) * group, heads // group](
        *_operands(q, k, v, shared_key, plan.tilings.block, tiling.step),
        *(out, wide_out, lse, plan.query_jobs, tokens, width**-0.5, heads, group, plan.causal),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out, out if wide_out is None else wide_out, lse


def _backward(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, shared_key: Tensor, out: Tensor, lse: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of q, of k and v side by side, and of each head's use of the shared key."""
    (tokens, heads, width), block = q.shape, plan.tilings.block
    d_out = _addressable(d_out)
    d_q = q.new_empty(q.shape)
    d_kv = q.new_empty(len(k), heads, k.shape[2] + v.shape[2])
    d_shared = q.new_empty(len(k), heads, shared_key.shape[1])
    stats = lse.new_empty(heads, 2, plan.slots * block)
    kernels.row_statistics[plan.slots * heads,](
        *(_tiles(out, block), _tiles(d_out, block), lse.contiguous(), stats),
        *(plan.query_jobs, tokens, plan.slots, heads, heads),
        num_warps=8,
    )

    fitting = SPILL_BYTES // (plan.tiles * block * block * q.itemsize) if plan.causal else 0
    batch = _largest_divisor(heads, fitting) if fitting else heads
    group = _largest_divisor(batch, GROUP)
    spill = q.new_empty(batch * plan.tiles * block, block) if fitting else None
    keys, queries = plan.tilings.keys, plan.tilings.spilled_queries if fitting else plan.tilings.queries
    for_keys = (
        *_operands(q, k, v, shared_key, keys.step, block),
        _tiles(d_out, keys.step),
        None if spill is None else TensorDescriptor.from_tensor(spill, [block, keys.step]),
        *(stats, d_kv, d_shared, plan.key_jobs),
    )
    for_queries = (
        *_operands(q, k, v, shared_key, block, queries.step),
        _tiles(d_out, block),
        None if spill is None else TensorDescriptor.from_tensor(spill, [queries.step, block]),
        *(stats, d_q, plan.query_jobs),
    )
    for first_head in range(0, heads, batch):
        common = (plan.slots, plan.tiles, first_head, width**-0.5, heads, group, plan.causal)
        kernels.backward_keys[len(plan.key_jobs) * group, batch // group](
            *for_keys, *common, num_warps=keys.warps, num_stages=keys.stages
        )
        kernels.backward_queries[len(plan.query_jobs) * group, batch // group](
            *for_queries, *common, num_warps=queries.warps, num_stages=queries.stages
        )
    return d_q, d_kv, d_shared


def _largest_divisor(number: int, limit: int) -> int:
    return next(n for n in range(min(number, limit), 0, -1) if number % n == 0)


def _operands(
    q: Tensor, k: Tensor, v: Tensor, shared_key: Tensor, q_rows: int, k_rows: int
) -> tuple[Any, ...]:
    own, has_shared = k.shape[2], shared_key.shape[1] > 0
    return (
        _tiles(q[..., :own], q_rows),
        _tiles(q[..., own:], q_rows) if has_shared else None,
        _tiles(k, k_rows),
        _tiles(shared_key[:, None], k_rows) if has_shared else None,
        _tiles(v, k_rows),
    )


def _tiles(x: Tensor, rows: int) -> TensorDescriptor:
    """Describes x [tokens, heads, width] to the copy engine, in tiles of one head."""
    x = _addressable(x)
    (tokens, heads, width), (token_stride, head_stride, _) = x.shape, x.stride()
    return TensorDescriptor(x, [heads, tokens, width], [head_stride, token_stride, 1], [1, rows, width])


def _addressable(x: Tensor) -> Tensor:
    """The copy engine reads rows that are dense and start on 16-byte boundaries."""
    token_stride, head_stride, stride = x.stride()
    aligned = math.gcd(x.data_ptr(), token_stride * x.itemsize, head_stride * x.itemsize) % 16 == 0
    return x if aligned and stride == 1 and token_stride and head_stride else x.new_empty(x.shape).copy_(x)
