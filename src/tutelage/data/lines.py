"""Files whose rows are runs of lines. Only each row's place in the file is kept in memory."""

import codecs
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic_core import from_json

from tutelage.data.tables import Line, Row, Table, not_a_row
from tutelage.errors import InputError


def not_utf8(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: this is not UTF-8 text. Save the file again as UTF-8 (in a spreadsheet, as 'CSV UTF-8')."
    )


def changed_error(name: str) -> InputError:
    return InputError(f"{name} was changed or removed after it was opened. Open it again with Data().")


def version_of(path: Path) -> tuple[int, int] | None:
    """The file's size and the time of its last change."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


class Lines:
    """A UTF-8 file's lines, with the number of the latest one and the byte at which it ends."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        with path.open("rb") as file:
            self.has_byte_order_mark = file.read(3) == codecs.BOM_UTF8
        self.number = 0
        self.end = 3 if self.has_byte_order_mark else 0

    def __iter__(self) -> Iterator[str]:
        # Bad bytes pass the decoder, which reads ahead, and fail on being measured, where their line is known.
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            for line in file:
                self.number += 1
                try:
                    self.end += len(line.encode())
                except UnicodeEncodeError:
                    raise not_utf8(self._name, self.number) from None
                yield line


class IndexedFile(Table):
    def __init__(self, path: Path, name: str) -> None:
        self.paths, self._name = [path], name
        self._version = version_of(path)
        self._starts, self._ends, self._line_numbers = array("q"), array("q"), array("q")

    def __len__(self) -> int:
        return len(self._starts)

    def where(self, index: int) -> str:
        return f"{self._name}, line {self._line_numbers[index]}"

    def _add_row(self, start: int, end: int, line_number: int) -> None:
        self._starts.append(start)
        self._ends.append(end)
        self._line_numbers.append(line_number)

    def _index_each_line(self) -> Iterator[str]:
        """Make a row of every line that is not blank, and yield it."""
        lines = Lines(self.paths[0], self._name)
        start = lines.end
        for line in lines:
            if not line.isspace():
                self._add_row(start, lines.end, lines.number)
                yield line
            start = lines.end

    def _records(self, indices: Iterable[int]) -> Iterator[bytes]:
        if version_of(self.paths[0]) != self._version:
            raise changed_error(self._name)
        starts, ends, position = self._starts, self._ends, 0
        with self.paths[0].open("rb") as file:
            for index in indices:
                start = starts[index]
                if start != position:
                    file.seek(start)
                position = ends[index]
                yield file.read(position - start)


class TextFile(IndexedFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        self.columns = ["text"]
        for _ in self._index_each_line():
            pass

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        return ({"text": record.decode().rstrip("\r\n")} for record in self._records(indices))

    def line(self, index: int) -> Line:
        return Line(self.paths[0], index, self._line_numbers[index])


class JsonLinesFile(IndexedFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        columns: Row = {}
        for line in self._index_each_line():
            try:
                row = from_json(line, cache_strings="keys")
            except ValueError as error:
                reason = str(error).replace("at line 1 column", "at column").partition(" at line")[0]
                raise InputError(
                    f"{self.where(-1)}: {line.strip()[:60]!r} is not valid JSON ({reason}). Each line must be one "
                    "whole JSON object, with no comma after it. Repair or delete the line."
                ) from None
            if not isinstance(row, dict):
                raise not_a_row(row, self.where(-1))
            columns.update(row)
        self.columns = list(columns)

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        return (from_json(record, cache_strings="keys") for record in self._records(indices))
