"""Types for tool arguments that a model writes as bare text, where `7` may be a number or a string."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any

from tutelage.render.scanner import DECODER

_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def typed(text: str, function: Mapping[str, Any], key: str) -> Any:
    """The value of the argument `key`. It stays text if it spells nothing else that the function's schema allows."""
    schema: Any = function
    for step in ("parameters", "properties", key):
        schema = schema.get(step) if isinstance(schema, Mapping) else None
    allowed = _allowed_types(schema)
    if allowed == {"string"}:
        return text
    value = _literal(text)
    is_text = isinstance(value, str) or ("string" in allowed and not allowed & _TYPES[type(value)])
    return text if is_text else value


def _allowed_types(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    allowed = {str(name) for name in _items(schema.get("type"))}
    allowed.update(*(_TYPES.get(type(value), ()) for value in _items(schema.get("enum"))))
    return allowed.union(*map(_allowed_types, _items(schema.get("anyOf")) + _items(schema.get("oneOf"))))


def _items(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _literal(text: str) -> Any:
    """JSON, or Python's spelling of it, which some templates teach."""
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):  # of escapes that Python dislikes
                value = ast.literal_eval(text.strip())
            return text if isinstance(value, tuple) else DECODER.decode(json.dumps(value))  # "1,000" is no list.
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text
