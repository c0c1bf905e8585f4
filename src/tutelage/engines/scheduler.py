"""Continuous batching: which searches run, and in which slots. It holds no tensors."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tutelage.engines.choosing import Search
from tutelage.engines.prefixes import Prefixes
from tutelage.engines.requests import Request
from tutelage.network.cached import Placed
from tutelage.network.forest import Branch, Ids

_STEPS_AHEAD = 32  # that the running rows must have room for before another joins
_JOINING_SHARE = 8  # new rows wait until one place in so many is free, as each admission is a pass of its own


class Scheduler:
    """Where memory runs short, the newest search gives up its slots and later runs its tokens again as a prompt."""

    def __init__(self, windows: Iterable[Sequence[Request]], prefixes: Prefixes, most_rows: int, width: int) -> None:
        self._windows, self._prefixes, self._width = iter(windows), prefixes, width
        self._most = max(1, most_rows // width)
        self._waiting: deque[Search] = deque()
        self._paths: dict[Search, list[Ids]] = {}  # of each running search's rows; the oldest search first
        self._sources: dict[Search, Ids] = {}

    def admit(self) -> tuple[list[Search], list[Placed]]:
        """The searches that start or resume now, and their rows as prompts."""
        searches: list[Search] = []
        placed: list[Placed] = []
        if (self._most - len(self._paths)) * _JOINING_SHARE < self._most:
            return searches, placed
        while len(self._paths) < self._most and self._has_waiting():
            search = self._waiting[0]
            ahead = (len(self._paths) + 1) * self._width * min(_STEPS_AHEAD, search.request.max_tokens)
            written = sum(len(row.token_ids) + 1 for row in search.rows[1:])
            first, *others = (_so_far(search.request.prompt, row.token_ids) for row in search.rows)
            # One search always runs, even beyond the budget.
            found = self._prefixes.place(first, self._prefixes.room - ahead - written if self._paths else math.inf)
            if found is None:
                break
            rows = [found, *filter(None, (self._prefixes.place(branch, math.inf) for branch in others))]
            self._paths[search], self._sources[search] = [row.slots for row in rows], found.source_slots
            for row in rows[1:]:  # a search holds its source once
                self._prefixes.release(row.source_slots)
            searches.append(self._waiting.popleft())
            placed += rows
        return searches, placed

    def step(self) -> tuple[list[Search], list[Ids], list[Ids]]:
        """The running searches, and for each row its path, which ends in a new slot, and its source's."""
        while len(self._paths) > 1 and self._prefixes.room < len(self._paths) * self._width:
            newest = next(reversed(self._paths))
            self._leave(newest, [row.token_ids for row in newest.rows])
            self._waiting.appendleft(newest)
        new = iter(self._prefixes.take(sum(map(len, self._paths.values())))[:, None])
        for paths in self._paths.values():
            paths[:] = [np.concatenate([path, next(new)]) for path in paths]
        sources = [self._sources[search] for search, paths in self._paths.items() for _ in paths]
        return list(self._paths), [path for paths in self._paths.values() for path in paths], sources

    def follow(self, searches: Sequence[Search], parents: Sequence[list[int]]) -> None:
        """After the rows of `searches` have each been given a token."""
        for search, continued in zip(searches, parents, strict=True):
            old = self._paths[search]
            if not continued:  # the slots of a sample hold its answer, which a chat's next turn repeats
                self._leave(search, [search.results[0][1].token_ids] if self._width == 1 else [])
            elif continued != list(range(len(old))):
                self._paths[search] = [old[parent] for parent in continued]
                for path in self._paths[search]:
                    self._prefixes.hold(path)
                for path in old:
                    self._prefixes.release(path)

    def abandon(self) -> None:
        for search in list(self._paths):
            self._leave(search, [])

    def _leave(self, search: Search, answers: list[list[int]]) -> None:
        paths, source, prompt = self._paths.pop(search), self._sources.pop(search), search.request.prompt
        for answer, path in zip(answers, paths, strict=False):
            self._prefixes.keep(_so_far(prompt, answer[:-1]), path, source, len(prompt.tokens))
        for slots in (*paths, source):
            self._prefixes.release(slots)

    def _has_waiting(self) -> bool:
        if not self._waiting and (window := next(self._windows, None)):
            self._prefixes.expect(request.prompt for request in window)
            self._waiting.extend(_neighbours_together(window))
        return bool(self._waiting)


def _neighbours_together(window: Sequence[Request]) -> Iterator[Search]:
    prompts = {id(request.prompt): request.prompt for request in window}  # samples of one prompt share it
    orders = {identity: prompt.order() for identity, prompt in prompts.items()}
    return map(Search, sorted(window, key=lambda request: orders[id(request.prompt)]))


def _so_far(prompt: Branch, answer: list[int]) -> Branch:
    return Branch(np.append(prompt.tokens, answer), prompt.source) if answer else prompt
