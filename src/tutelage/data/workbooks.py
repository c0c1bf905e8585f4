"""The sheets of Excel and OpenDocument workbooks. Every cell becomes text, as in a CSV file."""

import zipfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

from tutelage.data import headers, ods_cells, xlsx_cells
from tutelage.data.archives import ZIP_ERRORS, open_zip
from tutelage.data.tables import Row, Spool
from tutelage.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")


@contextmanager
def _opened(path: Path, name: str) -> Iterator[Any]:
    from python_calamine import CalamineError, CalamineWorkbook, PasswordError

    try:
        if zipfile.is_zipfile(path):
            with open_zip(path, name) as archive:
                if damaged := archive.testzip():  # which also holds each part to the size that was checked
                    raise zipfile.BadZipFile(f"{damaged} is damaged")
                if ods_cells.CONTENT in archive.namelist():
                    with archive.open(ods_cells.CONTENT) as content:
                        ods_cells.check(content, name)
        with path.open("rb") as file:  # by its content, since exporters mix up .xls and .xlsx
            yield CalamineWorkbook.from_filelike(file)
    except PasswordError:
        raise InputError(f"{name} has a password. Save a copy without it.") from None
    except (CalamineError, ParseError, ExpatError, KeyError, OverflowError, *ZIP_ERRORS) as error:
        cure = "Delete the stray cells far from the table" if "limit" in str(error) else "Save it again as .xlsx or CSV"
        raise InputError(f"{name} cannot be read as a workbook ({error}). {cure}.") from None


def sheets_of(path: Path, name: str) -> tuple[list[str], list[str]]:
    """The names of the sheets that are shown and not empty, and of the hidden ones."""
    with _opened(path, name) as book:
        return _sheets(book, path, name)


def _sheets(book: Any, path: Path, name: str) -> tuple[list[str], list[str]]:
    from python_calamine import CalamineError, SheetTypeEnum, SheetVisibleEnum

    def has_cells(sheet: str) -> bool:
        with suppress(InputError, CalamineError):  # a sheet's faults count only once it is read
            _check_and_find_formats(path, name, sheet)
            return book.get_sheet_by_name(sheet, load_merged_cells=False).height > 0
        return True

    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    shown = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    hidden = [sheet.name for sheet in sheets if sheet.name not in shown]
    return shown if len(shown) == 1 else list(filter(has_cells, shown)), hidden


def _check_and_find_formats(path: Path, name: str, sheet: str) -> dict[tuple[int, int], str]:
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        if xlsx_cells.BOOK in archive.namelist():
            return xlsx_cells.check_and_find_formats(archive, sheet, f"{name}, sheet {sheet!r}")
    return {}


def cell_text(value: Any, number_format: str = "") -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        # Spreadsheets show 15 digits, and past them is the noise of binary fractions.
        number = Decimal(int(value) if abs(value) < 2**53 and value == int(value) else f"{value:.15g}")
        if number_format.endswith("%"):
            return f"{(number * 100).normalize():f}%"
        digits = f"{number:f}".zfill(places := number_format.count("0"))
        is_code = digits.isdecimal() and len(digits) == places  # such as a postal one
        return number_format.replace("0", "{}").format(*digits) if is_code else digits
    if isinstance(value, timedelta):
        minutes, seconds = divmod(abs(value).total_seconds(), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:02g}"
    return value.isoformat(" ") if isinstance(value, datetime) else str(value)


def _place(row: int, column: int) -> str:
    from xlsxwriter.utility import xl_rowcol_to_cell

    return f"cell {xl_rowcol_to_cell(row, column)}"


class Sheet(Spool):
    """The sheet named `title`, or else the workbook's only one."""

    def __init__(self, path: Path, name: str, title: str | None = None) -> None:
        from python_calamine import MergedCellsNotSupported

        with _opened(path, name) as book:
            titles = [title] if title else _sheets(book, path, name)[0]
            if not titles:
                raise InputError(f"{name} has no rows. Check that it was saved or exported whole.")
            if len(titles) > 1:
                raise InputError(
                    f"{name} has the sheets {', '.join(map(repr, titles))}. Open that file by itself, and choose one "
                    "with split=."
                )
            self._name, self._numbers = f"{name}, sheet {titles[0]!r}", array("q")
            formats = _check_and_find_formats(path, name, titles[0])
            try:
                sheet = book.get_sheet_by_name(titles[0], load_merged_cells=True)
                merged = sheet.merged_cell_ranges
            except MergedCellsNotSupported:
                sheet, merged = book.get_sheet_by_name(titles[0], load_merged_cells=False), []
            super().__init__(self._rows(sheet, formats, merged) if sheet.height else (), name, [path])

    def where(self, index: int) -> str:
        return f"{self._name}, row {self._numbers[index] + 1}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (list(self), self._name, self.paths)

    def _texts(self, sheet: Any, formats: dict[tuple[int, int], str]) -> Iterator[list[str]]:
        from python_calamine import CellError

        top, left = sheet.start
        for row, cells in enumerate(islice(sheet.iter_rows(preserve_errors=True), top, None), top):
            for at, value in enumerate(cells):
                if isinstance(value, CellError):
                    raise xlsx_cells.error_in_cell(f"{self._name}, {_place(row, left + at)}", value.value)
                if not isinstance(value, str):
                    cells[at] = cell_text(value, formats.get((row, left + at), ""))
            yield cells

    def _rows(self, sheet: Any, formats: dict[tuple[int, int], str], merged: list[Any]) -> Iterator[Row]:
        (top, left), records = sheet.start, self._texts(sheet, formats)
        sample = list(islice(records, headers.SAMPLE_ROWS))
        position = headers.header_position(sample)
        names = headers.column_names(sample[position], where := f"{self._name}, row {top + position + 1}")
        headers.say_if_rows_are_skipped(sample[:position], where)
        merges: dict[int, list[tuple[int, int]]] = {}
        for (first, column), (last, _) in merged:
            if 0 <= column - left < sheet.width:
                merges.setdefault(first, []).append((column - left, last))
        spanning: dict[int, tuple[str, int]] = {}  # a cell that is merged down belongs to each of its rows
        for number, cells in enumerate(chain(sample[position + 1 :], records), top + position + 1):
            spanning |= {at: (cells[at], last) for at, last in merges.get(number, ())}
            if not "".join(cells).strip():
                continue
            for at, (text, last) in spanning.items():
                if number <= last:
                    cells[at] = text
            if (len(cells) > len(names) or "" in names) and (stray := headers.first_unnamed(cells, names)) is not None:
                raise InputError(
                    f"{self._name}, {_place(number, left + stray)}: {cells[stray]!r:.40} has no name in the header "
                    f"(row {top + position + 1}). Make the header one row that names every column, or clear the cell."
                )
            self._numbers.append(number)
            yield {column: text for column, text in zip(names, cells, strict=False) if column}
