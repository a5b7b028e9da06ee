"""Text that arrives token by token: what can be shown now, and what must wait for the next token."""

from collections.abc import Sequence

from megak3.data.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_LONGEST_WAIT = 16  # tokens; bytes that are no UTF-8 could keep a character open for ever


class Detokenizer:
    """Its pieces join to `tokenizer.decode` of all the ids, and none ends inside a character.

    Each token is decoded after the one before it, which may decide whether it begins with a space.
    `before` are the ids that the text continues.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._ids: list[int] = []
        self._context = self._shown = 0  # of `_ids`: tokens of context, and characters given out
        ends = (list(before[-count:]) for count in range(1, 5))
        self._restart(next((ids for ids in ends if _UNFINISHED not in self._decode(ids)), []))

    def add(self, token: int) -> str:
        self._ids.append(token)
        text, shown = self._decode(self._ids), self._shown
        whole = len(text.rstrip(_UNFINISHED))
        if whole == len(text):
            self._restart(self._ids[self._context :])
        elif len(self._ids) - self._context < _LONGEST_WAIT:
            self._shown = max(shown, whole)
        else:  # only the last character can still change, and it has at most three bytes
            whole = len(text) - 1
            self._restart(self._ids[-4:])
            self._shown -= 1
        return text[shown:whole]

    def flush(self, last: Sequence[int] = ()) -> str:
        """What was held back, and the text of the `last` tokens."""
        rest = self._decode([*self._ids, *last])[self._shown :]
        self._restart([])
        return rest

    def _restart(self, context: list[int]) -> None:
        self._ids, self._context, self._shown = context, len(context), len(self._decode(context))


class Until:
    """Lets text through up to the first of some marks, and holds back an end that may begin one.

    With `trim`, the whitespace before a mark goes with it.
    """

    def __init__(self, marks: Sequence[str], *, trim: bool = False) -> None:
        self._marks, self._trim = marks, trim
        self.found: str | None = None
        self.held = ""
        """Once a mark is found, all the text from there on."""

    def add(self, text: str) -> str:
        if not self._marks:
            return text
        self.held = text = self.held + text
        if self.found is not None:
            return ""
        # The mark that ends first, since the way the text came in pieces must not matter.
        if hits := [(at + len(x), at, x) for x in self._marks if (at := text.find(x)) >= 0]:
            _, cut, self.found = min(hits)
        else:
            cut = min((_partial(text, mark) for mark in self._marks), default=len(text))
        free = text[:cut].rstrip() if self._trim else text[:cut]
        self.held = text[len(free) :]
        return free


def _partial(text: str, mark: str) -> int:
    """Where an unfinished `mark` begins at the end of `text`, or else that end."""
    at = text.find(mark[0], max(0, len(text) - len(mark) + 1))
    while at >= 0 and not mark.startswith(text[at:]):
        at = text.find(mark[0], at + 1)
    return len(text) if at < 0 else at
