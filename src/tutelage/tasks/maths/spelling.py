"""Differences between results that are only in how they are written, and that math-verify does not see through."""

import re
from fractions import Fraction
from typing import Any

_SYMBOLS = str.maketrans(
    {"−": "-", "×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "∪": r"\cup ", "°": r"^\circ"}
    | {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "²": "^2", "³": "^3", "~": " ", "¢": " cents"}
)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:(?:,|\{,\}|,\\!\s?|\\,| )\d{3})+(?:\.\d+)?")
_CLOCK = re.compile(r"0?(\d{1,2}):(\d\d)(?:([ap])m)?")


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, cycle = repeating.groups()
    value = Fraction(int(whole + fixed + cycle) - int(whole + fixed or 0), 10 ** len(fixed) * (10 ** len(cycle) - 1))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


_RULES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^\$+([^$]+)\$+$", r"\1"),
        (r"\\[bB]igg?[lr]?(?![a-z])|\\displaystyle|\\!", ""),
        (r"^\\(?:mathbf|textbf|boldsymbol|mathrm|text)\{([^a-zA-Z{}]*)\}$", r"\1"),
        (r"(?<=\d)\{,\}(?=\d{3})", ""),
        (r"\{:\}", ":"),
        (r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\times 10^{\2\3}"),
        (r"\\\\\[\d[\d.]*[a-z]{2}\]", r"\\\\"),
        (r"\\varnothing", r"\\emptyset"),
        (r"(?:\\left)?\\langle(.*?)(?:\\right)?\\rangle", r"(\1)"),
        (r"^(?:\\left)?\\\{\s*[a-z]\s*(?:\\in\s*\\mathbb\{R\}\s*)?(?:\\mid|\||:)(.*?)(?:\\right)?\\\}$", r"\1"),
        (r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _as_fraction),
        (r"^(-?)\s*(?:\\?\$|€|£)\s*(?=-?[\d.])", r"\1"),
        (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|(?<![\\a-z])sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"(?:\s|\\,)*(?:\\text\{\s*(?:percent|\\%)\}|percent|\\?%)$", "%"),
        (r"(?<!\\)%(?!$)", r"\\%"),
    ]
]


def time_of_day(result: str) -> tuple[str, str, str | None] | None:
    """The hour, the minutes and any half of the day."""
    found = _CLOCK.fullmatch(re.sub(r"\\text|\\mathrm|[\\{},. ]", "", result).lower())
    return (found[1], found[2], found[3]) if found else None


def respelt(result: str) -> str:
    result = result.translate(_SYMBOLS).strip(" *")
    for pattern, replacement in _RULES:
        result = pattern.sub(replacement, result).strip()
    return re.sub(r"[^\d.-]", "", result) if _THOUSANDS.fullmatch(result) else result
