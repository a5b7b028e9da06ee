"""Concepts and their relations. Each concept is a page of a corpus, and each path a question."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from megak3.environments.bm25 import Index, plain
from megak3.environments.files import records
from megak3.errors import ConfigError, DataError

_RELATIONS = ("main method", "usual benchmark", "oldest rival", "key assumption", "closest relative")
_KINDS = ("field", "branch", "topic", "technique")  # from coarse to fine
_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]


@dataclass(frozen=True)
class Concept:
    name: str
    text: str = ""
    relations: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each with its values: other concepts' names, or anything else."""

    @property
    def page(self) -> str:
        facts = [f"The {key} of {self.name}: {'; '.join(values)}." for key, values in self.relations.items()]
        return "\n".join(filter(None, [self.name, self.text, *facts]))


class ConceptGraph:
    def __init__(self, concepts: Sequence[Concept]) -> None:
        self.concepts = list(concepts)
        self._named = {plain(concept.name): concept for concept in concepts}

    @classmethod
    def read(cls, path: str | Path) -> "ConceptGraph":
        """From JSONL, with a concept's `name`, `text` and `relations` on each line."""
        concepts, places = [], dict[str, str]()
        for place, record in records(Path(path), ("name", "text", "relations")):
            try:
                concepts.append(concept := _concept(record))
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
            if (first := places.setdefault(plain(concept.name), place)) != place:
                raise DataError(f"{place}: the name {concept.name!r} is also at {first}; join the two")
        if not concepts:
            raise DataError(f"{path} has no concept; write one on each line")
        return cls(concepts)

    @classmethod
    def generate(cls, size: int, seed: int = 0) -> "ConceptGraph":
        """A DAG of made-up names, grown from coarse to fine, so that no model knows any of its facts."""
        if not 8 <= size <= 1_000_000:
            raise ConfigError(f"the graph's size={size} must be from 8 to 1,000,000")
        chance, base = random.Random(seed), len(_SYLLABLES)
        numbers = chance.sample(range(base**4), size)
        names = ["".join(_SYLLABLES[x // base**k % base] for k in range(4)).title() for x in numbers]
        concepts = []
        for n, name in enumerate(names):
            # Links go only a little way back, or all long paths would end in the first few concepts.
            earlier = chance.sample(range(max(0, n - 64), n), min(n, 3))
            keys = ["parent", *chance.sample(_RELATIONS, 2)]
            relations = {key: [names[k]] for key, k in zip(keys, earlier, strict=False)}
            kind = _KINDS[int(len(_KINDS) * (n / size) ** 0.5)]
            concepts.append(Concept(name, f"{name} is a {kind}.", relations))
        return cls(concepts)

    def find(self, name: str) -> Concept | None:
        """Whatever its case and spacing."""
        return self._named.get(plain(name))

    @cached_property
    def index(self) -> Index:
        return Index([concept.page for concept in self.concepts])


def _concept(record: dict[str, Any]) -> Concept:
    name, text, relations = record.get("name"), record.get("text") or "", record.get("relations") or {}
    if not (isinstance(name, str) and name.strip()):
        raise DataError(f"it needs a `name` that is text; it has {list(record)[:12]}")
    if not isinstance(text, str):
        raise DataError("its `text` must be a string")
    if not isinstance(relations, dict):
        raise DataError('its `relations` must be like {"author": "Ada Lovelace", "year": 1843}')
    known: dict[str, list[str]] = {}
    for key, given in relations.items():
        values = [x for x in (given if isinstance(given, list) else [given]) if x is not None]
        if any(isinstance(x, list | dict) for x in values):
            raise DataError(f"its relation {key!r} must be a name, a number or a list of them")
        # A table with gaps is exported with 1815.0 for 1815.
        values = [int(x) if isinstance(x, float) and x.is_integer() else x for x in values]
        texts = [" ".join(x.split()) if isinstance(x, str) else json.dumps(x) for x in values]
        known |= {key: list(filter(None, texts))} if any(texts) else {}
    return Concept(" ".join(name.split()), text, known)
