"""Holding answers to a JSON schema, through llguidance."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutelage.errors import InputError, RunError

# Free white space would let a model write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NEEDED = '{}[]":,'


class Vocabulary:
    """A tokenizer as llguidance reads it, which takes about a second to make."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        from llguidance import hf

        if missing := [mark for mark in _NEEDED if mark not in tokenizer.decode(tokenizer.encode(mark))]:
            raise InputError(f"This model cannot write JSON: it has no token for {missing[0]}. Leave json_schema out.")
        try:
            self._tokenizer = hf.from_tokenizer(tokenizer, eos_token=list(stop_ids))
        except ValueError as error:
            raise InputError(
                f"json_schema does not work with this model's tokenizer ({error}). Leave it out."
            ) from None

    def matcher(self, schema: dict[str, Any]) -> Any:
        """The state of an answer that has no tokens yet."""
        from llguidance import LLMatcher

        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
        except (TypeError, ValueError) as error:
            raise InputError(f"json_schema is not JSON: {error}.") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise InputError(f"json_schema cannot be used: {_reason(matcher)}. Change or remove that part of it.")
        return matcher


def forbidden(matchers: Sequence[Any], size: int) -> Tensor:
    """[matchers, size]: the tokens that cannot come next."""
    masks = np.stack([np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in matchers])
    for matcher in matchers:
        if matcher.is_error():
            raise RunError(f"An answer could not be held to json_schema: {_reason(matcher)}. Simplify the schema.")
    return torch.from_numpy(np.unpackbits(masks, axis=1, count=size, bitorder="little") == 0)


def _reason(matcher: Any) -> str:
    return matcher.get_error().strip().splitlines()[0].rstrip(".")
