"""Before step 1, all ranks connect to their peers and compile their kernels, at the same time.

Step 1 would compile one pipeline stage after another, each while the later ones wait for its first message.
So every rank first runs its own share of a step, on a trainer without peers that it then throws away.
On a GPU that step only finds out which kernels are needed, and they compile side by side.
"""

import gc
import logging
import os
import random
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from megak3 import progress
from megak3.engine.chance import forked_generators
from megak3.engine.evaluation import evaluate
from megak3.engine.graphs import check_graphs
from megak3.engine.objective import NextToken
from megak3.engine.recipe import Recipe
from megak3.engine.standin import RandomFeed, initialize_alone
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.kernels.ahead import compiling_only
from megak3.kernels.packing import Packing
from megak3.layers.image import CELL, Grid, Window
from megak3.layers.vision import VisionTower
from megak3.parallel import Mesh
from megak3.parallel.connect import connect_mesh, connect_peers, groups
from megak3.parallel.group import Meter
from megak3.parallel.standin import StandInMesh

logger = logging.getLogger("megak3")

SHORT_DOCUMENT = 2048  # tokens. KDA scans these whole, and has other kernels for documents that it splits.


def ready_trainer(recipe: Recipe, mesh: Mesh) -> Trainer:
    """A trainer whose first step neither connects nor compiles. Every rank calls this together."""

    if recipe.cuda_graphs:
        check_graphs(recipe, recipe.build_model(mesh))

    def prepare() -> None:
        connect_mesh(mesh, vision=recipe.model.vision is not None, parking=recipe.memory.offload_to_stages)
        if _wanted(mesh):
            warm_up(recipe, mesh)

    trainer = Trainer(recipe, mesh, before_allocating=prepare)
    for orthogonalizer in trainer.optimizer.orthogonalizers:
        if shares := orthogonalizer.shares:
            peers = {peer for share in shares for peer in (*share.lent, *share.borrowed)}
            connect_peers(shares[0].group, peers, mesh.device)
    return trainer


def warm_up(recipe: Recipe, mesh: Mesh) -> None:
    """Call this before the real trainer takes its memory. A curriculum is warmed up at its last stage."""
    start = time.perf_counter()
    # A recipe's own feed and objective may keep state, so they are never called.
    recipe = replace(recipe.at(recipe.last_step), feed=RandomFeed, objective=NextToken(), cuda_graphs=False)
    with _same_random_numbers(mesh.device):
        trainer = Trainer(recipe, _without_peers(mesh))
        # Code of others may not survive the NaNs that stand for results.
        custom = any(
            not type(x).__module__.startswith(("megak3.", "torch.")) for x in trainer.model.modules()
        )
        try:
            with nullcontext() if custom else compiling_only(mesh.device):
                _exercise(trainer)
        except Exception as error:  # a custom layer may need its own feed; a real fault returns in step 1
            logger.warning("Rank %d could not warm up, so step 1 will compile: %s", mesh.rank, repr(error))
    del trainer
    gc.collect()  # a trainer has reference cycles
    if mesh.device.type == "cuda":
        torch.cuda.synchronize(mesh.device)
        torch.cuda.empty_cache()
        if mesh.rank == 0:
            how = ", one at a time, since the model has custom layers" * custom
            logger.info("Compiled the kernels in %.0f s%s", time.perf_counter() - start, how)


def _wanted(mesh: Mesh) -> bool:
    """On the CPU only a custom layer can have anything to compile, and only a pipeline makes that slow."""
    choice = os.environ.get("MEGAK3_WARM_UP")
    if choice not in (None, "0", "1"):
        raise ConfigError(f"MEGAK3_WARM_UP={choice!r} must be 0 or 1")
    return choice == "1" if choice else mesh.device.type == "cuda" or mesh.pp.size > 1


def _exercise(trainer: Trainer) -> None:
    initialize_alone(trainer)
    recipe, feed, data = trainer.recipe, cast(RandomFeed, trainer.feed), trainer.recipe.data
    feed.count = min(feed.count, 1 + recipe.layout.overlap)
    for longest in {data.seq_len, min(data.seq_len, SHORT_DOCUMENT)}:
        lengths = [min(longest, data.seq_len - start) for start in range(0, data.seq_len, longest)]
        feed.batch = replace(feed.batch, packing=Packing(lengths * data.micro_batch))
        trainer.step(1)
        if recipe.eval.every:
            evaluate(trainer.model, recipe.objective, [[feed.batch]])
    if trainer.model.vision:
        encode_an_image(trainer.model.vision)


def _without_peers(mesh: Mesh) -> Mesh:
    layout = replace(mesh.layout, node_size=mesh.node_size)
    alone = StandInMesh(layout, mesh.world.size, mesh.rank, device=mesh.device, meter=_Advancing())
    if layout.dispatch == "symmetric":
        # Its kernels write to real peers. Those have the same layers, and so compile at the same time.
        vars(alone).update({g.name: replace(g, meter=alone.meter) for g in groups(mesh) if g.axis == "ep"})
        alone.shared("workspaces", partial(mesh.shared, "workspaces", list))  # their buffers are never freed
    return alone


def encode_an_image(tower: VisionTower) -> None:
    grid, width = Grid(1, 8, 8), 3 * tower.config.patch_size**2
    patches = torch.zeros(grid.cells, CELL, 1, width, dtype=torch.uint8, device=tower.mesh.device)
    encode = partial(tower, patches, [Window(grid, range(grid.cells))])
    with torch.no_grad():
        encode()
    if (tokens := encode()).requires_grad:
        tokens.backward(torch.zeros_like(tokens))


class _Advancing(Meter):
    def span(self, *_: Any, **__: Any) -> AbstractContextManager[object]:
        progress.advance()
        return nullcontext()


@contextmanager
def _same_random_numbers(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    with forked_generators(device):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
