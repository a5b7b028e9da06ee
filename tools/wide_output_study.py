"""What `model.mla.wide_output` costs, and how much of the gradients' error it removes.

Backward subtracts each query's sum of output × output's gradient, so the output's rounding stays behind in
the scores' gradient. That matters when values and keys have a part that all tokens share: "offset" is its
size, in standard deviations. "Summed" is the error of the sum over tokens, in which a bias does not cancel.
Without a GPU, torch rounds where the kernels do, and nothing is timed.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.cli.tables import print_table
from megak3.kernels.attention import mla_attention
from megak3.kernels.packing import Packing

OWN, SHARED, VALUE = 128, 64, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def draw(tokens: int, heads: int, offset: float) -> list[Tensor]:
    """Queries, keys with values, the shared key, and the output's gradient."""
    shapes = (heads, OWN + SHARED), (heads, OWN + VALUE), (SHARED,), (heads, VALUE)
    q, kv, shared_key, grad = (torch.randn(tokens, *shape, device=DEVICE) for shape in shapes)
    return [x.bfloat16() for x in (q, kv + offset * torch.randn_like(kv[0]), shared_key, grad)]


def gradients(inputs: list[Tensor], wide_output: bool | None) -> tuple[Tensor, ...]:
    """With None, from torch in float64."""
    if wide_output is not None and DEVICE == "cpu":
        return simulated(inputs, wide_output)
    *leaves, grad = (x.double() if wide_output is None else x.detach() for x in inputs)
    q, kv, shared_key = (x.requires_grad_() for x in leaves)
    if wide_output is None:
        keys = torch.cat([kv[..., :OWN], shared_key[:, None].expand(-1, q.shape[1], -1)], dim=2)
        by_head = (x.transpose(0, 1) for x in (q, keys, kv[..., OWN:]))
        out = F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)
    else:
        out, _ = mla_attention(q, kv, shared_key, Packing([len(q)], "cuda"), wide_output=wide_output)
    return torch.autograd.grad(out, (q, kv), grad)


def simulated(inputs: list[Tensor], wide_output: bool) -> tuple[Tensor, ...]:
    """The queries' and the keys' gradients, with exact sums of the operands that the kernels round."""

    def rounded(x: Tensor) -> Tensor:
        return x.bfloat16().double()

    q, kv, grad = (inputs[index].double().transpose(0, 1) for index in (0, 1, 3))
    keys, values = torch.cat([kv[..., :OWN], inputs[2].expand(len(q), -1, -1)], dim=2), kv[..., OWN:]
    scale, future = q.shape[2] ** -0.5, torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
    weights = (q @ keys.mT * scale).masked_fill(future, -torch.inf).softmax(2)
    largest = weights.amax(2, keepdim=True)
    out = rounded(weights / largest) @ values * largest
    sums = ((out if wide_output else rounded(out)) * grad).sum(2, keepdim=True)
    d_scores = rounded(weights * (grad @ values.mT - sums))
    return tuple(rounded(x * scale).transpose(0, 1) for x in (d_scores @ keys, d_scores.mT @ q))


def compared(dq: Tensor, dkv: Tensor) -> tuple[Tensor, ...]:
    return dq, dq.sum(0, dtype=torch.float64), dkv[..., :OWN]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    rows = []
    for offset in (0, 1, 4, 16):
        inputs = draw(1024, 96 if DEVICE == "cuda" else 8, offset)
        exact = compared(*gradients(inputs, None))
        for wide_output in (False, True):
            pairs = zip(compared(*gradients(inputs, wide_output)), exact, strict=True)
            rows.append(
                [str(offset), str(wide_output), *(f"{(a - b).norm() / b.norm():.2%}" for a, b in pairs)]
            )
    print_table(("Offset", "wide_output", "Queries", "Queries, summed", "Keys"), rows)
    if DEVICE == "cpu":
        return
    from triton.testing import do_bench

    inputs = draw(8192, 96, 0)
    for wide_output in (False, True) * 2:
        ms = do_bench(lambda wide=wide_output: gradients(inputs, wide), rep=300, return_mode="median")
        print(f"wide_output={wide_output}: {ms:.2f} ms for 8,192 tokens on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()
