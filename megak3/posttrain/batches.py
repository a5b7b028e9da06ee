"""Finished episodes to micro-batches, spread evenly over the replicas."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch

from megak3.inference.stages import largest
from megak3.kernels.packing import Packing
from megak3.layers import IGNORE, Batch
from megak3.parallel import Mesh
from megak3.posttrain.episode import Segment
from megak3.posttrain.exchange import to_each
from megak3.posttrain.task import image_of
from megak3.posttrain.teachers import Teachers


class Document(NamedTuple):
    """One context of an episode."""

    place: int
    """Of its episode, among all of the step's."""
    segment: Segment
    advantage: float
    reward: float
    domain: int
    """−1 unless it is its episode's last, so that each episode counts once."""
    teacher: int


Rows = Sequence[Sequence[Document]]


def spread(documents: Sequence[Document], mesh: Mesh) -> list[Document]:
    """This replica's share of all replicas' documents."""
    dp = mesh.dp
    if dp.size > 1:
        parcels = [_parcel([x for x in documents if x.place % dp.size == to]) for to in range(dp.size)]
        documents = [x for parcel in to_each(parcels, dp, mesh.device) for x in _opened(parcel)]
    return sorted(documents, key=lambda document: document.place)


def micro_batches(documents: Sequence[Document], size: int, mesh: Mesh) -> list[Sequence[Document]]:
    """All replicas get as many, if need be with nothing in them."""
    (most,) = largest([max(1, len(documents))], mesh.device, mesh.dp)
    return [documents[start : start + size] for start in range(0, most, size)]


def pack(documents: Sequence[Document], mesh: Mesh, route_shape: Sequence[int] | None = None) -> Batch:
    """Only what the model sampled has a target. `route_shape` is one token's, if routes are replayed."""
    lengths = [len(x.segment.tokens) - 1 for x in documents]
    starts, grain = [0, *accumulate(lengths)], mesh.sequence.size
    size = -(-max(1, starts[-1]) // grain) * grain
    tokens, targets = np.zeros(size, np.int64), np.full(size, IGNORE)
    extras = {name: np.zeros(size) for name in ("old_log_prob", "advantage", "reward")}
    extras["domain"], images = np.full(size, -1.0), []
    if route_shape:
        extras["routes"] = np.full((size, *route_shape), -1, np.int16)
    for document, start, length in zip(documents, starts, lengths, strict=False):
        segment = document.segment
        tokens[start : start + length] = segment.tokens[:-1]
        for first, log_probs in segment.turns:
            span = slice(start + first - 1, start + first - 1 + len(log_probs))
            targets[span] = segment.tokens[first : first + len(log_probs)]
            extras["old_log_prob"][span] = log_probs
            extras["advantage"][span], extras["reward"][span] = document.advantage, document.reward
        extras["domain"][start + length - 1] = document.domain
        images += [image_of(picture, start + at) for at, picture in segment.pictures]
        if route_shape and segment.routes:
            extras["routes"][start : start + length] = np.concatenate(segment.routes)
    columns = {name: torch.from_numpy(x) for name, x in extras.items()}
    packing = Packing.padded(lengths, size)
    return Batch(torch.from_numpy(tokens), torch.from_numpy(targets), packing, columns, images=images)


def with_reference(batches: list[Batch], rows: Rows, teachers: Teachers, path: str | Path) -> list[Batch]:
    found = teachers.log_probs(path, [pack(row, teachers.student.mesh) for row in rows])
    return [_with(batch, reference_log_prob=x) for batch, x in zip(batches, found, strict=True)]


def with_teachers(
    batches: list[Batch], rows: Rows, teachers: Teachers, paths: Sequence[str | Path]
) -> list[Batch]:
    """Each teacher runs on all ranks, which share its experts, and scores only its own documents."""
    mesh, scores = teachers.student.mesh, [torch.zeros(batch.packing.tokens).double() for batch in batches]
    places = [
        pair
        for row, batch, whole in zip(rows, batches, scores, strict=True)
        for pair in zip(row, whole.split(batch.packing.lengths), strict=False)
    ]
    (size,) = largest([max(map(len, rows))], mesh.device, mesh.dp) if paths else [0]
    for teacher, path in enumerate(paths):
        own = [(document, place) for document, place in places if document.teacher == teacher]
        if largest([len(own)], mesh.device, mesh.dp)[0]:
            parts = [pack(row, mesh) for row in micro_batches([x for x, _ in own], size, mesh)]
            pairs = zip(teachers.log_probs(path, parts), (x.packing.real_lengths for x in parts), strict=True)
            found = [
                x for whole, lengths in pairs for x in whole.split([*lengths, len(whole) - sum(lengths)])[:-1]
            ]
            for (_, place), score in zip(own, found, strict=True):
                place.copy_(score)
    return (
        [_with(x, teacher_log_prob=own) for x, own in zip(batches, scores, strict=True)] if paths else batches
    )


def _with(batch: Batch, **extras: torch.Tensor) -> Batch:
    return replace(batch, extras={**batch.extras, **extras})


def _parcel(documents: Sequence[Document]) -> bytes:
    text = json.dumps([[x.place, x.segment.stored(), *x[2:]] for x in documents]).encode()
    routes = {str(n): np.concatenate(x.segment.routes) for n, x in enumerate(documents) if x.segment.routes}
    return safetensors.numpy.save({"documents": np.frombuffer(text, np.uint8), **routes})


def _opened(parcel: bytes) -> list[Document]:
    arrays, documents = safetensors.numpy.load(parcel), []
    for n, (place, stored, *rest) in enumerate(json.loads(arrays["documents"].tobytes())):
        documents.append(Document(place, segment := Segment.opened(stored), *rest))
        segment.routes = [arrays[str(n)]] if str(n) in arrays else []
    return documents
