# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors
"""What the KDA kernels share. docs/kda.md has the algebra.

Tiles are [channel, token]: the tensor cores then take them straight from registers, and a per-channel
factor is one value per row. Only the interpreter runs these in float32, and it skips the assembly.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
HALF = tl.constexpr(32)
LINE = tl.constexpr(32)  # values that one prefetch brings
ONCE = tl.constexpr("evict_first")  # data used once leaves the L2 cache before prefetched data does
LOG2_E = tl.constexpr(1.4426950408889634)
NORM_EPS = tl.constexpr(1e-6)
STEP_SCALE = tl.constexpr(1024)  # keeps slow decays clear of float16's subnormals


@triton.jit
def dot(a, b, acc=None):
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def tile(index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Offsets of matrix `index` in a stack of contiguous matrices."""
    return index * (ROWS * COLUMNS) + (tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def locate(chunks, program, H: tl.constexpr):
    """The head that a program takes, its chunk's first row of [tokens * heads], and the chunk's length."""
    entry, head = chunks + 2 * (program // H), program % H
    return head, tl.load(entry).to(tl.int64) * H + head, tl.load(entry + 1)


@triton.jit
def upcoming(ahead):
    """The program that starts `ahead` programs after this one."""
    return tl.minimum(tl.program_id(0) + ahead, tl.num_programs(0) - 1)


@triton.jit
def prefetch(first, length, STRIDE: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr):
    """Start moving rows to the L2 cache: too few programs share a processor to hide each other's loads."""
    if first.dtype.element_ty == tl.bfloat16:
        at = tl.arange(0, ROWS * D // LINE) * LINE
        lines = first + (tl.minimum(at // D, length - 1) * STRIDE + at % D)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """x.to(dtype), two values to an instruction, which the compiler alone often fails to do."""
    if dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, False, 2)
    return x


@triton.jit
def narrow_bounded(x, dtype: tl.constexpr):
    """`narrow` for values of known size: float16 has three bits more than bfloat16."""
    if dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, False, 2)
    return x


@triton.jit
def widen(x):
    if x.dtype == tl.bfloat16:
        unpack: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        x = tl.inline_asm_elementwise(unpack, "=&r,=r,r", [x], tl.float32, False, 2)
    return x


@triton.jit
def over(x, positive):
    root = tl.rsqrt(positive)  # cheaper than a division
    return x * root * root


@triton.jit
def sigmoid2(x, times=1.0):
    """times / (1 + 2^-x)."""
    return over(1.0, tl.exp2(-x) * (1 / times) + 1 / times)


@triton.jit
def softplus(x):
    """A series stands in where 1 + e^-|x| would round the small term away."""
    small = tl.exp(-tl.abs(x))
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small * (1 / 3))), tl.log(1 + small))
    return tl.where(x < 0, 0.0, x) + rest


@triton.jit
def scaled_columns(rows, scale):
    """The transpose of `rows * scale`, which crosses between threads in 16 bits."""
    return tl.trans(narrow_bounded(widen(rows) * scale, rows.dtype)).to(tl.float32)


@triton.jit
def half_decays(argument, lower_bound, signs, dtype: tl.constexpr):
    """Each token's decay from the middle of its half chunk (log2, then plain), and each half's root decay.

    The middle is where half of the half's log-decay has passed. With log-gates of at least -5 these decays
    and their inverses lie within e^±80, which float32 and bfloat16 hold.
    """
    j = tl.arange(0, CHUNK)[None, :]
    log = dot(narrow_bounded(sigmoid2(argument, -lower_bound * LOG2_E * STEP_SCALE), dtype), signs)
    decay = tl.exp2(log)
    early = tl.sum(tl.where(j == HALF - 1, decay, -0.0), 1)[:, None]  # adding -0.0 compiles to nothing
    late = tl.sum(tl.where(j == CHUNK - 1, decay, -0.0), 1)[:, None]
    return log, decay, early, late
