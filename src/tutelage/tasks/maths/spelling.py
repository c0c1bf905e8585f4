"""Differences between results that are only in how they are written, and that math-verify does not see through."""

import re

_SYMBOLS = str.maketrans(
    {"−": "-", "×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "∪": r"\cup ", "°": r"^\circ"}
    | {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "²": "^2", "³": "^3"}
)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:(?:,|\{,\}|,\\!\s?|\\,)\d{3})+(?:\.\d+)?")
# Words that change the number before them, or offer another.
_NOT_UNITS = (
    r"(?:pi|or|and|to|times|plus|minus|over|squared|cubed|sqrt|hundred|thousand|[mb]illion|trillion|dozen|[ap]m)"
)
_WITH_UNIT = re.compile(rf"(-?[\d,./]*\d)(?: (?!{_NOT_UNITS}\b)[a-z]{{2,}}\.?)*", re.IGNORECASE)
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^\$+([^$]+)\$+$", r"\1"),
        (r"^(-?)\s*(?:\\?\$|€|£)\s*(?=-?[\d.])", r"\1"),
        (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|(?<![\\a-z])sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"(?<=\d)\s*(?:\\text\{\s*percent\}|percent$|%)", r"\\%"),
    ]
]


def respelt(result: str) -> str:
    result = result.translate(_SYMBOLS).strip(" *")
    for pattern, replacement in _RULES:
        result = pattern.sub(replacement, result)
    if counted := _WITH_UNIT.fullmatch(result):
        result = counted[1]
    return re.sub(r"[^\d.-]", "", result) if _THOUSANDS.fullmatch(result) else result
