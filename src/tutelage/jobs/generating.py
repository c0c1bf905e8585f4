"""Sampling on an engine: checking every prompt, handing them over in windows, and gathering their answers."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import TYPE_CHECKING

from tutelage.data import Conversation
from tutelage.engines.choosing import Search
from tutelage.engines.requests import Request
from tutelage.errors import RunError, located
from tutelage.jobs.answerer import Job
from tutelage.jobs.asking import Asker, Prompt
from tutelage.jobs.sampler import Finished, Prompts, Sampler
from tutelage.jobs.seeds import Seeds
from tutelage.jobs.servers import Work
from tutelage.options import GenerateOptions
from tutelage.progress import Progress

if TYPE_CHECKING:
    from tutelage.jobs.open_model import OpenModel

_WINDOW, _WINDOW_TOKENS = 4096, 2**21  # the answers, and the prompts' tokens, that an engine may put in its own order


class EngineSampler(Sampler):
    def __init__(self, model: "OpenModel", options: GenerateOptions, job: Job) -> None:
        self._model, self._job, self._asker = model, job, Asker(model, options, job.cap, job.parse_calls)
        super().__init__(options, self._asker.max_tokens)

    def stream(self, chat: Conversation) -> Iterator[str]:
        def pieces(steps: Iterator[list[Search]]) -> Iterator[str]:
            shown = 0
            for (search,) in steps:
                prompt = search.request.key[0]
                if self._collect(search):
                    (answer,) = prompt.answers[0]
                    if answer.error:
                        raise RunError(f"The answer failed: {answer.error}.")
                    text, self.cut_off = answer.text, int(answer.finish_reason == "length")
                else:
                    text = self._asker.reader.settled(prompt.rendered, search.rows[0].token_ids, prompt.tools)
                if len(text) > shown:
                    yield text[shown:]
                    shown = len(text)
            self.say_surprises()

        return pieces(self._start(lambda: [chat], 1, (), is_streamed=True)[0])

    def _finished(self, prompts: Prompts, count: int, done: Container[int]) -> Iterator[Finished]:
        steps, left = self._start(prompts, count, done)
        with Progress("Sampling", count, count - left) as progress:
            for searches in steps:
                ready = [prompt for search in searches if (prompt := self._collect(search))]
                progress.advance(len(ready))
                for prompt in ready:
                    yield prompt.index, prompt.chat, [each for _, own in sorted(prompt.answers.items()) for each in own]

    def _start(
        self, prompts: Prompts, count: int, done: Container[int], is_streamed: bool = False
    ) -> tuple[Iterator[list[Search]], int]:
        """Check every prompt. Returns the engine's steps, and how many prompts they answer."""
        options, seeds, kept, tokens, left = self._options, Seeds(self._options, count), [], 0, 0
        # A server searches no beams, may not honour a seed, and cannot wait for reasoning to end.
        suits_a_server = options.num_beams == 1 and options.seed is None and not is_streamed
        for prompt in starmap(self._render, enumerate(prompts())):
            seeds.note(b"".join(prompt.branch.order()))
            tokens += prompt.size
            left += prompt.index not in done
            suits_a_server &= not (options.json_schema and prompt.rendered.in_reasoning)
            if prompt.index not in done and count <= _WINDOW and tokens <= _WINDOW_TOKENS:
                kept.append(prompt)
        if not left:
            return iter(()), 0
        again = (self._render(index, chat) for index, chat in enumerate(prompts()) if index not in done)
        windows = self._windows(kept if len(kept) == left else again, seeds)
        if is_streamed:
            windows = ([replace(request, is_streamed=True) for request in window] for window in windows)
        engine = self._model.engine_for(options, Work(left * options.n, suits_a_server, is_streamed))
        return engine.run(windows, self._asker.chooser, self._job.batch_scale), left

    def _windows(self, prompts: Iterable[Prompt], seeds: Seeds) -> Iterator[list[Request]]:
        window, tokens = [], 0
        for prompt in prompts:
            window += self._asker.requests(prompt, seeds.of(prompt.index))
            tokens += prompt.size
            if len(window) >= _WINDOW or tokens >= _WINDOW_TOKENS:
                yield window
                window, tokens = [], 0
        if window:
            yield window

    def _collect(self, search: Search) -> Prompt | None:
        """Returns the search's prompt if that now has all its answers."""
        if search.rows:
            return None
        prompt, number = search.request.key
        prompt.answers[number] = self._asker.completions(search)
        if len(prompt.answers) < self._asker.requests_each:
            return None
        if prompt.rendered.truncated:
            self.truncated_rows.add(prompt.index)
        return prompt

    def _render(self, index: int, chat: Conversation) -> Prompt:
        with located(chat.where):
            return self._asker.render(index, chat)
