"""Multiple choice: a row's options and the right one, and which option a model finds likeliest."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from tutelage.data.templates import find_column
from tutelage.data.values import RowError, as_list, as_text, is_blank, structured
from tutelage.errors import InputError

_OPTIONS, _ANSWERS = ("choices", "options", "endings"), ("answer", "label", "answerKey", "gold", "target", "response")


def read_choices(row: Mapping[str, Any], given: Sequence[str] | None, column: str | None) -> tuple[list[str], int]:
    """The options, and the index of the right one, which is in `column` if that is known."""
    options, labels = (given, None) if given else _own_options(row)
    texts = [as_text(each) for each in options]
    if len(texts) < 2 or any(map(is_blank, texts)):
        raise RowError("a choice needs two or more options, none of them empty. Repair or delete the row.")
    answer = _value(row, [column] if column else _ANSWERS)
    if is_blank(answer):
        raise RowError("there is no right answer. Name its column with response=.")
    if type(answer) is int and answer in options and answer in range(len(options)) and options[answer] != answer:
        raise RowError(f"the answer {answer} is one option and the place of another. Give the answers as letters.")
    if isinstance(answer, str) and answer in list(ascii_uppercase[: len(texts)]) and answer not in texts:
        return texts, ascii_uppercase.index(answer) if labels is None or answer not in labels else labels.index(answer)
    return texts, _index(answer, [text.strip().casefold() for text in texts], labels)


def score_choice(logprobs: Sequence[float], options: Sequence[str], right: int) -> dict[str, float]:
    """`accuracy_norm` divides by each option's characters. The first of equal options is the one chosen."""
    by_character = [value / len(text) for value, text in zip(logprobs, options, strict=True)]
    return {"accuracy": float(likeliest(logprobs) == right), "accuracy_norm": float(likeliest(by_character) == right)}


def letters(options: Sequence[str]) -> str:
    if len(options) > len(ascii_uppercase):
        raise InputError(f"An API model picks among 26 options at most, and a row has {len(options)}.")
    return ascii_uppercase[: len(options)]


def menu(options: Sequence[str]) -> str:
    """What follows the prompt for a model that cannot score the options."""
    listed = "".join(f"{letter}. {text.strip()}\n" for letter, text in zip(letters(options), options, strict=True))
    return f"\n\n{listed}\nGive the letter of the right option, and nothing else.\nAnswer:"


def likeliest(values: Sequence[float]) -> int:
    return max(range(len(values)), key=values.__getitem__)


def _value(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((row[column] for name in names if (column := find_column(name, list(row)))), None)


def _own_options(row: Mapping[str, Any]) -> tuple[Sequence[Any], Sequence[Any] | None]:
    if is_blank(found := _value(row, _OPTIONS)):
        raise RowError("there are no options. Put a list in a column named choices, or give choices for all rows.")
    if isinstance(found := structured(found, "the choices"), dict):
        own = (found["text"], found.get("label")) if "text" in found else (list(found.values()), list(found))
        return as_list(own[0], "the choices"), own[1]
    return as_list(found, "the choices"), None


def _index(answer: Any, texts: list[str], labels: Sequence[Any] | None) -> int:
    written, places = as_text(answer).strip().casefold(), range(len(texts))
    if labels is not None and written in (own := [as_text(label).casefold() for label in labels]):
        return own.index(written)
    if isinstance(answer, bool) and written not in texts:
        written = str(int(answer))
    by_text = texts.index(written) if written in texts else None
    names = {str(at): at for at in places} | dict(zip(ascii_uppercase.lower(), places, strict=False))
    by_place = names.get(written.removesuffix(".0"))
    if by_place is not None and (type(answer) is int or by_text in (None, by_place)):
        return by_place
    if by_text is not None and by_place is None:
        return by_text
    if by_text is not None:
        raise RowError(
            f"the answer {answer!r} is the text of one option and the place of another. Give answers as JSON numbers, "
            "counted from 0."
        )
    raise RowError(f"the answer {answer!r:.60} is no option's text, letter or number from 0. Repair or delete the row.")
