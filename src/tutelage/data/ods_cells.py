"""What must be known of an .ods file before calamine lays out all of its sheets in memory."""

import re
from typing import IO
from xml.parsers import expat

from tutelage.data import limits
from tutelage.data.xlsx_cells import error_in_cell, never_calculated

CONTENT = "content.xml"


class _Checker:
    def __init__(self, name: str) -> None:
        self._name = self._where = name
        self._rows = self._column = self._width = self._filled = 0

    def meet(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table:table":
            self._where = f"{self._name}, sheet {attributes.get('table:name')!r}"
            self._rows = self._width = self._filled = 0
        elif tag == "table:table-row":
            self._rows, self._column = self._rows + _repeats(attributes, "rows"), 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            self._column += _repeats(attributes, "columns")
            self._check_cell(attributes)

    def _check_cell(self, attributes: dict[str, str]) -> None:
        is_error, has_value = attributes.get("calcext:value-type") == "error", "office:value-type" in attributes
        if not (is_error or has_value or "table:formula" in attributes):
            return
        where = f"{self._where}, row {self._rows}, column {self._column}"
        if is_error:  # calamine gives this and the next as empty cells
            raise error_in_cell(where, "an error")
        # A formula that gives an empty text may be stored without a value too.
        if not has_value and '""' not in attributes["table:formula"]:
            raise never_calculated(where)
        self._width, self._filled = max(self._width, self._column), self._filled + 1
        limits.check_sheet_range(self._rows * self._width, self._filled, where)


def _repeats(attributes: dict[str, str], what: str) -> int:
    given = attributes.get(f"table:number-{what}-repeated", "")
    return int(given) if re.fullmatch(r"\d{1,20}", given) else 1


def check(content: IO[bytes], name: str) -> None:
    parser = expat.ParserCreate()
    parser.StartElementHandler = _Checker(name).meet
    parser.ParseFile(content)
