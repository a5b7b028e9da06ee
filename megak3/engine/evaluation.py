"""Forward passes only, under any layout."""

from collections.abc import Iterable

import torch

from megak3.engine.objective import Objective
from megak3.engine.store import MemoryConfig
from megak3.engine.vision import VisionStep
from megak3.engine.worker import ForwardWorker
from megak3.layers import Batch
from megak3.model import Model
from megak3.parallel.pipeline.executor import Executor
from megak3.parallel.pipeline.schedule import build_schedule


def evaluate(
    model: Model,
    objective: Objective,
    rounds: Iterable[list[Batch]],
    vision_patches: int = MemoryConfig.vision_patches,
) -> dict[str, float]:
    """The mean of each of the objective's terms, on every rank; nothing if there are no targets."""
    mesh, was_training = model.mesh, model.training
    sums = torch.zeros(len(objective.terms), dtype=torch.float64, device=mesh.device)
    counts = torch.zeros_like(sums)
    model.eval()
    for batches in rounds:
        counts += torch.tensor([objective.counts(batch) for batch in batches]).sum(0).to(counts)
        if model.vision:
            batches = VisionStep(model.vision, batches, vision_patches).batches
        worker = ForwardWorker(model, objective, [batch.to(mesh.device) for batch in batches])
        actions = build_schedule(mesh.pp.size, model.stages.costs, len(batches), "forward-only")
        Executor(model.stages, mesh.pp, worker).run(actions[mesh.pp.index])
        sums += worker.sums
    model.train(was_training)
    mesh.world.all_reduce(sums).wait()
    mesh.dp.all_reduce(counts).wait()
    totals = zip(objective.terms, sums.tolist(), counts.tolist(), strict=True)
    return {name: total / count for name, total, count in totals if count}
