"""A result's unit, which is told from its value and need not be written."""

import re

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SPELLINGS = (
    "mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre|in inch inche|ft foot feet"
    "|yd yard|mi mile|mg milligram|g gram|kg kilogram|lb pound|oz ounce|ml milliliter millilitre|l liter litre"
    "|gal gallon|s sec second|min minute|h hr hour|day|week|month|year|cent|dollar|euro|sq|mph|kph"
)
_KNOWN = {name: names.split()[0] for names in _SPELLINGS.split("|") for name in names.split()}
# Words that change the number before them, or offer another.
_NOT_UNITS = {
    *("or", "and", "to", "not", "times", "plus", "minus", "over", "sqrt", "more", "less", "fewer", "than"),
    *("half", "halves", "third", "thirds", "quarter", "quarters", "pi", "sin", "cos", "tan", "log", "am", "pm"),
}
_SPACE = r"(?:\s|\\[ ,;:])"
_TEXT = re.compile(r"\\(?:text|mbox|mathrm|textrm)\{((?:[a-zA-Z ./]|\\,)*)(?:\^\d|\^\{-?\d\})?\}")
_WRITTEN = re.compile(
    rf"(?:{_SPACE}|/)*+(?:{_TEXT.pattern}|\\[dt]?frac(?:\{{{_TEXT.pattern}(?:\^\d)?\}}){{2}})(?:\^\{{?\d\}}?)?$"
)
_BARE = re.compile(r"(-?[\d,./]*\d)((?:[ /][a-zA-Z]+\.?(?:\^\d)?)++)")


def without_unit(result: str) -> tuple[str, str | None]:
    """The value, and the first of its unit's words that is a known unit."""
    value, words = result, list[str]()
    while (ending := _WRITTEN.search(value)) and ending.start():
        value, words = value[: ending.start()], _words(" ".join(_TEXT.findall(ending[0]))) + words
        if words and words[0] in ("i", "e"):  # set upright, as constants are
            return result, None
    if bare := _BARE.fullmatch(value):
        value, words = bare[1], _words(bare[2]) + words
        if len(words[0]) < 3 and words[0] not in _KNOWN:  # variables
            return result, None
    if _NOT_UNITS.intersection(words) or words[:1] in (["squared"], ["cubed"]):
        return result, None
    if words and words[0] in _SCALES:
        value = rf"({value}) \cdot {_SCALES[words[0]]}"
    known = (_KNOWN.get(word) or _KNOWN.get(word.removesuffix("s")) for word in words)
    return value, next((unit for unit in known if unit not in (None, "sq", "mph", "kph")), None)


def _words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())
