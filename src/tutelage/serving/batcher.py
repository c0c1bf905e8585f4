"""One thread that runs every client's answers together, whatever their options."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tutelage.engines.choosing import Chooser, Search
from tutelage.engines.native import NativeEngine
from tutelage.engines.padded import PaddedEngine
from tutelage.engines.requests import Completion, Request
from tutelage.errors import TutelageError

Likeliest = list[tuple[int, float]]
Step = tuple[Search, int]  # and how many tokens it had then


@dataclass(eq=False)
class Client:
    """One HTTP request's answers. `tell` is called in the engine's thread, with a step or an error."""

    requests: list[Request]
    chooser: Chooser
    kind: Any  # equal for clients whose choosers would choose alike
    likeliest: int
    is_streamed: bool
    tell: Callable[[Step | Exception], None] = lambda _: None
    has_left: bool = False
    alternatives: dict[int, list[Likeliest]] = field(default_factory=dict)  # for each token, by its request's id


class Batcher:
    """To the engine it is both the windows of requests and the chooser."""

    width = 1

    def __init__(self, engine: NativeEngine | PaddedEngine, most: int) -> None:
        self._engine, self._most = engine, most
        self._at_a_time = 16 if isinstance(engine, NativeEngine) else 128
        self._changed = threading.Condition()
        self._waiting: list[Request] = []
        self._owners: dict[int, Client] = {}  # of each request that waits or runs, by its id
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="tutelage-engine", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        """The answers that someone waits for."""
        with self._changed:
            return sum(not client.has_left for client in self._owners.values())

    def admit(self, client: Client) -> bool:
        with self._changed:
            if len(self) + len(client.requests) > self._most:
                return False
            self._forget_the_departed()
            self._owners |= dict.fromkeys(map(id, client.requests), client)
            self._waiting += client.requests
            self._changed.notify()
        return True

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def __iter__(self) -> "Batcher":
        return self

    def __next__(self) -> list[Request]:
        """The engine asks again at each step that has room, so this may go on after it has stopped."""
        with self._changed:
            self._forget_the_departed()
            # Few at a time, since the engine would still read the prompt of one that has left its queue.
            window, self._waiting = self._waiting[: self._at_a_time], self._waiting[self._at_a_time :]
        if window:
            return window
        raise StopIteration

    def advance(self, searches: Sequence[Search], logits: Tensor) -> list[list[int]]:
        groups: dict[Any, tuple[Client, list[int]]] = {}
        for line, search in enumerate(searches):
            client = self._owners[id(search.request)]
            if client.has_left or self._is_closed:
                _end(search)
                continue
            groups.setdefault(client.kind, (client, []))[1].append(line)
            if client.likeliest:
                best = logits[line].log_softmax(0).topk(min(client.likeliest, logits.shape[1]))
                found = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
                client.alternatives.setdefault(id(search.request), []).append(found)
        for client, lines in groups.values():
            own = [searches[line] for line in lines]
            try:
                client.chooser.advance(own, logits if len(lines) == len(searches) else logits[lines])
            except TutelageError as error:  # such as one client's schema, which must not end the others' answers
                for search in own:
                    self._fail(self._owners[id(search.request)], error)
                    _end(search)
        return [[0] * len(search.rows) for search in searches]

    def _forget_the_departed(self) -> None:
        for request in [each for each in self._waiting if self._owners[id(each)].has_left]:
            del self._owners[id(request)]
        self._waiting = [each for each in self._waiting if id(each) in self._owners]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if self._is_closed:
                    return
            try:
                for searches in self._engine.run(self, self):
                    self._report(searches)
            except Exception as error:
                with self._changed:
                    clients, self._owners, self._waiting = set(self._owners.values()), {}, []
                for client in clients:
                    self._fail(client, error)

    def _report(self, searches: list[Search]) -> None:
        for search in searches:
            client = self._owners[id(search.request)]
            if not search.rows:
                with self._changed:
                    del self._owners[id(search.request)]
            if not client.has_left and not self._is_closed and (client.is_streamed or not search.rows):
                client.tell((search, len(search.rows[0].token_ids) if search.rows else 0))

    def _fail(self, client: Client, error: Exception) -> None:
        if not client.has_left:
            client.has_left = True
            client.tell(error)


def _end(search: Search) -> None:
    if search.rows:  # with no tokens, so that the cache keeps only its prompt
        search.results, search.rows = [(0.0, Completion())], []
