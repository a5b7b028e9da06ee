"""Which tokens a run reads, and in what portions."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megak3.errors import ConfigError

NAME = r"\w[\w.-]*"  # of a source or a validation set
PACKING = {"whole_documents": False, "long_weight": 1.0, "long_from": 0}  # the fields, and their defaults
_HEAVIEST = 1000


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = ()
    """Token files from `megak3 prepare`: PREFIX, or a mix such as `web:0.7 code:0.3`. Without weights,
    corpora are mixed by size. NAME=PREFIX names the source whose loss it counts towards.
    Empty: the built-in corpus, Python's standard library."""
    valid: str | None = None
    """The PREFIX to validate on. None: the built-in corpus's split if that is trained on, else nothing."""
    seq_len: int = 256
    """Tokens per sequence."""
    global_batch: int = 8
    """Sequences per optimizer step, over all ranks."""
    micro_batch: int = 1
    """Sequences per forward pass on one rank."""
    valid_sets: tuple[str, ...] = ()
    """Further corpora to validate on, each as NAME=PREFIX. Each is logged as valid_loss/NAME."""
    any_tokenizer: bool = False
    """Only warn when the tokenizers of the corpora and of --init-from differ."""
    allow_changed: bool = False
    """Only warn when a resumed run's token files were edited, if their sizes and ends are as before."""
    whole_documents: bool = False
    """Pack text by best fit, and pad the rows, so that only a document longer than a row is cut."""
    long_weight: float = 1.0
    """Show documents of at least `long_from` tokens this many times in each epoch of their corpus.
    More than 1 also keeps documents whole."""
    long_from: int = 0
    """The tokens from which a document counts as long."""

    def __post_init__(self) -> None:
        entries = [self.train] if isinstance(self.train, str | os.PathLike) else self.train
        object.__setattr__(self, "train", tuple(map(str, entries)))
        object.__setattr__(self, "valid_sets", _named_entries(self.valid_sets))
        if self.valid is not None:
            object.__setattr__(self, "valid", str(self.valid))
        for name in ("seq_len", "global_batch", "micro_batch"):
            if not 1 <= getattr(self, name) < math.inf:
                raise ConfigError(f"data.{name}={getattr(self, name)} must be at least 1")
        if self.seq_len * self.micro_batch > 2**48:  # shapes would overflow before any memory is asked for
            raise ConfigError(
                f"data.seq_len × data.micro_batch = {self.seq_len} × {self.micro_batch} tokens is more than "
                "any memory holds; lower them"
            )
        if len({weight is None for _, weight in self.mix}) > 1:
            raise ConfigError(f"data.train={' '.join(self.train)}: give every corpus a weight, or none")
        if not 1 <= self.long_weight <= _HEAVIEST:
            raise ConfigError(f"data.long_weight={self.long_weight} must be from 1 to {_HEAVIEST}")
        if not 0 <= self.long_from < 2**63:
            raise ConfigError(f"data.long_from={self.long_from} must be a number of tokens, such as 32768")
        if self.long_weight > 1 and not self.long_from:
            raise ConfigError(
                f"data.long_weight={self.long_weight} needs data.long_from, the tokens from which a "
                "document counts as long, as in --data.long-from 32768"
            )

    @property
    def upsampling(self) -> dict[str, Any]:
        """`long_weight` and `long_from`, if they have an effect."""
        return {"long_weight": self.long_weight, "long_from": self.long_from} if self.long_weight > 1 else {}

    @property
    def packing(self) -> dict[str, Any]:
        """Those of `PACKING` that are in force. Empty if text is cut anywhere."""
        return {"whole_documents": True} | self.upsampling if self.whole_documents or self.upsampling else {}

    @property
    def mix(self) -> list[tuple[str, float | None]]:
        """`train` as pairs of prefix and weight."""
        return [_prefix_and_weight(entry) for entry in self.train]

    @property
    def named_valid(self) -> dict[str, str]:
        """`valid_sets` as prefixes by name."""
        return dict(entry.split("=", 1) for entry in self.valid_sets)


def _named_entries(sets: str | Sequence[str] | Mapping[str, object]) -> tuple[str, ...]:
    if isinstance(sets, Mapping):
        sets = [f"{name}={prefix}" for name, prefix in sets.items()]
    entries, names = tuple(map(str, [sets] if isinstance(sets, str | os.PathLike) else sets)), set()
    for entry in entries:
        if not (named := re.fullmatch(f"({NAME})=.+", entry)):
            raise ConfigError(
                f"the validation set {entry} must be NAME=PREFIX, as in code=data/code.valid, "
                "with a name of letters, digits and ._-"
            )
        if named[1] in names:
            raise ConfigError(f"two validation sets are called {named[1]}; rename one")
        names.add(named[1])
    return entries


def _prefix_and_weight(entry: str) -> tuple[str, float | None]:
    prefix, _, tail = entry.rpartition(":")
    try:
        weight = float(tail if prefix else "")
    except ValueError:
        return entry, None
    if not 0 < weight < math.inf:
        raise ConfigError(f"data.train={entry}: the weight must be a positive number, as in {prefix}:0.5")
    return prefix, weight
