"""Buying each answer of a job once: from the ledger, through batches, or by a request of its own."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from tutelage.errors import RunError
from tutelage.progress import counted, say
from tutelage.remote.batches import Batches
from tutelage.remote.cost import Cost
from tutelage.remote.faults import Failure, Rejection
from tutelage.remote.ledger import Ledger
from tutelage.remote.orders import Ask, Order, OrderForm
from tutelage.remote.traffic import Traffic
from tutelage.remote.wire import Json

_SAME_REFUSALS = 32
_Outcome = tuple[Order, tuple[Json, Cost] | Failure | None]  # None: to be asked again in another form


class Purchase:
    def __init__(self, traffic: Traffic, form: OrderForm, ledger: Ledger) -> None:
        self._traffic, self._form, self._ledger = traffic, form, ledger
        traffic.budget.used = ledger.earlier.total_cost or 0

    def answers(self, asks: Callable[[], Iterable[Ask]]) -> Iterator[tuple[Ask, list[Json]]]:
        ledger = self._ledger

        def open_asks() -> Iterator[Ask]:
            return (ask for ask in asks() if ledger.missing(ask.index))

        if ledger.journal.done:
            say(f"{counted(ledger.journal.done, 'answer')} of this job were bought before, in {ledger.journal.path}.")
        batches = Batches(self._traffic, self._form, ledger)
        batches.collect()  # also without batch=True, as those are paid for
        if self._form.options.batch:
            self._in_batches(batches, open_asks)
        if ledger.journal.done or ledger.journal.failed:
            yield from ((ask, ledger.answers(ask.index)) for ask in asks() if not ledger.missing(ask.index))
        yield from ((ask, ledger.answers(ask.index)) for ask in self._directly(open_asks()))

    def _in_batches(self, batches: Batches, open_asks: Callable[[], Iterator[Ask]]) -> None:
        ledger = self._ledger
        # One prompt goes directly, so that a refused option shows now and not tomorrow.
        deque(self._directly(islice(open_asks(), 1)), 0)
        while True:
            before = ledger.journal.done, batches.most_at_once
            batches.submit(order for ask in open_asks() for order in self._form.orders(ask, ledger.missing(ask.index)))
            if not batches.collect() or (ledger.journal.done, batches.most_at_once) == before:
                break
        for ask in open_asks():
            ledger.give_up(ask.index, ledger.missing(ask.index), batches.last_error)

    def _directly(self, asks: Iterator[Ask]) -> Iterator[Ask]:
        """Each prompt, once none of its answers is missing."""
        ledger, form, waiting = self._ledger, self._form, deque[Order]()
        refusals = Counter[str]()

        def take() -> Order | None:
            if not waiting and (ask := next(asks, None)):
                waiting.extend(form.orders(ask, ledger.missing(ask.index)))
            return waiting.popleft() if waiting else None

        for order, outcome in self._traffic.run(take, self._send):
            index, left = order.ask.index, order.numbers
            if isinstance(outcome, Failure):
                refusals[str(outcome)] += 1
                if refusals[str(outcome)] == _SAME_REFUSALS and not ledger.journal.done:
                    raise RunError(f"The first {_SAME_REFUSALS} requests all failed: {outcome}.")
                ledger.give_up(index, left, str(outcome))
                left = []
            elif outcome:
                ledger.spent += outcome[1]  # even if the reply turns out to be of no use
                answers = form.answers(outcome[0])
                ledger.add(index, left, answers, outcome[1])
                if left := left[len(answers) :]:  # some servers ignore n
                    form.refused.add("n")
            waiting.extend(form.orders(order.ask, left))
            if not ledger.missing(index):
                yield order.ask

    async def _send(self, order: Order, emit: Callable[[_Outcome], None]) -> None:
        letter = self._form.letter(order)
        try:
            emit((order, await self._traffic.send(letter)))
        except Failure as failure:
            is_mended = isinstance(failure, Rejection) and self._form.adapts_to(failure, letter.body)
            emit((order, None if is_mended else failure))
