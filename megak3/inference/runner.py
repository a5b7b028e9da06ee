"""The engine's three kinds of work: prefilling pieces, sampling first tokens, and decoding.

Sampling and decoding get one table from the host and give one back. Between the two, nothing depends on a
value that is on the device, so a `Shape` fixes every kernel launch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from megak3.errors import TrainingError
from megak3.inference.cache import Pass, Row, page_table
from megak3.inference.drafter import Drafter
from megak3.inference.graphs import Graphs
from megak3.inference.pool import Pool
from megak3.inference.sampling import ACCEPT, DRAFT, TOKEN, Settings, chance_of, pick, uniforms, verify
from megak3.inference.scheduler import Job, Piece
from megak3.inference.stages import HIDDEN, ModelCopy
from megak3.kernels.backend import upload
from megak3.kernels.packing import Packing
from megak3.layers.batch import VisualTokens
from megak3.layers.image import Window
from megak3.layers.vision import VisionTower

SHORTEST_BUCKET = 1024  # tokens


class Shape(NamedTuple):
    rows: int
    depth: int
    """Draft tokens in each row."""
    longest: int
    stops: int
    truncates: bool
    raw: bool
    top: int

    @property
    def columns(self) -> list[int]:
        """Of the table, before the pages: last token and room, stop ids, settings, and random numbers."""
        return [2, self.stops, 4, self.depth + 1, self.depth, self.depth]


class Sampled(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    top: list[list[tuple[int, float]]]
    taken: int
    """How many draft tokens the model accepted."""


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

    def prefill(self, pieces: Sequence[Piece]) -> None:
        """All of them start their texts, or none does. Without any, this rank only serves its experts."""
        fresh, counts = not (pieces and pieces[0].job.cached), [piece.tokens for piece in pieces]
        ids = [token for job, count in pieces for token in job.text.tokens[job.cached : job.cached + count]]
        while not counts or sum(counts) % self.multiple:
            even = not fresh and len(set(counts)) == 1  # then it must stay so, for mixers that are not ragged
            counts.append(counts[0] if even else -sum(counts) % self.multiple or self.multiple)
        rows = [job.row for job, _ in pieces]
        rows += [Row.padding(self.geometry, 1 - fresh)] * (len(counts) - len(rows))
        with self.model.inference():
            now = Pass.over(self.pool, rows, Packing(counts, self.device), prefill=fresh)
            batch = now.batch(upload(torch.tensor(ids + [0] * (sum(counts) - len(ids))), self.device))
            if self.copy.first:
                batch = replace(batch, visual=self._visual(pieces, now.packing))
            sources, offsets = self.copy.sources(batch), now.packing.offsets
            self.copy.keep_routes(now)
            if self.copy.last:
                pool, pages = now.state(HIDDEN)
                pool[pages] = self.copy.whole(self.model.head(sources, batch))[offsets[1:] - 1]
            if self.drafter:
                self.drafter.follow(now, batch, sources, offsets.diff())

    def begin(self, jobs: Sequence[Job]) -> list[Sampled]:
        """The first token of jobs whose whole prompts are cached."""
        shape = self._shape(jobs, len(jobs), 0, 0)

        def sample(table: Tensor) -> Tensor:
            _, _, settings, (chances, *_), pages = _fields(table, shape)
            pool, places = Pass(self.pool, Packing([1]), pages, 0).state(HIDDEN)
            logits = self.copy.logits(pool[places])[:, None]
            p = self._probabilities(settings, shape, logits)
            tokens = pick(p[:, 0], chances[:, 0])[:, None]
            return _report(logits, p, tokens, torch.ones_like(tokens), tokens * 0, settings, shape)

        with self.model.inference():
            table = upload(self._table(jobs, shape), self.device)
            return _read(
                self.copy.from_last(partial(sample, table), _size(shape), torch.float64), jobs, shape
            )

    def decode(self, jobs: Sequence[Job]) -> list[Sampled]:
        """At least one more token for each. Without any, this rank only serves its experts."""
        rows, longest = max(1, len(jobs)), max((job.cached for job in jobs), default=1) + self.draft + 1
        if self.graphs:
            rows, longest = _bucket(rows, 64), _bucket(max(longest, SHORTEST_BUCKET), 2**62)
        shape = self._shape(jobs, rows + -rows % self.multiple, self.draft, longest)
        table, step = self._table(jobs, shape), partial(self._decode, shape)
        self.model.await_weights()
        result = self.graphs(shape, step, table) if self.graphs else step(upload(table, self.device))
        return _read(result, jobs, shape)

    def _decode(self, shape: Shape, table: Tensor) -> Tensor:
        copy, (rows, depth, longest, *_) = self.copy, shape
        (last, room), stops, settings, (chances, guesses, accepts), pages = _fields(table, shape)
        now = Pass(self.pool, self._even(rows, depth + 1), pages, longest, tentative=depth > 0)
        probabilities, drafts = partial(self._probabilities, settings, shape), list[Tensor]()

        def choose(ahead: int, hidden: Tensor) -> Tensor:
            drafts.append(probabilities(copy.logits(hidden)[:, None]))
            return pick(drafts[-1][:, 0], guesses[:, ahead])

        def sample() -> Tensor:
            hidden = copy.whole(self.model.head(sources, batch))
            logits = copy.logits(hidden).unflatten(0, (rows, -1))
            p = probabilities(logits)
            if depth:
                tokens, taken = verify(p, torch.cat(drafts, dim=1), window[:, 1:], accepts, chances)
                # The state must not run past the turn's end, where the next turn takes it up.
                unstopped = (tokens[..., None] != stops[:, None]).all(2).cumprod(1).sum(1)
                counts = torch.minimum(torch.minimum(taken, unstopped) + 1, room)
                hidden = hidden[now.packing.offsets[:-1] + counts - 1]
            else:
                tokens, counts = pick(p[:, 0], chances[:, 0])[:, None], torch.ones_like(room)
                taken = torch.zeros_like(room)
            pool, places = now.state(HIDDEN)
            pool[places] = hidden
            return _report(logits, p, tokens, counts[:, None], taken[:, None], settings, shape)

        with self.model.inference():
            window = last[:, None]
            if self.drafter:
                offered = self.drafter.propose(now, self._even(rows, 1), last, depth, choose)
                window = torch.cat([window, offered], dim=1)
            sources = copy.sources(batch := now.batch(window.flatten()))
            copy.keep_routes(now)
            result = copy.from_last(sample, _size(shape), torch.float64)
            if self.drafter:
                now.settle(kept := result[:, 0, 2].long())
                self.drafter.follow(now, batch, sources, kept)
        return result

    def _probabilities(self, settings: Tensor, shape: Shape, logits: Tensor) -> Tensor:
        if self._custom:
            return self._custom(logits.flatten(0, 1)).view(logits.shape)
        temperature, top_p, top_k, _ = settings.T[..., None, None]
        return Settings(temperature, top_p, top_k, shape.truncates).probabilities(logits)

    def _shape(self, jobs: Sequence[Job], rows: int, depth: int, longest: int) -> Shape:
        requests = [job.request for job in jobs]
        stops = max((len(x.stop_ids) for x in requests), default=0)
        top = max((x.top_logprobs for x in requests), default=0)
        truncates, raw = any(x.top_p < 1 or x.top_k for x in requests), any(x.raw_logprobs for x in requests)
        stops, top = (
            depth and _bucket(max(stops, 4), 2**62),
            top and min(_bucket(top, 32), self.copy.vocabulary),
        )
        return Shape(rows, depth, longest, stops, truncates, raw, top)

    def _table(self, jobs: Sequence[Job], shape: Shape) -> Tensor:
        whole = np.full((shape.rows, 2 + shape.stops), -1)
        real = np.zeros((shape.rows, sum(shape.columns[2:])))
        whole[:, :2], real[:, :2] = (0, 1), 1
        if jobs:
            requests = [job.request for job in jobs]
            whole[: len(jobs), 0] = [job.text.tokens[-1] for job in jobs]
            whole[: len(jobs), 1] = [job.request.max_tokens - job.generated for job in jobs]
            for line, request in zip(whole, requests if shape.stops else (), strict=False):
                line[2 : 2 + len(request.stop_ids)] = list(request.stop_ids)
            settings = np.array(
                [(x.temperature, x.top_p, x.top_k, bool(x.raw_logprobs)) for x in requests], float
            )
            places = [(job.request.seed, job.request.resumed + job.generated) for job in jobs]
            counts = zip((TOKEN, DRAFT, ACCEPT), shape.columns[3:], strict=True)
            real[: len(jobs)] = np.concatenate(
                [settings, *(uniforms(places, *each) for each in counts)], axis=1
            )
        rows = [job.row for job in jobs] + [Row.padding(self.geometry, 1)] * (shape.rows - len(jobs))
        pages = page_table(rows, self.geometry, shape.longest)
        return torch.from_numpy(np.concatenate([whole, real.view(np.int64), pages], axis=1))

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


def _bucket(count: int, step: int) -> int:
    """The next power of two, or above `step` the next multiple of that."""
    return min(1 << (count - 1).bit_length(), count + -count % step)


def _fields(table: Tensor, shape: Shape) -> tuple[Tensor, Tensor, Tensor, list[Tensor], Tensor]:
    first, stops, *reals, pages = table.split([*shape.columns, table.shape[1] - sum(shape.columns)], dim=1)
    settings, *chances = (x.view(torch.float64) for x in reals)
    return first.T, stops, settings, chances, pages


def _size(shape: Shape) -> tuple[int, int, int]:
    return shape.rows, shape.depth + 1, 4 + 2 * shape.top


def _report(
    logits: Tensor, p: Tensor, tokens: Tensor, counts: Tensor, taken: Tensor, settings: Tensor, shape: Shape
) -> Tensor:
    """For each position: the token, its log-probability, the row's counts, and the top ids and theirs."""
    if shape.raw or shape.top:
        logs = torch.where(settings[:, 3, None, None] > 0, logits.log_softmax(2), p.log())
        chosen, (values, ids) = chance_of(logs, tokens), logs.topk(shape.top)
        tops = [ids.double(), values.double()]
    else:
        chosen, tops = chance_of(p, tokens).log(), []
    chosen = chosen + 0 * logits.amax(2)  # or greedy decoding would be sure of a NaN
    columns = [x.double().expand_as(tokens)[..., None] for x in (tokens, chosen, counts, taken)]
    return torch.cat(columns + tops, dim=2)


def _read(result: Tensor, jobs: Sequence[Job], shape: Shape) -> list[Sampled]:
    table, sampled = result.cpu().numpy(), []
    tokens, logprobs = table[..., 0].astype(np.int64).tolist(), table[..., 1].tolist()
    counts = table[:, 0, 2:4].astype(np.int64).tolist()
    for n, (job, (count, taken)) in enumerate(zip(jobs, counts, strict=False)):
        if any(map(math.isnan, logprobs[n][:count])):
            raise TrainingError(
                f"the model's logits are not finite after {len(job.text)} tokens of a text; "
                "its weights may have diverged, so try an earlier checkpoint"
            )
        top = []
        for line in table[n, :count, 4:].tolist() if (wanted := job.request.top_logprobs) else ():
            pairs = zip(line[: min(wanted, shape.top)], line[shape.top :], strict=False)
            top.append([(int(token), log) for token, log in pairs if log > -np.inf])
        sampled.append(Sampled(tokens[n][:count], logprobs[n][:count], top, taken))
    return sampled
