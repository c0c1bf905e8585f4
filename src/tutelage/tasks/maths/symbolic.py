"""A program that reads pairs of results as lines of JSON, and writes whether each pair is equal."""

import json
import re
import signal
import sys
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_INEQUALITY = re.compile(r"[<>]|\\[lg](?:eq?|t)(?![a-z])")
_RELATIVE_ERROR = 1e-5


@lru_cache(maxsize=1024)
def _parsed(result: str) -> Any:
    """As LaTeX only: the parser of plain expressions hands its text to Python's eval."""
    cleaning = replace(LatexExtractionConfig().normalization_config, units=False)  # it would take 3t for 3 tonnes
    reading = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=cleaning)]
    return parse(rf"\boxed{{{result}}}", reading, extraction_mode="first_match", parsing_timeout=None)


def equal(found: str, expected: str) -> bool:
    given, right = _parsed(found), _parsed(expected)
    if verify(right, given, timeout_seconds=None):
        return not _only_rounded_alike(given[0], right[0]) and not _is_only_a_side(given[0], right[0])
    if any(getattr(each[0], "cols", 0) == 1 for each in (given, right)):
        return verify(_as_tuple(right[0]), _as_tuple(given[0]), timeout_seconds=None)
    if _INEQUALITY.search(found + expected):
        sets = [_as_set(found), _as_set(expected)]
        return None not in sets and sets[0].symmetric_difference(sets[1]) == sympy.EmptySet
    # Each side is parsed alone, so i may be real on one and complex on the other.
    values = [each[0] for each in (given, right)]
    if all(isinstance(each, sympy.Expr) and {str(name) for name in each.free_symbols} == {"i"} for each in values):
        first, second = (each.subs(dict.fromkeys(each.free_symbols, sympy.I)) for each in values)
        return sympy.simplify((first - second).doit()) == 0
    return False


def _as_tuple(value: Any) -> Any:
    """Of a column vector, or of a rising pair, which is parsed as an interval."""
    if isinstance(value, sympy.Interval) and value.is_open:
        return sympy.Tuple(value.start, value.end)
    return sympy.Tuple(*value) if getattr(value, "cols", 0) == 1 else value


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


def _is_only_a_side(given: Any, right: Any) -> bool:
    """math-verify takes any equation for its right-hand side. That is fair for x = 5, or for 2 + 3 = 5."""
    if not isinstance(given, sympy.Eq) or isinstance(right, sympy.Eq):
        return False
    if given.lhs.is_number:
        return not verify(given.rhs, given.lhs, timeout_seconds=None)
    return bool(given.lhs.is_Add)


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
