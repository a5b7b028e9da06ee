"""The KV cache as a layer sees it. The storage belongs to `megak3.inference`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from megak3.kernels.paged import Paged

Step = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class Cached(NamedTuple):
    """One tensor of a cache, for one sequence or one token, on this rank."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class CacheSpec:
    """What a mixer remembers of the text so far, by name."""

    per_sequence: Mapping[str, Cached] = field(default_factory=dict)
    """Of a fixed size: a recurrent state, or a convolution's last inputs."""
    per_token: Mapping[str, Cached] = field(default_factory=dict)
    """Growing with the text: keys and values, or their latents."""
    per_draft: Mapping[str, Cached] = field(default_factory=dict)
    """For each token of the last tentative pass: what a layer needs to `replay` it."""


class LayerCache(Protocol):
    """One mixer's cache during one pass, which must update each per-token and per-sequence tensor once.

    In a prefill, each document of `batch.packing` starts a sequence. Any other pass continues its sequences,
    each by `count` tokens, one sequence after another. Under tp and cp, the cache sees the whole row.
    """

    @property
    def prefill(self) -> bool: ...

    @property
    def count(self) -> int:
        """Each sequence's new tokens. It is 0 if they differ, in a prefill or for a `ragged` mixer."""

    @property
    def tentative(self) -> bool:
        """The pass checks a draft, so each sequence may keep only its first few new tokens."""

    @property
    def positions(self) -> Tensor:
        """[tokens] int64 on the device: where each token of this pass stands in its sequence."""

    @property
    def padding(self) -> Tensor | None:
        """[tokens] bool: those that must leave no trace in a state. Only stock layers are ever given any."""

    def append(self, name: str, rows: Tensor) -> None:
        """Store this pass's [tokens, ...] of a per-token tensor."""

    def read(self, name: str) -> tuple[Tensor, Tensor]:
        """When continuing, after `append`: a copy [sequences, longest, ...], and the rows that each new token
        may attend to, as a mask [sequences, count, longest]."""

    def pages(self, name: str) -> Paged:
        """`read` without the copy, for a kernel that follows page tables."""

    def start(self, name: str, state: Tensor) -> None:
        """In a prefill: store a per-sequence tensor [sequences, ...] as each document leaves it."""

    def advance(self, name: str, step: Step) -> Tensor:
        """When continuing: `output, state = step(state, None)`, which must not change its input in place.

        After a tentative pass, the cache calls `step(the same state, counts)` and keeps only its
        state, which must be that after each sequence's first `counts` [sequences] new tokens.
        """

    def in_place(self, name: str) -> tuple[Tensor, Tensor]:
        """`advance` without the copies: the pool [pages, ...] to update, and each sequence's page in it.

        A tentative pass must leave its own tokens out of the state, and `defer` them or add them `later`.
        """

    def later(self, keep: Callable[[Tensor], None]) -> None:
        """In a tentative pass: `keep(counts)` is called with the tokens that each sequence keeps."""

    def defer(self, name: str, rows: Tensor) -> None:
        """In a tentative pass: store this pass's [tokens, ...] of a per-draft tensor."""

    def replay(self, name: str) -> tuple[Tensor, Tensor] | None:
        """What was deferred [sequences, window, ...], and how many of those rows each sequence has kept.

        They come before this pass's tokens. None if the engine does not draft, or in a prefill.
        """


class Caches(Protocol):
    def of(self, layer: Any) -> LayerCache: ...

    def routed(self, number: int, ids: Tensor) -> None:
        """The experts [this rank's tokens, top_k] that the router of this number has chosen."""
