"""What an .xlsx sheet says about its cells beyond the values, which are all that calamine gives."""

import posixpath
import re
from xml.etree import ElementTree
from zipfile import ZipFile

from tutelage.data import limits
from tutelage.errors import InputError

BOOK = "xl/workbook.xml"
_STYLES = "xl/styles.xml"
_FILLED = re.compile(rb'<(?:\w+:)?c\s(?=[^<>]*?\br="([A-Z]{1,3})(\d{1,9})")([^<>]*)(?<!/)>')
_FORMULA = re.compile(rb"\s*<(?:\w+:)?f\b[^<>]*(?:/>|>[^<]*</[^<>]*>)\s*(?:<(?:\w+:)?(?:v|is)\b[^<>]*>([^<]*))?")
_STYLE = re.compile(rb'\bs="(\d{1,9})"')
_KEPT_FORMAT = re.compile(r"0[0 -]{0,29}0|0(\.0+)?[ \xa0]?%")  # without which "007" would be 7, and "50%" 0.5


def never_calculated(where: str) -> InputError:
    return InputError(
        f"{where}: a formula has no stored result. Open the workbook in a spreadsheet program, recalculate it and "
        "save it, or replace the formula with its value."
    )


def error_in_cell(where: str, error: str) -> InputError:
    return InputError(f"{where}: the cell shows {error}, not a value. Repair or clear it, or enter it as text.")


def check_and_find_formats(archive: ZipFile, sheet: str, where: str) -> dict[tuple[int, int], str]:
    """The number formats that change what a cell means, by row and column from 0."""
    from xlsxwriter.utility import xl_cell_to_rowcol

    book = ElementTree.fromstring(archive.read(BOOK))
    # Libraries that cannot calculate store 0 or nothing, and ask the spreadsheet to calculate on opening.
    is_stale = any(entry.get("fullCalcOnLoad") in ("1", "true") for entry in book.findall("{*}calcPr"))
    content, styles = archive.read(_member(archive, book, sheet)), _kept_styles(archive)
    formats, columns, last_row, filled = {}, set(), 0, 0
    for cell in _FILLED.finditer(content):
        column, row, attributes = cell.groups()
        columns.add(column)
        last_row, filled = max(last_row, int(row)), filled + 1
        if formula := _FORMULA.match(content, cell.end()):
            is_text = b't="str"' in attributes or b't="inlineStr"' in attributes
            if formula[1] is None or (not is_text and (not formula[1] or (is_stale and formula[1] == b"0"))):
                raise never_calculated(f"{where}, cell {(column + row).decode()}")
        if styles and (style := _STYLE.search(attributes)) and int(style[1]) in styles:
            formats[xl_cell_to_rowcol((column + row).decode())] = styles[int(style[1])]
    places = [xl_cell_to_rowcol(f"{column.decode()}1")[1] for column in columns] or [0]
    limits.check_sheet_range(last_row * (max(places) - min(places) + 1), filled, f"{where}, up to row {last_row}")
    return formats


def _member(archive: ZipFile, book: ElementTree.Element, sheet: str) -> str:
    entry = {entry.get("name"): entry for entry in book.findall("{*}sheets/{*}sheet")}[sheet]
    link = {key.rpartition("}")[2]: value for key, value in entry.items()}["id"]
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.get("Target", "") for each in links}[link]
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


def _kept_styles(archive: ZipFile) -> dict[int, str]:
    if _STYLES not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read(_STYLES))
    own = {entry.get("numFmtId"): entry.get("formatCode", "") for entry in styles.findall("{*}numFmts/{*}numFmt")}
    codes = {"9": "0%", "10": "0.00%"} | own
    written = (codes.get(entry.get("numFmtId"), "") for entry in styles.findall("{*}cellXfs/{*}xf"))
    used = (re.sub(r'["\\]|#,##', "", code.partition(";")[0]) for code in written)  # as it is for positive numbers
    return {index: code for index, code in enumerate(used) if _KEPT_FORMAT.fullmatch(code)}
