"""AttnRes, a token at a time. The number of sources is a run-time value, so one kernel serves every layer."""

# ruff: noqa: ANN001, ANN002, ANN202, ANN205
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.shared import pick, power_of_2
from megak3.kernels.backend import chip

SLOTS = 9  # source lists are padded to a multiple of this, the most that K3 has
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FORWARD = {"values_per_thread": 32, "warps_per_sm": 128}
BACKWARD = {"values_per_thread": 16, "warps_per_sm": 12}  # all resident: each sums the vectors' gradients


@triton.jit
def _prefetch(row, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Start moving a row into the L2 cache."""
    if not INTERPRETED:
        sectors = row + tl.minimum(tl.arange(0, BLOCK // 16) * 16, WIDTH - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [sectors], tl.int32, False, 1)


@triton.jit
def _two_sums(a, b):
    """Shares one round of barriers."""
    return tl.split(tl.sum(tl.join(a, b), 0))


@triton.jit
def _vector(pointer, columns, mask):
    return tl.load(pointer + columns, mask, other=0).to(tl.float32)


@triton.jit
def _earlier(d_sources, d_last, j, count):
    pointer = pick(d_sources, j)
    if j == count - 1:
        pointer = d_last
    return pointer


@triton.jit(do_not_specialize=["count", "tokens"])
def _attn_res_forward(
    sources, count, query, key_weight, norm_weight, out, statistics, tokens, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    q = _vector(query, columns, mask) * _vector(key_weight, columns, mask)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64) * WIDTH
        saved = statistics + tl.cast(token, tl.int64) * (2 * count + 1)
        mix, top, total = tl.zeros([BLOCK], tl.float32), float("-inf"), 0.0
        for j in tl.range(count, num_stages=3):
            s = _vector(pick(sources, j) + row, columns, mask)
            squares, dot = _two_sums(s * s, s * q)
            inverse_rms = tl.rsqrt(squares / WIDTH + eps)
            score = dot * inverse_rms
            tl.store(saved + 2 * j + 1, score)
            tl.store(saved + 2 * j + 2, inverse_rms)
            new_top = tl.maximum(top, score)
            old, new = tl.exp(top - new_top), tl.exp(score - new_top)
            mix, top, total = mix * old + s * new, new_top, total * old + new
        tl.store(saved, top + tl.log(total))
        mix *= 1 / total
        mix *= tl.rsqrt(tl.sum(mix * mix) / WIDTH + eps)
        tl.store(out + row + columns, mix * _vector(norm_weight, columns, mask), mask)


@triton.jit(do_not_specialize=["count", "adding", "tokens"])
def _attn_res_backward(
    sources, count, query, key_weight, norm_weight, statistics, d_out, d_sources, d_last, adding,
    d_vectors, tokens, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Bit j of `adding` says that d_sources[j] holds a gradient to add to. The last one's is `d_last`."""
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    q = _vector(query, columns, mask) * _vector(key_weight, columns, mask)
    dq, dw = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64) * WIDTH
        saved = statistics + tl.cast(token, tl.int64) * (2 * count + 1)
        lse = tl.load(saved)
        dy = tl.load(d_out + row + columns, mask, other=0, eviction_policy="evict_first")
        for j in range(1, count):
            _prefetch(pick(sources, j) + row, WIDTH, BLOCK)
        mix = tl.zeros([BLOCK], tl.float32)
        for j in range(count):
            s = tl.load(pick(sources, j) + row + columns, mask, other=0)
            if (adding >> j) & 1 == 1:
                _prefetch(_earlier(d_sources, d_last, j, count) + row, WIDTH, BLOCK)
            mix += tl.exp(tl.load(saved + 2 * j + 1) - lse) * s.to(tl.float32)

        d_mix = dy.to(tl.float32) * _vector(norm_weight, columns, mask)
        squares, dot = _two_sums(mix * mix, mix * d_mix)
        r = tl.rsqrt(squares / WIDTH + eps)
        dw += dy.to(tl.float32) * mix * r
        d_mix = (d_mix - mix * (dot * r * r / WIDTH)) * r
        mean_dp = dot * r * (eps * r * r)  # d_mix · mix: the norm ignores the mix's scale, but for eps

        # The second reading comes from the cache, newest first.
        for back in range(count):
            j = count - 1 - back
            earlier = _earlier(d_sources, d_last, j, count) + row + columns
            source = pick(sources, j) + row + columns
            s = tl.load(source, mask, other=0, eviction_policy="evict_first").to(tl.float32)
            ds = tl.load(earlier, mask & ((adding >> j) & 1 == 1), other=0, eviction_policy="evict_first")
            score, inverse_rms = tl.load(saved + 2 * j + 1), tl.load(saved + 2 * j + 2)
            p = tl.exp(score - lse)
            d_dot = p * (tl.sum(d_mix * s) - mean_dp) * inverse_rms
            dq += d_dot * s
            ds = ds.to(tl.float32) + p * d_mix + d_dot * q - (d_dot * score * inverse_rms / WIDTH) * s
            tl.store(pick(d_sources, j) + row + columns, ds, mask, eviction_policy="evict_first")
    d_vectors += tl.program_id(0) * 3 * WIDTH + columns
    tl.store(d_vectors, dq * _vector(key_weight, columns, mask), mask)
    tl.store(d_vectors + WIDTH, dq * _vector(query, columns, mask), mask)
    tl.store(d_vectors + 2 * WIDTH, dw, mask)


