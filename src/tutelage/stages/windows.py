"""A tokenized corpus, cut into windows within which documents do not see each other."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tutelage.network.forest import Branch
from tutelage.render.running import RunningText


@dataclass(frozen=True)
class Windows:
    """Each document in `tokens` closes with the end token. The windows have every token as a target once."""

    tokens: np.ndarray
    text: RunningText
    seq_len: int
    offset: int = 0  # of the first window; the last ones go on from the corpus's beginning

    @property
    def width(self) -> int:
        """A window's targets."""
        return self.seq_len - len(self.text.prefix)

    @property
    def longest(self) -> int:
        return min(self.seq_len, len(self.tokens) + len(self.text.prefix)) + 1

    def __len__(self) -> int:
        return math.ceil(len(self.tokens) / self.width)

    def split(self, count: int) -> "tuple[Windows, Windows]":
        """All but the last `count`, and those."""
        edge = (len(self) - count) * self.width
        return replace(self, tokens=self.tokens[:edge]), replace(self, tokens=self.tokens[edge:])

    def counts(self) -> dict[str, int]:
        return {"tokens": len(self.tokens)}

    def branches(self, rows: Iterable[int]) -> list[Branch]:
        size, found = len(self.tokens), []
        for row in rows:
            start, stop = self.offset + row * self.width, self.offset + min((row + 1) * self.width, size)
            found += self._between(start, min(stop, size)) + self._between(max(start - size, 0), stop - size)
        return found

    def _between(self, start: int, stop: int) -> list[Branch]:
        if start >= stop:
            return []
        text, targets = self.text, np.array(self.tokens[start:stop], np.int64)
        before = int(self.tokens[start - 1]) if start else text.end
        edges = [0, *(np.flatnonzero(targets[:-1] == text.end) + 1), len(targets)]
        return [
            after(text.start if low or before == text.end else [*text.prefix, before], targets[low:high])
            for low, high in pairwise(edges)
        ]


def after(context: Sequence[int], targets: np.ndarray) -> Branch:
    return Branch(np.append(context, targets), None, np.arange(len(targets)) + len(context))
