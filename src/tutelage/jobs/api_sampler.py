"""Sampling from an API model: each answer is bought once, and is then cut and parsed as an engine's would be."""

import json
from bisect import bisect_right
from collections.abc import Callable, Container, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import xxhash

from tutelage.data import Conversation
from tutelage.data.values import to_canonical_json
from tutelage.engines.requests import Completion
from tutelage.errors import RunError, located
from tutelage.jobs.answerer import Job
from tutelage.jobs.answers import before_stop
from tutelage.jobs.sampler import Finished, Prompts, Sampler
from tutelage.jobs.seeds import Seeds
from tutelage.options import GenerateOptions
from tutelage.options.backends import OUTSIDE_IDENTITY
from tutelage.progress import Progress, say
from tutelage.remote.cost import Cost, dollars
from tutelage.remote.faults import Failure, Rejection, Unsupported
from tutelage.remote.ledger import open_ledger, undelivered
from tutelage.remote.orders import Ask, Order, OrderForm
from tutelage.remote.purchase import Purchase
from tutelage.remote.traffic import Traffic
from tutelage.remote.wire import Json, read_choice, text_of
from tutelage.render.messages import Tools
from tutelage.render.reading import without_begun_stop
from tutelage.store.manifest import digest

if TYPE_CHECKING:
    from tutelage.jobs.api_model import ApiModel


def with_calls(text: str, tool_calls: Tools) -> str:
    calls = (to_canonical_json(call["function"]) for call in tool_calls or ())
    return "\n".join([*filter(None, [text]), *calls])


