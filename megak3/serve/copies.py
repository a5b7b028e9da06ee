"""Which copy of the model takes a request. Each data-parallel copy has a cache of its own."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate

_BLOCK = 128  # tokens between the hashes of a prompt
_REMEMBERED = 1 << 19  # hashes
_SLACK = 8  # requests


class Copies:
    """The copy that saw the longest start of the prompt, unless it is much busier than the idlest."""

    def __init__(self, count: int) -> None:
        self._loads, self._homes = [0] * count, dict[int, int]()  # the latter by ticket
        self._seen = OrderedDict[int, int]()

    def place(self, ticket: int, prompt: Sequence[int]) -> int:
        loads = self._loads
        blocks = (tuple(prompt[end - _BLOCK : end]) for end in range(_BLOCK, len(prompt) + 1, _BLOCK))
        hashes = [*accumulate(blocks, lambda *pair: hash(pair), initial=0)][1:] if loads[1:] else []
        idlest = loads.index(min(loads))
        copy = next((self._seen[x] for x in reversed(hashes) if x in self._seen), idlest)
        if loads[copy] > 1.5 * loads[idlest] + _SLACK:
            copy = idlest
        for key in hashes:
            self._seen[key] = copy
            self._seen.move_to_end(key)
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        loads[copy] += 1
        self._homes[ticket] = copy
        return copy

    def release(self, ticket: int) -> int | None:
        """The copy that had it, if it has not been released yet."""
        if (copy := self._homes.pop(ticket, None)) is not None:
            self._loads[copy] -= 1
        return copy
