"""Random keys, labels and values, which nothing but the document can tell."""

import random

_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"  # no vowels, and so no words
VALUES_HEADING = "\nValues\n"


def is_held_out(name: str) -> bool:
    """An eighth of the names belong to `eval`'s probes, and never to a training document."""
    return sum(name.encode()) % 8 == 0


class Names:
    """One document's. None is given twice."""

    def __init__(self, rng: random.Random, *, held_out: bool = False) -> None:
        self._rng, self._held_out, self._used = rng, held_out, set[str]()

    def name(self) -> str:
        size = 4 if len(self._used) < 10_000 else 7
        while True:
            name = "".join(self._rng.choices(_LETTERS, k=size))
            if is_held_out(name) == self._held_out and name not in self._used:
                self._used.add(name)
                return name

    def value(self) -> str:
        while (value := str(self._rng.randrange(1000, 10_000))) in self._used:
            pass
        self._used.add(value)
        return value
