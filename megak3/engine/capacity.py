"""Refuses a model that cannot fit. The kernel would kill such a process without a word.

The counts are lower bounds, so nothing that could run is refused. `plan` predicts the real peak.
"""

import os
from contextlib import suppress
from pathlib import Path

import torch

from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError
from megak3.kernels.backend import wide
from megak3.model import Model
from megak3.parallel import Mesh
from megak3.parallel.sharding import MOMENTS, sharding_of

_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_training_fits(recipe: Recipe, mesh: Mesh, *, teachers: int = 0) -> None:
    """`teachers` is this rank's bytes of them."""
    model = recipe.build_model(Mesh(recipe.layout, mesh.world.size, mesh.rank))
    memory, layout, data = recipe.memory, recipe.layout, recipe.at(recipe.last_step).data
    grads = state = 0
    for parameter in (p for p in model.own_units.parameters() if p.requires_grad):
        sharding, whole = sharding_of(parameter), parameter.numel() * wide(parameter.dtype).itemsize
        shard = whole // sharding.replicas.size
        grads += shard if layout.zero == 2 or memory.offload_grads else whole
        state += shard * (1 + len(MOMENTS[sharding.rule]))
    tokens = data.seq_len * data.micro_batch // (layout.cp * layout.tp)
    activations = 3 * tokens * recipe.model.hidden_size * getattr(torch, recipe.dtype).itemsize
    batches = 8 * data.seq_len * data.global_batch // mesh.dp.size
    offloaded = grads * memory.offload_grads + state * memory.offload_optimizer
    on_device = _weights(model) + grads + state + activations - offloaded
    on_host = offloaded + state + batches + teachers  # a save copies the state to the host
    if memory.offload_for_generation and not (memory.offload_dir or memory.offload_optimizer):
        on_host += state
    _check(model, mesh.device, on_device, on_host, teachers)


def check_weights_fit(model: Model) -> None:
    _check(model, model.mesh.device, _weights(model), 0)


def host_memory() -> int:
    """With swap, and within the container's limit."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _GROUP_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    with suppress(OSError):
        total += 1024 * sum(int(line.split()[2]) for line in Path("/proc/swaps").read_text().splitlines()[1:])
    return total


def _weights(model: Model) -> int:
    return sum(parameter.nbytes for parameter in model.own_units.parameters())


def _check(model: Model, device: torch.device, on_device: int, on_host: int, teachers: int = 0) -> None:
    # Pipeline stages differ in size, so only this rank's own stage is known to be like it.
    ranks = min(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), model.mesh.stage.size)
    if device.type == "cuda":
        needs = {"its GPU": (on_device, torch.cuda.get_device_properties(device).total_memory)}
    else:
        needs, on_host = {}, on_host + on_device
    needs["its host"] = (on_host * ranks, host_memory())
    for place, (needed, there) in needs.items():
        if needed > there and device.type != "meta":
            raise ConfigError(
                f"the model, of {model.size.parameters:,} parameters, does not fit: with this layout and "
                f"batch, rank {model.mesh.rank} needs at least {needed / 2**30:,.1f} GiB of memory on "
                f"{place}, which has {there / 2**30:,.1f}. Choose a smaller model or batch, or more ranks: "
                "`megak3 plan` finds a layout that fits"
                + (f". Teachers take {teachers * ranks / 2**30:,.1f} GiB of the host's" if teachers else "")
            )
