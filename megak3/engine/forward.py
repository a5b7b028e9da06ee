"""Forward passes without gradients, under any layout."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from megak3.engine.store import MemoryConfig
from megak3.engine.vision import VisionStep
from megak3.engine.worker import ForwardWorker
from megak3.layers import Batch
from megak3.model import Model
from megak3.parallel.pipeline.executor import Executor
from megak3.parallel.pipeline.schedule import timeline

T = TypeVar("T")


def forward_pass(
    model: Model,
    batches: Sequence[Batch],
    at_head: Callable[[list[Tensor], Batch], T],
    *,
    vision_patches: int = MemoryConfig.vision_patches,
) -> list[T]:
    """`at_head(sources, batch)` for each micro-batch, on the ranks that hold the head; elsewhere nothing.

    All ranks call this together, with as many `batches`, which are on the host. `at_head` gets the batch on
    the device, and `model.head(sources, batch)` gives the final hidden states of this rank's tokens.
    """
    mesh = model.mesh
    for batch in batches:
        model.check_routes(batch)
    with model.inference():
        text = timeline(mesh.pp.size, model.stages.costs, len(batches), "forward-only")
        vision = VisionStep(model, batches, text, vision_patches) if model.vision else None
        batches = vision.batches if vision else [batch.to(mesh.device) for batch in batches]
        worker = _Worker(model, batches, at_head)
        actions = vision.actions if vision else text.actions(mesh.pp.index)
        Executor(model.stages, mesh.pp, worker, vision).run(actions)
        if vision:
            vision.finish()
    return worker.results


class _Worker(ForwardWorker):
    def __init__(
        self, model: Model, batches: Sequence[Batch], at_head: Callable[[list[Tensor], Batch], Any]
    ) -> None:
        self.model, self.batches, self.at_head = model, batches, at_head
        self.results: list[Any] = []

    def compute(self, unit: int, sources: list[Tensor], batch: Batch) -> Tensor:
        if self.model.units[unit] is not self.model.head:
            return super().compute(unit, sources, batch)
        # Aliases, because the executor empties its own tensors once they have been read.
        self.results.append(self.at_head([source.detach() for source in sources], batch))
        return sources[-1].new_empty(0)
