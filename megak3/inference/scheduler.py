"""Continuous batching: which requests hold pages, and which of their tokens the next pass computes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from torch import Tensor

from megak3.inference.cache import Row
from megak3.inference.prefixes import Page, Prefix, PrefixCache, Text
from megak3.inference.request import Request


@dataclass(eq=False)
class Job:
    """A request in progress. While it decodes, the cache holds all of its text but the last token."""

    id: int
    request: Request
    text: Text
    generated: int = 0
    cached: int = 0
    deferred: int = 0
    """So many of the cached tokens wait for their replay."""
    hit: int | None = None
    """How many tokens it found in the cache when it first ran."""
    pages: list[Page] = field(default_factory=list)
    state: list[Page] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    """Where `state` and then `pages` lie in the pool. They are pinned, so they stay there."""
    stops: set[int] = field(default_factory=set)
    """Lengths at which its prefill ends a piece, and leaves a prefix that stays."""
    passing: Prefix | None = None
    """The prefix that its next one supersedes."""
    features: dict[int, Tensor] = field(default_factory=dict)
    """The visual tokens of an image that its last piece ended in, by the image's start."""
    line: bytes = b""
    """Its part of the next pass's table, if that was made in advance and its pages are still the same."""

    def __post_init__(self) -> None:
        x = self.request
        self.needs = len(x.stop_ids), bool(x.top_p < 1 or x.top_k), bool(x.raw_logprobs), x.top_logprobs
        """What it adds to a pass's shape."""

    @property
    def goal(self) -> int:
        """Where its prefill ends."""
        return len(self.text.tokens) - bool(self.generated)

    @property
    def row(self) -> Row:
        return Row(self.cached, self.deferred, self.slots)


class Piece(NamedTuple):
    job: Job
    tokens: int


