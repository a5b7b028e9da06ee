"""The engine's three kinds of work: prefilling pieces, sampling first tokens, and decoding.

All but long pieces get one table from the host. From there on, nothing depends on a value that is on the
device, so a shape fixes every kernel launch.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from megak3.inference.cache import Pass, Row, page_table
from megak3.inference.drafter import Drafter
from megak3.inference.graphs import Graphs
from megak3.inference.pool import Pool
from megak3.inference.request import Output
from megak3.inference.sampling import truncated, verify
from megak3.inference.scheduler import Job, Piece
from megak3.inference.stages import HIDDEN, ModelCopy
from megak3.inference.table import (
    Shape,
    bucket,
    fields,
    joined,
    prepare,
    read,
    report,
    table_of,
    with_last_tokens,
)
from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing
from megak3.kernels.sampling import pick, tempered
from megak3.layers.batch import Batch, VisualTokens
from megak3.layers.image import Window
from megak3.layers.vision import VisionTower

SHORTEST_BUCKET, SHORTEST_PIECE = 1024, 32  # tokens
MOST_PADDED = 2**23  # tokens × hidden size; up to here, launching a pass takes longer than running it


class Padded(NamedTuple):
    """The shape of a pass over short pieces."""

    rows: int
    tokens: int
    """In each row."""
    longest: int


class Runner:
    def __init__(
        self,
        copy: ModelCopy,
        pool: Pool,
        draft: int,
        graphs: Graphs | None,
        probabilities: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self.copy, self.model, self.pool, self.draft, self.graphs = copy, copy.model, pool, draft, graphs
        self.geometry, self.device, self.multiple = pool.geometry, pool.device, copy.mesh.sequence.size
        self.drafter, self._custom = Drafter(copy) if draft else None, probabilities
        # Kernels keep their tables on a packing, and a captured step must find them there.
        self._even = cache(partial(_even, self.device)) if graphs else partial(_even, self.device)
        self._next: tuple[list[bytes], Shape, np.ndarray] | None = None
        """The next decoding pass's shape and table, if its jobs still have these lines."""

    def prefill(self, pieces: Sequence[Piece]) -> None:
        """All of them start their texts, or none does. Without any, this rank only serves its experts."""
        if self.graphs and (shape := self._padded(pieces)):
            self.model.await_weights()
            # A state of zeros is that of an empty text, so these go on as any others do.
            self.pool.clear([x for job, _ in pieces if not job.cached for x in job.slots[: len(job.state)]])
            self.graphs(shape, partial(self._prefill_padded, shape), self._padded_table(pieces, shape))
            return
        fresh, counts = not (pieces and pieces[0].job.cached), [piece.tokens for piece in pieces]
        ids = np.concatenate([np.zeros(0, np.int64), *(job.text.ids(job.cached, n) for job, n in pieces)])
        while not counts or sum(counts) % self.multiple:
            even = not fresh and len(set(counts)) == 1  # then it must stay so, for mixers that are not ragged
            counts.append(counts[0] if even else -sum(counts) % self.multiple or self.multiple)
        rows = [job.row for job, _ in pieces]
        rows += [Row.padding(self.geometry, 1 - fresh)] * (len(counts) - len(rows))
        with self.model.inference():
            now = Pass.over(self.pool, rows, Packing(counts, self.device), prefill=fresh)
            batch = now.batch(upload(torch.from_numpy(np.pad(ids, (0, sum(counts) - len(ids)))), self.device))
            if self.copy.first:
                batch = replace(batch, visual=self._visual(pieces, now.packing))
            self._prefill(now, batch, now.packing.offsets.diff())

    def _prefill(self, now: Pass, batch: Batch, counts: Tensor) -> None:
        sources = self.copy.sources(batch)
        self.copy.keep_routes(now)
        if self.copy.last:
            pool, pages = now.state(HIDDEN)
            hidden = self.copy.whole(self.model.head(sources, batch))
            pool[pages] = hidden[now.packing.offsets[:-1] + counts - 1]
        if self.drafter:
            self.drafter.follow(now, batch, sources, counts)

    def _padded(self, pieces: Sequence[Piece]) -> Padded | None:
        """None for pieces that no graph should take. A draft model has its own way to start a text."""
        for job, _ in pieces:
            shows = any(x.start + len(x.shown.cells) > job.cached for x in job.request.images)
            if shows or (self.drafter and not job.cached):
                return None
        rows, tokens = bucket(len(pieces)), bucket(max(SHORTEST_PIECE, *(piece.tokens for piece in pieces)))
        if rows * tokens * max(self.model.config.hidden_size, 2048) > MOST_PADDED:
            return None
        longest = SHORTEST_BUCKET
        while longest < tokens + max(job.cached for job, _ in pieces):
            longest *= 4  # few shapes: the kernel's time does not depend on this
        return Padded(rows, tokens, longest)

    def _padded_table(self, pieces: Sequence[Piece], shape: Padded) -> Tensor:
        """Each row's count, its tokens and its pages."""
        own = np.ones((shape.rows, 1 + shape.tokens), np.int64)
        for line, (job, count) in zip(own, pieces, strict=False):
            line[0], line[1 : 1 + count] = count, job.text.ids(job.cached, count)
        rows = [job.row for job, _ in pieces] + [Row.padding(self.geometry, 1)] * (shape.rows - len(pieces))
        pages = page_table(rows, self.geometry, shape.longest)
        return torch.from_numpy(np.concatenate([own, pages], axis=1))

    def _prefill_padded(self, shape: Padded, table: Tensor) -> Tensor:
        counts, tokens, pages = table[:, 0], table[:, 1 : 1 + shape.tokens], table[:, 1 + shape.tokens :]
        now = Pass(self.pool, self._even(shape.rows, shape.tokens), pages, shape.longest, counts=counts)
        with self.model.inference():
            self._prefill(now, now.batch(tokens.flatten()), counts)
        return table

    @torch.no_grad()
    def begin(self, jobs: Sequence[Job]) -> list[Output]:
        """The first token of jobs whose whole prompts are cached."""
        shape = Shape.of(jobs, len(jobs), 0, 0, self.copy.vocabulary)

        def sample(table: Tensor) -> Tensor:
            _, _, settings, (chances, *_), pages = fields(table, shape)
            pool, places = Pass(self.pool, Packing([1]), pages, 0).state(HIDDEN)
            logits = self.copy.logits(pool[places])[:, None]
            p = self._probabilities(settings, shape, logits)
            tokens = pick(p[:, 0], chances[:, 0])[:, None]
            return report(logits, p, tokens, torch.ones_like(tokens), tokens * 0, settings, shape)

        self.model.await_weights()
        table = upload(table_of(jobs, shape, self.geometry), self.device)
        return read(self.copy.from_last(partial(sample, table), shape.result, torch.float64), jobs, shape)[0]

    def decode(self, jobs: Sequence[Job]) -> tuple[list[Output], int]:
        """At least one more token for each. Without any, this rank only serves its experts."""
        if self._next and self._next[0] == [job.line for job in jobs]:
            shape, table = self._next[1], with_last_tokens(self._next[2], jobs)
        else:
            table = table_of(jobs, shape := self._shape(jobs, 0), self.geometry)
        step = partial(self._decode, shape)
        self.model.await_weights()
        result = self.graphs(shape, step, table) if self.graphs else step(upload(table, self.device))
        if jobs and not self.draft:  # it is known how far each will get, so this can hide behind the GPU
            prepare(jobs, coming := self._shape(jobs, 1), self.geometry, 1)
            self._next = [job.line for job in jobs], coming, joined(jobs, coming, self.geometry)
        return read(result, jobs, shape)

    def _shape(self, jobs: Sequence[Job], ahead: int) -> Shape:
        """Of the decoding pass in which each has `ahead` more tokens than now."""
        rows = max(1, len(jobs))
        longest = max([job.cached for job in jobs], default=1) + ahead + self.draft + 1
        if self.graphs:
            rows, longest = bucket(rows, 64), bucket(max(longest, SHORTEST_BUCKET))
        return Shape.of(jobs, rows + -rows % self.multiple, self.draft, longest, self.copy.vocabulary)

    def offer(
        self, now: Pass, last: Tensor, guesses: Tensor, probabilities: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Draft tokens [rows, depth], one for each of the random `guesses`, and their distributions."""
        drafts = list[Tensor]()

        def choose(ahead: int, hidden: Tensor) -> Tensor:
            drafts.append(probabilities(self.copy.logits(hidden)[:, None]))
            return pick(drafts[-1][:, 0], guesses[:, ahead])

        offered = cast(Drafter, self.drafter).propose(now, self._even(len(last), 1), last, self.draft, choose)
        return offered, torch.cat(drafts, dim=1) if drafts else offered  # only the last stage has any

    def _decode(self, shape: Shape, table: Tensor) -> Tensor:
        copy, (rows, depth, longest, *_) = self.copy, shape
        (last, room), stops, settings, (chances, guesses, accepts), pages = fields(table, shape)
        now = Pass(self.pool, self._even(rows, depth + 1), pages, longest, tentative=depth > 0)
        probabilities = partial(self._probabilities, settings, shape)

        def sample() -> Tensor:
            hidden = copy.whole(self.model.head(sources, batch))
            logits = copy.logits(hidden).unflatten(0, (rows, -1))
            p = probabilities(logits)
            if depth:
                tokens, taken = verify(p, drafts, window[:, 1:], accepts, chances)
                # The state must not run past the turn's end, where the next turn takes it up.
                unstopped = (tokens[..., None] != stops[:, None]).all(2).cumprod(1).sum(1)
                counts = torch.minimum(torch.minimum(taken, unstopped) + 1, room)
                hidden = hidden[now.packing.offsets[:-1] + counts - 1]
            else:
                tokens, counts = pick(p[:, 0], chances[:, 0])[:, None], torch.ones_like(room)
                taken = torch.zeros_like(room)
            pool, places = now.state(HIDDEN)
            pool[places] = hidden
            return report(logits, p, tokens, counts[:, None], taken[:, None], settings, shape)

        with self.model.inference():
            window = last[:, None]
            if self.drafter:
                offered, drafts = self.offer(now, last, guesses, probabilities)
                window = torch.cat([window, offered], dim=1)
            sources = copy.sources(batch := now.batch(window.flatten()))
            copy.keep_routes(now)
            result = copy.from_last(sample, shape.result, torch.float64)
            if self.drafter:
                now.settle(kept := result[:, 0, 2].long())
                self.drafter.follow(now, batch, sources, kept)
        return result

    def _probabilities(self, settings: Tensor, shape: Shape, logits: Tensor) -> Tensor:
        if self._custom:
            return self._custom(logits.flatten(0, 1)).view(logits.shape)
        p = tempered(logits, settings[:, 0])
        return truncated(p, *settings.T[1:3, :, None, None]) if shape.truncates else p

    def _visual(self, pieces: Sequence[Piece], row: Packing) -> VisualTokens | None:
        """Each rank encodes the images of its own tokens, once, though a piece may end within one."""
        share, positions, features = row.tokens // self.multiple, [], []
        low = self.copy.mesh.sequence.index * share
        for (job, count), at in zip(pieces, row.bounds, strict=False):
            shift, known, job.features = at - job.cached - low, job.features, {}
            for image in job.request.images:
                (grid, cells), end = image.shown, image.start + len(image.shown.cells)
                first = max(image.start, job.cached, -shift)
                if (stop := min(end, job.cached + count, share - shift)) <= first:
                    continue
                if (encoded := known.get(image.start)) is None:
                    tower, patches = cast(VisionTower, self.model.vision), upload(image.patches, self.device)
                    encoded = tower(patches, [Window(grid, range(grid.cells))])[cells.start : cells.stop]
                if end > job.cached + count:
                    job.features[image.start] = encoded
                positions.append(torch.arange(first, stop) + shift)
                features.append(encoded[first - image.start : stop - image.start])
        return (
            VisualTokens(upload(torch.cat(positions), self.device), torch.cat(features)) if features else None
        )


def _even(device: torch.device, rows: int, count: int) -> Packing:
    return Packing([count] * rows, device)
