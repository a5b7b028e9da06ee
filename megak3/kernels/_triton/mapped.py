# ruff: noqa: ANN001, ANN003, ANN202
# mypy: ignore-errors
"""Small copies between host and GPU, by a kernel that reaches into pinned memory.

A copy engine would first finish the offloaded activations in its queue, which takes milliseconds.
"""

from collections import deque

import torch
import triton
import triton.language as tl

from megak3.kernels._triton.shared import cdiv
from megak3.kernels.ahead import indexing

WORDS = 512  # of four bytes, for each program
_unread = deque()  # pinned tensors, each with the event after its copy: torch does not see a kernel use them


@indexing
@triton.jit(do_not_specialize=["words"])
def _copy(target, source, words, WORDS: tl.constexpr):
    at = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    tl.store(target + at, tl.load(source + at, at < words), at < words)


def upload(host, device):
    (pinned, staged), (words, out) = _in_words(host, pin_memory=True), _in_words(host, device=device)
    staged.copy_(host)
    _start(words, pinned, pinned)
    return out


def download(x):
    pinned, out = _in_words(x, pin_memory=True)
    done = _start(pinned, x, pinned)

    def arrived():
        done.synchronize()
        return out

    return arrived


def _in_words(like, **where):
    """Room for `like` in whole words, and a view of it with its type and shape."""
    words = torch.empty(cdiv(like.nbytes, 4), dtype=torch.int32, **where)
    return words, words.view(like.dtype)[: like.numel()].view(like.shape)


def _start(target, source, pinned):
    while _unread and _unread[0][1].query():
        _unread.popleft()
    _copy[(cdiv(len(pinned), WORDS),)](target, source, len(pinned), WORDS)
    _unread.append((pinned, done := torch.cuda.current_stream().record_event()))
    return done
