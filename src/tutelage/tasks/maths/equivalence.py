"""Whether two results are equal."""

import re
from fractions import Fraction
from functools import lru_cache

from tutelage.tasks.maths.checkers import symbolically_equal
from tutelage.tasks.maths.spelling import respelt, time_of_day
from tutelage.tasks.maths.units import without_unit

_BASE = re.compile(r"\d\)?_\{?(\d+)\}?$")
_RATIONAL = re.compile(r"(-?\d{1,300})(?:\.0*)?|(-?)\\[dt]?frac\{(\d{1,300})\}\{([1-9]\d{0,300})\}", re.ASCII)


@lru_cache(maxsize=4096)
def equivalent(found: str, expected: str) -> bool:
    if found == expected:
        return True
    found, expected = respelt(found), respelt(expected)
    given, right = time_of_day(found), time_of_day(expected)
    if given and right:
        return given[:2] == right[:2] and len({given[2], right[2]} - {None}) < 2
    if len({base[1] for each in (found, expected) if (base := _BASE.search(each))}) > 1:
        return False
    (given_value, given_unit), (right_value, right_unit) = without_unit(found), without_unit(expected)
    if given_unit and right_unit and given_unit != right_unit:
        return False
    values = respelt(given_value), respelt(right_value)
    return _equal_amounts(*values) or (values != (found, expected) and _equal_amounts(found, expected))


def _equal_amounts(found: str, expected: str) -> bool:
    bare = [respelt(each.removesuffix("%")) for each in (found, expected)]
    if found.endswith("%") == expected.endswith("%"):
        return _equal(*bare)
    # A percentage is also the number before its sign.
    shares = (
        rf"\frac{{{own}}}{{100}}" if each.endswith("%") else own
        for each, own in zip((found, expected), bare, strict=True)
    )
    return _equal(*bare) or _equal(*shares)


def _equal(found: str, expected: str) -> bool:
    if None not in (numbers := (_rational(found), _rational(expected))):
        return numbers[0] == numbers[1]
    return found == expected or symbolically_equal(found, expected)


def _rational(result: str) -> Fraction | None:
    match = _RATIONAL.fullmatch(result)
    return Fraction(match[1] or f"{match[2]}{match[3]}/{match[4]}") if match else None
