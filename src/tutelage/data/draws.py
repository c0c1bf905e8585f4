"""Seeded choices of row indices: shuffles, splits and mixtures."""

import math
import random
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from tutelage.errors import InputError


def shuffled(indices: Iterable[int], seed: int) -> Sequence[int]:
    order = array("q", indices)
    random.Random(seed).shuffle(order)
    return order


def split_groups(keys: Sequence[int], fraction: float, seed: int) -> tuple[Sequence[int], Sequence[int]]:
    """The rest and the fraction, each in its first order, with the rows of one key all on one side."""
    sizes = Counter(keys)
    groups = list(sizes)
    random.Random(seed).shuffle(groups)
    room, held = round(fraction * len(keys)), set()
    for key in groups:
        if sizes[key] <= room:
            held.add(key)
            room -= sizes[key]
    others = [key for key in groups if key not in held]
    if room and len(others) > 1:  # every other group overshoots; the smallest may still come closer
        smallest = min(others, key=sizes.__getitem__)
        if not held or sizes[smallest] < 2 * room:
            held.add(smallest)
    rest, chosen = array("q"), array("q")
    for index, key in enumerate(keys):
        (chosen if key in held else rest).append(index)
    return rest, chosen


def mixture(lengths: Sequence[int], weights: Sequence[float], seed: int) -> Sequence[int]:
    """As many indices as the tables have rows together, counted end to end and shared out by weight."""
    if len(weights) != len(lengths) or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise InputError(f"Give one weight for each of the {len(lengths)} data sets: none negative, not all zero.")
    generator, indices = random.Random(seed), array("q")
    bounds = [0, *(round(sum(lengths) * weight / sum(weights)) for weight in accumulate(weights))]
    for (start, end), (low, high) in zip(pairwise([0, *accumulate(lengths)]), pairwise(bounds), strict=True):
        # No row is repeated before all have been used.
        passes, remainder = divmod(high - low, end - start)
        indices.extend(array("q", range(start, end)) * passes)
        indices.extend(generator.sample(range(start, end), remainder))
    generator.shuffle(indices)
    return indices
