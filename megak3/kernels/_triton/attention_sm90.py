# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""MLA's two heavy kernels for Hopper, at K3's widths, in Triton's lower-level language Gluon.

They read the same job tables and write the same results as their namesakes in `attention_kernels`.
One warp feeds rings of shared-memory tiles. Two warp groups take half of the block's rows each, so that one
uses the tensor cores while the other exponentiates. Descriptors are over [tokens, heads × width].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from megak3.kernels._triton.attention_kernels import LOG2E, LOWEST, read_job, spill_row

BLOCK, HALF = gl.constexpr(128), gl.constexpr(64)
DK, DS, DV = gl.constexpr(128), gl.constexpr(64), gl.constexpr(128)
# How a warp group holds a matmul's result of 128 and of 64 columns.
WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
NARROW = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_MATRIX, _VECTOR = gl.NVMMASharedLayout(128, 16, rank=2), gl.NVMMASharedLayout(0, 32, rank=1)
OPTIONS = {"num_warps": 4, "maxnreg": 168}  # three warp groups trade registers: 240 + 240 + 24


def describe(x, *tile: int) -> TensorDescriptor:
    """A bfloat16 matrix or a float32 vector, for the copy engine."""
    return TensorDescriptor.from_tensor(x, list(tile), _MATRIX if x.ndim == 2 else _VECTOR)


@gluon.jit
def _buffers(source, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)  # noqa: RUF005


@gluon.jit
def _ring(SLOTS: gl.constexpr):
    """Two barriers a slot: the copy engine has filled it; both warp groups have freed it."""
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), 1)
        mbarrier.init(freed.index(slot), 2)
    return filled, freed


