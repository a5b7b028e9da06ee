"""Which tokens a run reads, and in what portions."""

import math
import os
from dataclasses import dataclass

from megak3.errors import ConfigError


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = ()
    """Token files from `megak3 prepare`: PREFIX, or a mix such as `web:0.7 code:0.3`. Without weights,
    corpora are mixed by size. Empty: the built-in corpus, Python's standard library."""
    valid: str | None = None
    """The PREFIX to validate on. None: the built-in corpus's split if that is trained on, else nothing."""
    seq_len: int = 256
    """Tokens per sequence."""
    global_batch: int = 8
    """Sequences per optimizer step, over all ranks."""
    micro_batch: int = 1
    """Sequences per forward pass on one rank."""

    def __post_init__(self) -> None:
        entries = [self.train] if isinstance(self.train, str | os.PathLike) else self.train
        object.__setattr__(self, "train", tuple(map(str, entries)))
        if self.valid is not None:
            object.__setattr__(self, "valid", str(self.valid))
        for name in ("seq_len", "global_batch", "micro_batch"):
            if getattr(self, name) < 1:
                raise ConfigError(f"data.{name}={getattr(self, name)} must be at least 1")
        if len({weight is None for _, weight in self.mix}) > 1:
            raise ConfigError(f"data.train={' '.join(self.train)}: give every corpus a weight, or none")

    @property
    def mix(self) -> list[tuple[str, float | None]]:
        """`train` as pairs of prefix and weight."""
        return [_prefix_and_weight(entry) for entry in self.train]


def _prefix_and_weight(entry: str) -> tuple[str, float | None]:
    prefix, _, tail = entry.rpartition(":")
    try:
        weight = float(tail if prefix else "")
    except ValueError:
        return entry, None
    if not 0 < weight < math.inf:
        raise ConfigError(f"data.train={entry}: the weight must be a positive number, as in {prefix}:0.5")
    return prefix, weight
