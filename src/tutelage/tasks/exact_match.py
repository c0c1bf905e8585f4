"""Exact match. Case and punctuation count; white space, Unicode composition and the layout of JSON do not."""

import json
import unicodedata
from decimal import Decimal

from tutelage.tasks.task import Task


def score_exact_match(prediction: str, reference: str) -> dict[str, float]:
    prediction, reference = _normalize(prediction), _normalize(reference)
    return {"accuracy": float(prediction == reference or _same_json(prediction, reference))}


def _normalize(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _same_json(first: str, second: str) -> bool:
    if not first.startswith(("{", "[")):
        return False
    try:
        return _parse(first) == _parse(second)
    except (ValueError, ArithmeticError, RecursionError):  # not JSON, an absurd exponent, endless nesting
        return False


def _parse(text: str) -> object:
    return json.loads(text, parse_int=_number, parse_float=_number, object_pairs_hook=_object)


def _number(digits: str) -> tuple[Decimal]:
    """Wrapped, because Python holds that True == 1."""
    return (Decimal(digits),)


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuses a repeated key, with which an answer could give several values and be credited for the last."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("repeated key")
    return members


EXACT_MATCH = Task("exact_match", headline="accuracy", max_tokens=256, score=score_exact_match)
