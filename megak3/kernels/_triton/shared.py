"""Pieces that several of the memory-bound kernels use."""

import triton
import triton.language as tl


def cdiv(a: int, b: int) -> int:
    """For the host. Triton's own two go through a wrapper that costs a tenth of a launch."""
    return -(-a // b)


def power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Five instructions, where tl.sigmoid's range checks make a dozen."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def pick(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`pointers[index]`, for an index that is known only at run time."""
    pointer = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        if index == i:
            pointer = pointers[i]
    return pointer
