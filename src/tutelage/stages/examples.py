"""Rendered examples, held in a memory-mapped file so that data may be larger than memory."""

import tempfile
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tutelage.files import writing
from tutelage.network.forest import Branch
from tutelage.render import Rendered


class Examples:
    """Each row's branches. On disk a token is one int32: its id, or the id's complement where it carries a loss."""

    def __init__(self, rows: Iterable[tuple[Sequence[Rendered], Iterable[bool]]], folder: Path) -> None:
        self._first_branch = array("q", [0])
        self._edges = array("q", [0])  # a branch's source, then its tokens
        self.labels = bytearray()  # whether each branch is a good answer
        self.losses: dict[str, int] = {}  # the rows that were cut or left out
        with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
            for branches, labels in rows:
                self.labels.extend(labels)
                for branch in branches:
                    tokens = np.array(branch.tokens, np.int32)
                    for run in (np.array(branch.source or (), np.int32), np.where(branch.trained, ~tokens, tokens)):
                        file.write(run.data)
                        self._edges.append(self._edges[-1] + len(run))
                self._first_branch.append(len(self._edges) // 2)
            file.flush()
            self._tokens = np.memmap(file, np.int32, "r") if self._edges[-1] else np.empty(0, np.int32)
        starts = np.array(self._edges[::2])
        self.longest = int(np.diff(starts).max(initial=0))
        self.longest_row = int(np.diff(starts[self._first_branch]).argmax()) if len(self) else 0

    def __len__(self) -> int:
        return len(self._first_branch) - 1

    def counts(self) -> dict[str, int]:
        scored = sum(int((part < 0).sum()) for part in np.array_split(self._tokens, 1 + len(self._tokens) // 2**24))
        return {"tokens": len(self._tokens), "loss_tokens": scored, "longest": self.longest, **self.losses}

    def place(self, row: int) -> slice:
        """Of the row's branches among all."""
        return slice(*self._first_branch[row : row + 2])

    def branches(self, rows: Iterable[int]) -> list[Branch]:
        return [self._branch(index) for row in rows for index in range(*self._first_branch[row : row + 2])]

    def _branch(self, index: int) -> Branch:
        start, middle, stop = self._edges[2 * index : 2 * index + 3]
        source, marked = np.array(self._tokens[start:middle], np.int64), np.array(self._tokens[middle:stop], np.int64)
        return Branch(np.maximum(marked, ~marked), source if len(source) else None, np.flatnonzero(marked < 0))
