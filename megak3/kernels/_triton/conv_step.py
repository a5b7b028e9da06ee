"""One program walks some channels of one sequence through its new tokens."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from megak3.kernels._triton.conv import _taps
from megak3.kernels._triton.shared import cdiv, sigmoid

BLOCK = 512


def steps(x, weight, tails, pages, counts, out, store):
    sequences, tokens, channels = x.shape
    x = x if x.stride(2) == 1 else x.contiguous()
    _steps[(sequences, cdiv(channels, BLOCK))](
        x, weight, tails, pages, counts, out, x.stride(0), x.stride(1), tails.stride(0), pages.stride(0),
        tokens, channels, channels if out is None else out.shape[2], store, BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["pages_stride", "tokens"], do_not_specialize_on_alignment=["pages", "counts"])
def _steps(
    x, weight, tails, pages, counts, out, sequence_stride, token_stride, page_stride, pages_stride, tokens,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, STORE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tail, mask = (
        tails + tl.load(pages + sequence * pages_stride) * page_stride + channels,
        channels < CHANNELS,
    )
    x0 = tl.load(tail, mask).to(tl.float32)
    x1 = tl.load(tail + CHANNELS, mask).to(tl.float32)
    x2 = tl.load(tail + 2 * CHANNELS, mask).to(tl.float32)
    count = tokens
    if counts is not None:
        count = tl.load(counts + sequence).to(tl.int32)
    if out is not None:
        w0, w1, w2, w3 = _taps(weight, channels, mask)
        rows = (channels // WIDTH * tl.num_programs(0) + sequence) * tokens
    for token in range(count):
        x3 = tl.load(x + sequence * sequence_stride + token * token_stride + channels, mask).to(tl.float32)
        if out is not None:
            z = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            tl.store(out + (rows + token) * WIDTH + channels % WIDTH, z * sigmoid(z), mask)
        x0, x1, x2 = x1, x2, x3
    if STORE:
        tl.debug_barrier()  # the compiler may have given a channel's loads and stores to different threads
        tl.store(tail, x0, mask)
        tl.store(tail + CHANNELS, x1, mask)
        tl.store(tail + 2 * CHANNELS, x2, mask)