def _padded(tensors):
    return (*tensors, *[tensors[0]] * (-len(tensors) % SLOTS))


def _plan(x, values_per_thread, warps_per_sm):
    """The number of programs, and the launch options."""
    tokens, width = x.shape
    block = max(16, power_of_2(width))
    warps = min(16, max(1, block // (32 * values_per_thread)))
    programs = min(tokens, chip(x.device).processors * max(1, warps_per_sm // warps))
    return programs, {"WIDTH": width, "BLOCK": block, "num_warps": warps}


class AttnRes(torch.autograd.Function):
    """With `residual`, it also returns the last source, and adds that one's gradient on the way."""

    @staticmethod
    def forward(ctx, eps, residual, query, key_weight, norm_weight, *sources):
        ctx.vectors, ctx.eps = (query, key_weight, norm_weight), eps
        # A leaf that is listed twice is added to in place only once.
        places = enumerate(sources[:-1] if residual else sources)
        ctx.leaves = {id(s): (j, s) for j, s in places if "accumulates_in_place" in vars(s)}
        out, count = torch.empty_like(sources[0]), len(sources)
        # Per token: the scores' log-sum-exp, then each source's score and inverse RMS.
        statistics = out.new_empty(len(out), 2 * count + 1, dtype=torch.float32)
        programs, options = _plan(out, **FORWARD)
        _attn_res_forward[(programs,)](
            _padded(sources), count, *ctx.vectors, out, statistics, len(out), eps, **options
        )
        ctx.save_for_backward(statistics, *sources)
        return (out, sources[-1]) if residual else (out,)

    @staticmethod
    def backward(ctx, d_out, d_residual=None):
        statistics, *sources = ctx.saved_tensors
        held = {
            j: leaf.grad
            for j, leaf in ctx.leaves.values()
            if leaf.grad is not None and leaf.grad.is_contiguous()
        }
        d_sources = [held[j] if j in held else torch.empty_like(s) for j, s in enumerate(sources)]
        adding, d_last = sum(1 << j for j in held), d_sources[-1]
        if d_residual is not None:
            adding, d_last = adding | 1 << len(sources) - 1, d_residual.contiguous()
        programs, options = _plan(d_out, **BACKWARD)
        d_vectors = statistics.new_empty(programs, 3, d_out.shape[1])
        _attn_res_backward[(programs,)](
            _padded(sources), len(sources), *ctx.vectors, statistics, d_out.contiguous(),
            _padded(d_sources), d_last, adding, d_vectors, len(d_out), ctx.eps, **options,
        )  # fmt: skip
        return None, None, *d_vectors.sum(0), *(None if j in held else d for j, d in enumerate(d_sources))
