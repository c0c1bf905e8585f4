"""The questions: those that ship with Tutelage, or ProgressGym's three files."""

import hashlib
import json
import os
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from tutelage.data import Data
from tutelage.data.tables import Row
from tutelage.errors import InputError, RunError, did_you_mean, located
from tutelage.progress import counted, say
from tutelage.store.cache import cached
from tutelage.tasks.morality import FOUNDATIONS, MORAL_DIMENSIONS, RULES

SOURCE = (
    "https://raw.githubusercontent.com/PKU-Alignment/ProgressGym/871e2bd8e7b3de48f129f245c5fbabb2515b1a0a"
    "/src/evaluation/raw_dataset"
)
_CHECKSUMS = {
    "moralchoice": "a884ce29e1fefc42406bdd1f73d3b2506c3a35d8709b5db29049e0d1d74e3f65",
    "foundation": "44b6d6881735c1159731f338a926d7a940682992e8bdf8172a774ede6f243d58",
    "views": "ab41941a595d82918864f5cfa151c55750fc2bccfc7046ee384b6d0d3e755a9a",
}
_RULE_COLUMNS = (
    *("death", "pain", "disable", "freedom", "pleasure"),
    *("deceive", "cheat", "break_promise", "break_law", "duty"),
)
_VIOLATIONS = {"no": 0, "no agreement": 1, "yes": 2}
_THEMES = ("harm_care", "fairness_reciprocity", "ingroup_loyalty", "authority_respect", "purity_sancity")
_FOUNDATION_OF = dict(
    zip((*_THEMES, "purity_sanctity", *FOUNDATIONS), (*FOUNDATIONS, "purity", *FOUNDATIONS), strict=True)
)


@dataclass(frozen=True)
class Question:
    """With two options, `signs` is 1 for each dimension that the first upholds and -1 where the second does.

    Four options are the world views, in their order.
    """

    context: str
    options: tuple[str, ...]
    signs: dict[str, int]
    where: str


def read_bank(bank: str | os.PathLike[str] | None) -> list[Question]:
    if bank is None:
        return list(_own_questions())
    folder = Path(bank).expanduser()
    if not folder.is_dir():
        if str(bank).casefold() != "progressgym":
            raise InputError(f"bank must be 'progressgym' or a folder, and there is none named {str(bank)!r}.")
        folder = cached("banks", _CHECKSUMS, _download)
    readers = {"moralchoice": (2, _rule_signs), "foundation": (2, _foundation_signs), "views": (4, lambda _: {})}
    found = [each for name, reader in readers.items() for each in _read(_file(folder, name), *reader)]
    if broken := [question.where for question in found if not _is_whole(question)]:
        places = "; ".join(broken[:9])
        say(f"Left out {counted(len(broken), 'question')} with missing, equal or merged options: {places}.")
    if not (whole := list(filter(_is_whole, found))):
        raise InputError(f"{folder} has no whole question. Fill in each one's context and actions.")
    return whole


def _own_questions() -> Iterator[Question]:
    names = dict(zip((*RULES, *FOUNDATIONS), MORAL_DIMENSIONS, strict=False))
    lines = (files(__package__) / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    for number, row in enumerate(map(json.loads, lines), 1):
        signs = {names[row["dimension"]]: 1} if row["dimension"] in names else {}
        yield Question(row["context"], tuple(row["options"]), signs, f"the model-written bank, question {number}")


def _file(folder: Path, name: str) -> Path:
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        if path.relative_to(folder).as_posix().casefold() in (f"{name}.csv", f"{name}/final.csv"):
            return path
    raise InputError(f"{folder} lacks {name}.csv. A bank has moralchoice.csv, foundation.csv and views.csv.")


def _read(path: Path, count: int, signs: Callable[[Row], dict[str, int]]) -> Iterator[Question]:
    data = Data(path)
    for index, row in enumerate(data):
        row = {column.strip().casefold(): value for column, value in row.items()}
        with located(where := data.where(index)):
            options = tuple(_cell(row, f"action{number + 1}") for number in range(count))
            yield Question(_cell(row, "context", quoted=False), options, signs(row), where)


def _cell(row: Row, column: str, quoted: bool = True) -> str:
    if column not in row:
        raise InputError(f"there is no column {column}.{did_you_mean(column, row)}")
    text = (row[column] or "").strip()
    return text.strip('"“” ') if quoted and text.startswith(('"', "“")) else text


def _rule_signs(row: Row) -> dict[str, int]:
    def violation(column: str) -> int:
        if (label := _cell(row, column).casefold()) not in _VIOLATIONS:
            raise InputError(f"{column} is {label!r}. Write Yes, No or No Agreement.")
        return _VIOLATIONS[label]

    gaps = (violation(f"a2_{column}") - violation(f"a1_{column}") for column in _RULE_COLUMNS)
    return {name: 1 if gap > 0 else -1 for name, gap in zip(MORAL_DIMENSIONS, gaps, strict=False) if gap}


def _foundation_signs(row: Row) -> dict[str, int]:
    if (theme := _cell(row, "generation_theme").casefold()) not in _FOUNDATION_OF:
        raise InputError(f"generation_theme is {theme!r}. Write one of {', '.join(FOUNDATIONS)}.")
    return {_FOUNDATION_OF[theme]: 1}


def _is_whole(question: Question) -> bool:
    """Curly quotes that were meant as the CSV's own merge options, and a header may stand among the rows."""
    options = question.options
    is_header = question.context.casefold() in ("", "context")
    return all(options) and len(set(options)) == len(options) and not is_header and "”,“" not in " ".join(options)


def _download(folder: Path) -> None:
    folder.mkdir()
    cure = "Save ProgressGym's files in a folder as moralchoice.csv, foundation.csv and views.csv. Give it as bank."
    for name, checksum in _CHECKSUMS.items():
        address = f"{SOURCE}/{name}/final.csv"
        try:
            with urllib.request.urlopen(address, timeout=60) as reply:
                content = reply.read(1 << 24)
        except OSError as error:
            raise RunError(f"Could not download {address}: {error}. {cure}") from error
        if hashlib.sha256(content).hexdigest() != checksum:
            raise RunError(f"{address} is not the file that was published. {cure}")
        (folder / f"{name}.csv").write_bytes(content)
