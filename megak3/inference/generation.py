"""Generation for a batch that is known in advance."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megak3.errors import ConfigError
from megak3.inference.checks import check_generation, check_request
from megak3.inference.engine import Acceptance, Engine, most_pages
from megak3.inference.request import Request
from megak3.inference.sampling import Sampling
from megak3.inference.stages import geometry_of, largest, peers
from megak3.kernels.backend import report_slow_path
from megak3.layers.image import Image
from megak3.model import Model
from megak3.progress import advance


@dataclass
class Sample:
    """One continuation. Its random numbers depend on `key` and the position alone, whatever the batch."""

    prompt: Sequence[int]
    limit: int
    """The most tokens to generate."""
    key: int = 0
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Of each token, under the distribution that it was sampled from."""
    stopped: bool = False
    """Its last token is a stop token."""
    images: Sequence[Image] = ()
    """As in `Request`."""

    @property
    def done(self) -> bool:
        return self.stopped or len(self.tokens) >= self.limit


def generate(
    model: Model,
    samples: Sequence[Sample],
    *,
    stop: Collection[int] = (),
    sampling: Sampling = Sampling(),  # noqa: B008
    draft: int = 0,
    until: Callable[[], bool] | None = None,
    vocabulary: int | None = None,
    cache_tokens: int | None = None,
) -> Acceptance:
    """Add tokens to the samples until all are done, or `until()` holds; a later call takes them up again.

    `draft`, `vocabulary` and `cache_tokens` are `Engine`'s. The cache has room for all samples if they fit.
    The ranks of one model copy pass the same samples. Copies that share experts call this together, each
    with its own samples, and `until` must agree on them.
    """
    check_generation(model, draft)
    mesh, busy = model.mesh, [sample for sample in samples if not sample.done]
    custom = getattr(sampling.probabilities, "__func__", None) is not Sampling.probabilities
    if not isinstance(stop, Iterable):
        raise ConfigError(f"stop={stop!r} must be a set or a list of ids")
    stop = {_plain(token) for token in stop if token is not None}  # as a config's missing eos_token_id is
    requests = [_request(sample, Sampling() if custom else sampling, stop) for sample in busy]
    for request in requests:
        check_request(request, model.config, None)

    def all_done() -> bool:
        return not largest([int(any(not sample.done for sample in busy))], mesh.device, peers(mesh))[0]

    finished = until or all_done
    if finished():
        return Acceptance()
    if not (room := cache_tokens):
        room = _room(model, requests, draft)
        # A limit may be far beyond any cache, where a stop token or `until` is meant to end the text.
        requests = [replace(x, max_tokens=min(x.max_tokens, room - len(x.prompt))) for x in requests]
    longest = max((len(request.prompt) + request.max_tokens for request in requests), default=2)
    engine = Engine(
        model,
        cache_tokens=room,
        vocabulary=vocabulary,
        max_length=longest,
        draft=draft,
        eager_prefill=True,
        probabilities=sampling.probabilities if custom else None,
    )
    running = {engine.submit(request): sample for request, sample in zip(requests, busy, strict=True)}
    while True:
        for output in engine.step():
            sample = running[output.request]
            sample.tokens += output.tokens
            sample.log_probs += output.logprobs
            sample.stopped = output.finish == "stop"
            if output.finish and not sample.done and len(sample.prompt) + len(sample.tokens) == room:
                raise ConfigError(
                    f"a text has filled the cache's {room:,} tokens without a stop; lower its limit, or "
                    "give a larger cache"
                )
        if engine.scheduler.waiting:
            report_slow_path(
                "generation", "the cache has no room for all samples at once, so they take turns"
            )
        advance()
        if finished():
            return engine.acceptance
        for number in [number for number, sample in running.items() if sample.done]:  # `until` may stop some
            engine.cancel(number)
            del running[number]


def _request(sample: Sample, sampling: Sampling, stop: Collection[int]) -> Request:
    """For what the sample still lacks."""
    if getattr(sample.prompt, "ndim", 1) != 1:
        raise ConfigError("a prompt is one row of ids; give each row of a batch its own Sample")
    return Request(
        [*map(_plain, sample.prompt), *sample.tokens] if len(sample.prompt) else [],
        math.ceil(min(sample.limit, sys.maxsize)) - len(sample.tokens),
        temperature=_plain(sampling.temperature),
        top_p=_plain(sampling.top_p),
        top_k=_plain(sampling.top_k),
        stop_ids=stop,
        seed=_plain(sample.key),
        images=sample.images,
        resumed=len(sample.tokens),
    )


def _plain(number: Any) -> Any:
    """Python's own number for one of torch's or NumPy's."""
    return number.item() if hasattr(number, "item") else number


def _room(model: Model, requests: Sequence[Request], draft: int) -> int:
    """In tokens: enough for all requests and for the prompts that they share, or as much as there is."""
    geometry = geometry_of(model, draft)
    pages = [geometry.token_pages(len(x.prompt) + x.max_tokens + geometry.window) for x in requests]
    shared = sum(count > 1 for count in Counter(tuple(x.prompt) for x in requests).values())
    needed = sum(pages) + (len(requests) + shared) * geometry.state_pages
    longest = max((len(x.prompt) + x.max_tokens for x in requests), default=2)
    least = max((len(x.prompt) + 1 for x in requests), default=2)
    most = geometry.tokens_in(most_pages(model, geometry))
    return max(least, min(max(needed * geometry.page_tokens, longest), most))
