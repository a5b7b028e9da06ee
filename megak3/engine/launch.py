"""Joins the job that torchrun started, or stands alone when there is none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from megak3.errors import ConfigError
from megak3.parallel import Layout, Mesh


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def pick_device(choice: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if choice == "cpu" or (choice == "auto" and not gpus):
        return torch.device("cpu")
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if gpus == 0 or (gpus < ranks and "NCCL_HOSTID" not in os.environ):  # with that set, ranks share GPUs
        raise ConfigError(f"{ranks} rank(s) on this node, but {gpus} GPU(s); start fewer or use --device cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    torch.cuda.set_device(device)
    return device


@contextmanager
def join_job(layout: Layout, device_choice: str) -> Iterator[Mesh]:
    """After an error the groups are left as they are: tearing them down would wait for the other ranks."""
    device, size = pick_device(device_choice), world_size()
    ours = size > 1 and not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Mesh(layout, size, dist.get_rank() if size > 1 else 0, device=device, connect=True)
    if ours:
        dist.destroy_process_group()
