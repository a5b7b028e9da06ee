"""The nodes: their software, their limits, the folder that they share, and the data."""

import fcntl
import hashlib
import os
import resource
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import metadata, resources
from pathlib import Path

import torch

from megak3.doctor.findings import Findings, Problem
from megak3.engine import node
from megak3.engine.capacity import check_training_fits
from megak3.engine.feed import TextFeed
from megak3.engine.graphs import check_graphs
from megak3.engine.metrics import check_loggers
from megak3.engine.recipe import Recipe
from megak3.engine.stopwatch import device_name
from megak3.parallel import Mesh
from megak3.parallel.standin import StandInMesh

GIB = 2**30
VISIBLE_WITHIN = 5.0  # seconds for one node's new file to show on another
STATE_BYTES = 12  # of a parameter in a checkpoint, at most: a master and two moments


def check_software(findings: Findings, recipe: Recipe) -> None:
    findings.attempt(lambda: check_loggers(recipe.log))
    found = dict(enumerate(findings.gather(_software(findings.mesh.device))))
    for name in found[0]:
        versions = {rank: each.get(name) for rank, each in found.items()}
        odd = findings.minority(versions)
        for version in dict.fromkeys(versions[rank] for rank in odd):
            ranks = [rank for rank in odd if versions[rank] == version]
            findings.tell("FAULT", f"{name} is {version}, unlike on other ranks", ranks)
    findings.summarise(", ".join(f"{name} {version}" for name, version in found[0].items()))


def _software(device: torch.device) -> dict[str, str]:
    root = Path(str(resources.files("megak3")))
    source = b"".join(path.read_bytes() for path in sorted(root.rglob("*.py")))
    found = {"device": device_name(device), "megak3's source": hashlib.sha256(source).hexdigest()[:8]}
    found |= {"Python": sys.version.split()[0], "torch": torch.__version__}
    if device.type == "cuda":
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        with suppress(metadata.PackageNotFoundError):
            found["Triton"] = metadata.version("triton")
    return found


def check_limits(findings: Findings, recipe: Recipe) -> float:
    """Returns the GiB of host memory that each rank can count on."""
    mesh = findings.mesh
    findings.pool(lambda: _limits(mesh, several_hosts=len(set(findings.hosts.values())) > 1))
    findings.attempt(lambda: check_training_fits(recipe, mesh))
    if recipe.cuda_graphs:
        gpu = mesh.device.type == "cuda"
        findings.attempt(lambda: check_graphs(recipe, recipe.build_model(_unconnected(mesh)), gpu=gpu))
    neighbours = list(findings.hosts.values()).count(findings.hosts[mesh.rank])
    figures = findings.gather([_limit(resource.RLIMIT_NOFILE), min(_host_memory()) / neighbours / GIB])
    files, memory = map(min, zip(*figures, strict=True))
    findings.summarise(f"each rank may open {files:,} files, and has {memory:,.1f} GiB of host memory")
    return memory


def _limits(mesh: Mesh, several_hosts: bool) -> Iterator[Problem]:
    files, needed = _limit(resource.RLIMIT_NOFILE), max(1024, 4 * mesh.world.size)  # sockets to all peers
    if files < 4 * needed:
        text = f"the limit on open files is {files}, and this job wants {4 * needed}: raise `ulimit -Hn`"
        yield "FAULT" if files < needed else "warning", text
    if (size := _limit(resource.RLIMIT_FSIZE)) < 1024 * GIB:
        text = f"a file may have only {size:,} bytes, and checkpoints need more: raise `ulimit -f`"
        yield "FAULT" if size < GIB else "warning", text
    if (threads := _limit(resource.RLIMIT_NPROC)) < 4096:
        yield "warning", f"the user may have only {threads} threads: raise `ulimit -u`"
    installed, allowed = _host_memory()
    if allowed < installed / 2:
        text = f"the job may use {allowed / GIB:,.0f} of the node's {installed / GIB:,.0f} GiB"
        yield "warning", f"{text}; under Slurm, ask for --mem=0"
    yield from (("warning", text) for text in node.keep_caches_on_node())
    if mesh.device.type != "cuda":
        return
    if (
        several_hosts
        and any(Path("/sys/class/infiniband").glob("*"))
        and _limit(resource.RLIMIT_MEMLOCK) < GIB
    ):
        yield "FAULT", "InfiniBand must lock more memory than is allowed: make `ulimit -l` unlimited"
    if mesh.node_size > 1 and (room := shutil.disk_usage("/dev/shm").total) < GIB:
        yield "warning", f"/dev/shm has {room // 2**20} MiB, and NCCL needs it: start Docker with --ipc=host"
    cores, near = os.sched_getaffinity(0), node.cores_near(mesh.device)
    if len(cores) < 2:
        yield "warning", "one core serves Python, NCCL and the data; under Slurm, raise --cpus-per-task"
    if near and mesh.world.size > 1 and not cores <= near:
        yield "warning", "the rank is not bound to its GPU's NUMA node"


