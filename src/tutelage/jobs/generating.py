"""From prompts to completions: rendering, the engine, and back to text."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from tutelage.data import Conversation, Data
from tutelage.engines.native import NativeEngine
from tutelage.engines.requests import Completion, Request
from tutelage.errors import InputError, located
from tutelage.jobs.open_model import OpenModel
from tutelage.network.forest import Branch
from tutelage.options import GenerateOptions
from tutelage.progress import Progress, counted, say
from tutelage.render import Rendered

DEFAULT_CAP = 2048
_WINDOW = 4096  # answers that are sorted into batches together


class Sampler:
    """One call's sampling. It counts the prompts that were cut to fit and the answers that were cut off."""

    def __init__(
        self, model: OpenModel, options: GenerateOptions, cap: int = DEFAULT_CAP, batch_scale: float = 1
    ) -> None:
        self._model, self._options, self._batch_scale = model, options, batch_scale
        self._max_tokens = options.max_tokens or cap
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._seen: Counter[int] = Counter()
        self._stop_texts = [*options.stop, *model.renderer.stop_texts]
        self.truncated = self.cut_off = 0

    def answers(
        self, prompts: Callable[[], Iterable[Conversation]], count: int
    ) -> Iterator[tuple[Conversation, list[Completion]]]:
        """In order and in bounded memory. Every prompt is checked before the first is run."""
        n, per_window = self._options.n, max(1, _WINDOW // self._options.n)
        if count > per_window:
            for chat in prompts():
                self._render(chat)
        remaining, renderer = iter(prompts()), self._model.renderer
        with Progress("Sampling", count * n) as progress:
            while window := [(chat, self._render(chat)) for chat in islice(remaining, per_window)]:
                requests = [request for _, rendered in window for request in self._requests(rendered)]
                engine = NativeEngine(self._model.network, self._has_ended, self._batch_scale)
                completions = iter(engine.generate(requests, self._options, progress))
                for chat, rendered in window:
                    answers = list(islice(completions, n))
                    for answer in answers:
                        answer.text, answer.reasoning = renderer.answer(rendered, answer.token_ids)
                        answer.text = answer.text[: self._first_stop(answer.text)]
                        self.cut_off += answer.finish_reason == "length"
                    self.truncated += rendered.truncated
                    yield chat, answers

    def say_counts(self) -> None:
        if self.truncated:
            say(f"{counted(self.truncated, 'prompt')} lost the middle to fit the model's context.")
        if self.cut_off:
            answers = counted(self.cut_off, "answer")
            say(f"{answers} had not ended by max_tokens={self._max_tokens} or the last position.")

    def _has_ended(self, token_ids: list[int]) -> bool:
        renderer = self._model.renderer
        if token_ids[-1] in renderer.stop_ids or not self._stop_texts:
            return token_ids[-1] in renderer.stop_ids
        # A token is at least a byte, and decoding may drop the first one's leading space.
        tail = token_ids[-1 - max(len(text.encode()) for text in self._stop_texts) :]
        return self._first_stop(renderer.tokenizer.decode(tail)) is not None

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stop_texts if stop in text), default=None)

    def _render(self, chat: Conversation) -> Rendered:
        model, options, messages = self._model, self._options, chat.messages
        # A decoder's answer shares the context with its prompt.
        room = 0 if model.loader.config.is_encoder_decoder else min(self._max_tokens, model.context // 2)
        limit = model.context - room if options.truncate else None
        with located(chat.where):
            if options.raw:
                if [message["role"] for message in messages] != ["user"] or chat.tools:
                    raise InputError("raw=True takes one text, but this is a chat. Leave raw out.")
                rendered = model.renderer.raw_prompt(messages[0]["content"], limit=limit)
            else:
                if options.system and messages[0]["role"] != "system":
                    messages = [{"role": "system", "content": options.system}, *messages]
                rendered = model.renderer.prompt(messages, chat.tools or options.tools, limit=limit)
            length = max(len(rendered.tokens) + 1, len(rendered.source or ()))
            if model.position_limit and length > model.position_limit:
                raise InputError(
                    f"the prompt needs {length:,} positions and the model has {model.position_limit:,}. "
                    "Shorten it, or set truncate=True."
                )
        return rendered

    def _requests(self, rendered: Rendered) -> Iterator[Request]:
        source = None if rendered.source is None else np.array(rendered.source, np.int64)
        prompt, limit = Branch(np.array(rendered.tokens, np.int64), source), self._model.position_limit
        max_tokens = min(self._max_tokens, limit - len(prompt.tokens)) if limit else self._max_tokens
        # A seed follows the prompt and not its place, and each repeat of a prompt gets another.
        content = xxhash.xxh3_64_intdigest(b"".join(prompt.order())) if self._options.temperature else 0
        for _ in range(self._options.n):
            self._seen[content] += 1
            yield Request(prompt, max_tokens, (self._seed, content, self._seen[content]))


def generate(open_model: Callable[[], OpenModel], prompts: Any, options: GenerateOptions) -> list[list[Completion]]:
    chats = list(_conversations(prompts))
    sampler = Sampler(open_model(), options)
    answers = [completions for _, completions in sampler.answers(lambda: chats, len(chats))]
    if sampler.truncated or not options.max_tokens:  # a caller who sets max_tokens expects to meet it
        sampler.say_counts()
    return answers


def _conversations(prompts: Any) -> Iterable[Conversation]:
    if isinstance(prompts, Data):
        raise InputError("generate takes prompts. For a Data, use inference.")
    prompts = [prompts] if isinstance(prompts, str | dict) or not isinstance(prompts, Iterable) else list(prompts)
    if prompts and all(isinstance(prompt, dict) for prompt in prompts):  # one chat
        prompts = [prompts]
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str | list):
            raise InputError(f"Prompt {number} is a {type(prompt).__name__}. Give a string or a list of messages.")
        if isinstance(last := prompt[-1] if prompt else None, dict) and last.get("role") == "assistant":
            raise InputError(f"Prompt {number} ends with the assistant's turn. To continue a text, use raw=True.")
    rows = [{"messages": [{"role": "user", "content": each}] if isinstance(each, str) else each} for each in prompts]
    return Data("prompts", data_content=rows).prompts() if rows else ()
