"""One document: evidence at spread depths, the user's texts in between, and the questions at the end."""

import random
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from megak3.errors import DataError
from megak3.synthesis.kinds import KINDS, Kind, Question, Supply
from megak3.synthesis.pieces import Piece, join
from megak3.synthesis.pool import Pool

_ATTEMPTS = 20
_TRIES = 20  # candidates that may be turned down, and texts whose image is too large for the last gap
_SCRAP = 12  # a cut makes no section of fewer tokens, which could follow any other


def evidence_room(length: int) -> int:
    """What the questions, their evidence and their decoys may take of a document."""
    return length * 3 // 4


def make_document(
    pool: Pool, kind_name: str, length: int, questions: int, rng: random.Random
) -> tuple[Piece, list[dict[str, Any]]]:
    """At most `length` tokens with its end, and where each answer and its evidence lie."""
    for _ in range(_ATTEMPTS - 1):  # one unlucky draw of texts must not end a long job
        with suppress(DataError):
            return _attempt(pool, kind_name, length, questions, rng)
    return _attempt(pool, kind_name, length, questions, rng)


def _attempt(
    pool: Pool, kind_name: str, length: int, questions: int, rng: random.Random
) -> tuple[Piece, list[dict[str, Any]]]:
    kind, speller = KINDS[kind_name], pool.speller
    heading = speller.text(kind.heading)
    room = evidence_room(length) - len(heading)
    supply = Supply(pool, rng, room // questions)
    chosen = _choose(kind, supply, questions, room)
    if not chosen:
        raise DataError(
            f"no question of the kind `{kind_name}` could be made: it needs {kind.needs}. "
            f"Raise --length {length}, or leave that kind out of --kinds"
        )
    rng.shuffle(chosen)
    planted = [piece for question in chosen for piece in (*question.evidence, *question.decoys)]
    rng.shuffle(planted)
    filler = _Filler(supply, kind.labelled, [x for question in chosen for x in question.unique])
    between = length - 1 - len(heading) - sum(_cost(question, supply) for question in chosen)

    pieces: list[Piece] = []
    places, at = {}, 0
    for number, piece in enumerate(planted):
        # One piece in each equal stretch, and none in the last tenth before the questions.
        depth = (number + rng.random()) / len(planted)
        pieces += [gap := filler.up_to(int(depth * (between - length // 10))), piece]
        at += len(gap) + len(piece)
        places[id(piece)] = [at - len(piece), at]
    pieces += [filler.up_to(between, at_space=False), heading]
    at, records = sum(map(len, pieces)), []
    for question in chosen:
        line, answer = speller.line(question.prompt, question.answer)
        pieces += [*question.shown, line]
        at += sum(map(len, question.shown))
        records.append(
            {"prompt": question.prompt, "answer": question.answer}
            | {"answer_at": [at + answer.start, at + answer.stop]}
            | {"evidence": [places[id(piece)] for piece in question.evidence]}
        )
        at += len(line)
    return join([*pieces, Piece(np.array([speller.tokenizer.eos_id]))]), records


def _cost(question: Question, supply: Supply) -> int:
    line, _ = supply.speller.line(question.prompt, question.answer)
    return sum(map(len, (*question.evidence, *question.decoys, *question.shown, line)))


def _choose(kind: Kind, supply: Supply, count: int, room: int) -> list[Question]:
    chosen: list[Question] = []
    contents: list[str] = []
    for question in filter(None, islice(kind.questions(supply), count + _TRIES)):
        if (cost := _cost(question, supply)) > room:
            continue
        if question.unique:
            own = [supply.speller.content(piece) for piece in (*question.evidence, *question.decoys)]
            if any(sum(x in content for content in (*contents, *own)) != 1 for x in question.unique):
                continue
            if any(x in content for earlier in chosen for x in earlier.unique for content in own):
                continue
            contents += own
        chosen.append(question)
        room -= cost
        if len(chosen) == count:
            break
    return chosen


class _Filler:
    """The texts between the evidence. One that is cut goes on in the next gap."""

    def __init__(self, supply: Supply, labelled: bool, avoid: list[str]) -> None:
        self._supply, self._labelled, self._avoid = supply, labelled, avoid
        self._nothing = self._open = Piece(np.zeros(0, np.int32))
        self._texts, self._given = supply.texts(), 0

    def up_to(self, total: int, *, at_space: bool = True) -> Piece:
        """What brings the tokens of all gaps so far as near to `total` as it can."""
        pieces, speller, misses = [self._nothing], self._supply.speller, 0
        while self._given < total and misses < _TRIES:
            head = self._nothing if self._open else speller.text("\n\n")
            head = self._supply.section(self._nothing)[1] if self._labelled else head
            if (room := total - self._given - len(head)) < (_SCRAP if self._labelled else 1):
                break
            piece, self._open = speller.cut(self._open or self._next(), room, at_space=at_space)
            if piece:
                pieces += [head, piece]
                self._given += len(head) + len(piece)
            is_cut = bool(self._open)
            if self._labelled and len(self._open) < _SCRAP:
                self._open = self._nothing
            if is_cut and (at_space or not self._open.pictures):
                break
            if is_cut:  # the last gap cannot leave its room to a later one, so it tries another text
                self._open, misses = self._nothing, misses + 1
        return join(pieces)

    def _next(self) -> Piece:
        for text in self._texts:
            content = self._supply.speller.content(text) if self._avoid else ""
            if not any(x in content for x in self._avoid):
                return text
        raise DataError(
            f"the texts ({self._supply.pool.tokens:,} tokens) are too few, or too alike, to fill a document "
            "without repeating one; give more FILES, or lower --length"
        )