def _limit(kind: int) -> int:
    soft = resource.getrlimit(kind)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def _host_memory() -> tuple[int, int]:
    """What the node has, and what this process's control groups allow."""
    installed = allowed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    listing = Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        for folder in (own := Path(path.lstrip("/")), *own.parents):
            name = "memory.limit_in_bytes" if controller else "memory.max"
            with suppress(OSError, ValueError):  # another controller, or no limit
                allowed = min(allowed, int(Path("/sys/fs/cgroup", controller, folder, name).read_text()))
    return installed, allowed


def check_folder(findings: Findings, out: Path, recipe: Recipe) -> bool:
    """Every rank must read what rank 0 writes in `out`, and the reverse. Returns whether rank 0 can write."""
    rank, size = findings.mesh.rank, 2**24 if findings.dedicated else 2**20
    probe = out / f".doctor-{findings.gather(secrets.token_hex(8))[0]}"
    seconds, written = 0.0, False

    def make() -> Iterator[Problem]:
        try:
            if rank == 0:
                probe.mkdir(parents=True)
        except OSError as error:
            yield "FAULT", f"cannot write in {out}: {error.strerror}"

    def write() -> Iterator[Problem]:
        nonlocal seconds, written
        if not _appears(probe):
            yield "FAULT", f"{out} is not shared: what {findings.hosts[0]} writes there does not show here"
            return
        data, start = f"{rank} ".encode() + os.urandom(size), time.perf_counter()
        try:
            with (probe / str(rank)).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                seconds, written = time.perf_counter() - start, True
                try:  # any node may get rank 0, which locks the run
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:
                    yield "FAULT", f"{out} has no POSIX locks ({error.strerror}): see its mount options"
        except OSError as error:
            yield "FAULT", f"cannot write in {out}: {error.strerror}"

    try:
        findings.pool(make)
        if not findings.gather(probe.is_dir() if rank == 0 else None)[0]:
            return False
        findings.pool(write)
        times = {each: taken for each, taken in enumerate(findings.gather(written and seconds)) if taken}
        unseen, free = findings.gather(_read_back(probe, list(times)) if rank == 0 else None)[0]
    finally:
        if rank == 0:
            shutil.rmtree(probe, ignore_errors=True)
    if unseen:
        findings.tell(
            "FAULT", f"{out} is not shared: {findings.hosts[0]} cannot read this rank's file", unseen
        )
    parameters, kept = recipe.build_model(_unconnected(findings.mesh)).size.parameters, recipe.checkpoint.keep
    if free < (needed := (kept + 2) * STATE_BYTES * parameters):
        findings.tell("warning", f"{kept} checkpoints and two newer ones take up to {needed / GIB:,.1f} GiB")
    if times:
        rate = size * len(times) / max(times.values()) / 1e9
        findings.summarise(f"{len(times)} rank(s) wrote {out} at {rate:.2g} GB/s; {free / GIB:,.0f} GiB free")
    return 0 in times


def _read_back(probe: Path, ranks: list[int]) -> tuple[list[int], int]:
    def arrived(rank: int) -> bool:
        with suppress(OSError), (probe / str(rank)).open("rb") as file:
            return file.read(16).startswith(f"{rank} ".encode())
        return False

    deadline = time.monotonic() + VISIBLE_WITHIN
    while (ranks := [rank for rank in ranks if not arrived(rank)]) and time.monotonic() < deadline:
        time.sleep(0.2)
    return ranks, shutil.disk_usage(probe).free


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not path.exists() and time.monotonic() < deadline:
        with suppress(OSError):
            os.listdir(path.parent)  # NFS remembers a missing name until its folder is read again
        time.sleep(0.2)
    return path.exists()


def check_data(findings: Findings, recipe: Recipe) -> None:
    """A recipe's own feed may do anything, so only token files are tried."""
    data = recipe.data
    if recipe.feed is not TextFeed or not (data.train or data.valid or data.valid_sets or recipe.curriculum):
        return

    def identity() -> str:
        with closing(TextFeed(recipe, recipe.build_model(_unconnected(findings.mesh)))) as feed:
            return hashlib.sha256(repr(feed.identity).encode()).hexdigest()

    found = findings.attempt(identity)
    if odd := findings.minority(found):
        findings.tell("FAULT", "the token files differ from those that other ranks see", odd)
    findings.summarise(f"{len(found)} rank(s) opened the token files")


def _unconnected(mesh: Mesh) -> Mesh:
    return StandInMesh(mesh.layout, mesh.world.size, mesh.rank)
