"""One call's requests: sent together, paced, tried again, and stopped as one."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_random_exponential

from tutelage.errors import InputError, RunError, TutelageError
from tutelage.options import BackendOptions
from tutelage.progress import say
from tutelage.remote.connection import Connection, awaited, started
from tutelage.remote.cost import Budget, Cost, Prices, priced
from tutelage.remote.counting import roughly
from tutelage.remote.faults import Failure, Forbidden, Rejection, Setback
from tutelage.remote.pacing import Weight
from tutelage.remote.wire import Json, text_of

Item = TypeVar("Item")
Result = TypeVar("Result")
USUAL_TIMEOUT = 600.0
BACKOFF = wait_random_exponential(multiplier=0.5, max=30)
_ATTEMPTS, _ATTEMPTS_AT_A_LIMIT = 8, 40
_FAILURES_IN_A_ROW = 16  # mean that the server is down, and not that these rows are at fault
_FIRST_WIDTH, _WIDTH, _WIDTH_WHEN_PACED = 4, 64, 512
_SECONDS_FOR_STRAGGLERS, _LONGEST_SILENT_WAIT = 30, 15


@dataclass(slots=True)
class Letter:
    path: str
    body: Json
    weight: Weight
    most_cost: float = 0


class _Halted(Exception):
    """Another request has stopped the call."""


class Traffic:
    def __init__(
        self,
        connection: Connection,
        options: BackendOptions,
        *,
        width: int | None = None,
        timeout: float | None = USUAL_TIMEOUT,
        prices: Prices | None = None,
        check_alive: Callable[[], None] | None = None,
    ) -> None:
        """Without a `width` it starts with a few requests, whose replies show the limits and what is refused."""
        self.connection, self._prices, self._check_alive = connection, prices, check_alive
        self._fixed_width, self._timeout = options.concurrency or width, options.timeout or timeout
        connection.pacer.requests.given = options.rpm or math.inf
        connection.pacer.tokens.given = options.tpm or math.inf
        self.budget = Budget(options.max_cost)
        self._turn, self._halted = asyncio.Lock(), asyncio.Event()
        self._answered = self._failed_in_a_row = 0
        self._quiet_until = 0.0

    def run(
        self, take: Callable[[], Item | None], work: Callable[[Item, Callable[[Result], None]], Awaitable[None]]
    ) -> Iterator[Result]:
        """What `work` emits for the items, until `take` has none and none is under way.

        An error stops new requests, and is raised once those that were sent, and so are paid for, have come back.
        """
        results: SimpleQueue[Any] = SimpleQueue()
        running: set[Future[None]] = set()
        error, deadline = None, None

        async def guarded(item: Item) -> None:
            try:
                await work(item, results.put)
            except _Halted:
                pass
            except Exception:
                self._halted.set()
                raise

        try:
            while True:
                while not self._halted.is_set() and len(running) < self._width() and (item := take()) is not None:
                    running.add(future := started(guarded(item)))
                    future.add_done_callback(results.put)
                if not running:
                    break
                try:
                    result = results.get(timeout=deadline and max(0, deadline - time.monotonic()))
                except Empty:
                    break
                if not isinstance(result, Future):
                    yield result
                    continue
                running.remove(result)
                if not error and (error := result.exception()):
                    deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
        finally:
            for future in running:
                future.cancel()
        if error:
            raise error

    async def send(self, letter: Letter, has_enough: Callable[[Json], bool] | None = None) -> tuple[Json, Cost]:
        """The reply, or with `has_enough` a stream, which is not tried again once it has begun."""
        received: list[str] = []

        def noting(event: Json) -> bool:
            received.extend(text_of(each) for each in event.get("choices") or ())
            return bool(has_enough and has_enough(event))

        async def attempt() -> tuple[Json, Cost]:
            try:
                return await self._attempt(letter, noting if has_enough else None, received)
            except Setback as setback:
                raise (Failure(str(setback)) if received else setback) from None

        try:
            found = await self.patiently(attempt)
        except Setback as setback:
            self._failed_in_a_row += 1
            if self._failed_in_a_row >= _FAILURES_IN_A_ROW:
                raise RunError(f"{self.connection.url} keeps failing: {setback}. Repeat the call later.") from None
            raise
        self._answered, self._failed_in_a_row = self._answered + 1, 0
        return found

    async def patiently(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        def setback_of(state: RetryCallState) -> Any:
            return state.outcome and state.outcome.exception()

        counts = {True: 0, False: 0}

        def is_hopeless(state: RetryCallState) -> bool:
            if self._check_alive:
                self._check_alive()
            counts[setback_of(state).is_limit] += 1
            return counts[False] >= _ATTEMPTS or counts[True] >= _ATTEMPTS_AT_A_LIMIT

        def wait(state: RetryCallState) -> float:
            seconds = setback_of(state).wait + BACKOFF(state)
            self._say_if_long(seconds, f"to try again after {setback_of(state)}")
            return seconds

        retry = retry_if_exception_type(Setback)
        return await AsyncRetrying(self._sleep, is_hopeless, wait, retry, reraise=True)(attempt)

    def call(self, request: Callable[[], Awaitable[Result]]) -> Result:
        """One of the SDK's own methods, from the caller's thread."""

        async def attempt() -> Result:
            with self.connection.explaining():
                return await request()

        try:
            return awaited(self.patiently(attempt))
        except Rejection as rejection:
            raise InputError(f"{self.connection.url} refused a batch: {rejection}. Leave batch out.") from None
        except Failure as failure:
            raise RunError(f"{self.connection.url} failed: {failure}. Repeat the call to go on.") from None

    def cost_of(self, letter: Letter, reply: Json, texts: list[str], *, batch: bool = False) -> Cost:
        usage = reply.get("usage") or {}
        if usage.get("prompt_tokens") is None or usage.get("completion_tokens") is None:
            texts = texts or list(map(text_of, reply.get("choices") or ()))
            guess = priced(self._prices, letter.weight.prompt, roughly("".join(texts)), batch=batch)
            return replace(guess, approximate=True)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        # Some servers count hidden reasoning in the total only.
        written = max(usage["completion_tokens"], (usage.get("total_tokens") or 0) - usage["prompt_tokens"])
        return priced(self._prices, usage["prompt_tokens"], written, cached, batch=batch)

    async def _attempt(
        self, letter: Letter, has_enough: Callable[[Json], bool] | None, received: list[str]
    ) -> tuple[Json, Cost]:
        pacer, budget = self.connection.pacer, self.budget
        async with self._turn:
            await self._sleep(0)
            while (wait := pacer.wait(letter.weight)) > 0 or not budget.has_room(letter.most_cost):
                self._say_if_long(wait, "to keep to the rate limit")
                await self._sleep(min(wait, 0.25) if wait > 0 else 0.01)  # a reply may shorten the wait
            ticket = pacer.send(letter.weight)
            budget.hold(letter.most_cost)
        spent: float | None = 0
        try:
            if has_enough:
                reply, headers = await self.connection.stream(letter.path, letter.body, self._timeout, has_enough)
            else:
                reply, headers = await self.connection.post(letter.path, letter.body, self._timeout)
            cost = self.cost_of(letter, reply, received)
            spent = letter.most_cost if cost.approximate else cost.total_cost or 0
        except Setback as setback:
            spent = None if setback.may_be_billed else 0
            if not setback.may_be_billed:
                pacer.refused(ticket)
            if setback.is_limit:
                pacer.turned_away(setback.wait, "token" in str(setback).lower())
            raise
        except (Rejection, TutelageError) as error:
            pacer.refused(ticket)
            if isinstance(error, Forbidden) and self._answered:  # so it is about this prompt, and not the key
                raise Rejection(str(error), None, False) from None
            raise
        finally:
            budget.settle(letter.most_cost, spent)
        pacer.answered(ticket, headers, None if cost.approximate else (cost.input_tokens, cost.output_tokens))
        return reply, cost

    async def _sleep(self, seconds: float) -> None:
        if seconds > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._halted.wait(), seconds)
        if self._halted.is_set():
            raise _Halted

    def _say_if_long(self, seconds: float, why: str) -> None:
        if seconds > _LONGEST_SILENT_WAIT and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + 60
            say(f"Waiting {seconds:.0f} s {why}.")

    def _width(self) -> int:
        widest = _WIDTH_WHEN_PACED if self.connection.pacer.knows_a_limit else _WIDTH
        return self._fixed_width or min(widest, _FIRST_WIDTH + 3 * self._answered)
