"""What goes into the generation engine, and what comes out of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from megak3.layers.image import Image


@dataclass(frozen=True)
class Request:
    """One continuation. Its random numbers depend on `seed` and the position alone, whatever the batch."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    top_k: int = 0
    """Sample from this many of the likeliest tokens, before `top_p` applies. 0 is no limit."""
    stop_ids: Collection[int] = ()
    seed: int = 0
    top_logprobs: int = 0
    """Report this many of the likeliest tokens at each position."""
    images: Sequence[Image] = ()
    """Each stands in for the prompt's placeholders from its `start` on, one for each cell that it shows."""
    resumed: int = 0
    """So many of the prompt's last tokens were sampled under this `seed` already, and its numbers go on."""
    raw_logprobs: bool = False
    """Report the model's own log-probabilities, before `temperature`, `top_k` and `top_p`."""
    routes_from: int | None = None
    """Report the chosen experts from this position of the text on. It needs an `Engine(routes=True)`."""
    cache_salt: str = ""
    """Only requests with the same salt share prefixes."""


@dataclass
class Output:
    """What one step added to a request."""

    request: int
    tokens: list[int] = field(default_factory=list)
    """A stop token is included."""
    logprobs: list[float] = field(default_factory=list)
    """Of each token, under the distribution that it was sampled from, unless `raw_logprobs` was asked for."""
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    """For each token, the likeliest ids under that same distribution, likeliest first; empty if not asked."""
    finish: Literal["stop", "length"] | None = None
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    routes: np.ndarray | None = None
    """With `finish`: int16 [positions, MoE layers, top_k], from `routes_from` to the last token but one."""
