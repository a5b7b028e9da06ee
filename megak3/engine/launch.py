"""Joins the job that torchrun, srun or DeepSpeed started, or stands alone when there is none."""

import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from megak3.engine import node
from megak3.engine.hardware import warn_once
from megak3.engine.launchers import adopt_launcher
from megak3.errors import ConfigError, TrainingError
from megak3.parallel import Layout, Mesh
from megak3.parallel.expert import check_dispatch
from megak3.parallel.group import Meter

SHORTEST_JOIN = 20.0  # seconds: ranks do not finish importing torch together
DUMP_KEY = "exception_dump"  # torch sets it when a collective times out, and all ranks that see it abort


def world_size() -> int:
    adopt_launcher()
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def pick_device(choice: str) -> torch.device:
    # With the default of 8 hardware queues, unrelated streams would wait for one another.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    adopt_launcher()
    for problem in node.keep_caches_on_node():
        if os.environ.get("RANK", "0") == "0":
            warn_once(problem)
    gpus = torch.cuda.device_count()
    if choice == "cpu" or (choice == "auto" and not gpus):
        return torch.device("cpu")
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if gpus == 0 or (gpus < ranks and "NCCL_HOSTID" not in os.environ):  # with that set, ranks share GPUs
        hint = ". Ask Slurm for --gpus-per-node, not --gpus-per-task" if "SLURM_PROCID" in os.environ else ""
        raise ConfigError(
            f"{ranks} rank(s) on this node, but {gpus} GPU(s); start fewer or use --device cpu{hint}"
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    torch.cuda.set_device(device)
    return device


@contextmanager
def join_job(
    layout: Layout, device_choice: str, *, timeout: float = 0, meter: Meter | None = None
) -> Iterator[Mesh]:
    """After an error the groups are left as they are: tearing them down would wait for the other ranks.

    `timeout` is the watchdog's, if there is one. Ranks then have that long to join, and torch's own timeouts
    are put out of its way: they name no culprit, and would end a long wait for a peer that is at work.
    """
    limit = timedelta(days=1, seconds=timeout) if timeout else None
    if timeout:
        os.environ.setdefault("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", str(int(2 * timeout) + 1200))
    device, size = pick_device(device_choice), world_size()
    node.raise_descriptor_limit()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if device.type == "cuda" and local_ranks > 1:
        node.bind_to(node.cores_near(device), local_ranks)
    _check_symmetric(layout, size, local_ranks)
    check_dispatch(Mesh(layout, size, device=device))
    ours = size > 1 and not dist.is_initialized()
    if ours:
        store, rank = reach_store()
        backend = "nccl" if device.type == "cuda" else "gloo"
        keys = fresh_keys(store, rank, size, timeout and max(timeout, SHORTEST_JOIN))
        choose_gloo_interface(keys, rank)
        dist.init_process_group(backend, store=keys, rank=rank, world_size=size, timeout=limit)
        if layout.node_size is None and "LOCAL_WORLD_SIZE" in os.environ:
            layout = replace(layout, node_size=_agreed_node_size(device))
            _check_symmetric(layout, size, size)
    rank = dist.get_rank() if size > 1 else 0
    yield Mesh(layout, size, rank, device=device, connect=True, meter=meter, timeout=limit)
    if ours:
        dist.destroy_process_group()


def reach_store() -> tuple[dist.Store, int]:
    if unset := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(
            f"WORLD_SIZE={os.environ['WORLD_SIZE']} is set, but not {', '.join(unset)}. Start the ranks with "
            "torchrun, srun or deepspeed, or unset it to run alone"
        )
    try:
        store, rank, _ = next(dist.rendezvous("env://"))
    except dist.DistError as error:
        raise TrainingError(
            f"rank {os.environ['RANK']} on {socket.gethostname()} cannot open the job's store at "
            f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}; set MASTER_ADDR and MASTER_PORT to "
            f"a free port on rank 0's node that all nodes reach. {error}"
        ) from error
    return store, rank


