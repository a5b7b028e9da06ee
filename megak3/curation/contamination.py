"""Finds the items of evaluation sets in documents."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from megak3.curation.documents import Place, read_values
from megak3.curation.settings import Evals, Removal
from megak3.curation.words import Text, hashed, ngrams
from megak3.data.inputs import find_files
from megak3.errors import DataError

LEAST_WORDS = 4  # a shorter item, such as "Paris", occurs in any number of innocent documents
_LEAST_ASIDE = 8  # and so does a choice such as "None of the above"
_QUESTIONS = {"question", "prompt", "problem", "query", "instruction", "input", "text"}


class EvalIndex:
    """Chinese and the like take two characters for each word of these counts."""

    def __init__(self, evals: Evals) -> None:
        self.places: list[Place] = []
        self.too_short = 0
        self.unused_fields = set(evals.fields)
        self.whole: dict[tuple[str, ...], int] = {}
        grams: dict[int, list[tuple[np.ndarray, int]]] = defaultdict(list)
        for path in find_files(evals.files, "*"):
            before = len(self.places)
            for place, record in _records(path, evals.fields):
                self.unused_fields.difference_update(record)
                for text, least in _items(place, record, evals.fields):
                    words, scale = text.words, 2 if text.unspaced else 1
                    if len(words) >= min(least * scale, evals.ngram * scale):
                        n = min(len(words), evals.ngram * scale)
                        grams[n].append((next(islice(ngrams(hashed(words)), n - 1, None)), len(self.places)))
                    elif least == LEAST_WORDS:
                        self.whole.setdefault(tuple(words), len(self.places))
                        self.too_short += 1
                    else:
                        continue
                    self.places.append(place)
            if len(self.places) == before:
                raise DataError(f"the evaluation set {path} holds no text; check --evals.fields")
        self.tables: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for n, found in grams.items():
            hashes = np.concatenate([own for own, _ in found])
            items = np.repeat([item for _, item in found], [len(own) for own, _ in found])
            order = np.argsort(hashes, kind="stable")
            self.tables[n] = hashes[order], items[order]

    def judge(self, text: Text) -> tuple[Removal, Place] | None:
        words = text.words
        if len(words) < 2 * LEAST_WORDS and (item := self.whole.get(tuple(words))) is not None:
            return Removal("decontamination", "eval-item", " ".join(words)), self.places[item]
        for n, grams in enumerate(islice(ngrams(hashed(words)), max(self.tables, default=0)), 1):
            if n in self.tables:
                hashes, items = self.tables[n]
                nearest = hashes.searchsorted(grams).clip(max=len(hashes) - 1)
                if (hits := hashes[nearest] == grams).any():
                    at = int(hits.argmax())
                    removal = Removal("decontamination", "eval-item", " ".join(words[at : at + n]))
                    return removal, self.places[items[nearest[at]]]
        return None


def _records(path: Path, fields: tuple[str, ...]) -> Iterator[tuple[Place, dict[str, Any]]]:
    """A table with no header has its first item in the place of the columns' names."""
    names: dict[str, Any] = {}
    for place, record in read_values(path):
        names |= record
        yield place, record
    if not fields and _QUESTIONS.isdisjoint(map(str.lower, names)):
        texts = map(Text, names)
        row = [x.raw for x in texts if (len(x.raw) // 2 if x.unspaced else len(x.raw.split())) >= LEAST_WORDS]
        yield Place(str(path), "line", 1), {"row": row}


def _items(place: Place, record: dict[str, Any], fields: tuple[str, ...]) -> Iterator[tuple[Text, int]]:
    """Each string to look for, with the fewest words at which it is looked for inside a document."""
    if record.keys() == {""}:  # a line of a text file
        fields = ("",)
    if fields and not record.keys() & set(fields):
        raise DataError(f"{place}: it has none of --evals.fields; choose among {list(record)[:12]}")
    texts = [(keys, Text(x)) for key in fields or record for keys, x in _strings(record.get(key), key)]
    texts = [(keys, text) for keys, text in texts if text.words]
    asked = {text for keys, text in texts if fields or (keys[0] in _QUESTIONS and "choices" not in keys)}
    asked = asked or set(sorted((text for _, text in texts), key=lambda text: len(text.words))[-1:])
    # One object may hold a whole set. A `text` inside it is more often an answer or a choice.
    asked |= {text for keys, text in texts if keys[-1] in _QUESTIONS and keys[-1] != "text"}
    return ((text, LEAST_WORDS if text in asked else _LEAST_ASIDE) for _, text in texts)


def _strings(value: Any, *keys: str) -> Iterator[tuple[list[str], str]]:
    """Each after the keys that lead to it, in lower case."""
    if isinstance(value, str):
        yield [key.lower() for key in keys], value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _strings(inner, *keys, key)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner, *keys)
