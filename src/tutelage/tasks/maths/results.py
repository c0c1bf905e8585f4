"""Finding the final result in a worked answer. The time taken is linear in the text."""

import re

LONGEST = 1000  # characters in a result
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s{0,9}")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_STATEMENT = re.compile(r"(?i:\banswer(?: is\b:?|\*{0,2}:))[*\s]{0,9}|^(?:####|A:)[ \t]{0,9}", re.MULTILINE)
_SENTENCE = re.compile(r"(.*?)(?:\.\s|\.?\Z|\.?\n)", re.DOTALL)
_DELIMITED = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_MOST_WORDS = 6  # in a reference that is nothing but its result


def final_answer(text: str) -> str | None:
    """The last boxed result or, without one, the last that is stated as the answer."""
    boxes = [match.end() for match in _BOX.finditer(text)]
    if boxes and (boxed := _boxed(text[boxes[-1] : boxes[-1] + LONGEST + 2])):
        return boxed
    # A box that is empty or was cut off is no answer, but leaves the one before it standing.
    if len(boxes) > 1 and (boxed := _boxed(text[boxes[-2] : boxes[-2] + LONGEST + 2])):
        return boxed
    statements = [match.end() for match in _STATEMENT.finditer(text)]
    return _stated(text[statements[-1] : statements[-1] + LONGEST]) if statements else None


def reference_answer(text: str) -> str | None:
    """A reference is a worked solution, or only its result."""
    is_bare = len(text) <= LONGEST and len(_WORD.findall(re.sub(r"\\(?:begin|end)\{\w+\}", "", text))) <= _MOST_WORDS
    return final_answer(text) or (text.strip() if is_bare and not _BOX.search(text) else None) or None


def _boxed(text: str) -> str | None:
    if not text.startswith("{"):  # as in "\boxed 5"
        return bare[0] if (bare := re.match(r"-?\w+(?:\.\d+)?", text)) else None
    depth = 0
    for match in _BRACES.finditer(text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return text[1 : match.start()].strip()
    return None


def _stated(text: str) -> str | None:
    sentence = _SENTENCE.match(text)
    assert sentence
    found, formula = sentence[1].strip(" *"), _DELIMITED.match(text)
    if formula and formula.end() >= len(found):
        found = next(filter(None, formula.groups()))
    return None if _BOX.search(found) else found.strip() or None