def _check_symmetric(layout: Layout, size: int, launched: int) -> None:
    node_size = layout.node_size or launched
    if layout.dispatch == "symmetric" and node_size < size and node_size % layout.ep:
        raise ConfigError(
            f"layout.dispatch=symmetric needs each expert group inside one NVLink domain, but groups of "
            f"layout.ep={layout.ep} ranks span nodes of {node_size}; use balanced, or an ep that divides "
            f"{node_size}. If NVLink joins several nodes, give its number of ranks as --layout.node-size"
        )


def _agreed_node_size(device: torch.device) -> int:
    """The most consecutive ranks that always share a node. Nodes may differ, but all meshes must agree."""
    rank, size, local = dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", "0"))
    places = torch.zeros(size, dtype=torch.int32, device=device)
    places[rank] = local
    dist.all_reduce(places)
    agreed = math.gcd(size, *((places.diff() != 1).nonzero().flatten() + 1).tolist())
    if rank == 0 and agreed != int(places.max()) + 1:
        warn_once(f"The nodes do not hold equal blocks of consecutive ranks, so layout.node_size is {agreed}")
    return agreed


def choose_gloo_interface(store: dist.Store, rank: int) -> None:
    """gloo offers its peers the address of the host's name, which Debian and Ubuntu set to 127.0.1.1.

    Such a node takes the interface on which it reaches the first node, and that one its way to the last.
    """
    other = node.remote_address(os.environ["MASTER_ADDR"])
    if rank == int(os.environ["WORLD_SIZE"]) - 1:
        store.set("last address", node.own_address_towards(other) if other else "127.0.0.1")
    if "GLOO_SOCKET_IFNAME" in os.environ or node.remote_address(socket.gethostname()):
        return
    other = other or node.remote_address(store.get("last address").decode())
    if other and (name := node.interface_with(node.own_address_towards(other))):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def fresh_keys(store: dist.Store, rank: int, size: int, patience: float = 0) -> dist.Store:
    """A corner of torchrun's store that no earlier attempt has used.

    The store outlives a restart, with the dead ranks' addresses in it, and nodes do not agree on the count
    of restarts. So rank 0 numbers the attempts, and one begins when all ranks have joined it, each once.
    """
    if rank == 0:
        store.add("megak3/attempt", 1)
    patience = patience or dist.default_pg_timeout.total_seconds()
    joined, deadline = set(), time.monotonic() + patience
    while time.monotonic() < deadline:
        attempt = f"megak3/{store.add('megak3/attempt', 0)}"
        if store.add(f"{attempt}/rank{rank}", 1) == 1:
            joined.add(attempt)
            store.add(f"{attempt}/joined", 1)
        if rank == 0 and store.add(f"{attempt}/joined", 0) == size:
            _unprefixed(store).delete_key(DUMP_KEY)  # now that no rank of the last attempt is left to set it
            store.set(f"{attempt}/begun", "")
        if attempt in joined and store.check([f"{attempt}/begun"]):
            return dist.PrefixStore(attempt, store)
        time.sleep(0.05)
    absent = [0]  # if it has begun no attempt
    if attempt in joined:
        if store.add(f"{attempt}/roll call", 1) > 1:  # one rank's is enough for the store
            time.sleep(2)
            raise TrainingError(f"not all {size} ranks joined in time; another rank's log names the absent")
        absent = [each for each in range(size) if not store.check([f"{attempt}/rank{each}"])] or absent
    names = ", ".join(f"rank {each}" for each in absent[:8]) + (" and more" if absent[8:] else "")
    raise TrainingError(f"{names} did not join the job within {patience:g} s; look at that node's log")


def _unprefixed(store: dist.Store) -> dist.Store:
    return _unprefixed(store.underlying_store) if isinstance(store, dist.PrefixStore) else store
