"""Whether an answer's final result equals the reference's, as mathematics."""

import threading
from functools import lru_cache

import regex

from tutelage.tasks.task import Task

_SECONDS, _LONGEST = 5, 1000
_BOXED = regex.compile(r"\\(?:boxed|fbox)\s*(\{((?:[^{}\\]++|\\.|(?1))*+)\})", regex.DOTALL)
_STATED = regex.compile(r"(?:^####|answer is:?|answer:)[ \t]*(\S.*?)(?:\.\s|\.?$)", regex.IGNORECASE | regex.MULTILINE)


def final_answer(text: str) -> str | None:
    """The last boxed result or, without one, the last that is stated as the answer."""
    found = [content for _, content in _BOXED.findall(text)] or _STATED.findall(text)
    return found[-1].strip() if found else None


def score_maths(prediction: str, reference: str) -> dict[str, float]:
    found = final_answer(prediction)
    return {"accuracy": float(bool(found) and _equivalent(found, final_answer(reference) or reference.strip()))}


@lru_cache(maxsize=4096)
def _equivalent(found: str, expected: str) -> bool:
    if found == expected or len(found) > _LONGEST:
        return found == expected
    from math_verify import parse, verify

    limit = _SECONDS if threading.current_thread() is threading.main_thread() else None  # it is kept by a signal
    gold, given = (parse(f"\\boxed{{{text.strip('$*')}}}", parsing_timeout=limit) for text in (expected, found))
    return verify(gold, given, timeout_seconds=limit)


MATHS = Task("math", headline="accuracy", max_tokens=1024, score=score_maths)
