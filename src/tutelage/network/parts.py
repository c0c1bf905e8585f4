"""Cutting a batch into parts that fit in memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
_REPEATED_WORK = 1.15
_MOST_REACH = 16  # items that an edge may move by


def cut(
    items: Sequence[Item], footprint: Callable[[Sequence[Item]], int], preferred: int, limit: int | None = None
) -> list[Sequence[Item]]:
    """Consecutive, balanced parts of about `preferred` tokens.

    A part stays larger, up to `limit`, where cutting it would repeat a long shared prefix. One item is never cut.
    """
    total = footprint(items)
    limit = 8 * preferred if limit is None else limit
    preferred = min(preferred, limit)
    if total <= preferred or len(items) == 1:
        return [items]
    count = min(len(items), -(-total // max(1, preferred)))
    sizes = np.array([footprint([item]) for item in items])
    middles = sizes.cumsum() - sizes / 2
    for number in dict.fromkeys([count, 2]):
        nearest = np.searchsorted(middles, sizes.sum() * np.arange(1, number) / number).clip(1, len(items) - 1)
        reach = min(len(items) // number // 8, _MOST_REACH)
        edges = [0, *sorted({_cheapest_edge(items, footprint, sizes, edge, reach) for edge in nearest}), len(items)]
        parts = [items[edges[index] : edges[index + 1]] for index in range(len(edges) - 1)]
        if sum(map(footprint, parts)) <= total * _REPEATED_WORK:
            break
    else:
        if total <= limit:
            return [items]
    # A balanced part a little over the preferred size is better left whole than halved.
    roomy = min(limit, preferred * 5 // 4)
    return [
        piece
        for part in parts
        for piece in ([part] if footprint(part) <= roomy else cut(part, footprint, preferred, limit))
    ]


def _cheapest_edge(
    items: Sequence[Item], footprint: Callable[[Sequence[Item]], int], sizes: np.ndarray, edge: int, reach: int
) -> int:
    """The nearest of those within `reach` at which neighbours share least, since both parts compute that."""
    near = range(max(1, edge - reach), min(len(items), edge + reach + 1))
    return min(near, key=lambda at: (sizes[at - 1] + sizes[at] - footprint(items[at - 1 : at + 1]), abs(at - edge)))
