"""Top-k routing and its histogram in one pass over the logits."""

# ruff: noqa: ANN001, ANN202, ANN205
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.shared import cdiv, power_of_2
from megak3.kernels.ahead import indexing

TILE = 512  # logits per program, which is a single warp: choosing an expert then needs no barrier


@indexing
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["counted"])
def _route_forward(
    logits, bias, ids, chosen, weights, histogram, counted, tokens, scale,
    EXPERTS: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr, BINS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    experts, slots = tl.arange(0, BLOCK)[None, :], tl.arange(0, SLOTS)[None, :]
    mask = (rows < tokens) & (experts < EXPERTS)
    scores = tl.sigmoid(tl.load(logits + rows * EXPERTS + experts, mask, other=0).to(tl.float32))
    b = tl.load(bias + experts, experts < EXPERTS, other=float("-inf")).to(tl.float32)
    # NaN ranks first, as in torch: the ids stay valid, and the NaN reaches the loss.
    keys = tl.where(scores + b == scores + b, scores + b, float("inf"))
    best = tl.zeros([ROWS, SLOTS], tl.int32)
    for k in range(K):
        expert = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), experts, BLOCK), 1, keep_dims=True)
        best = tl.where(slots == k, expert, best)
        keys = tl.where(experts == expert, float("-inf"), keys)

    if histogram is not None:
        low, high = tl.min(tl.where(experts < EXPERTS, b, float("inf"))) - 1, tl.max(b) + 1
        position = (tl.max(keys, 1, keep_dims=True) - scores - low) * (BINS / (high - low))
        bins = tl.minimum(tl.where(position > 0, position, 0), BINS - 1).to(tl.int32)
        if counted is not None:
            mask = mask & (tl.load(counted + rows, rows < tokens, other=0) != 0)
        tl.atomic_add(histogram + experts * BINS + bins, 1, mask, sem="relaxed")

    mask = (rows < tokens) & (slots < K)
    s = tl.sigmoid(tl.load(logits + rows * EXPERTS + best, mask, other=float("-inf")).to(tl.float32))
    tl.store(ids + rows * K + slots, best, mask)
    tl.store(chosen + rows * K + slots, s, mask)
    if RENORMALIZE:
        s /= tl.sum(s, 1, keep_dims=True) + 1e-20
    tl.store(weights + rows * K + slots, s * scale, mask)


@triton.jit(do_not_specialize=["tokens"])
def _route_backward(
    ids, chosen, d_weights, d_logits, tokens, scale,
    EXPERTS: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    slots = tl.arange(0, SLOTS)[None, :]
    mask = (rows < tokens) & (slots < K)
    s = tl.load(chosen + rows * K + slots, mask, other=0)
    ds = tl.load(d_weights + rows * K + slots, mask, other=0) * scale
    if RENORMALIZE:
        total = tl.sum(s, 1, keep_dims=True) + 1e-20
        ds = (ds - tl.sum(ds * s, 1, keep_dims=True) / total) / total
    tl.store(d_logits + rows * EXPERTS + tl.load(ids + rows * K + slots, mask), ds * s * (1 - s), mask)


class Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, bias, top_k, renormalize, scale, histogram, counted):
        tokens, experts = logits.shape
        ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
        chosen, weights = logits.new_empty(tokens, top_k), logits.new_empty(tokens, top_k)
        ctx.settings = (tokens, scale, experts, top_k, renormalize)
        block = power_of_2(experts)
        rows = max(1, TILE // block)
        _route_forward[(cdiv(tokens, rows),)](
            logits, bias, ids, chosen, weights, histogram, counted, *ctx.settings,
            None if histogram is None else histogram.shape[1], rows, block, power_of_2(top_k),
            num_warps=1,
        )  # fmt: skip
        ctx.save_for_backward(ids, chosen)
        ctx.set_materialize_grads(False)
        return ids, weights

    @staticmethod
    def backward(ctx, _, d_weights):
        tokens, _, experts, top_k, _ = ctx.settings
        d_logits = d_weights.new_zeros(tokens, experts)
        _route_backward[(cdiv(tokens, 32),)](
            *ctx.saved_tensors,
            d_weights.contiguous(),
            d_logits,
            *ctx.settings,
            32,
            power_of_2(top_k),
        )
        return d_logits, None, None, None, None, None, None
