"""Divides the queries between two ways to attend.

Gathering reads only the kept keys, but pays several times as much for each. So the start of a document,
where a query keeps much of what it sees, goes through dense attention under a mask.
"""

from typing import NamedTuple

from megak3.kernels.sparse.selection import Selection

MOST_MASKED = 32768  # tokens in one masked call, which bounds its masks, keys and values
GATHERED_PAIRS = 2**21  # of queries and keys in one gathered call, which bounds its scratch memory


class Segment(NamedTuple):
    queries: Selection
    origin: int | None
    """Masked: where its first document begins. Tokens from there to its first query only fill the call."""


def gather_price(heads: int) -> float:
    """A gathered pair's time over a masked pair's. Moving its key costs the same for any number of heads."""
    return 3.5 + 324 / heads


def segments(selection: Selection, price: float) -> list[Segment]:
    """In order. A price of 0 gathers everything."""
    even = selection.row.tokens if selection.ids is None else min(price * selection.top_k, MOST_MASKED)
    spans: list[tuple[int, int, int | None]] = []
    for origin, start, stop in selection.documents():
        cut = max(start, min(stop, origin + int(even))) if price else start
        if origin < start < cut:  # the document began on an earlier rank
            dearer = (cut - origin) ** 2 / 2 > price * selection.part(start, cut).pairs()
            cut = start if dearer or cut - origin > MOST_MASKED else cut
        for first, last, begins in (start, cut, origin), (cut, stop, None):
            if first == last:
                continue
            if spans and _joins(spans[-1][2], begins, last):
                first, _, begins = spans.pop()
            spans.append((first, last, begins))
    return [Segment(selection.part(first, stop), origin) for first, stop, origin in spans]


def _joins(before: int | None, origin: int | None, stop: int) -> bool:
    if before is None or origin is None:
        return before is origin
    return stop - before <= MOST_MASKED
