"""Rows as an Excel workbook, in which text is never a formula or a link."""

import tempfile
from collections.abc import Iterable
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from tutelage.data.tables import Table
from tutelage.data.values import as_text
from tutelage.data.workbooks import cell_text
from tutelage.errors import InputError

ROWS, COLUMNS, CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_CURE = "Save as .jsonl, .csv or .parquet instead."


def write_xlsx(table: Table, path: Path) -> None:
    from xlsxwriter import Workbook

    if len(table) >= ROWS or len(table.columns) > COLUMNS:
        raise InputError(
            f"Excel holds {ROWS - 1:,} rows and {COLUMNS:,} columns, not {len(table):,} and {len(table.columns):,}. "
            + _CURE
        )
    columns = table.columns
    records: Iterable[list[Any]] = ([row.get(column) for column in columns] for row in table)
    with tempfile.TemporaryDirectory() as scratch, path.open("wb") as file:
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        with Workbook(file, options) as book:
            book.set_properties({"created": datetime(2000, 1, 1)})  # so that equal rows give equal files
            sheet = book.add_worksheet("rows")
            for row, values in enumerate(chain([columns], records)):
                for column, value in enumerate(values):
                    text = as_text(value).encode(errors="replace").decode()
                    if (size := len(text.encode("utf-16-le")) // 2) > CELL_CHARACTERS:
                        raise InputError(
                            f"{table.where(max(row - 1, 0))}: {columns[column]!r:.60} has {size:,} characters, "
                            f"and a cell in Excel holds {CELL_CHARACTERS:,}. {_CURE}"
                        )
                    _write_cell(sheet, row, column, value, text)


def _write_cell(sheet: Any, row: int, column: int, value: Any, text: str) -> None:
    if type(value) in (int, float) and abs(value) < 1e15 and cell_text(value) == text:
        sheet.write_number(row, column, value)
    elif text.startswith("<r>") and text.endswith("</r>"):  # which xlsxwriter would put into the sheet as XML
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    elif text:
        sheet.write_string(row, column, text)
