"""The tokens of a request to a model whose tokenizer is not at hand."""

import json
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

_BYTES_A_TOKEN = 4
_AROUND_A_MESSAGE, _BEFORE_THE_ANSWER = 3, 3  # in OpenAI's chat format
_UNSEEN_TEMPLATE = 64  # what another server's template may add, such as a default system message
_SECONDS_TO_DOWNLOAD = 20


def roughly(text: str) -> int:
    return math.ceil(_size(text) / _BYTES_A_TOKEN)


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def input_tokens(body: Mapping[str, Any], count: Callable[[str], int] = roughly) -> int:
    """`body` has a plain `prompt`, or `messages`. Tools and schemas count as their JSON."""

    def of(value: Any) -> int:
        return count(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)) if value else 0

    if "messages" not in body:
        return of(body["prompt"])
    said = sum(_AROUND_A_MESSAGE + ("name" in each) + sum(map(of, each.values())) for each in body["messages"])
    return said + _BEFORE_THE_ANSWER + of(body.get("tools")) + of(body.get("response_format"))


def most_input_tokens(body: Mapping[str, Any]) -> int:
    """A token is at least a byte."""
    return input_tokens(body, _size) + _UNSEEN_TEMPLATE


class Counter:
    """By tiktoken, or roughly where its tables cannot be had."""

    def __init__(self, name: str) -> None:
        self._name, self._is_known = name, True

    def __call__(self, text: str) -> int:
        return len(self._encoding.encode_ordinary(text)) if self._encoding else roughly(text)

    @property
    def is_exact(self) -> bool:
        return self._encoding is not None and self._is_known

    @cached_property
    def _encoding(self) -> Any:
        import tiktoken

        try:
            name = tiktoken.encoding_name_for_model(self._name)
        except KeyError:
            name, self._is_known = "o200k_base", False
        found = []

        def load() -> None:
            with suppress(OSError, ValueError):
                found.append(tiktoken.get_encoding(name))

        # tiktoken's download has no time-out, and a firewall may never answer.
        (thread := threading.Thread(target=load, daemon=True)).start()
        thread.join(_SECONDS_TO_DOWNLOAD)
        return found[0] if found else None
