"""The table that a sampling pass gets from the host, and the one that it gives back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megak3.errors import TrainingError
from megak3.inference.cache import Row, page_table
from megak3.inference.pool import Geometry
from megak3.inference.prefixes import ids_of
from megak3.inference.request import Output
from megak3.inference.sampling import ACCEPT, DRAFT, TOKEN, chance_of, uniforms
from megak3.inference.scheduler import Job


class Shape(NamedTuple):
    rows: int
    depth: int
    """Draft tokens in each row."""
    longest: int
    stops: int
    truncates: bool
    raw: bool
    top: int

    @staticmethod
    def of(jobs: Sequence[Job], rows: int, depth: int, longest: int, vocabulary: int) -> "Shape":
        needs = {job.needs for job in jobs} | {(0, False, False, 0)}
        stops, truncates, raw, top = map(max, zip(*needs, strict=True))
        stops, top = depth and bucket(max(stops, 4)), top and min(bucket(top, 32), vocabulary)
        return Shape(rows, depth, longest, stops, truncates, raw, top)

    @property
    def columns(self) -> list[int]:
        """Of the table, before the pages: last token and room, stop ids, settings, and random numbers."""
        return [2, self.stops, 4, self.depth + 1, self.depth, self.depth]

    @property
    def result(self) -> tuple[int, int, int]:
        return self.rows, self.depth + 1, 4 + 2 * self.top


def bucket(count: int, step: int = 2**62) -> int:
    """The next power of two, or above `step` the next multiple of that."""
    return min(1 << (count - 1).bit_length(), count + -count % step)


def table_of(jobs: Sequence[Job], shape: Shape, geometry: Geometry) -> Tensor:
    """It uses up the lines that `prepare` has left on the jobs, and makes any that are missing."""
    size = 8 * (sum(shape.columns) + 2 + geometry.state_pages + geometry.token_pages(shape.longest))
    prepare([job for job in jobs if len(job.line) != size], shape, geometry, 0)
    table = with_last_tokens(joined(jobs, shape, geometry), jobs)
    for job in jobs:
        job.line = b""
    return table


def joined(jobs: Sequence[Job], shape: Shape, geometry: Geometry) -> np.ndarray:
    """The jobs' lines, and the padding's."""
    lines = [job.line for job in jobs]
    if len(jobs) < shape.rows:
        padding = np.zeros((1, sum(shape.columns)), np.int64)
        padding[0, 1], padding.view(np.float64)[0, 2 + shape.stops : 4 + shape.stops] = 1, 1
        idle = padding.tobytes() + page_table([Row.padding(geometry, 1)], geometry, shape.longest).tobytes()
        lines += [idle] * (shape.rows - len(jobs))
    return np.frombuffer(bytearray().join(lines), np.int64).reshape(shape.rows, -1)


def with_last_tokens(table: np.ndarray, jobs: Sequence[Job]) -> Tensor:
    table[: len(jobs), 0] = ids_of([job.text.tokens[-1] for job in jobs])
    return torch.from_numpy(table)


def prepare(jobs: Sequence[Job], shape: Shape, geometry: Geometry, ahead: int) -> None:
    """Each job's line, but for its last token, once it has `ahead` more. The GPU may still be at those."""
    if not jobs:
        return
    requests, whole = [job.request for job in jobs], np.zeros((len(jobs), 2 + shape.stops), np.int64)
    whole[:, 1] = [job.request.max_tokens - job.generated - ahead for job in jobs]
    if shape.stops:
        whole[:, 2:] = [[*x.stop_ids] + [-1] * (shape.stops - len(x.stop_ids)) for x in requests]
    settings = np.array([(x.temperature, x.top_p, x.top_k, bool(x.raw_logprobs)) for x in requests], float)
    places = [(job.request.seed, job.request.resumed + job.generated + ahead) for job in jobs]
    counts = zip((TOKEN, DRAFT, ACCEPT), shape.columns[3:], strict=True)
    real = np.concatenate([settings, *(uniforms(places, *each) for each in counts)], axis=1)
    pages = page_table([job.row for job in jobs], geometry, shape.longest)
    pages[:, 0] += ahead
    for job, line in zip(jobs, np.concatenate([whole, real.view(np.int64), pages], axis=1), strict=True):
        job.line = line.tobytes()


def fields(table: Tensor, shape: Shape) -> tuple[Tensor, Tensor, Tensor, list[Tensor], Tensor]:
    first, stops, *reals, pages = table.split([*shape.columns, table.shape[1] - sum(shape.columns)], dim=1)
    settings, *chances = (x.view(torch.float64) for x in reals)
    return first.T, stops, settings, chances, pages


def report(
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


def read(result: Tensor, jobs: Sequence[Job], shape: Shape) -> tuple[list[Output], int]:
    """Outputs that do not yet say whether they finish, and how many draft tokens the model accepted."""
    outputs = [Output(job.id, [0], [0.0], [], None, job.hit or 0) for job in jobs]  # while the GPU runs
    table = result.cpu().numpy()[: len(jobs)]
    ids, logs = table[..., 0].astype(np.int64), table[..., 1]
    if shape.depth:
        counts = table[:, 0, 2].astype(np.int64).tolist()
        for output, tokens, logprobs, count in zip(outputs, ids.tolist(), logs.tolist(), counts, strict=True):
            output.tokens, output.logprobs = tokens[:count], logprobs[:count]
    else:
        for output, token, log in zip(outputs, ids[:, 0].tolist(), logs[:, 0].tolist(), strict=True):
            output.tokens[0], output.logprobs[0] = token, log
    if shape.top or np.isnan(logs).any():
        for job, output, lines in zip(jobs, outputs, table, strict=True):
            _complete(output, job, lines[: int(lines[0, 2]), 4:], shape.top)
    return outputs, int(table[:, 0, 3].sum())


def _complete(output: Output, job: Job, tops: np.ndarray, top: int) -> None:
    """`tops` has a line for each token that the job keeps."""
    if any(map(math.isnan, output.logprobs)):
        raise TrainingError(
            f"the model's logits are not finite after {len(job.text)} tokens of a text; "
            "its weights may have diverged, so try an earlier checkpoint"
        )
    for line in tops.tolist() if (wanted := job.request.top_logprobs) else ():
        pairs = zip(line[: min(wanted, top)], line[top:], strict=False)
        output.top_logprobs.append([(int(token), log) for token, log in pairs if log > -np.inf])
