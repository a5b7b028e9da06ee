"""Writes each step's metrics to metrics.jsonl, and to TensorBoard and Weights & Biases when asked."""

import hashlib
import importlib.util
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from megak3 import progress
from megak3.errors import CheckpointError, ConfigError
from megak3.layers.config import require_positive

logger = logging.getLogger("megak3")

Metrics = dict[str, float]
Sink = Callable[[Metrics], object]
Layers = Mapping[str, Mapping[str, Any]]  # by statistic, then by layer


@dataclass(frozen=True)
class LogConfig:
    wandb: str | None = None
    """A Weights & Biases project to log to."""
    tensorboard: bool = False
    """Write TensorBoard events to DIR/tensorboard."""
    layers_every: int = 100
    """Steps between each layer's norms and expert loads, in DIR/layers.jsonl; 0 turns them off."""

    def __post_init__(self) -> None:
        require_positive(self, "log.", may_be_zero=("layers_every",))


def check_loggers(config: LogConfig) -> None:
    for name in ("wandb", "tensorboard"):
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise ConfigError(f"log.{name} needs a package that is not installed: pip install {name}")


class Logs:
    """After a resume or a rollback, the lines of later steps are dropped."""

    def __init__(
        self, out: Path, config: LogConfig, steps_done: int, record: Mapping[str, Any] | None = None
    ) -> None:
        self.out, self.config = out, config
        self._record = record or {}  # a rollback changes it
        self._events: Any = None
        self._wandb: Any = None
        self._step = self._tokens = 0
        self._rewind(steps_done)
        if config.wandb:
            self._wandb = _start_wandb(config.wandb, out, self._record)

    def write(self, metrics: Metrics, layers: Layers | None = None) -> Metrics:
        """Returns what was written: `metrics`, with the tokens so far."""
        step = int(metrics["step"])
        if step <= self._step:
            self._rewind(step - 1)
            if self._wandb:
                self._wandb.config.update(dict(self._record), allow_val_change=True)
        if step > self._step + 1:
            message = "metrics.jsonl lacks steps %d to %d; total_tokens takes each to be as long as step %d"
            logger.warning(message, self._step + 1, step - 1, step)
        self._step, self._tokens = step, self._tokens + (step - self._step) * int(metrics["tokens"])
        metrics = metrics | {"total_tokens": self._tokens}
        _append(self.out / "metrics.jsonl", metrics)
        if layers:
            _append(self.out / "layers.jsonl", {"step": step, **layers})
        scalars = metrics | dict(_scalars(layers or {}))
        for name in scalars.keys() - {"step"} if self._events else ():
            self._events.add_scalar(name, scalars[name], step)
        if self._wandb:
            self._wandb.log(scalars)
        return metrics

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._events:
            self._events.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(failure is not None))

    def _rewind(self, last: int) -> None:
        self._step = self._tokens = 0
        for line in _keep_steps(self.out / "metrics.jsonl", last):
            self._step = line["step"]
            self._tokens = line.get("total_tokens") or self._tokens + int(line.get("tokens") or 0)
        for _ in _keep_steps(self.out / "layers.jsonl", last):
            pass
        if self.config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            if self._events:
                self._events.close()
            self._events = SummaryWriter(self.out / "tensorboard", purge_step=last + 1)


def _start_wandb(project: str, out: Path, record: Mapping[str, Any]) -> Any:
    import wandb

    try:
        run = wandb.init(
            project=project,
            name=out.name,
            id=hashlib.sha256(bytes(out.resolve())).hexdigest()[:16],  # so that a resumed run goes on
            resume="allow",
            dir=out,
            config=dict(record),
            allow_val_change=True,
        )
    except wandb.Error as error:
        raise ConfigError(
            f"log.wandb={project}: {error}\nOn nodes with no internet or no login, set WANDB_MODE=offline, "
            "and upload later with `wandb sync`"
        ) from error
    # wandb's own step may only rise, so it would discard the steps that are replayed.
    run.define_metric("*", step_metric="step")
    return run


def _scalars(layers: Layers) -> Iterator[tuple[str, float]]:
    """Charts get two figures for each layer's experts, in place of hundreds."""
    for kind, by_layer in layers.items():
        for layer, value in by_layer.items():
            if kind == "expert_load":
                yield f"expert_imbalance/{layer}", max(value) * len(value) / max(sum(value), 1)
                yield f"idle_experts/{layer}", value.count(0)
            else:
                yield f"{kind}/{layer}", value


@contextmanager
def _updating(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot update {path}: {error.strerror}. Checkpoints are kept.") from error


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _finite(inner) for name, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _append(path: Path, line: Mapping[str, Any]) -> None:
    with _updating(path), path.open("a") as file:
        file.write(json.dumps(_finite(line)) + "\n")


def _parse(text: bytes) -> dict[str, Any] | None:
    """A whole line may follow a torn one with no break between them."""
    for candidate in (text, text[max(text.rfind(b'{"step":'), 0) :]):
        with suppress(ValueError):
            if isinstance(line := json.loads(candidate), dict) and isinstance(line.get("step"), int):
                return line
    return None


def _keep_steps(path: Path, last: int) -> Iterator[dict[str, Any]]:
    """Gives the whole lines up to step `last`, and leaves only those in the file."""
    with _updating(path), ExitStack() as stack:
        if not path.exists():
            return
        # While they come first, cutting the file is enough: that needs no room, and suits `tail -f`.
        file, start, size, mended = stack.enter_context(path.open("rb")), 0, 0, None
        for text in file:
            progress.advance()
            if (line := _parse(text)) and line["step"] <= last:
                clean = f"{json.dumps(line)}\n".encode()
                if not mended and (start != size or clean != text):
                    mended = stack.enter_context(path.with_suffix(".partial").open("wb"))
                    with path.open("rb") as head:
                        mended.write(head.read(size))
                if mended:
                    mended.write(clean)
                size += len(clean)
                yield line
            start += len(text)
        if mended:
            mended.flush()
            os.fsync(mended.fileno())
            os.replace(mended.name, path)
        else:
            os.truncate(path, size)