class Scheduler:
    """Jobs run in the order of their arrival. If the texts outgrow the pool, the youngest steps back."""

    def __init__(self, cache: PrefixCache) -> None:
        self.cache, self.geometry = cache, cache.pool.geometry
        self.waiting: deque[Job] = deque()
        self.running: dict[int, Job] = {}
        self.preemptions = 0

    def decoding(self) -> list[Job]:
        """The jobs that take the next decoding pass, with pages for what it writes."""
        geometry, running = self.geometry, self.running
        window, size = max(1, geometry.window), geometry.page_tokens
        ready = [job for job in running.values() if job.generated and job.cached + 1 == len(job.text.tokens)]
        full = [job for job in ready if job.cached + window > size * len(job.pages)] if geometry.grows else []
        for job in full:
            if job.id in running:
                self._grow(job, geometry.token_pages(job.cached + window) - len(job.pages))
        return [job for job in ready if job.id in running] if full else ready

    def pieces(self, budget: int) -> list[Piece]:
        """Admit what fits, and give the next `budget` tokens to prefill. None crosses a job's stop."""
        pieces = []
        self._admit(budget)
        for job in self.running.values():
            if budget and job.cached < job.goal:
                stop = min(n for n in job.stops if n > job.cached)
                end = min(stop, job.cached + budget)
                if end < stop and (boundary := end - end % job.text.block) > job.cached:
                    end = boundary
                pieces.append(Piece(job, end - job.cached))
                budget -= end - job.cached
        return pieces

    def advance(self, job: Job, tokens: int, deferred: int = 0) -> None:
        """A pass has been queued that caches so many more of its tokens. Only now may others see them."""
        block, before = job.text.block, job.cached
        job.cached, job.deferred = before + tokens, deferred
        # Speculation steps over boundaries. It saves the first state after one.
        if job.cached not in job.stops and not (job.cached // block > before // block):
            return
        if job.passing and not job.passing.hits:
            self.cache.drop(job.passing)
        job.passing = None
        if len(job.state) <= self.cache.free and not self.cache.get(job.text.digest(job.cached)):
            state = self.cache.allocate(len(job.state))
            self._copy(job.state, state)
            prefix = self._publish(job, state)
            self.cache.release(state)
            job.passing = None if job.cached in job.stops else prefix

    def retire(self, job: Job, *, keep: bool = True) -> None:
        """With `keep`, its pages become a prefix, for the conversation's next turn or for its own return."""
        if self.running.pop(job.id, None) is None:
            return self.waiting.remove(job)
        if keep and job.cached and not self.cache.get(job.text.digest(job.cached)):
            self._publish(job, job.state)
        self.cache.release(job.pages + job.state)
        job.pages, job.state, job.features, job.cached, job.deferred = [], [], {}, 0, 0
        job.line = b""

    def requeue(self, job: Job, *, keep: bool = True) -> None:
        self.retire(job, keep=keep)
        self.waiting.appendleft(job)

    def _grow(self, job: Job, pages: int) -> None:
        while pages > self.cache.free:
            self.preemptions += 1
            self.requeue(youngest := next(reversed(self.running.values())))
            if youngest is job:
                return
        job.pages += self.cache.allocate(pages)
        job.slots, job.line = job.slots + _slots(job.pages[-pages:]), b""

    def _admit(self, budget: int) -> None:
        """A job whose text another is about to prefill waits for that, and lets later jobs pass."""
        if not self.waiting:
            return
        coming: dict[bytes, Job] = {}
        headroom, passed = 0, []

        def count(job: Job) -> None:
            nonlocal budget, headroom
            budget, headroom = (
                budget - max(0, job.goal - job.cached),
                headroom + self._grows(job, len(job.pages)),
            )
            if job.cached < job.goal:
                coming.update({job.text.digest(n): job for n in _ends(job, job.cached)})

        for job in self.running.values():
            count(job)
        while self.waiting:
            job = self.waiting[0]
            prefix = self.cache.find(job.text, job.goal)
            found = prefix.length if prefix else 0
            if shared := next((n for n in _ends(job, found) if job.text.digest(n) in coming), 0):
                coming[job.text.digest(shared)].stops.add(shared)
                passed.append(self.waiting.popleft())
            elif (budget > 0 or found == job.goal) and self._start(job, prefix, headroom):
                count(self.waiting.popleft())
            else:
                break
        self.waiting.extendleft(reversed(passed))

    def _start(self, job: Job, prefix: Prefix | None, headroom: int) -> bool:
        """Unless that would leave no page for each running job to grow into."""
        cache, geometry, held = self.cache, self.geometry, prefix.held if prefix else []
        # The page of a prefix's last token is copied: its owner, and the draft model, still write there.
        shared, last = (prefix.pages[:-1], prefix.pages[-1:]) if prefix else ([], [])
        pages = geometry.token_pages(len(job.text))
        own = pages - len(shared) + geometry.state_pages
        wanted = own + sum(not page.pins for page in held)
        if self.running and wanted + headroom + self._grows(job, pages) > cache.free:
            return False
        if prefix:
            cache.acquire(prefix)
        fresh = cache.allocate(own)
        job.state, job.pages = fresh[: geometry.state_pages], shared + fresh[geometry.state_pages :]
        job.slots = _slots(job.state + job.pages)
        if prefix:
            self._copy(prefix.state + last, fresh)
            cache.release(prefix.state + last)
            job.cached, job.deferred = prefix.length, prefix.deferred
        job.hit = job.cached if job.hit is None else job.hit
        # The next turn may share the prompt but not the reply, and other texts may part where this one does.
        job.stops = {job.goal, job.goal - job.goal % job.text.block, cache.shared(job.text, job.goal)}
        self.running[job.id] = job
        return True

    def _grows(self, job: Job, pages: int) -> bool:
        longest = len(job.request.prompt) + job.request.max_tokens + self.geometry.window
        return self.geometry.token_pages(longest) > pages

    def _copy(self, sources: Sequence[Page], targets: Sequence[Page]) -> None:
        for source, target in zip(_slots(sources), _slots(targets), strict=False):
            self.cache.pool.copy(source, target)

    def _publish(self, job: Job, state: list[Page]) -> Prefix:
        pages = job.pages[: self.geometry.token_pages(job.cached)]
        return self.cache.publish(job.text, job.cached, pages, state, job.deferred)


def _ends(job: Job, after: int) -> list[int]:
    """The lengths at which another text could take over its prefill, last first."""
    return [n for n in (job.goal, *job.text.boundaries(job.goal)) if n > after]


def _slots(pages: Sequence[Page]) -> list[int]:
    return cast(list[int], [page.slot for page in pages])
