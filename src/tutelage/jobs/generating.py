"""From prompts to completions: rendering, the engine, and back to text."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

from tutelage.data import Conversation
from tutelage.engines.choosing import Chooser, Search
from tutelage.engines.requests import Completion, Request
from tutelage.errors import InputError, located
from tutelage.jobs.answers import CompletionReader
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.prompts import branch_of, conversations, rendered_prompt, say_truncated
from tutelage.jobs.seeds import Seeds
from tutelage.network.forest import Branch
from tutelage.options import GenerateOptions
from tutelage.progress import Progress, counted, say
from tutelage.render import Rendered
from tutelage.render.messages import Tools

Prompts = Callable[[], Iterable[Conversation]]
DEFAULT_CAP = 2048
_WINDOW, _WINDOW_TOKENS = 4096, 2**21  # the answers, and the prompts' tokens, that an engine may put in its own order


@dataclass(slots=True)
class _Prompt:
    index: int
    chat: Conversation
    rendered: Rendered
    branch: Branch
    tools: Tools
    answers: dict[int, list[Completion]] = field(default_factory=dict)  # by the number of their request


class Sampler:
    """One call's sampling. It counts the prompts that were cut to fit and the answers that were cut off."""

    def __init__(
        self,
        model: OpenModel,
        options: GenerateOptions,
        cap: int = DEFAULT_CAP,
        batch_scale: float = 1,
        parse_calls: bool = True,
    ) -> None:
        self._model, self._options, self._batch_scale, self._parse_calls = model, options, batch_scale, parse_calls
        if model.position_limit and options.min_tokens >= model.position_limit:
            raise InputError(
                f"min_tokens={options.min_tokens} leaves no room for a prompt in the model's "
                f"{model.position_limit:,} positions. Lower it."
            )
        self._max_tokens = options.max_tokens or cap + options.min_tokens
        self._requests_each = 1 if options.num_beams > 1 else options.n
        self._reader = CompletionReader(model.renderer, options)
        matcher = None if options.json_schema is None else model.vocabulary.matcher(options.json_schema)
        self._chooser = Chooser(options, self._reader.stop_ids, matcher)
        self.truncated_rows, self.cut_off = set[int](), 0

    def answers(self, prompts: Prompts, count: int) -> Iterator[tuple[Conversation, list[Completion]]]:
        """In the order of the prompts."""
        early, wanted = {}, 0
        for index, chat, completions in self.finished(prompts, count):
            early[index] = chat, completions
            while wanted in early:
                yield early.pop(wanted)
                wanted += 1

    def finished(
        self, prompts: Prompts, count: int, done: Container[int] = ()
    ) -> Iterator[tuple[int, Conversation, list[Completion]]]:
        """As they finish, in bounded memory, for the prompts that are not `done`."""
        steps, left = self._start(prompts, count, done)
        with Progress("Sampling", count, count - left) as progress:
            for searches in steps:
                ready = [prompt for search in searches if (prompt := self._collect(search))]
                progress.advance(len(ready))
                for prompt in ready:
                    yield prompt.index, prompt.chat, [each for _, own in sorted(prompt.answers.items()) for each in own]

    def stream(self, chat: Conversation) -> Iterator[str]:
        def pieces(steps: Iterator[list[Search]]) -> Iterator[str]:
            shown = 0
            for (search,) in steps:
                prompt = search.request.key[0]
                if self._collect(search):
                    text = prompt.answers[0][0].text
                else:
                    text = self._reader.settled(prompt.rendered, search.rows[0].token_ids, prompt.tools)
                if len(text) > shown:
                    yield text[shown:]
                    shown = len(text)
            self.say_surprises()

        return pieces(self._start(lambda: [chat], 1, ())[0])

    def say_surprises(self) -> None:
        if self.truncated_rows or not self._options.max_tokens:  # a caller who sets max_tokens expects to meet it
            self.say_counts()

    def say_counts(self) -> None:
        say_truncated(len(self.truncated_rows))
        if self.cut_off:
            answers = counted(self.cut_off, "answer")
            say(f"{answers} had not ended by max_tokens={self._max_tokens} or the last position.")

    def _start(self, prompts: Prompts, count: int, done: Container[int]) -> tuple[Iterator[list[Search]], int]:
        """Check every prompt. Returns the engine's steps, and how many prompts they answer."""
        seeds, kept, tokens, left = Seeds(self._options, count), [], 0, 0
        for prompt in starmap(self._render, enumerate(prompts())):
            seeds.note(prompt.branch)
            tokens += _size(prompt)
            left += prompt.index not in done
            if prompt.index not in done and count <= _WINDOW and tokens <= _WINDOW_TOKENS:
                kept.append(prompt)
        if not left:
            return iter(()), 0
        again = (self._render(index, chat) for index, chat in enumerate(prompts()) if index not in done)
        windows = self._windows(kept if len(kept) == left else again, seeds)
        return self._model.engine(self._options.backend).run(windows, self._chooser, self._batch_scale), left

    def _windows(self, prompts: Iterable[_Prompt], seeds: Seeds) -> Iterator[list[Request]]:
        window, tokens, limit = [], 0, self._model.position_limit
        for prompt in prompts:
            max_tokens = min(self._max_tokens, limit - len(prompt.branch.tokens)) if limit else self._max_tokens
            for number in range(self._requests_each):
                request = Request(prompt.branch, max_tokens, (*seeds.of(prompt.index), number), (prompt, number))
                window.append(self._reader.watch(request, prompt.rendered))
            tokens += _size(prompt)
            if len(window) >= _WINDOW or tokens >= _WINDOW_TOKENS:
                yield window
                window, tokens = [], 0
        if window:
            yield window

    def _collect(self, search: Search) -> _Prompt | None:
        """Returns the search's prompt if that now has all its answers."""
        if search.rows:
            return None
        prompt, number = search.request.key
        prompt.answers[number] = [self._reader.read(each, prompt.rendered, prompt.tools) for _, each in search.results]
        self.cut_off += sum(each.finish_reason == "length" for each in prompt.answers[number])
        if len(prompt.answers) < self._requests_each:
            return None
        if prompt.rendered.truncated:
            self.truncated_rows.add(prompt.index)
        return prompt

    def _render(self, index: int, chat: Conversation) -> _Prompt:
        model, options = self._model, self._options
        # A decoder's answer shares the context with its prompt.
        room = (
            0
            if model.loader.config.is_encoder_decoder
            else max(options.min_tokens, min(self._max_tokens, model.context // 2))
        )
        limit = model.context - room if options.truncate else None
        with located(chat.where):
            rendered = rendered_prompt(model.renderer, chat, options, limit)
            length = max(len(rendered.tokens) + max(1, options.min_tokens), len(rendered.source or ()))
            if model.position_limit and length > model.position_limit:
                answer = f", with min_tokens={options.min_tokens}," if options.min_tokens > 1 else ""
                raise InputError(
                    f"the prompt{answer} needs {length:,} positions and the model has {model.position_limit:,}. "
                    "Shorten it, or set truncate=True."
                )
        tools = (chat.tools or options.tools) if self._parse_calls else None
        return _Prompt(index, chat, rendered, branch_of(rendered), tools)


def _size(prompt: _Prompt) -> int:
    return len(prompt.rendered.source or prompt.rendered.tokens)


def generate(open_model: Callable[[], OpenModel], prompts: Any, options: GenerateOptions) -> list[list[Completion]]:
    chats = list(conversations(prompts))
    sampler = Sampler(open_model(), options)
    answers = [completions for _, completions in sampler.answers(lambda: chats, len(chats))]
    sampler.say_surprises()
    return answers


def stream(open_model: Callable[[], OpenModel], prompt: Any, options: GenerateOptions) -> Iterator[str]:
    if options.n > 1 or options.num_beams > 1 or options.logprobs:
        raise InputError("A stream is the text of one answer. For n, num_beams or logprobs, use generate.")
    chats = list(conversations(prompt))
    if len(chats) != 1:
        raise InputError(f"A stream answers one prompt, not {len(chats)}. For several, use generate.")
    return Sampler(open_model(), options).stream(chats[0])
