"""An epoch of text as arithmetic, such that what is left of it can be cut into rows of another length."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from megak3.data.order import draw, shuffled

Span = tuple[int, int]  # a first token and a count

_WINDOWS = 16  # so at most this fraction of an epoch is left in scraps when the length changes


class Stream(NamedTuple):
    """Tokens in some order. `spans(start, count)` says where a stretch of them lies in the corpus."""

    size: int
    spans: Callable[[int, int], Iterator[Span]]


def _part(stream: Stream, first: int, stop: int) -> Stream:
    size = max(0, min(stop, stream.size) - first)
    return Stream(size, lambda start, count: stream.spans(first + start, count))


def _joined(streams: Sequence[Stream]) -> Stream:
    def spans(start: int, count: int) -> Iterator[Span]:
        for stream in streams:
            if (size := min(count, stream.size - start)) > 0:
                yield from stream.spans(start, size)
                count -= size
            start = max(0, start - stream.size)

    return Stream(sum(stream.size for stream in streams), spans)


def _shuffled(stream: Stream, cell: int, key: int) -> Stream:
    """Reorders whole cells of `cell` tokens. A last, shorter one stays last."""
    cells = stream.size // cell

    def spans(start: int, count: int) -> Iterator[Span]:
        while count:
            index, within = divmod(start, cell)
            size = min(count, cell - within)
            yield from stream.spans(
                (shuffled(index, cells, key) if index < cells else index) * cell + within, size
            )
            start, count = start + size, count - size

    return Stream(stream.size, spans)


class Epoch:
    """Rows that show `blocks`, which are runs of `block` consecutive tokens, and then `scraps`.

    Rows shorter than a block are shuffled within a window of blocks, one window after another. That leaves
    the later windows' blocks whole for longer rows.
    """

    def __init__(self, blocks: Stream, scraps: Sequence[Stream], block: int, seq_len: int, key: int) -> None:
        self.block, self._blocks, self._seq_len, self._key = block, blocks, seq_len, key
        self._window, windows = seq_len, [blocks]
        if block > seq_len and blocks.size:
            self._window *= -(-block // seq_len) * -(-blocks.size // (_WINDOWS * block))
            windows = [
                _shuffled(_part(blocks, at, at + self._window), seq_len, draw(key, seq_len, at))
                for at in range(0, blocks.size, self._window)
            ]
        self._stream = _joined([*windows, *scraps])
        self.rows = -(-self._stream.size // seq_len)

    @staticmethod
    def whole(tokens: int, seq_len: int, longest: int, key: int) -> "Epoch":
        """A corpus of `tokens`, from a random offset on, for rows that may grow to `longest`."""
        block = max(1, -(-longest // seq_len)) * seq_len
        size = tokens if block > seq_len else -(-tokens // seq_len) * seq_len
        ring = Stream(size, lambda start, count: iter([(key + start, count)]))
        return Epoch(_shuffled(ring, block, key), [], block, seq_len, key)

    def spans(self, row: int) -> list[Span]:
        """Their starts are not yet taken modulo the corpus's length. The last row reads on to its end."""
        merged: list[Span] = []
        at = row * self._seq_len
        found = min(self._seq_len, self._stream.size - at)
        for start, count in self._stream.spans(at, found):
            follows = merged and sum(merged[-1]) == start
            merged.append((start - (before := merged.pop()[1] if follows else 0), before + count))
        return [*merged[:-1], (merged[-1][0], merged[-1][1] + self._seq_len - found)]

    def rest(self, rows: int, seq_len: int) -> "Epoch":
        """The tokens that the first `rows` rows do not show."""
        blocks, *scraps = self._left(rows)
        return Epoch(blocks, scraps, self.block, seq_len, self._key)

    def unshown(self, rows: int) -> Iterator[Span]:
        """The same tokens, as spans."""
        left = _joined(self._left(rows))
        return left.spans(0, left.size)

    def _left(self, rows: int) -> list[Stream]:
        """The untouched blocks, and then the scraps."""
        used, blocks, stream = rows * self._seq_len, self._blocks, self._stream
        cut = min(-(-used // self._window) * self._window, blocks.size)
        scraps = [_part(stream, used, cut), _part(stream, max(used, blocks.size), stream.size)]
        return [_part(blocks, cut, blocks.size), *scraps]
