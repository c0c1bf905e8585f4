"""A batch as one flat run of tokens, in which whatever its branches have in common stands once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


@dataclass(slots=True)
class Branch:
    """One whole sequence: what the decoder reads, what the encoder reads, and which tokens are scored."""

    tokens: Ids
    source: Ids | None = None
    scored: Ids = field(default_factory=lambda: np.empty(0, np.int64))  # positions in `tokens`, never 0

    def order(self) -> tuple[bytes, bytes]:
        """A sort key under which branches that share the most are neighbours."""
        return (b"" if self.source is None else self.source.tobytes(), self.tokens.tobytes())


def predicting(branches: Sequence[Branch]) -> list[Branch]:
    """Without the last scored token and what follows it, which predict nothing."""
    return [Branch(branch.tokens[: branch.scored[-1]], branch.source) for branch in branches]


@dataclass(slots=True)
class Span:
    """Flat positions `start` to `stop`, and the flat positions or cache slots that they attend to, in order."""

    start: int
    stop: int
    keys: Ids

    def __len__(self) -> int:
        return self.stop - self.start


class Run:
    """Flat tokens, cut into spans. A span continues the positions of the ancestors that it sees."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.size = 0
        self._tokens: list[Ids] = []

    def add(self, tokens: Ids, ancestors: Ids) -> Ids:
        """Append what `ancestors` do not cover of `tokens`; return the flat position of every token."""
        new = tokens[len(ancestors) :]
        path = np.concatenate([ancestors, np.arange(self.size, self.size + len(new))])
        if len(new):
            self.add_span(new, path)
        return path

    def add_span(self, tokens: Ids, keys: Ids) -> None:
        self.spans.append(Span(self.size, self.size + len(tokens), keys))
        self._tokens.append(tokens)
        self.size += len(tokens)

    def tokens(self) -> Ids:
        return np.concatenate(self._tokens)

    def positions(self) -> Ids:
        return np.concatenate([np.arange(len(span.keys) - len(span), len(span.keys)) for span in self.spans])


class Forest:
    """Branches merged by their common prefixes. An encoder sees both ways, so it shares only whole inputs."""

    def __init__(self, branches: Sequence[Branch]) -> None:
        self.decoder, self.encoder = Run(), Run()
        self.cross: list[Span] = []  # the decoder's spans, with the encoder's positions as keys
        nothing = np.empty(0, np.int64)
        self.paths = [nothing] * len(branches)
        self.source_paths = [nothing] * len(branches)

        keys = [branch.order() for branch in branches]
        last = None
        for index in sorted(range(len(branches)), key=keys.__getitem__):
            branch, ancestors = branches[index], nothing
            if last is not None and keys[last][0] == keys[index][0]:
                ancestors = self.paths[last][: common_length(branches[last].tokens, branch.tokens)]
                self.source_paths[index] = self.source_paths[last]
            elif branch.source is not None:
                self.source_paths[index] = self.encoder.add(branch.source, nothing)
            start = self.decoder.size
            self.paths[index] = self.decoder.add(branch.tokens, ancestors)
            if branch.source is not None and self.decoder.size > start:
                self.cross.append(Span(start, self.decoder.size, self.source_paths[index]))
            last = index

    def __len__(self) -> int:
        return self.decoder.size + self.encoder.size


def common_length(first: Ids, second: Ids) -> int:
    shorter = min(len(first), len(second))
    differing = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differing[0]) if len(differing) else shorter
