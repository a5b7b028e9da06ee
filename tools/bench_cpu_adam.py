"""Time the offloaded AdamW step, which is torch's fused CPU kernel, against DeepSpeed's CPU Adam.

Both update float32 masters and then write the bfloat16 copy that goes back to the GPU.
"""

import argparse
import importlib.util
import statistics
import sys
import timeit
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

import torch

from megak3.kernels.update import adamw_step

SETTINGS = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=64, help="parameters (default: %(default)s)")
    size = parser.parse_args().millions * 10**6
    master, grad, copy = torch.randn(size), torch.randn(size), torch.empty(size, dtype=torch.bfloat16)
    moments, theirs, done = (torch.zeros(size), torch.zeros(size)), torch.nn.Parameter(master.clone()), []

    def ours() -> None:
        done.append(1)
        adamw_step(master, grad, *moments, copy, torch.ones(()), **SETTINGS, step=len(done))

    steps = {"megak3 (torch's fused AdamW)": ours}
    if importlib.util.find_spec("deepspeed"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        theirs.grad, optimizer = grad, DeepSpeedCPUAdam([theirs], **SETTINGS)
        steps["DeepSpeed CPU Adam"] = lambda: (optimizer.step(), copy.copy_(theirs.detach()))
    times = {name: [] for name in steps}
    for _ in range(9):  # in turns, so that a busy machine slows both alike
        for name, step in steps.items():
            times[name].append(timeit.timeit(step, number=1))
    if len(steps) > 1:
        torch.testing.assert_close(master, theirs.detach())
    print(f"{size:,} parameters, {torch.get_num_threads()} thread(s)")
    for name, seconds in times.items():
        print(f"{name:30} {statistics.median(seconds) * 1e3:7.1f} ms")


if __name__ == "__main__":
    main()