class ApiSampler(Sampler):
    def __init__(self, model: "ApiModel", options: GenerateOptions, job: Job, likeliest: int) -> None:
        super().__init__(options, options.max_tokens or model.default_cap(job.cap) + options.min_tokens)
        self._model, self._job, self._prices = model, job, model.prices(options)
        if job.batch_scale != 1:
            raise Unsupported("batch_size_multiplier_log2 would have no effect with an API model. Set concurrency.")
        settings = self.max_tokens, self._prices, model.options.template_kwargs, model.refused, likeliest
        self._form = OrderForm(model.connection, model.name, options, *settings)
        self._traffic = Traffic(model.connection, options, prices=self._prices)
        self.likeliest: dict[int, list[tuple[str, float]]] = {}  # the first tokens of each prompt's answer

    def stream(self, chat: Conversation) -> Iterator[str]:
        (ask,) = self._checked(lambda: [chat], 1)[1]()
        is_chat, stops = "messages" in ask.content, self._options.stop
        written: list[str] = []

        def so_far(reason: str | None = None) -> Json:
            text = "".join(written)
            return read_choice(
                {"finish_reason": reason} | ({"message": {"content": text}} if is_chat else {"text": text})
            )

        async def work(order: Order, emit: Callable[[Json | Cost], None]) -> None:
            def has_enough(event: Json) -> bool:
                for choice in event.get("choices") or ():
                    written.append(text_of(choice))
                    emit(answer := so_far(choice.get("finish_reason")))
                    if before_stop(answer["text"], stops) != answer["text"]:
                        return True
                return False

            while True:
                letter = self._form.letter(order, stream=True)
                try:
                    return emit((await self._traffic.send(letter, has_enough))[1])
                except Failure as failure:
                    if not (isinstance(failure, Rejection) and self._form.adapts_to(failure, letter.body)):
                        raise RunError(f"The answer failed: {failure}.") from None

        def pieces(orders: Iterator[Order]) -> Iterator[str]:
            shown, cost = 0, None
            try:
                for news in self._traffic.run(lambda: next(orders, None), work):
                    if isinstance(news, Cost):
                        text, cost = self._completion(so_far(), ask).text, news
                    elif "error" in news:
                        raise RunError(f"The answer failed: {news['error']}.")
                    else:
                        text = without_begun_stop(self._completion(news, ask).text, stops)
                        text = "" if "<think>".startswith(text.lstrip()) else text
                        self.cut_off += news["finish_reason"] == "length"
                    if len(text) > shown:
                        yield text[shown:]
                        shown = len(text)
            finally:
                if cost or written:  # one that was left early is paid for too
                    letter = self._form.letter(Order(ask, [0]))
                    self._report(cost or self._traffic.cost_of(letter, {}, written), Cost())
            self.say_surprises()

        return pieces(self._form.orders(ask, [0]))

    def _finished(self, prompts: Prompts, count: int, done: Container[int]) -> Iterator[Finished]:
        options, job = self._options, self._job
        identity, asks = self._checked(prompts, count)
        is_repeatable = job.is_repeatable or not options.temperature or options.seed is not None
        # A lone answer goes straight to the caller.
        is_alone = count * options.n <= 1 and not options.batch and not job.keeps
        with open_ledger(None if is_alone else identity, count, options.n) as ledger:
            purchase = Purchase(self._traffic, self._form, ledger)
            try:
                with Progress("Sampling", count, sum(index in done for index in range(count))) as progress:
                    for ask, answers in purchase.answers(lambda: (each for each in asks() if each.index not in done)):
                        progress.advance()
                        if self._form.likeliest:
                            self.likeliest[ask.index] = answers[0].get("likeliest", [])
                        yield ask.index, ask.key[0], [self._completion(answer, ask) for answer in answers]
            finally:
                self._report(ledger.spent, ledger.earlier)
            # Answers that were drawn afresh and handed over must not come back from the next call.
            is_worth_keeping = job.keeps and is_repeatable and self._prices is not None
            ledger.journal.stays = is_worth_keeping or (bool(self.failed) and (is_repeatable or bool(job.owner)))
            if job.keeps and not ledger.journal.stays and (later := undelivered()) is not None:
                later.append(ledger.journal.path)
                ledger.journal.stays = True

    def _checked(self, prompts: Prompts, count: int) -> tuple[str, Callable[[], Iterator[Ask]]]:
        """Check every prompt. Returns the job's identity, and its prompts as they are sent."""
        options, seeds, hasher = self._options, Seeds(self._options, count), xxhash.xxh3_128()
        for index, chat in enumerate(prompts()):
            with located(chat.where):
                content = self._model.content(chat, options)[0]
            if index == 0:
                self._form.letter(Order(Ask(index, content), [0]))
            seeds.note(written := json.dumps(content).encode())
            hasher.update(written)

        def asks() -> Iterator[Ask]:
            for index, chat in enumerate(prompts()):
                content, moved_space = self._model.content(chat, options)
                yield Ask(index, content, None if options.seed is None else seeds.of(index), (chat, moved_space))

        given = options.model_dump(
            mode="json", include=GenerateOptions.model_fields.keys() - OUTSIDE_IDENTITY, exclude_defaults=True
        )
        asked = {"prompts": hasher.hexdigest(), "cap": self.max_tokens, "likeliest": self._form.likeliest}
        return digest(self._model.identity() | asked | {"options": given, "owner": self._job.owner}), asks

    def _completion(self, answer: Json, ask: Ask) -> Completion:
        whole = answer["text"].removeprefix(" " * ask.key[1])
        text = before_stop(whole, self._options.stop)
        is_cut = text != whole
        reason: Any = "stop" if is_cut and "error" not in answer else answer["finish_reason"]
        calls = answer.get("tool_calls")
        if not self._job.parse_calls:
            text, calls = with_calls(text, calls), None
        logprobs = answer.get("logprobs", []) if self._options.logprobs else None
        if logprobs and is_cut and answer["sizes"]:  # through the token in which the stop text begins
            logprobs = logprobs[: bisect_right(list(accumulate(answer["sizes"])), len(text)) + 1]
        return Completion(text, [], reason, logprobs, answer.get("reasoning"), calls, answer.get("error"))

    def _report(self, spent: Cost, earlier: Cost) -> None:
        self.cost = spent + earlier
        self._model.report_spending(spent)
        if spent.requests and (self._prices is not None or not self._model.connection.is_local):
            before = f" The job's earlier calls spent {dollars(earlier.total_cost)}." if earlier.total_cost else ""
            say(f"Spent {spent}.{before}")
        if doubtful := self._traffic.budget.doubtful:
            say(f"Requests that got no reply may have cost up to {dollars(doubtful)} more.")
