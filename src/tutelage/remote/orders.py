"""From a prompt and the options to a request for an API model, leaving out what the server has refused."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from tutelage.errors import InputError
from tutelage.options import GenerateOptions
from tutelage.remote.connection import Connection
from tutelage.remote.cost import Prices, priced
from tutelage.remote.counting import input_tokens, most_input_tokens
from tutelage.remote.dialects import MOST_STOPS
from tutelage.remote.faults import Rejection, Unsupported
from tutelage.remote.pacing import Weight
from tutelage.remote.traffic import Letter
from tutelage.remote.wire import Json, read_choice

_CAPS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_OF_A_ROW = {"messages", "prompt", "tools", *_CAPS}
_OWN = {"model", "n", "stream", "stream_options", "seed", "stop", "best_of", "service_tier", *_OF_A_ROW}
_OPTIONS = {"response_format": "json_schema", "chat_template_kwargs": "template_kwargs"}


@dataclass(slots=True)
class Ask:
    """One prompt. `content` has its `messages` and `tools`, or its plain `prompt`."""

    index: int
    content: Json
    seed: tuple[int, ...] | None = None
    key: Any = None  # the caller's


@dataclass(slots=True)
class Order:
    """Those of a prompt's answers that one request asks for."""

    ask: Ask
    numbers: list[int]


def request_seed(parts: Sequence[int]) -> int:
    return xxhash.xxh32_intdigest(repr(tuple(map(int, parts))).encode()) >> 1


@dataclass
class OrderForm:
    connection: Connection
    name: str
    options: GenerateOptions
    cap: int
    prices: Prices | None
    template_kwargs: Json | None
    refused: set[str]  # the fields that this model does not take and that can be done without
    likeliest: int = 0  # how many of the likeliest tokens to ask for

    def __post_init__(self) -> None:
        options, self._dialect = self.options, self.connection.dialect
        self._shared = {"model": self.name, **self._dialect.sampling(options)}
        self._context = self.connection.context_of(self.name)
        if self.template_kwargs and not self._dialect.takes_template_kwargs:
            raise self._dialect.refusal("template_kwargs")
        if options.stop and options.min_tokens:
            raise self._dialect.refusal("stop together with min_tokens")
        own = {*_OWN, "temperature", "top_p", "logprobs", "response_format"}
        if clash := own & (options.extra_body or {}).keys():
            raise InputError(f"extra_body cannot set {min(clash)}, which the options and prices decide. Leave it out.")

    def orders(self, ask: Ask, numbers: list[int]) -> Iterator[Order]:
        size = 1 if "n" in self.refused else self._dialect.most_n
        return (Order(ask, numbers[at : at + size]) for at in range(0, len(numbers), size))

    def letter(self, order: Order, *, batch: bool = False, stream: bool = False) -> Letter:
        options, ask, count = self.options, order.ask, len(order.numbers)
        is_chat = "messages" in ask.content
        body = self._shared | ask.content | self._dialect.schema(options.json_schema, is_chat=is_chat)
        cap_field = self._dialect.cap_field if is_chat else "max_tokens"
        most_input = most_input_tokens(body)
        # Such a server refuses a cap that passes its last position, and with none it stops there.
        is_beyond = not options.max_tokens and self._context and most_input + self.cap > self._context
        if not (is_beyond and is_chat):  # outside a chat, one that is left out is 16
            body[_CAPS[cap_field] if cap_field in self.refused else cap_field] = None if is_beyond else self.cap
        optional = {
            "n": count if count > 1 else None,
            "seed": request_seed([*ask.seed, order.numbers[0]]) if ask.seed and options.temperature else None,
            # llama.cpp loses the last text of a stream if a stop text begins so.
            "stop": not stream and list(options.stop[:MOST_STOPS]),
            "stream": stream,
            "stream_options": stream and {"include_usage": True},
            "logprobs": options.logprobs and (is_chat or max(1, min(5, self.likeliest))),
            "top_logprobs": is_chat and self.likeliest,
            "chat_template_kwargs": is_chat and self.template_kwargs,
        }
        body |= {name: value for name, value in optional.items() if value} | (options.extra_body or {})
        body = {name: value for name, value in body.items() if not (name in self.refused and _is_spare(name, value))}
        most_output = count * (self._context if is_beyond and self._context else self.cap)
        most_cost = priced(self.prices, most_input, most_output, batch=batch).total_cost or 0
        path = "/chat/completions" if is_chat else "/completions"
        return Letter(path, body, Weight(input_tokens(body), most_output), most_cost)

    def answers(self, reply: Json) -> list[Json]:
        """Checked for signs that the server dropped a field which it does not know."""
        try:
            answers = list(map(read_choice, sorted(reply["choices"], key=lambda each: each.get("index") or 0)))
        except (AttributeError, KeyError, TypeError):
            error = f"the reply is not in OpenAI's form: {self.connection.printable(reply['choices'])}"
            return [{"text": "", "finish_reason": "error", "error": error} for _ in reply["choices"]]
        for answer in answers:
            if self.options.logprobs and answer["text"] and "logprobs" not in answer:
                raise Unsupported(f"{self.name} gives no logprobs. Leave that option out.")
            if self.options.json_schema is not None and answer["finish_reason"] == "stop" and not answer["tool_calls"]:
                try:
                    json.loads(answer["text"])
                except ValueError:
                    answer |= {"finish_reason": "error", "error": f"the answer is not JSON: {answer['text']!r:.60}"}
        return answers

    def adapts_to(self, rejection: Rejection, body: Json) -> bool:
        """Whether to ask again in another form. An option that is refused is an error, and else the row is at fault."""
        if (name := rejection.field) is None or name not in body:
            return False
        if (name in _CAPS and rejection.is_unsupported and _CAPS[name] not in self.refused) or _is_spare(
            name, body[name]
        ):
            self.refused.add(name)
        elif name in _OF_A_ROW:
            return False
        else:
            cure = "Set temperature=1" if name == "temperature" else "Change it, or leave it out"
            raise Unsupported(f"{self.name} does not take this {_OPTIONS.get(name, name)} ({rejection}). {cure}.")
        return True


def _is_spare(name: str, value: Any) -> bool:
    """Stop texts are applied to every answer, and answers can be asked for one by one."""
    return name in ("stop", "n", "stream_options") or (name in ("temperature", "top_p") and value == 1)
