"""A program that reads pairs of results as lines of JSON, and writes whether each pair is equal."""

import json
import re
import signal
import sys
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_INEQUALITY = re.compile(r"[<>]|\\[lg](?:eq?|t)(?![a-z])")
_RELATIVE_ERROR = 1e-5


@lru_cache(maxsize=1024)
def _parsed(result: str) -> Any:
    """As LaTeX only: the parser of plain expressions hands its text to Python's eval."""
    reading = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(rf"\boxed{{{result}}}", reading, extraction_mode="first_match", parsing_timeout=None)


def equal(found: str, expected: str) -> bool:
    given, right = _parsed(found), _parsed(expected)
    if verify(right, given, timeout_seconds=None):
        return not _only_rounded_alike(given[0], right[0])
    if _INEQUALITY.search(found + expected):
        sets = [_as_set(found), _as_set(expected)]
        return None not in sets and sets[0].symmetric_difference(sets[1]) == sympy.EmptySet
    # Each side is parsed alone, so i may be real on one and complex on the other.
    values = [each[0] for each in (given, right)]
    if all(isinstance(each, sympy.Expr) and {str(name) for name in each.free_symbols} == {"i"} for each in values):
        first, second = (each.subs(dict.fromkeys(each.free_symbols, sympy.I)) for each in values)
        return sympy.simplify((first - second).doit()) == 0
    return False


def _as_set(result: str) -> Any:
    """The numbers that an interval, or inequalities in one variable, stand for."""
    parts = []
    for part in re.split(r"\\text\{\s*or\s*\}|\bor\b|\\lor|\\vee", result):
        found = _parsed(part.strip())[0]
        if isinstance(found, sympy.Tuple) and len(found) == 2:
            found = sympy.Interval.open(*found)
        if not isinstance(found, sympy.Set):
            if not isinstance(found, sympy.And | sympy.core.relational.Relational) or len(found.free_symbols) != 1:
                return None
            found = found.doit().as_set()
        parts.append(found.doit())
    return sympy.Union(*parts)


def _only_rounded_alike(given: Any, right: Any) -> bool:
    """math-verify compares decimals to six places, at which all small numbers are equal."""
    if not all(isinstance(each, sympy.Expr) and each.is_number for each in (given, right)):
        return False
    sizes = [abs(each.doit().evalf(30)) for each in (given, right)]
    return bool(max(sizes) < 0.01 and abs((given - right).doit().evalf(30)) > _RELATIVE_ERROR * max(sizes))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    equal(r"\frac{1}{2}", "x")  # the parser builds itself at first use
    print("ready", flush=True)
    alarm = getattr(signal, "alarm", int)  # which ends this process even if its parent has been killed
    for line in sys.stdin:
        alarm(2 * int(sys.argv[1]))
        try:
            verdict = equal(*json.loads(line))
        except Exception:  # whatever sympy cannot handle is not shown to be right
            verdict = False
        alarm(0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