@gluon.jit
def _claim(ring, n, BYTES: gl.constexpr):
    """Wait for room for the ring's n-th load. Returns its slot, and the barrier that its copies signal."""
    filled, freed = ring
    slot = n % freed.shape[0]
    mbarrier.wait(freed.index(slot), (n // freed.shape[0] & 1) ^ 1)
    mbarrier.expect(filled.index(slot), BYTES)
    return slot, filled.index(slot)


@gluon.jit
def _await(ring, n):
    """Wait for the ring's n-th load, and return its slot."""
    filled, _ = ring
    slot = n % filled.shape[0]
    mbarrier.wait(filled.index(slot), n // filled.shape[0] & 1)
    return slot


@gluon.jit
def _free(ring, n):
    _, freed = ring
    mbarrier.arrive(freed.index(n % freed.shape[0]))


@gluon.jit
def _start_product(a, b, LAYOUT: gl.constexpr):
    """Start a @ b.T."""
    unused = gl.full([a.shape[0], b.shape[0]], 0, gl.float32, LAYOUT)
    return warpgroup_mma(a, b.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _start_logits(a, a_shared, b, b_shared, LAYOUT: gl.constexpr):
    return warpgroup_mma(a_shared, b_shared.permute([1, 0]), _start_product(a, b, LAYOUT), is_async=True)


@gluon.jit
def _operand(x, LAYOUT: gl.constexpr):
    return gl.convert_layout(x.to(gl.bfloat16), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def _store(target, tile, head, token, count, HEADS: gl.constexpr, WIDTH: gl.constexpr):
    """Write the first `count` rows of `tile` into a [tokens, HEADS, WIDTH] tensor."""
    dtype: gl.constexpr = target.dtype.element_ty
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, tile.type.layout, 8 if dtype == gl.bfloat16 else 2)
    rows = gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    corner = target + (token.to(gl.int64) * HEADS + head) * WIDTH
    values = gl.convert_layout(tile.to(dtype), LAYOUT)
    gl.store(corner + rows * (HEADS * WIDTH) + columns, values, rows < count)


@gluon.jit
def _load_bits(mask, token, at, LAYOUT: gl.constexpr, COLUMNS: gl.constexpr):
    """The words of the mask for a tile's rows, from bit `at` on."""
    bits, words = mask
    rows = bits + ((token + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))) * words + (at >> 5))
    loaded = ()
    for word in gl.static_range(COLUMNS // 32):
        loaded += (gl.load(rows + word),)
    return loaded


@gluon.jit
def _hide(logits, loaded, LAYOUT: gl.constexpr):
    """Only two bits of a column depend on the thread, so all the rest becomes constants."""
    columns = gl.arange(0, logits.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    word = loaded[0][:, None] >> (columns & 6)
    for i in gl.static_range(1, len(loaded)):
        word = gl.where(columns & ~31 == 32 * i, loaded[i][:, None] >> (columns & 6), word)
    return gl.where(word & (1 << (columns & 25)) != 0, logits, -float("inf"))


@gluon.jit
def _forward_loads(sources, buffers, rings, job):
    Q, QS, KV, KS = sources
    q, qs, k, ks, v = buffers
    q_ring, k_ring, v_ring = rings
    head, start, first, _ = job
    slot, filled = _claim(q_ring, 0, 2 * BLOCK * (DK + DS))
    for half in gl.static_range(2):
        token = first + start + half * HALF
        tma.async_copy_global_to_shared(Q, [token, head * (DK + DS)], filled, q.index(half))
        tma.async_copy_global_to_shared(QS, [token, head * (DK + DS) + DK], filled, qs.index(half))
    for n in range(start // BLOCK + 1):
        token = first + start - n * BLOCK
        slot, filled = _claim(k_ring, n, 2 * BLOCK * (DK + DS))
        tma.async_copy_global_to_shared(KV, [token, head * (DK + DV)], filled, k.index(slot))
        tma.async_copy_global_to_shared(KS, [token, 0], filled, ks.index(slot))
        slot, filled = _claim(v_ring, n, 2 * BLOCK * DV)
        tma.async_copy_global_to_shared(KV, [token, head * (DK + DV) + DK], filled, v.index(slot))


@gluon.jit
def _forward_rows(buffers, rings, job, outs, lse, mask, scale, half: gl.constexpr, HEADS: gl.constexpr):
    q, qs, k, ks, v = buffers
    q, qs = q.index(half), qs.index(half)
    q_ring, k_ring, v_ring = rings
    head, start, first, length = job
    rows, keys = gl.arange(0, HALF, gl.SliceLayout(1, WIDE)), gl.arange(0, BLOCK, gl.SliceLayout(0, WIDE))

    # The diagonal tile comes first, so the loop has nothing to mask.
    _await(q_ring, 0)
    _await(k_ring, 0)
    logits = warpgroup_mma_wait(0, [_start_logits(q, qs, k.index(0), ks.index(0), WIDE)])
    _free(k_ring, 0)
    token, count = first + start + half * HALF, length - start - half * HALF
    if len(mask) > 0:
        logits = _hide(logits, _load_bits(mask, token, start, WIDE, BLOCK), WIDE)
        top = gl.maximum(gl.max(logits, 1) * scale, LOWEST)
    else:
        logits = gl.where(keys[None, :] <= half * HALF + rows[:, None], logits, -float("inf"))
        top = gl.max(logits, 1) * scale
    weights = gl.exp2(logits * scale - top[:, None])
    total, p = gl.sum(weights, 1), _operand(weights, WIDE)
    acc = gl.zeros([HALF, DV], gl.float32, WIDE)
    for n in range(start // BLOCK):  # the next tile's logits and this tile's values run back to back
        if len(mask) > 0:
            bits = _load_bits(mask, token, start - (n + 1) * BLOCK, WIDE, BLOCK)
        slot = _await(k_ring, n + 1)
        next_logits = _start_logits(q, qs, k.index(slot), ks.index(slot), WIDE)
        next_acc = warpgroup_mma(p, v.index(_await(v_ring, n)), acc, is_async=True)
        logits = warpgroup_mma_wait(1, [next_logits])
        _free(k_ring, n + 1)
        if len(mask) > 0:
            logits = _hide(logits, bits, WIDE)
        new_top = gl.maximum(top, gl.max(logits, 1) * scale)
        weights = gl.exp2(logits * scale - new_top[:, None])
        shrink = gl.exp2(top - new_top)
        total, top = total * shrink + gl.sum(weights, 1), new_top
        acc, p = warpgroup_mma_wait(0, [next_acc, p])
        _free(v_ring, n)
        acc, p = acc * shrink[:, None], _operand(weights, WIDE)
    acc = warpgroup_mma(p, v.index(_await(v_ring, start // BLOCK)), acc) * (1 / total)[:, None]

    gl.store(lse + token + rows, (top + gl.log2(total)) / LOG2E, rows < count)
    for copy in gl.static_range(len(outs)):
        _store(outs[copy], acc, head, token, count, HEADS, DV)


@gluon.jit(do_not_specialize=["tokens", "words", "group"])
def forward(Q, QS, KV, KS, out, wide_out, lse, jobs, tokens, scale, mask, words, HEADS: gl.constexpr, group):
    head, start, first, length, _, _, _, _ = read_job(jobs, group)
    job = (head, start, first, length)
    buffers = (_buffers(Q, 2), _buffers(QS, 2), _buffers(KV, 2), _buffers(KS, 2), _buffers(KV, 2))
    rings = (_ring(1), _ring(2), _ring(2))
    outs = (out,) if wide_out is None else (out, wide_out)
    bits = () if mask is None else (mask, words)
    lse += head.to(gl.int64) * tokens
    gl.warp_specialize(
        [
            (_forward_rows, (buffers, rings, job, outs, lse, bits, scale * LOG2E, 0, HEADS)),
            (_forward_rows, (buffers, rings, job, outs, lse, bits, scale * LOG2E, 1, HEADS)),
            (_forward_loads, ((Q, QS, KV, KS), buffers, rings, job)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _backward_loads(sources, buffers, rings, job, first_lse, first_delta):
    Q, QS, KV, KS, DO, STATS = sources
    k, ks, v, q, qs, do, lse, delta = buffers
    k_ring, q_ring = rings
    head, start, first, length = job
    slot, filled = _claim(k_ring, 0, 2 * BLOCK * (DK + DS + DV))
    for half in gl.static_range(2):
        token = first + start + half * HALF
        tma.async_copy_global_to_shared(KV, [token, head * (DK + DV)], filled, k.index(half))
        tma.async_copy_global_to_shared(KS, [token, 0], filled, ks.index(half))
        tma.async_copy_global_to_shared(KV, [token, head * (DK + DV) + DK], filled, v.index(half))
    for n in range(gl.cdiv(length - start, HALF)):
        at = start + n * HALF
        slot, filled = _claim(q_ring, n, 2 * HALF * (DK + DS + DV) + 8 * HALF)
        tma.async_copy_global_to_shared(Q, [first + at, head * (DK + DS)], filled, q.index(slot))
        tma.async_copy_global_to_shared(QS, [first + at, head * (DK + DS) + DK], filled, qs.index(slot))
        tma.async_copy_global_to_shared(DO, [first + at, head * DV], filled, do.index(slot))
        tma.async_copy_global_to_shared(STATS, [first_lse + at], filled, lse.index(slot))
        tma.async_copy_global_to_shared(STATS, [first_delta + at], filled, delta.index(slot))


@gluon.jit
def _backward_rows(
    buffers, rings, job, spill, mask, d_kv, d_shared, scale, half: gl.constexpr, HEADS: gl.constexpr
):
    """Accumulators take 224 of a thread's 240 registers, which leaves none for hoisted addresses or masks."""
    k, ks, v, q, qs, do, lse, delta = buffers
    k_ring, q_ring = rings
    head, start, first, length = job
    COLUMNS: gl.constexpr = gl.SliceLayout(0, NARROW)
    dk, dv = gl.zeros([HALF, DK], gl.float32, WIDE), gl.zeros([HALF, DV], gl.float32, WIDE)
    dks = gl.zeros([HALF, DS], gl.float32, NARROW)
    _await(k_ring, 0)
    for n in range(gl.cdiv(length - start, HALF)):
        slot, at = _await(q_ring, n), start + n * HALF
        mine = half + (at >> 31)  # always `half`, but the compiler cannot tell, and so cannot hoist
        logits = _start_logits(k.index(mine), ks.index(mine), q.index(slot), qs.index(slot), NARROW)
        if len(mask) > 0:
            bits = _load_bits(mask, first + start + mine * HALF, at, NARROW, HALF)
        logits = warpgroup_mma_wait(0, [logits])
        if len(mask) > 0:
            logits = _hide(logits, bits, NARROW)
        if n < 2:  # under a mask too, since rows past the document have the next one's bits
            keys = gl.arange(0, HALF, gl.SliceLayout(1, NARROW))[:, None] + (half - n) * HALF
            queries = gl.arange(0, HALF, COLUMNS)[None, :]
            # keys <= queries. Only two bits of a column depend on the thread; the rest become constants.
            logits = gl.where(keys - (queries & 6) <= (queries & ~6), logits, -float("inf"))
        p = gl.exp2(logits * (scale * LOG2E) - lse.index(slot).load(COLUMNS)[None, :])
        dp = warpgroup_mma_wait(0, [_start_product(v.index(mine), do.index(slot), NARROW)])
        ds = (p * (dp - delta.index(slot).load(COLUMNS)[None, :])).to(gl.bfloat16)
        next_dv = warpgroup_mma(_operand(p, WIDE), do.index(slot), dv, is_async=True)
        next_dk = warpgroup_mma(_operand(ds, WIDE), q.index(slot), dk, is_async=True)
        next_dks = warpgroup_mma(_operand(ds, NARROW), qs.index(slot), dks, is_async=True)
        if len(spill) > 0:
            SPILL, staging, first_tile = spill
            tma.store_wait(0)
            staging.index(half).store(ds)
            fence_async_shared()
            row = spill_row(first_tile, at, start + half * HALF, BLOCK)
            tma.async_copy_shared_to_global(SPILL, [row, at % BLOCK], staging.index(half))
        dv, dk, dks = warpgroup_mma_wait(0, [next_dv, next_dk, next_dks])
        _free(q_ring, n)

    token, count = first + start + half * HALF, length - start - half * HALF
    _store(d_kv, dk * scale, head, token, count, HEADS, DK + DV)
    _store(d_kv + DK, dv, head, token, count, HEADS, DK + DV)
    _store(d_shared, dks * scale, head, token, count, HEADS, DS)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["slots", "tiles", "first_head", "group", "words"])
def backward_keys(
    Q, QS, KV, KS, DO, SPILL, STATS, d_kv, d_shared, jobs, slots, tiles, first_head, scale,
    HEADS: gl.constexpr, group, mask, words,
):  # fmt: skip
    spill_head, start, first, length, _, _, first_slot, first_tile = read_job(jobs, group)
    head = first_head + spill_head
    job = (head, start, first, length)
    buffers = (_buffers(KV, 2), _buffers(KS, 2), _buffers(KV, 2))
    buffers += (_buffers(Q, 3), _buffers(QS, 3), _buffers(DO, 3), _buffers(STATS, 3), _buffers(STATS, 3))
    rings = (_ring(1), _ring(3))
    spill = () if SPILL is None else (SPILL, _buffers(SPILL, 2), spill_head * tiles + first_tile)
    bits = () if mask is None else (mask, words)
    sources, first_lse = (Q, QS, KV, KS, DO, STATS), (head * 2 * slots + first_slot) * BLOCK
    gl.warp_specialize(
        [
            (_backward_rows, (buffers, rings, job, spill, bits, d_kv, d_shared, scale, 0, HEADS)),
            (_backward_rows, (buffers, rings, job, spill, bits, d_kv, d_shared, scale, 1, HEADS)),
            (_backward_loads, (sources, buffers, rings, job, first_lse, first_lse + slots * BLOCK)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
