"""Finding the final result in a worked answer. The time taken is linear in the text."""

import re

LONGEST = 1000  # characters in a result
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s{0,9}")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_STATEMENT = re.compile(r"(?i:\banswer(?: is\b:?|\*{0,2}:))[*\s]{0,9}|^(?:####|A:)[ \t]{0,9}", re.MULTILINE)
_CLAUSE_END = re.compile(r"[.!]?(?:\n|\Z)|[.!]\s|,? (?:since|because|as|which)\b")
_ONLY_WORDS = re.compile(rf"(?: +(?!(?:or|and|to)\b)[a-zA-Z]+)*? *(?:{_CLAUSE_END.pattern})")
_DELIMITED = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_MISSING = ("", "n/a", "#n/a", "na", "nan", "null", "-")
_MOST_STATEMENTS = 4
_MOST_WORDS = 6  # in a reference that is nothing but its result


def final_answer(text: str) -> str | None:
    """The last boxed result or, without one, the last that is stated as the answer."""
    boxes = [match.end() for match in _BOX.finditer(text)]
    if boxes and (boxed := _boxed(text[boxes[-1] : boxes[-1] + LONGEST + 2])):
        return boxed
    # A box that is empty or was cut off is no answer, but leaves the one before it standing.
    if len(boxes) > 1 and (boxed := _boxed(text[boxes[-2] : boxes[-2] + LONGEST + 2])):
        return boxed
    ends = [match.end() for match in _STATEMENT.finditer(text)][-_MOST_STATEMENTS:]
    stated = list(filter(None, (_stated(text[end : end + LONGEST]) for end in ends)))
    # "I hope this answer is helpful" does not take back the result before it.
    return next((each for each in reversed(stated) if re.search(r"[\d\\]", each)), stated[-1] if stated else None)


def reference_answer(text: str) -> str | None:
    """A reference is a worked solution, or only its result."""
    if found := final_answer(text):
        return found
    text = text.strip()
    if len(text) > LONGEST or _BOX.search(text) or text.casefold() in _MISSING:
        return None
    words = _WORD.findall(re.sub(r"\\(?:begin|end)\{\w+\}", "", text))
    return None if len(words) > _MOST_WORDS or (len(words) > 1 and text.endswith(".")) else text


def _boxed(text: str) -> str | None:
    if not text.startswith("{"):  # as in "\boxed 5"
        return bare[0] if (bare := re.match(r"-?\w+(?:[./]\d+)?", text)) else None
    depth = 0
    for match in _BRACES.finditer(text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return text[1 : match.start()].strip()
    return None


def _stated(text: str) -> str | None:
    text = text.replace("**", "")
    formula = _DELIMITED.match(text)
    if formula and _ONLY_WORDS.match(text, formula.end()):
        found = next(filter(None, formula.groups()))
    else:
        found = _CLAUSE_END.split(text, maxsplit=1)[0]
    return None if _BOX.search(found) else found.strip(" *") or None
