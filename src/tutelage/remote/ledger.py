"""The answers that a job has bought, kept from when they arrive until the job has handed them over."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from itertools import count
from pathlib import Path

from tutelage.data.journal import Journal, journal_path, lasting_journal, passing_journal
from tutelage.files import output_root
from tutelage.remote.cost import Cost
from tutelage.remote.wire import Json
from tutelage.slots import InUse

_undelivered = ContextVar[list[Path] | None]("undelivered", default=None)


class Ledger:
    def __init__(self, journal: Journal, n: int) -> None:
        self.journal, self._n = journal, n
        self._given_up: set[int] = set()  # in this call; earlier failures are tried again
        self.earlier = sum((Cost(**entry["cost"]) for entry in journal if "cost" in entry), self._in_vain())
        self.spent = Cost()

    def missing(self, index: int) -> list[int]:
        """The numbers of the answers that a prompt still needs."""
        places = enumerate(range(index * self._n, (index + 1) * self._n))
        return [number for number, place in places if place not in self.journal and place not in self._given_up]

    def answers(self, index: int) -> list[Json]:
        return [self.journal[index * self._n + number] for number in range(self._n)]

    def add(self, index: int, numbers: list[int], answers: list[Json], cost: Cost) -> None:
        """There may be fewer answers than were asked for."""
        for number, answer in zip(numbers, answers, strict=False):
            self._write(index, number, answer | ({"cost": asdict(cost)} if number == numbers[0] else {}))

    def give_up(self, index: int, numbers: list[int], reason: str) -> None:
        for number in numbers:
            self._write(index, number, {"text": "", "finish_reason": "error", "error": reason})

    def _write(self, index: int, number: int, answer: Json) -> None:
        place = index * self._n + number
        if "cost" in answer and "error" in answer:  # the entry will be replaced, and what it cost must stay
            self.journal.note("in vain", asdict(self._in_vain() + Cost(**answer.pop("cost"))))
        self.journal.add(place, answer, failed="error" in answer)
        self._given_up |= {place} if "error" in answer else set()

    def _in_vain(self) -> Cost:
        return Cost(**self.journal.notes.get("in vain", {}))


@contextmanager
def open_ledger(job: str | None, prompts: int, n: int) -> Iterator[Ledger]:
    """Without a `job` nothing is written. Equal jobs that run at once, or in one call, each get their own."""
    with ExitStack() as stack:
        for twin in count():
            place = output_root() / "purchases" / f"{job}-{twin}"
            if journal_path(place) not in (undelivered() or ()):
                with suppress(InUse):
                    size = prompts * n
                    journal = stack.enter_context(
                        lasting_journal(place, {"job": job}, size) if job else passing_journal(size)
                    )
                    break
        yield Ledger(journal, n)


def undelivered() -> list[Path] | None:
    """The ledgers that go when the outermost `delivering` block succeeds, if there is one."""
    return _undelivered.get()


@contextmanager
def delivering() -> Iterator[None]:
    """Around a call that can still fail after it has bought its answers."""
    if undelivered() is not None:
        yield
        return
    outside = _undelivered.set(paths := list[Path]())
    try:
        yield
    finally:
        _undelivered.reset(outside)
    for path in paths:
        path.unlink(missing_ok=True)
