"""Sampling on the device, with each row's own settings, and with random numbers that the host supplies."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels.sampling import pick, tempered_reference

TOKEN, DRAFT, ACCEPT = range(3)  # the random numbers that one position may need


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    top_k: int = 0
    """Sample from this many of the likeliest tokens, before `top_p` applies. 0 is no limit."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= sys.float_info.max:
            raise ConfigError(f"temperature={self.temperature} must be finite and not negative")
        if not 0 < self.top_p <= 1:
            raise ConfigError(f"top_p={self.top_p} must be above 0 and at most 1")
        if not 0 <= self.top_k < 2**53:
            raise ConfigError(f"top_k={self.top_k} must be positive, or 0 for no limit")

    def probabilities(self, logits: Tensor) -> Tensor:
        own = logits.new_tensor([self.temperature, self.top_p, self.top_k], dtype=torch.float64)
        p = tempered_reference(logits, own[:1])
        return truncated(p, own[1:2], own[2:]) if self.top_p < 1 or self.top_k else p


def truncated(p: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """The settings are `Sampling`'s in float64, and broadcast against the probabilities."""
    ranked, order = p.sort(dim=-1, descending=True, stable=True)
    ranked = ranked.where((torch.arange(p.shape[-1], device=p.device) < top_k) | (top_k == 0), 0)
    cumulative = ranked.cumsum(-1, dtype=torch.float64)
    kept = (cumulative - ranked < top_p * cumulative[..., -1:]) | (top_p == 1)
    cut = p.scatter(-1, order, ranked.where(kept, 0))
    return torch.where((top_p == 1) & (top_k == 0), p, cut / cut.sum(-1, keepdim=True))


def uniforms(places: Sequence[tuple[int, int]], purpose: int, count: int) -> np.ndarray:
    """[samples, count] in [0, 1), for the next positions of each (key, tokens generated so far).

    Their bits are `draw(key, purpose, done, ahead)`'s. Copying a begun hash takes a third of its time.
    """
    ends, digests = [b"%d," % ahead for ahead in range(count)], []
    for key, done in places if count else ():
        begun = blake2b(b"%d,%d,%d," % (key, purpose, done), digest_size=8).copy
        for end in ends:
            (own := begun()).update(end)
            digests.append(own.digest())
    return (np.frombuffer(b"".join(digests), "<u8") >> 11).reshape(len(places), count) / 2**53


def verify(p: Tensor, q: Tensor, offered: Tensor, accept: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    """A draft token stays with probability p / q. The first that does not is drawn anew from (p − q)⁺.

    p: [rows, depth + 1, vocabulary], and q: [rows, depth, vocabulary], from which `offered` was drawn.
    `accept` and `token` are uniform. Returns the tokens [rows, depth + 1], and how many of the offered stay.
    """
    rows, q = torch.arange(len(p), device=p.device), torch.cat([q, torch.zeros_like(q[:, :1])], dim=1)
    taken = (accept * chance_of(q[:, :-1], offered) < chance_of(p[:, :-1], offered)).cumprod(1).sum(1)
    excess = (p[rows, taken] - q[rows, taken]).clamp_min(0)
    excess = excess.where(excess.any(1, keepdim=True), p[rows, taken])  # p and q differ only by rounding
    last = pick(excess, token[rows, taken])[:, None]
    return torch.cat([offered, last], dim=1).scatter_(1, taken[:, None], last), taken


def chance_of(p: Tensor, tokens: Tensor) -> Tensor:
    return p.gather(-1, tokens[..., None])[..., 0]
