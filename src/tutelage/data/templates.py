"""`prompt=` and its siblings: a column's name, or text in which only `{column}` is replaced."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from tutelage.data.tables import Row
from tutelage.data.values import as_text, is_blank
from tutelage.errors import InputError, did_you_mean

_BRACES = re.compile(r"(?<!\\begin)(?<!\\end)\{([^{}\n]+)\}")
_LIKE_A_NAME = re.compile(r"\s*(\w[\w -]*?)\s*([.\[!:]\S+)?")


@dataclass(frozen=True, slots=True)
class Template:
    columns: tuple[str, ...]
    literals: tuple[str, ...] = ("", "")  # before, between and after the columns
    column: str | None = dataclasses.field(init=False, compare=False)  # the one that is the whole template, if any

    def __post_init__(self) -> None:
        object.__setattr__(self, "column", self.columns[0] if self.literals == ("", "") else None)

    def value(self, row: Row) -> Any:
        """A lone column's value as it is; otherwise the filled text, or None if there was nothing to fill it with."""
        if self.column is not None:
            return row.get(self.column)
        values = [row.get(column) for column in self.columns]
        if values and all(map(is_blank, values)):
            return None
        text = self.literals[0]
        for value, literal in zip(values, self.literals[1:], strict=True):
            text += as_text(value) + literal
        return text

    def __str__(self) -> str:
        return " and ".join(map(repr, dict.fromkeys(self.columns)))


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """The column of this name or, failing that, the only one that differs just in letter case or outer spaces."""
    if name in columns:
        return name
    alike = [column for column in columns if column.strip().casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def listed(columns: Sequence[str]) -> str:
    return ", ".join(f"{column!r:.60}" for column in columns[:30]) + (", ..." if len(columns) > 30 else "")


def _nearly_named(content: str, columns: Sequence[str]) -> str | None:
    match = _LIKE_A_NAME.fullmatch(content)
    if not match or len(content) < 2:
        return None
    name, folded = match[1].casefold(), {column.casefold(): column for column in columns}
    swapped = (column for column in folded if len(name) > 3 and sorted(column) == sorted(name))
    nearest = [*get_close_matches(name, folded, n=1, cutoff=0.8), *swapped]
    return folded[nearest[0]] if nearest else None


def parse(field: str, source: str, columns: Sequence[str]) -> Template:
    if column := find_column(source, columns):
        return Template((column,))
    used, literals, end = [], [], 0
    for match in _BRACES.finditer(source):
        # A single letter in another case is more likely LaTeX, as in \frac{A}{B}.
        column = find_column(match[1], columns) if len(match[1]) > 1 or match[1] in columns else None
        if column is not None:
            used.append(column)
            literals.append(source[end : match.start()])
            end = match.end()
        elif near := _nearly_named(match[1], columns):
            raise InputError(f"{field}= has {match[0]}, which is not a column. Did you mean {{{near}}}?")
    is_fixed_system_prompt = field == "system" and not source.isidentifier() and not _nearly_named(source, columns)
    if not used and not (is_fixed_system_prompt and source.strip()):
        raise InputError(
            f"{field}={source!r:.80} is not a column, and as a template it has no {{column}} placeholder."
            f"{did_you_mean(source.strip('{}'), columns)} The columns are {listed(columns)}."
        )
    return Template(tuple(used), (*literals, source[end:]))
