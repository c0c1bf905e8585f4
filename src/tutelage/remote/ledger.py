"""The answers that a job has bought, kept from when they arrive until the job has handed them over."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import count

from tutelage.data.journal import InUse, Journal, lasting_journal, passing_journal
from tutelage.files import output_root
from tutelage.remote.cost import Cost
from tutelage.remote.wire import Json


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
        self.spent += cost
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
    """Without a `job` nothing is written. Equal jobs that run at once each get their own."""
    with ExitStack() as stack:
        for twin in count():
            try:
                place = output_root() / "purchases" / f"{job}-{twin}"
                opening = lasting_journal(place, {"job": job}, prompts * n) if job else passing_journal(prompts * n)
                journal = stack.enter_context(opening)
                break
            except InUse:
                continue
        yield Ledger(journal, n)
