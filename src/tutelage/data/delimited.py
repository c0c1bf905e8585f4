"""CSV and TSV as spreadsheets save them. Every cell stays text, so "NA" and "007" are not reinterpreted."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, count, islice
from pathlib import Path

from tutelage.data.lines import IndexedFile, Lines
from tutelage.data.tables import Row
from tutelage.errors import InputError

SAMPLE_LINES = 200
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


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(sample: list[str], delimiter: str) -> _Header:
    """The first row that is no title and no block of export details."""
    records = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
    if len(sample) == SAMPLE_LINES and len(records) > 1:
        records.pop()  # the sample may end inside it
    widths = Counter(len(cells) for cells in records if _filled(cells))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    full = max((_filled(cells) for cells in records if len(cells) == width), default=0)
    # The first cell does not count, since pandas leaves its index column unnamed.
    is_full = (_filled(cells) and _filled(cells[1:]) >= full - 1 for cells in records)
    first_full = next(compress(count(), is_full), 0)
    position = max((index + 1 for index in range(first_full) if not _filled(records[index])), default=0)
    # A lone word is the header of a single column, whose cells may well hold commas.
    while position < first_full and _filled(cells := records[position]) == 1 and cells[0].strip():
        if len(cells) == 1 and cells[0].strip().isidentifier():
            break
        position += 1
    header = records[position] if records else []
    below = [len(cells) == len(header) for cells in records[position + 1 :] if _filled(cells)]
    return _Header(delimiter, header, position, sum(below) / len(below) if below else float(position == 0))


def _choose_header(sample: list[str], usual_delimiter: str) -> _Header:
    headers = [_find_header(sample, delimiter) for delimiter in dict.fromkeys(usual_delimiter + ",;\t|")]
    plausible = [header for header in headers if len(header.cells) > 1]
    return max(plausible, key=lambda header: (header.agreement, -header.position), default=headers[0])


class DelimitedFile(IndexedFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        csv.field_size_limit(2**31 - 1)
        sample = list(islice(Lines(path, name), SAMPLE_LINES))
        if sample and re.fullmatch(r"sep=.\s*", sample[0]):  # Excel's hint, which the search below makes needless
            sample[0] = "\n"
        header = _choose_header(sample, "\t" if path.suffix.lower() == ".tsv" else ",")
        header_line = sample[header.position] if sample else ""
        self._delimiter = header.delimiter
        # Spaces that open a cell are content, unless the header shows them to be the file's style.
        self._skip_spaces = header_line.count(f"{header.delimiter} ") >= max(1, _filled(header.cells) - 1)
        lines = Lines(path, name)
        # Only a file in the form that `write_rows` gives has its apostrophes removed: elsewhere they are content.
        quoted_header = header.delimiter.join('"' + cell.replace('"', '""') + '"' for cell in header.cells)
        self._is_protected = lines.has_byte_order_mark and sample[:1] == [f"{quoted_header}\r\n"]
        self._names = self._column_names(header)
        self.columns = [column for column in self._names if column]
        self._index(lines, header)

    def _column_names(self, header: _Header) -> list[str]:
        names = [(_unprotect(cell) if self._is_protected else cell).strip() for cell in header.cells]
        while names and not names[-1]:
            names.pop()
        if names and not names[0]:
            names[0] = "Unnamed: 0"  # the index that pandas and R write, under the name that pandas gives it
        if repeated := [column for column, uses in Counter(names).items() if column and uses > 1]:
            raise InputError(
                f"{self._name}, line {header.position + 1}: two columns are named {repeated[0]!r}. The header must "
                "be one row that gives each column its own name."
            )
        return names

    def _parse(self, texts: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(texts, delimiter=self._delimiter, skipinitialspace=self._skip_spaces, strict=True)

    def _index(self, lines: Lines, header: _Header) -> None:
        width, has_gaps = len(self._names), "" in self._names
        start, line_number = lines.end, 1
        try:
            for position, cells in enumerate(self._parse(lines)):
                if position > header.position and "".join(cells).strip():
                    self._add_row(start, lines.end, line_number)
                    if len(cells) != width or has_gaps:
                        self._check_width(cells, header)
                start, line_number = lines.end, lines.number + 1
        except csv.Error as error:
            raise InputError(
                f"{self._name}, line {line_number}: a quotation mark in this row is not closed, or text follows the "
                f'closing one ({error}). Put the whole cell in quotes, and write each " inside it as "".'
            ) from None

    def _check_width(self, cells: list[str], header: _Header) -> None:
        named = f"the header (line {header.position + 1}: {', '.join(self.columns):.120})"
        if len(cells) < len(self._names):
            raise InputError(
                f"{self.where(-1)}: the row that begins {cells[0]!r:.40} has {len(cells)} of the {len(self._names)} "
                f"cells that {named} names. Complete or delete it. A cell with a line break needs quotes around it."
            )
        for index, cell in enumerate(cells):
            if cell.strip() and (index >= len(self._names) or not self._names[index]):
                raise InputError(
                    f"{self.where(-1)}: cell {index + 1} ({cell!r:.40}) has no name in {named}. Put quotes around "
                    f"cells that contain {self._delimiter!r}, or make the header one row that names every column."
                )

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        texts: Iterable[str] = map(bytes.decode, self._records(indices))
        if not self._is_protected:  # line breaks inside cells follow the system that saved the file
            texts = (text.replace("\r\n", "\n").replace("\r", "\n") for text in texts)
        for cells in self._parse(texts):
            row = dict(zip(self._names, map(_unprotect, cells) if self._is_protected else cells, strict=False))
            row.pop("", None)
            yield row
