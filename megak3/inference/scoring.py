"""Scores and continues texts under any layout, with no cache. All ranks call these with the same texts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megak3.engine.forward import forward_pass
from megak3.inference.generation import Sample
from megak3.inference.sampling import TOKEN, Sampling, uniforms
from megak3.kernels.backend import upload
from megak3.kernels.linear import linear
from megak3.kernels.packing import Packing
from megak3.kernels.sampling import pick
from megak3.layers import Batch
from megak3.model import Model
from megak3.parallel.collectives import all_gather

LOGITS_AT_ONCE = 2**25
ROWS_PER_STAGE = 4  # in one pass, which keeps a pipeline four fifths full

Text = tuple[int, ...]
Progress = Callable[[int, int], None]


class Score(NamedTuple):
    log_prob: float
    greedy: bool
    """Each of its tokens is the likeliest one."""


def score(
    model: Model,
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
    row_tokens: int,
    progress: Progress = lambda done, total: None,
) -> list[Score]:
    """Of each (context, continuation). Together they have at most `row_tokens` + 1 tokens."""
    counts = [len(continuation) for _, continuation in pairs]
    targets = torch.tensor([token for _, continuation in pairs for token in continuation], dtype=torch.int64)

    def read(logits: Tensor, places: Tensor) -> Tensor:
        wanted = upload(targets[places], logits.device)
        log_probs = logits.log_softmax(1).gather(1, wanted[:, None])[:, 0]
        return torch.stack([log_probs, (logits.argmax(1) == wanted).to(log_probs)], dim=1)

    texts = [(*context, *continuation)[:-1] for context, continuation in pairs]
    found = _read_logits(model, texts, counts, read, row_tokens, progress)
    return [Score(float(x[:, 0].sum()), bool(x[:, 1].all())) for x in found.split(counts)]


def extend_uncached(
    model: Model,
    samples: Sequence[Sample],
    row_tokens: int,
    stop: Collection[int],
    sampling: Sampling,
    vocabulary: int | None = None,
) -> None:
    """Add to each sample the token that `generate` would, by a pass over its whole text."""

    def read(logits: Tensor, places: Tensor) -> Tensor:
        p, own = sampling.probabilities(logits[:, :vocabulary]), [samples[n] for n in places.tolist()]
        chances = torch.from_numpy(uniforms([(x.key, len(x.tokens)) for x in own], TOKEN, 1)[:, 0])
        tokens = pick(p, upload(chances, p.device))[:, None]
        return torch.cat([tokens.double(), p.gather(1, tokens).log().double()], dim=1)

    texts = [(*sample.prompt, *sample.tokens) for sample in samples]
    found = _read_logits(model, texts, [1] * len(texts), read, row_tokens, lambda done, total: None)
    for sample, (token, log_prob) in zip(samples, found.tolist(), strict=True):
        sample.tokens.append(int(token))
        sample.log_probs.append(log_prob)
        sample.stopped = int(token) in stop


def _read_logits(
    model: Model,
    texts: Sequence[Text],
    counts: Sequence[int],
    read: Callable[[Tensor, Tensor], Tensor],
    row_tokens: int,
    progress: Progress,
) -> Tensor:
    """[sum of counts, 2]: `read(logits, places in the result)` for each text's last `count` positions."""
    mesh, total = model.mesh, 0
    wanted: dict[Text, list[range]] = defaultdict(list)  # the choices of a question often share one pass
    for text, count in zip(texts, counts, strict=True):
        if count:
            wanted[text].append(range(total, total := total + count))
    results = torch.zeros(total, 2, dtype=torch.float64, device=mesh.device)
    rows, at_once = _pack(wanted, row_tokens), mesh.dp.size * mesh.pp.size * ROWS_PER_STAGE
    for first in range(0, len(rows), at_once):
        part = rows[first : first + at_once]
        part += [[]] * (-len(part) % mesh.dp.size)
        grain = 64 * mesh.sequence.size
        length = min(row_tokens, -(-max(sum(map(len, row)) for row in part) // grain) * grain)
        own = part[mesh.dp.index :: mesh.dp.size]
        questions = [_positions(row, wanted) for row in own]

        def at_head(sources: list[Tensor], batch: Batch, questions: list[Tensor] = questions) -> None:
            positions, places = questions[int(batch.extras["row"][0])].unbind(1)
            step = max(1, LOGITS_AT_ONCE // model.config.vocab_size)
            hidden = model.head(sources, batch)
            for start in range(0, len(positions), step):
                logits = _logits(model, hidden, upload(positions[start : start + step], mesh.device))
                if mesh.sequence.index == 0:
                    at = places[start : start + step]
                    results[upload(at, mesh.device)] = read(logits, at).double()

        forward_pass(model, [_batch(row, number, length) for number, row in enumerate(own)], at_head)
        progress(min(len(rows), first + at_once), len(rows))
    mesh.world.all_reduce(results).wait()
    return results.cpu()


def _pack(texts: Iterable[Text], row_tokens: int) -> list[list[Text]]:
    """The longest come first, so that a lack of memory shows at once. The shortest fill the gaps."""
    left, rows = sorted(texts, key=len), []
    shortest = 0
    while len(left) > shortest:
        row = [left.pop()]
        room = row_tokens - len(row[0])
        while len(left) > shortest and len(left[-1]) <= room:
            row.append(left.pop())
            room -= len(row[-1])
        while len(left) > shortest and len(left[shortest]) <= room:
            row.append(left[shortest])
            room, shortest = room - len(row[-1]), shortest + 1
        rows.append(row)
    return rows


def _positions(row: list[Text], wanted: dict[Text, list[range]]) -> Tensor:
    """[count, 2]: a position in the row, and the place of its result."""
    pairs: list[tuple[int, int]] = []
    end = 0
    for text in row:
        end += len(text)
        pairs += [(end - places.stop + place, place) for places in wanted[text] for place in places]
    return torch.tensor(pairs, dtype=torch.int64).view(-1, 2)


def _batch(row: list[Text], number: int, length: int) -> Batch:
    ids = [token for text in row for token in text]
    tokens = torch.tensor(ids + [0] * (length - len(ids)))
    return Batch(tokens, tokens, Packing.padded(map(len, row), length), {"row": torch.full([length], number)})


def _logits(model: Model, hidden: Tensor, positions: Tensor) -> Tensor:
    """Over the whole vocabulary, at these positions of the row, whichever rank holds them."""
    mesh = model.mesh
    local = positions - mesh.sequence.index * len(hidden)
    states = hidden[local.clamp(0, len(hidden) - 1)].where(((local >= 0) & (local < len(hidden)))[:, None], 0)
    mesh.sequence.all_reduce(states).wait()
    return all_gather(linear(states, model.head.weight, wide_output=True).T.contiguous(), mesh.tp).T
