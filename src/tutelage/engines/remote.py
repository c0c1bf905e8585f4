"""The engine on a server that takes and gives token ids, so that the template and the ends of answers stay ours."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tutelage.engines.choosing import Chooser, Search
from tutelage.engines.requests import Completion, Request
from tutelage.errors import InputError, RunError
from tutelage.network.forest import Branch
from tutelage.options import BackendOptions
from tutelage.remote.connection import Connection
from tutelage.remote.faults import Failure
from tutelage.remote.orders import request_seed
from tutelage.remote.pacing import Weight
from tutelage.remote.traffic import USUAL_TIMEOUT, Letter, Traffic
from tutelage.remote.wire import Json

_IN_FLIGHT = 256


@dataclass
class RemoteEngine:
    connection: Connection
    name: str  # that the server knows the model by
    options: BackendOptions
    check_alive: Callable[[], None] | None = None  # of a server that was started here
    after: Callable[[], None] | None = None  # its one run

    def run(self, windows: Iterable[Sequence[Request]], chooser: Chooser, scale: float = 1) -> Iterator[list[Search]]:
        dialect, options, traffic = self.connection.dialect, chooser.options, self._traffic(scale)
        shared = dialect.sampling(options) | dialect.schema(options.json_schema, is_chat=False)
        shared |= {"stop_token_ids": sorted(chooser.stop_ids), "return_token_ids": True}
        shared |= {"logprobs": 0} if options.logprobs else {}
        positions = self.connection.context_of(self.name)

        async def ask(search: Search, emit: Callable[[tuple[Search, Json | Failure]], None]) -> None:
            def has_enough(event: Json) -> bool:
                for choice in event.get("choices") or ():
                    emit((search, choice))
                return not search.rows

            request, prompt = search.request, search.request.prompt.tokens.tolist()
            if options.json_schema and request.is_reasoning:
                raise dialect.refusal("json_schema after the reasoning that this template opens")
            most = max(1, min(request.max_tokens, positions - len(prompt))) if positions else request.max_tokens
            body = shared | {"max_tokens": most}
            body |= {"seed": request_seed(request.seed)} if options.seed is not None and options.temperature else {}
            try:
                # Only here is it known where a stop text counts, so such an answer is read as it is written.
                if request.is_streamed or request.meets_stop_text:
                    await traffic.send(self._letter(prompt, body | {"stream": True}), has_enough)
                else:
                    has_enough((await traffic.send(self._letter(prompt, body)))[0])
            except Failure as failure:
                emit((search, failure))

        ordered = (request for window in windows for request in sorted(window, key=lambda each: each.prompt.order()))
        searches = map(Search, ordered)
        try:
            for search, news in traffic.run(lambda: next(searches, None), ask):
                if search.rows:
                    if completion := self._advanced(search, news, chooser):
                        search.rows, search.results = [], [(0.0, completion)]
                    yield [search]
        finally:
            if self.after:
                self.after()

    def logprobs(self, branches: Sequence[Branch]) -> Iterator[tuple[Branch, list[float]]]:
        traffic, waiting = self._traffic(1), iter(sorted(branches, key=Branch.order))
        dialect, positions = self.connection.dialect, self.connection.context_of(self.name)
        if positions and (longest := max(len(each.tokens) for each in branches)) > (
            most := positions - dialect.unscorable
        ):
            raise InputError(
                f"{dialect.title} scores {most:,} tokens at most, and a text has {longest:,}. Shorten it, or for "
                f"perplexity set window={most - 1}."
            )

        async def ask(branch: Branch, emit: Callable[[tuple[Branch, list[float]]], None]) -> None:
            letter = self._letter(branch.tokens.tolist(), {"echo": True, **(self.connection.dialect.scoring or {})})
            try:
                reply, _ = await traffic.send(letter)
            except Failure as failure:
                raise RunError(f"{self.connection.dialect.title} could not score a row: {failure}.") from None
            values = (reply["choices"][0].get("logprobs") or {}).get("token_logprobs") or ()
            if len(values) < len(branch.tokens):
                raise self.connection.dialect.refusal("log-probabilities of given text")
            emit((branch, [values[place] for place in branch.scored]))

        return traffic.run(lambda: next(waiting, None), ask)

    def _advanced(self, search: Search, news: Json | Failure, chooser: Chooser) -> Completion | None:
        """Returns the completion if the answer has ended."""
        if isinstance(news, Failure) or (reason := news.get("finish_reason")) not in (None, "stop", "length"):
            return Completion(finish_reason="error", error=str(news if isinstance(news, Failure) else reason))
        row, ids, wants = search.rows[0], news.get("token_ids") or [], chooser.options.logprobs
        logprobs = (news.get("logprobs") or {}).get("token_logprobs") or [] if wants else [0.0] * len(ids)
        if (news.get("text") and not ids) or len(logprobs) != len(ids):
            raise RunError(f"{self.connection.dialect.title} left out an answer's token ids or logprobs. Upgrade it.")
        for token, logprob in zip(ids, logprobs, strict=True):
            if completion := chooser.extend(search.request, row, token, logprob):
                return completion
        return Completion("", row.token_ids, reason, row.logprobs if wants else None) if reason else None

    def _letter(self, prompt: list[int], body: Json) -> Letter:
        whole = {"model": self.name, "prompt": prompt, **body}
        return Letter("/completions", whole, Weight(len(prompt), body["max_tokens"]))

    def _traffic(self, scale: float) -> Traffic:
        # Our own server is silent for as long as its queue takes, and its death is seen.
        timeout, width = None if self.check_alive else USUAL_TIMEOUT, max(1, int(_IN_FLIGHT * scale))
        return Traffic(self.connection, self.options, width=width, timeout=timeout, check_alive=self.check_alive)
