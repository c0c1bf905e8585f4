"""Single values of a row: as text, as JSON, and whether they are there at all."""

import json
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json


class RowError(Exception):
    """What is wrong with a row, and the cure. Whoever knows the row's place turns it into an InputError."""


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _encoder(*, is_canonical: bool) -> Callable[[Any], str]:
    """JSONEncoder.encode builds its C encoder anew for each value, which takes as long as encoding a row."""
    usual = json.JSONEncoder(ensure_ascii=is_canonical, sort_keys=is_canonical, default=_plain).encode
    quote = json.encoder.encode_basestring_ascii if is_canonical else json.encoder.encode_basestring
    make = json.encoder.c_make_encoder  # type: ignore[attr-defined]
    built = make(None, _plain, quote, None, ": ", ", ", is_canonical, False, True)

    def encode(value: Any) -> str:
        try:
            return "".join(built(value, 0))
        except RecursionError:  # only the usual one tells a value that contains itself
            return usual(value)

    return encode


to_json, to_canonical_json = _encoder(is_canonical=False), _encoder(is_canonical=True)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return value != value  # NaN is how pandas spells an empty cell
    return value is None or (isinstance(value, list | dict) and not value)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple | dict | bool):
        return to_json(value)
    return "" if is_blank(value) else str(value)


def structured(value: Any, what: str) -> Any:
    """A list or dict, which a CSV cell or a Parquet column may hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return from_json(value)
    except ValueError as error:
        raise RowError(f"{what} must be JSON, and {value!r:.60} is not ({error}). Repair or delete the row.") from None


def as_list(value: Any, what: str) -> list[Any]:
    if type(value) is list:
        return value[:]
    items = [] if is_blank(value) else structured(value, what)
    if not isinstance(items, list | tuple):
        raise RowError(f"{what} must be a list, not {value!r:.60}. Repair or delete the row.")
    return list(items)


def as_truth(value: Any) -> bool | None:
    return {"true": True, "false": False}.get(str(value).strip().lower())
