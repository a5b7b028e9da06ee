"""Which memory policy holds for which layer."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megak3.errors import ConfigError
from megak3.layers.config import require, require_positive
from megak3.model import Model

LISTS = ("recompute", "fp8", "offload")
# The head's backward follows its forward at once, and the embedding keeps nothing.
EXEMPT = ("embedding", "head")


@dataclass(frozen=True)
class MemoryConfig:
    """The three lists name kinds of layer (kda, mla, moe, mlp) or say `all`, and may be combined.

    `moe@0-7` holds on pipeline ranks 0 to 7 only, and `moe:2@3` for the first two such layers of rank 3.
    """

    rebuild: bool = True
    """Selective recomputation of cheap results: mixes, convolutions, gates and thin projections."""
    recompute: tuple[str, ...] = ()
    """Activation checkpointing: keep only these layers' inputs, and run their forward again in backward."""
    fp8: tuple[str, ...] = ()
    """Store what these layers keep in block-wise FP8. This rounds their gradients."""
    offload: tuple[str, ...] = ()
    """Move what these layers keep to pinned host memory, and fetch it ahead of their backward pass."""
    offload_grads: bool = False
    """Keep gradient shards in host memory. Gradients are then sharded as under ZeRO-2."""
    offload_optimizer: bool = False
    """Keep master weights and optimizer state in host memory, and update them there."""
    vision_patches: int = 16384
    """Patches that a rank encodes at a time. A larger image is split over some of the cp × tp ranks."""
    offload_window: int = 2
    """The GPU may hold this many of its largest layer's activations on their way to the host, or back."""
    offload_to_stages: bool = False
    """Park activations on the pipeline ranks that have room, so that all ranks need about the same memory."""
    offload_for_generation: bool = False
    """While RL generates, free the gradients and move optimizer state to the host, for a larger cache."""
    offload_dir: Path | None = None
    """That state leaves the host too, for a file in this directory, which is best on each node's NVMe."""
    offload_teachers: bool = True
    """Keep RL's teachers and reference in host memory, and stream them through the GPU unit by unit."""

    def __post_init__(self) -> None:
        require_positive(self, "memory.", may_be_zero=("offload_window",))
        require(self, "memory.", "offload_window", self.offload_window <= 4096, "at most 4,096")
        if self.offload_dir and not self.offload_for_generation:
            raise ConfigError("memory.offload_dir does nothing alone; add --memory.offload-for-generation")

    def policy(self, kind: str) -> "Policy":
        """That of the first such layer of the first pipeline rank."""
        return self.on_rank(0, [kind])[0]

    def policies(self, model: Model) -> dict[int, "Policy"]:
        """By unit, for this rank."""
        units = model.stages.units_on(rank := model.mesh.pp.index)
        return dict(zip(units, self.on_rank(rank, [model.units[u].kind for u in units]), strict=True))

    def on_rank(self, rank: int, kinds: Sequence[str]) -> list["Policy"]:
        """For a pipeline rank's units, which are of these kinds."""
        lists = [
            {place for word in getattr(self, name) for place in Choice.parse(word).places(rank, kinds)}
            for name in LISTS
        ]
        return [Policy(self.rebuild, *(place in chosen for chosen in lists)) for place in range(len(kinds))]

    def check(self, model: Model, pp: int) -> None:
        kinds = sorted({unit.kind for unit in model.units[1:-1]} | {"kda", "mla", "moe", "mlp"})
        for name, word in ((each, word) for each in LISTS for word in getattr(self, each)):
            kind, layers, ranks = Choice.parse(word)
            if kind not in ("all", *kinds):
                raise ConfigError(
                    f"memory.{name} names {word!r}; choose from all, {', '.join(kinds)}. To narrow one down, "
                    "write moe@0-3 for those pipeline ranks, or moe:2@0 for a rank's first two such layers"
                )
            if layers == 0:
                raise ConfigError(
                    f"memory.{name} names {word!r}, which is no layer: the number after the colon counts a "
                    f"rank's layers. Write {kind}:1 for the first of them, or {kind}@0 for pipeline rank 0"
                )
            if ranks is not None and not ranks.start < ranks.stop <= pp:
                raise ConfigError(
                    f"memory.{name} names {word!r}, but under layout.pp={pp} the pipeline ranks go from 0 up "
                    f"to {pp - 1}; change the ranks after the @, or leave them out"
                )


class Choice(NamedTuple):
    """A word in one of the lists: KIND[:LAYERS][@RANK[-LAST]]."""

    kind: str
    layers: int | None = None
    ranks: range | None = None

    @staticmethod
    @functools.cache
    def parse(word: str) -> "Choice":
        """A word that is not of this form is all kind."""
        if not (match := re.fullmatch(r"(.+?)(?::(\d+))?(?:@(\d+)(?:-(\d+))?)?", word)):
            return Choice(word)
        kind, layers, first, last = match.groups()
        ranks = range(int(first), int(last or first) + 1) if first else None
        return Choice(kind, int(layers) if layers else None, ranks)

    def __str__(self) -> str:
        ends = sorted({self.ranks[0], self.ranks[-1]}) if self.ranks else []
        layers = "" if self.layers is None else f":{self.layers}"
        return self.kind + layers + "@" * bool(ends) + "-".join(map(str, ends))

    def places(self, rank: int, kinds: Sequence[str]) -> list[int]:
        """The first layers of a rank wait longest for their backward pass, so those come first."""
        if self.ranks is not None and rank not in self.ranks:
            return []
        places = [i for i, kind in enumerate(kinds) if self.kind in ("all", kind) and kind not in EXEMPT]
        return places[: self.layers]


class Policy(NamedTuple):
    rebuild: bool
    recompute: bool
    fp8: bool
    offload: bool
