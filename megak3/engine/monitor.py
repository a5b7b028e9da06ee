"""Runs a step for the training loop, and turns it into metrics and warnings."""

import logging
import math
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megak3.engine.display import progress_display
from megak3.engine.hardware import GAUGES, THROTTLES, GpuMonitor
from megak3.engine.metrics import Logs, Metrics, Sink
from megak3.engine.stragglers import Stragglers
from megak3.engine.tracker import Tracker
from megak3.engine.trainer import Trainer
from megak3.kernels.backend import upload
from megak3.optim.statistics import LayerStatistics

logger = logging.getLogger("megak3")

# Seconds between the steps in which ranks time themselves, and what counts as slow. On a GPU, timing costs
# two events for each wait. CPU ranks share cores, and so differ more.
_SAMPLING = {"cuda": (2.0, 1.1), "cpu": (0.0, 1.5)}
_HOST_BYTES = 64


class Monitor:
    """All ranks make one together."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.mesh = trainer, trainer.mesh
        device, meter = self.mesh.device, self.mesh.meter
        self.gpu = GpuMonitor(device) if device.type == "cuda" else None
        self.tracker = meter if isinstance(meter, Tracker) else Tracker()  # that one sees no waits
        self.tracker.follow(self.mesh)
        self.layers: dict[str, dict[str, Any]] | None = None
        """The last step's statistics by layer, if it was a step for them."""
        self._interval, ratio = _SAMPLING[device.type]
        self._sampled, self._sampling = -math.inf, False
        name = socket.gethostname().encode()[:_HOST_BYTES].ljust(_HOST_BYTES)
        hosts = [
            bytes(row).decode(errors="replace").strip() for row in self._by_rank(name, torch.uint8).tolist()
        ]
        self._stragglers = Stragglers(hosts, self.mesh.pp.size, ratio)

    def step(self, step: int, requests: Callable[[], Sequence[float]]) -> tuple[Metrics, list[float]]:
        """The step's metrics, and the largest of each of the ranks' `requests()`, such as a wish to stop.

        The only wait for the GPU is at the end.
        """
        trainer, recipe, tracker, start = self.trainer, self.trainer.recipe, self.tracker, time.perf_counter()
        tracker.begin(step)
        due = recipe.log.layers_every and step % recipe.log.layers_every == 0
        statistics = LayerStatistics(trainer.model, trainer.zero) if due else None
        with tracker.doing("training"):
            with tracker.timing(self._sampling) as moments:
                results = trainer.step(step, statistics)
            own = self.gpu.read() if self.gpu else {}  # while the GPU is still busy
            wishes = [start - self._sampled >= self._interval, *requests()]
            largest = self._upload([*(own.get(name, -math.inf) for name in GAUGES), *wishes], torch.float64)
            self.mesh.world.all_reduce(largest, "max").wait()
            values = iter(torch.cat([torch.stack([*results.values()]), largest]).tolist())
            self.layers = statistics.collect() if statistics else None
            seconds = time.perf_counter() - start
            if self._sampling:
                self._compare_ranks(step, seconds, tracker.working_seconds(moments), own)

        # -inf marks a statistic of layers that this model does not have, or a gauge that no rank has.
        metrics: Metrics = {"step": step}
        metrics |= {name: value for name in (*results, *GAUGES) if (value := next(values)) != -math.inf}
        flops, lr = metrics.pop("flops"), recipe.optimizer.rate(step, recipe.steps)
        metrics |= {"lr": lr, "seconds": seconds, "tokens_per_s": metrics["tokens"] / seconds}
        if feeding := [x for name, x in metrics.items() if name.startswith("seconds_")]:
            metrics["seconds_training"] = seconds - sum(feeding)
        if self.gpu and self.gpu.peak_flops:
            metrics["mfu"] = flops / seconds / self.mesh.world.size / self.gpu.peak_flops
        self._sampling = bool(next(values))
        if self._sampling:
            self._sampled = start
        return metrics, list(values)

    @contextmanager
    def logs(self, out: Path, steps_done: int, record: Mapping[str, Any] | None = None) -> Iterator[Sink]:
        """Where each step's metrics go. `record` describes the run, as run.json does."""
        if self.mesh.rank:
            yield lambda metrics: None
            return
        recipe = self.trainer.recipe
        with (
            Logs(out, recipe.log, steps_done, record) as logs,
            progress_display(steps_done, recipe.last_step) as show,
        ):

            def log(metrics: Metrics) -> None:
                with self.tracker.doing("logging"):
                    show(logs.write(metrics, self.layers))

            yield log

    def _compare_ranks(self, step: int, seconds: float, working: float, gauges: Mapping[str, float]) -> None:
        flags = [gauges.get(f"gpu_throttled_by_{cause}", 0) for cause in THROTTLES]
        times, *throttled = self._by_rank([working, *flags], torch.float64).numpy().T
        if self.mesh.rank == 0:
            for finding in self._stragglers.sample(
                times, seconds, dict(zip(THROTTLES, throttled, strict=True))
            ):
                logger.warning("%s, step %d: %s", time.strftime("%F %T"), step, finding)

    def _by_rank(self, numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
        """A row for each rank, on the host. A reduction runs over a tree; a gather would go round a ring."""
        world = self.mesh.world
        table = torch.zeros(world.size, len(numbers), dtype=dtype, device=self.mesh.device)
        table[world.index] = self._upload(numbers, dtype)
        world.all_reduce(table).wait()
        return table.cpu()

    def _upload(self, numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
        return upload(torch.tensor(list(numbers), dtype=dtype), self.mesh.device)
