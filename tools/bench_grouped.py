"""Time the portable expert GEMMs, which GPUs other than Hopper take, beside `torch._grouped_mm`.

The shape is K3's gate_up: 28 experts of [6144, 3584], and 131,072 rows. The candidates take turns, since a
GPU's clock falls as it runs. Ours adds the weights' gradient to a float32 buffer; torch's writes bfloat16.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

import torch

ROWS, EXPERTS, LATENT, HIDDEN = 131072, 28, 3584, 6144


def milliseconds(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work(), work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and torch finds none")
    from megak3.kernels._triton.grouped import add_outer, product

    shapes = (ROWS, LATENT), (ROWS, HIDDEN), (EXPERTS, HIDDEN, LATENT)
    x, dy, weights = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    dx, y, buffer = torch.empty_like(x), torch.empty_like(dy), torch.zeros_like(weights, dtype=torch.float32)
    ends = (torch.arange(1, EXPERTS + 1, device="cuda") * ROWS // EXPERTS // 8 * 8).int()  # torch needs 8s
    groups, theirs = range(EXPERTS), torch._grouped_mm
    cases = {
        "Output": (y, lambda: product(x, weights.mT, y, ends, groups), lambda: theirs(x, weights.mT, ends)),
        "Input's gradient": (
            dx,
            lambda: product(dy, weights, dx, ends, groups),
            lambda: theirs(dy, weights, ends),
        ),
        "Weights' gradient": (
            buffer,
            lambda: add_outer(buffer, dy, x, ends, groups),
            lambda: theirs(dy.T, x, ends),
        ),
    }
    print(f"{torch.cuda.get_device_name()}\n\n| Product | ms | torch, ms | Ratio | Differs |\n|{'---|' * 5}")
    for name, (out, ours, peer) in cases.items():
        ours()
        differs = (out - peer()).float().norm() / out.float().norm()
        a, b = map(
            statistics.median, zip(*((milliseconds(ours), milliseconds(peer)) for _ in range(3)), strict=True)
        )
        print(f"| {name} | {a:.1f} | {b:.1f} | {a / b:.2f} | {differs:.2%} |")


if __name__ == "__main__":
    main()
