"""CSV and TSV as spreadsheets save them. Every cell stays text, so "NA" and "007" are not reinterpreted."""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from tutelage.data import limits
from tutelage.data.headers import (
    SAMPLE_ROWS,
    column_names,
    filled,
    first_unnamed,
    header_position,
    say_if_rows_are_skipped,
)
from tutelage.data.lines import IndexedFile, Lines
from tutelage.data.tables import Row
from tutelage.errors import InputError

_LINE_BREAK = re.compile(r"\r\n?")
_FORMULA = re.compile(r"'*(?![+-][\d.]+\Z)[=+\-@\t\r]")


def protect(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unprotect(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


@dataclass(frozen=True)
class _Header:
    delimiter: str
    cells: list[str]
    position: int  # among the file's records, blank ones included
    agreement: float  # the share of the rows below that are as wide


def _find_header(sample: list[str], delimiter: str) -> _Header:
    records = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
    if len(sample) == SAMPLE_ROWS and len(records) > 1:
        records.pop()  # the sample may end inside it
    position = header_position(records)
    header = records[position] if records else []
    below = [len(cells) == len(header) for cells in records[position + 1 :] if filled(cells)]
    return _Header(delimiter, header, position, sum(below) / len(below) if below else float(position == 0))


def _choose_header(sample: list[str], usual_delimiter: str) -> _Header:
    headers = [_find_header(sample, delimiter) for delimiter in dict.fromkeys(usual_delimiter + ",;\t|")]
    plausible = [header for header in headers if len(header.cells) > 1]
    return max(plausible, key=lambda header: (header.agreement, -header.position), default=headers[0])


class DelimitedFile(IndexedFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        csv.field_size_limit(2**31 - 1)
        sample = list(islice(Lines(path, name), SAMPLE_ROWS))
        if sample and re.fullmatch(r"sep=.\s*", sample[0]):  # Excel's hint, which the search below makes needless
            sample[0] = "\n"
        header = _choose_header(sample, "\t" if path.suffix.lower() == ".tsv" else ",")
        header_line = sample[header.position] if sample else ""
        self._delimiter = header.delimiter
        # Spaces that open a cell are content, unless the header shows them to be the file's style.
        self._skip_spaces = header_line.count(f"{header.delimiter} ") >= max(1, filled(header.cells) - 1)
        lines = Lines(path, name)
        # Only a file in the form that `write_rows` gives has its apostrophes removed: elsewhere they are content.
        quoted_header = header.delimiter.join('"' + cell.replace('"', '""') + '"' for cell in header.cells)
        self._is_protected = lines.has_byte_order_mark and sample[:1] == [f"{quoted_header}\r\n"]
        cells = map(_unprotect, header.cells) if self._is_protected else header.cells
        self._names = column_names(cells, where := f"{name}, line {header.position + 1}")
        say_if_rows_are_skipped(list(islice(csv.reader(sample, delimiter=header.delimiter), header.position)), where)
        self.columns = [column for column in self._names if column]
        self._index(lines, header)

    def _parse(self, texts: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(texts, delimiter=self._delimiter, skipinitialspace=self._skip_spaces, strict=True)

    def _index(self, lines: Lines, header: _Header) -> None:
        width, has_gaps = len(self._names), "" in self._names
        bounds, done = array("q"), 0  # the byte at which each line begins, and how many lines have been parsed

        def blocks() -> Iterator[list[str]]:
            for number, starts, texts in lines.blocks():
                bounds[number - 1 :] = array("q", starts)
                if starts[0] - bounds[done] > limits.ROW_BYTES:  # a cell of many lines that is still open
                    raise limits.too_large(f"{self._name}, line {done + 1}")
                yield texts

        records: Any = self._parse(chain.from_iterable(blocks()))
        try:
            for _ in islice(records, header.position + 1):
                done = records.line_num
            for cells in records:
                first, done = done, records.line_num
                if (cells and cells[0].strip()) or any(map(str.strip, cells)):
                    self._starts.append(bounds[first])
                    self._ends.append(bounds[done])
                    self._line_numbers.append(first + 1)
                    if len(cells) != width or has_gaps:
                        self._check_width(cells, header)
        except csv.Error as error:
            raise InputError(
                f"{self._name}, line {done + 1}: a quotation mark in this row is not closed, or text follows the "
                f'closing one ({error}). Put the whole cell in quotes, and write each " inside it as "".'
            ) from None

    def _check_width(self, cells: list[str], header: _Header) -> None:
        named = f"the header (line {header.position + 1}: {', '.join(self.columns):.120})"
        if len(cells) < len(self._names):
            raise InputError(
                f"{self.where(-1)}: the row that begins {cells[0]!r:.40} has {len(cells)} of the {len(self._names)} "
                f"cells that {named} names. Complete or delete it. A cell with a line break needs quotes around it."
            )
        if (index := first_unnamed(cells, self._names)) is not None:
            raise InputError(
                f"{self.where(-1)}: cell {index + 1} ({cells[index]!r:.40}) has no name in {named}. Put quotes around "
                f"cells that contain {self._delimiter!r}, or make the header one row that names every column."
            )

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        records: Iterator[Iterable[str]]
        if self._is_protected:
            records = (map(_unprotect, cells) for cells in self._parse(self._texts(indices)))
        else:  # line breaks inside cells follow the system that saved the file
            texts = (_LINE_BREAK.sub("\n", text) if "\r" in text else text for text in self._texts(indices))
            records = self._parse(texts)
        rows: Iterator[Row] = map(dict, map(zip, repeat(self._names), records))
        return ({name: row[name] for name in self.columns} for row in rows) if "" in self._names else rows
