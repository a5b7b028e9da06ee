"""The kinds of question. Each offers candidates, and the document takes those that fit."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from megak3.data.records import Passage
from megak3.synthesis.names import VALUES_HEADING, Names
from megak3.synthesis.pieces import Piece, fingerprint, join
from megak3.synthesis.pool import Pool

LINKS = 3  # of a chain
PARTS = 4  # of a text whose order is asked for
_QUOTE, _LEAST = 48, 16  # the most characters in a quotation, and the fewest in one or in a part


class Question(NamedTuple):
    prompt: str
    answer: str
    evidence: Sequence[Piece]
    decoys: Sequence[Piece] = ()
    """Like the evidence but never asked about, so that the last answer is not the only one left."""
    unique: Sequence[str] = ()
    """Content that only one section may hold, or the question would have two answers."""
    shown: Sequence[Piece] = ()
    """What comes before the prompt."""


class Supply:
    """What one document is made from. It gives no stretch of text twice."""

    def __init__(self, pool: Pool, rng: random.Random, share: int) -> None:
        self.pool, self.rng, self.speller, self.names = pool, rng, pool.speller, Names(rng)
        self.share = share
        """The tokens that one question may take, with its evidence."""
        self._entries, self.spare = pool.shuffled(pool.texts, rng), deque[Piece]()

    def texts(self) -> Iterator[Piece]:
        yield from (piece for piece, _ in iter(lambda: next(self._entries, None), None))
        while self.spare:
            yield self.spare.popleft()

    def beginnings(self, limit: int) -> Iterator[Piece]:
        for text in self.texts():
            first, rest = self.speller.cut(text, limit)
            self.spare += [rest] if rest else []
            yield first

    def section(self, piece: Piece) -> tuple[str, Piece]:
        label = f"[{self.names.name()}]"
        return label, join([self.speller.text(f"\n\n{label}\n"), piece])

    def chain(self, links: int) -> tuple[str, str, list[Piece]]:
        """A key, its value, and the lines that lead from one to the other."""
        names = [*(self.names.name() for _ in range(links)), self.names.value()]
        lines = [self.speller.text(f"\n{names[n]}={names[n + 1]}\n") for n in range(links)]
        return names[0], names[-1], lines


def _chains(supply: Supply, links: int = LINKS) -> Iterator[Question]:
    while True:
        key, value, lines = supply.chain(links)
        yield Question(f"{key}=", value, lines, supply.chain(links)[2])


def _order(supply: Supply) -> Iterator[Question | None]:
    speller = supply.speller
    overhead = len(speller.text(f"The {PARTS - 1} sections after : " + "\n\n[WXZB]\n [WXZB]" * PARTS))
    for rest in supply.beginnings(max(supply.share - overhead, 2 * PARTS * _LEAST)):
        parts = []
        for left in range(PARTS, 0, -1):
            part, rest = speller.cut(rest, len(rest) // left)
            parts.append(part)
        texts = [max(speller.texts(part), key=len) for part in parts]
        if min(map(len, texts)) < _LEAST:
            yield None
            continue
        labels, sections = zip(*map(supply.section, parts), strict=True)
        prompt = f"The {PARTS - 1} sections after {labels[0]}: "
        yield Question(prompt, " ".join(labels[1:]), sections, unique=texts)


def _quotes(supply: Supply) -> Iterator[Question | None]:
    for piece in supply.beginnings(max(supply.share // 2, _QUOTE)):
        text = max(supply.speller.texts(piece), key=len)
        start = supply.rng.randint(0, max(0, len(text) - _QUOTE))
        quote = text[start : start + _QUOTE]
        if len(words := " ".join(quote.split(" ")[1:-1])) >= _LEAST:  # not all scripts have spaces
            quote = words
        label, section = supply.section(piece)
        yield Question(f'"{quote}" is in ', label, [section], unique=[quote]) if quote[_LEAST:] else None


def _images(supply: Supply) -> Iterator[Question | None]:
    entries = (piece for piece, _ in supply.pool.shuffled(supply.pool.pictured, supply.rng))

    def one_image(piece: Piece) -> Piece:
        """With the text that follows it."""
        start, stop, _ = supply.rng.choice([x for x in piece.pictures if len(x[2].frames) == 1])
        limit = max(stop - start, supply.share // 4)
        return supply.speller.cut(piece.part(start, len(piece)), limit)[0]

    for asked, other in zip(images := map(one_image, entries), images, strict=False):
        picture, (label, section) = asked.pictures[0][2], supply.section(asked)
        shown = supply.speller.passage(Passage("", True, [(0, picture)]))
        unique = [fingerprint(piece.pictures[0][2]) for piece in (asked, other)]
        yield Question(" is in ", label, [section], [supply.section(other)[1]], unique, [shown])


def _tasks(supply: Supply) -> Iterator[Question]:
    for context, (question, answer) in supply.pool.shuffled(supply.pool.tasks, supply.rng):
        label, section = supply.section(context)
        yield Question(f"{label} {question}\nAnswer: ", answer, [section])


class Kind(NamedTuple):
    questions: Callable[[Supply], Iterator[Question | None]]
    """None stands for a text that would not do."""
    heading: str
    labelled: bool = True
    """Every text is a section with a label."""
    needs: str = "more room"


KINDS = {
    "keys": Kind(lambda supply: _chains(supply, 1), VALUES_HEADING, labelled=False),
    "chains": Kind(_chains, VALUES_HEADING, labelled=False),
    "order": Kind(_order, "\n\nQuestions\n", needs="more room, or longer texts that differ"),
    "quotes": Kind(_quotes, "\n\nQuestions\n", needs="more room, or longer texts that differ"),
    "images": Kind(_images, "\n\nQuestions\n", needs="two images that differ, and room for three"),
    "tasks": Kind(_tasks, "\n\nQuestions\n", needs="a sub-task that fits, from --tasks"),
}
