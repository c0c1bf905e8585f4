"""A model behind an API, which takes messages or text and has no files here."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tutelage.data import Conversation
from tutelage.errors import InputError
from tutelage.jobs.answerer import Job
from tutelage.jobs.api_sampler import ApiSampler, with_calls
from tutelage.jobs.prompts import as_asked
from tutelage.options import GenerateOptions, ModelOptions
from tutelage.remote.connection import Connection
from tutelage.remote.cost import Cost, Prices, given_prices, listed_prices
from tutelage.remote.counting import Counter, input_tokens
from tutelage.remote.wire import Json, sent_messages
from tutelage.render.messages import Tools, is_empty, reasoning_and_content

_NO_CHAT = re.compile(r"(ft:)?(davinci|babbage|gpt-3\.5-turbo-instruct)")
_REASONING = re.compile(r"(openai/|ft:)?(o\d|gpt-[5-9]|gpt-oss)(?!.*chat)")
_ROOM_TO_REASON = 16384


class ApiModel:
    continues_prompts = True

    def __init__(self, name: str, options: ModelOptions, report_spending: Callable[[Cost], None]) -> None:
        self.name, self.options, self.report_spending = name, options, report_spending
        self.connection = Connection(options.base_url, options.secret)
        self.refused: set[str] = set()
        self.reasons = bool(_REASONING.match(name))
        is_base = options.is_instruct_finetuned is False or (not options.is_instruct_finetuned and _NO_CHAT.match(name))
        self.is_plain = options.template_type == "plain" or bool(is_base)
        self._counter = Counter(name)

    def identity(self) -> dict[str, Any]:
        asking = {"template": "plain" if self.is_plain else "own", "template_kwargs": self.options.template_kwargs}
        return {"weights": self.name, "server": self.connection.url, **asking}

    def sampler(self, options: GenerateOptions, job: Job = Job(), likeliest: int = 0) -> ApiSampler:  # noqa: B008
        if options.backend not in ("auto", "openai"):
            raise InputError(
                f"openai:{self.name} is an API model, which the backend {options.backend} cannot run. Leave backend "
                "out, or name a model whose files are here."
            )
        options.refuse_overruled({"an API model": ["num_processes"]})
        if options.truncate and "truncate" in options.model_fields_set:
            raise InputError("truncate needs the model's tokenizer, and an API model has none here. Leave it out.")
        if options.max_cost is not None and self.prices(options) is None:
            raise InputError(f"max_cost needs a price for {self.name}. Give prices, in dollars for a million tokens.")
        return ApiSampler(self, options, job, likeliest)

    def content(self, chat: Conversation, options: GenerateOptions) -> tuple[Json, bool]:
        """The part of a request that is the prompt, and whether its trailing space was left for the answer."""
        messages, tools, raw = as_asked(chat, options)
        if is_empty(messages):
            raise InputError("The prompt is empty.")
        if not raw and not self.is_plain:
            return {"messages": sent_messages(messages)} | ({"tools": tools} if tools else {}), False
        if len(messages) > 1 or tools:
            raise InputError(f"{self.name} continues plain text, so it has no place for system, tools or a chat.")
        text = messages[0]["content"]
        moved_space = not options.raw and text.endswith(" ")
        return {"prompt": text[: len(text) - moved_space]}, moved_space

    def reference(self, text: str, tool_calls: Tools) -> str:
        return with_calls(reasoning_and_content({"content": text})[1], tool_calls)

    @property
    def counts_exactly(self) -> bool:
        return self._counter.is_exact

    def count_tokens(self, text: str) -> int:
        return self._counter(text)

    def asked(self, chat: Conversation, options: GenerateOptions) -> tuple[str, int]:
        content = self.content(chat, options)[0]
        tokens = input_tokens(content | {"response_format": options.json_schema}, self._counter)
        return content.get("prompt") or json.dumps(content, ensure_ascii=False), tokens

    def default_cap(self, usual: int) -> int:
        """Hidden reasoning counts toward the cap, and is paid for even if no answer follows."""
        return usual + _ROOM_TO_REASON * self.reasons

    def prices(self, options: GenerateOptions) -> Prices | None:
        return given_prices(*options.prices) if options.prices else self._listed_prices

    def limits(self) -> tuple[float, float]:
        return self.connection.pacer.requests.stated, self.connection.pacer.tokens.stated

    def close(self) -> None:
        """Its connections go with it."""

    @cached_property
    def _listed_prices(self) -> Prices | None:
        connection = self.connection
        if connection.is_openai or not connection.is_local:
            return listed_prices(self.name, None if connection.is_openai else connection.url)
        return None
