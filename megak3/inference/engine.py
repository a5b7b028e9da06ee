"""The generation engine: continuous batching over a paged prefix cache, on a model's own weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor

from megak3.data.agreement import warn
from megak3.engine.capacity import host_memory
from megak3.errors import ConfigError
from megak3.inference.checks import check_caches, check_generation, check_request, is_ragged, why_not_graphs
from megak3.inference.graphs import Graphs, addresses
from megak3.inference.pool import GRAIN, Geometry, Pool
from megak3.inference.prefixes import PrefixCache, Text
from megak3.inference.request import Output, Request
from megak3.inference.runner import Runner
from megak3.inference.scheduler import Job, Piece, Scheduler
from megak3.inference.stages import ModelCopy, geometry_of, largest, peers
from megak3.inference.table import bucket
from megak3.kernels.backend import report_slow_path
from megak3.model import Model

GPU_SHARE = 0.7  # of the free memory, for a cache of no stated size; passes and logits need the rest
PIECE = 8192  # tokens
GPU_PIECE = 2**26  # tokens × hidden size, so that a pass takes the GPU longer than its launches take the host
CPU_BYTES = 2**30
HOST_SHARE = 0.25  # of the memory, at most, for a cache on the CPU whose need is known

T = TypeVar("T")


@dataclass
class Acceptance:
    """How many draft tokens were offered to the model, and how many of them it took."""

    drafted: int = 0
    accepted: int = 0

    @property
    def rate(self) -> float:
        return self.accepted / max(1, self.drafted)


class Engine:
    """Only `check` may be called from another thread than the one that steps.

    All ranks of one model copy make the same calls, and get the same outputs. Copies that share experts
    have their own requests, but are built together and `step` together, whether they are busy or not.

    Args:
        model: It is read in place. Call `invalidate` whenever its weights change.
        cache_tokens: Room for one text of this length, or for several shorter ones and their states.
        cache_bytes: On each rank. With neither, most of a GPU's free memory, or 1 GiB on the CPU.
        sequences: In place of a size: room for so many texts of `max_length`, as far as memory allows.
        host_tokens: Room in host memory for evicted prefixes, which is taken as they come.
        host_bytes: The same, in bytes on each rank.
        vocabulary: How many ids have text. The others are never sampled, and get no probability.
        max_length: The most tokens in a prompt and its continuation, if fewer than the cache has room for.
        draft: The MTP layer proposes this many tokens at a time, which leaves the distribution as it is.
        block: Tokens between the hashes of a text, where its state is saved.
        piece: The most tokens that one step prefills. By default 8,192, and more for a narrow model on a GPU.
        batch: The most sequences in one decoding pass. A step takes as many passes as it needs.
        eager_prefill: Each step prefills all that has room, piece by piece, and decoding waits for that.
        graphs: On a GPU, decode in CUDA graphs.
        routes: Cache each token's experts too, for requests with `routes_from`.
        probabilities: From logits [rows, vocabulary], in place of all requests' own settings.
    """

    def __init__(
        self,
        model: Model,
        *,
        cache_tokens: int | None = None,
        cache_bytes: int | None = None,
        sequences: int | None = None,
        host_tokens: int = 0,
        host_bytes: int = 0,
        vocabulary: int | None = None,
        max_length: int | None = None,
        draft: int = 0,
        block: int = 512,
        piece: int | None = None,
        batch: int = 256,
        eager_prefill: bool = False,
        graphs: bool = True,
        routes: bool = False,
        probabilities: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        sizes = {"cache_tokens": cache_tokens, "cache_bytes": cache_bytes, "sequences": sequences}
        others = {"vocabulary": vocabulary, "max_length": max_length, "block": block, "piece": piece}
        for name, size in (sizes | others | {"batch": batch}).items():
            if size is not None and not (isinstance(size, Integral) and size >= 1):
                raise ConfigError(f"{name}={size} must be at least 1, and an integer")
        if not all(isinstance(size, Integral) for size in (host_tokens, host_bytes)):
            raise ConfigError(f"host_tokens={host_tokens} and host_bytes={host_bytes} must be integers")
        if (
            sum(map(bool, sizes.values())) > 1
            or (host_tokens and host_bytes)
            or min(host_tokens, host_bytes) < 0
        ):
            raise ConfigError("give each cache one size, in tokens, bytes or sequences, and not below 0")
        check_generation(model, draft)
        self.model, self.block, self.batch = model, block, batch
        self.piece = piece or (
            gpu_piece(model.config.hidden_size) if model.mesh.device.type == "cuda" else PIECE
        )
        self.vocabulary = min(vocabulary or model.config.vocab_size, model.config.vocab_size)
        mesh, geometry = model.mesh, geometry_of(model, draft, min(block, GRAIN), routes=routes)
        self.routes, self._elastic, self._asleep = routes, not (cache_tokens or cache_bytes), False
        if sequences:
            # Beside its own state, a text leaves one at its prompt's end and one at a boundary.
            each = geometry.token_pages((max_length or model.config.max_positions) + geometry.window)
            needed = geometry.pages_for(1) + sequences * (each + 1 + 3 * geometry.state_pages)
            needed = max(needed, geometry.pages_for(max_length or model.config.max_positions))
            pages = min(needed, most_pages(model, geometry))
        elif cache_tokens:
            pages = geometry.pages_for(cache_tokens)
        else:
            pages = pages_within(model, geometry, cache_bytes)
        if (room := geometry.tokens_in(pages)) < 2:
            raise ConfigError(
                f"a cache of {pages * geometry.largest_page_bytes:,} bytes has no room for a text; this "
                f"model needs {geometry.pages_for(2) * geometry.largest_page_bytes:,} for the shortest"
            )
        self.max_length = min(max_length or model.config.max_positions, room)
        """The most tokens in a request's prompt and continuation together."""
        if self.max_length > (trained := model.config.max_positions):
            warn(
                f"Texts may reach {self.max_length:,} tokens, beyond the {trained:,} of the model's "
                "max_position_embeddings"
            )
        with model.inference():
            check_caches(model, draft, self.max_length)

        if graphs := graphs and mesh.device.type == "cuda":
            if reason := "its sampling is custom" if probabilities else why_not_graphs(model, draft):
                report_slow_path("decoding", f"it launches each kernel from Python, since {reason}")
            graphs = not reason
        _fill(pool := Pool(geometry, 0, mesh.device), pages)
        self._pages, self._addresses = pages, addresses(model)
        host_pages = -(-host_tokens // geometry.page_tokens) + host_bytes // geometry.largest_page_bytes
        self.cache = PrefixCache(pool, host_pages)
        self.scheduler = Scheduler(self.cache)
        copy, captured = ModelCopy(model, self.vocabulary), Graphs(mesh.device) if graphs else None
        self.runner = Runner(copy, pool, draft, captured, probabilities)
        self.acceptance, self.prefilled = Acceptance(), 0
        self._jobs: dict[int, Job] = {}
        self._ids, self._eager, self._ragged = count(), eager_prefill, is_ragged(model, draft)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def total_pages(self) -> int:
        return self.cache.size

    @property
    def free_pages(self) -> int:
        """Those that no request holds. They are empty, or hold prefixes that can be evicted."""
        return self.cache.free

    def check(self, request: Request) -> None:
        """Raises ConfigError if `submit` would."""
        check_request(request, self.model.config, self.max_length)
        if request.routes_from is not None and not self.routes:
            raise ConfigError("routes_from needs an engine that keeps routes; build it with routes=True")

    def submit(self, request: Request) -> int:
        """The id under which its outputs will come."""
        self.check(request)
        text = Text(request.prompt, request.images, self.block, request.cache_salt)
        stops = frozenset(token for token in request.stop_ids if 0 <= token < self.vocabulary)
        own = replace(request, prompt=tuple(text.tokens), stop_ids=stops, images=tuple(request.images))
        job = Job(next(self._ids), own, text)
        self._jobs[job.id] = job
        self.scheduler.waiting.append(job)
        return job.id

    def cancel(self, request: int) -> None:
        """It gives no more output. One that has finished already is ignored."""
        if job := self._jobs.pop(request, None):
            self.scheduler.retire(job)

    def invalidate(self) -> None:
        """Forget all that the old weights computed. Requests in progress are prefilled again."""
        for job in reversed(list(self.scheduler.running.values())):
            self.scheduler.requeue(job, keep=False)
        self.cache.clear()
        if self.runner.graphs and (now := addresses(self.model)) != self._addresses:
            self.runner.graphs.clear()
            self._addresses = now

    def sleep(self) -> None:
        """`invalidate`, and give the cache's and the graphs' memory back until `wake`. Requests wait."""
        pool, on_host = self.cache.pool, self.cache.on_host
        self.invalidate()
        if self.runner.graphs:
            self.runner.graphs.release()
        pool.resize(0)
        self._asleep = True
        if pool.device.type == "cuda":  # or smaller tensors would settle in the block, and split it
            torch.cuda.empty_cache()
            if on_host:
                torch._C._host_emptyCache()

    def wake(self) -> None:
        """The weights may have changed. A cache of no stated size shrinks if less memory is free by now."""
        if not self._asleep:
            return
        self.invalidate()
        pool, pages = self.cache.pool, self._pages
        if self._elastic and pool.device.type == "cuda":
            least = pool.geometry.pages_for(self.max_length)
            pages = max(least, min(pages, most_pages(self.model, pool.geometry)))
        _fill(pool, pages)
        self.cache = self.scheduler.cache = PrefixCache(pool, self.cache.host_room)
        self._asleep = False

    def step(self) -> list[Output]:
        """Decode for the requests that have begun, prefill a piece, and begin those whose prompts are in."""
        if self._asleep:
            raise ConfigError("the engine has given its memory back; call wake() before step()")
        scheduler, runner, outputs = self.scheduler, self.runner, []
        decoding = scheduler.decoding()
        prompts = bool(scheduler.waiting) or len(decoding) < len(scheduler.running)
        for jobs in self._in_step(self._batches(decoding)):
            decoded, accepted = runner.decode(jobs)
            self.acceptance.drafted += runner.draft * len(jobs)
            self.acceptance.accepted += accepted
            outputs += self._record(jobs, decoded, decoded=True)
        budget = self.piece if prompts else 0  # the GPU would wait for a search of all jobs
        while passes := self._in_step(self._passes(scheduler.pieces(budget))):
            for pieces in passes:
                runner.prefill(pieces)
                for job, tokens in pieces:
                    scheduler.advance(job, tokens)
                    self.prefilled += tokens
                    budget -= 0 if self._eager else tokens
        running = scheduler.running.values() if prompts else ()
        for jobs in self._batches([job for job in running if job.cached == len(job.text.tokens)]):
            outputs += self._record(jobs, runner.begin(jobs), decoded=False)
        return outputs

    def _record(self, jobs: Sequence[Job], outputs: list[Output], *, decoded: bool) -> list[Output]:
        block, defers = self.block, bool(self.runner.draft)
        for job, output in zip(jobs, outputs, strict=True):
            job.text.tokens += (tokens := output.tokens)
            job.generated += (added := len(tokens))
            if decoded and (cached := job.cached + added) % block >= added:  # no boundary, so nothing to save
                job.cached, job.deferred = cached, added if defers else 0
            elif decoded:
                self.scheduler.advance(job, added, defers * added)
            if (stopped := tokens[-1] in job.request.stop_ids) or job.generated == job.request.max_tokens:
                output.finish = "stop" if stopped else "length"
                if (start := job.request.routes_from) is not None:
                    pages = job.slots[len(job.state) :]
                    output.routes = self.runner.copy.routes(self.cache.pool, pages, start, job.cached)
                self.cancel(job.id)
        return outputs

    def _batches(self, jobs: Sequence[Job]) -> list[Sequence[Job]]:
        return [jobs[start : start + self.batch] for start in range(0, len(jobs), self.batch)]

    def _passes(self, pieces: Sequence[Piece]) -> list[Sequence[Piece]]:
        """One for the pieces that start texts, and one for the others, or for each of their lengths."""
        passes: defaultdict[int, list[Piece]] = defaultdict(list)
        for piece in pieces:
            passes[piece.job.cached and (self._ragged or piece.tokens)].append(piece)
        return list(passes.values())

    def _in_step(self, passes: list[Sequence[T]]) -> list[Sequence[T]]:
        """With empty ones, up to the number that any rank runs which may need this rank's experts."""
        (most,) = largest([len(passes)], self.model.mesh.device, peers(self.model.mesh))
        return passes + [()] * (most - len(passes))


def gpu_piece(hidden_size: int) -> int:
    """The tokens that a step prefills by default."""
    return max(PIECE, GPU_PIECE // bucket(max(hidden_size, 2048)))


def pages_within(model: Model, geometry: Geometry, size: int | None) -> int:
    """How many pages fit in `size` bytes, or by default, on every rank of this model copy."""
    mesh = model.mesh
    if size or mesh.device.type != "cuda":
        return (size or CPU_BYTES) // geometry.largest_page_bytes
    idle = torch.cuda.memory_reserved(mesh.device) - torch.cuda.memory_allocated(mesh.device)
    own = int(GPU_SHARE * (torch.cuda.mem_get_info(mesh.device)[0] + idle)) // geometry.page_bytes
    return -largest([-own], mesh.device, mesh.sequence, mesh.pp)[0]


def most_pages(model: Model, geometry: Geometry) -> int:
    """The limit for a cache whose need is known."""
    mesh, size = model.mesh, None
    if mesh.device.type != "cuda":
        size = -largest([-int(HOST_SHARE * host_memory())], mesh.device, mesh.sequence, mesh.pp)[0]
    return pages_within(model, geometry, size)


def _fill(pool: Pool, pages: int) -> None:
    size, device = pages * pool.geometry.page_bytes, pool.device
    refusal = ConfigError(
        f"a cache of {size >> 20:,} MiB does not fit on {device}; choose a smaller one, or more ranks: "
        "`megak3 plan` says how many tokens fit"
    )
    if size >= 2**63:
        raise refusal
    try:
        pool.resize(pages)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
            raise
        raise refusal from error
