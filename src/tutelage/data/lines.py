"""Files whose rows are runs of lines. Only each row's place in the file is kept in memory."""

import codecs
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic_core import from_json

from tutelage.data.tables import Row, Table, not_a_row
from tutelage.errors import InputError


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
                    raise InputError(
                        f"{self._name}, line {self.number}: this is not UTF-8 text. Save the file again as UTF-8 "
                        "(in a spreadsheet, as 'CSV UTF-8')."
                    ) from None
                yield line


class IndexedFile(Table):
    def __init__(self, path: Path, name: str) -> None:
        self.paths, self._name = [path], name
        self._version = self._current_version()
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
        if self._current_version() != self._version:
            raise InputError(f"{self._name} was changed or removed after it was opened. Open it again with Data().")
        starts, ends, position = self._starts, self._ends, 0
        with self.paths[0].open("rb") as file:
            for index in indices:
                start = starts[index]
                if start != position:
                    file.seek(start)
                position = ends[index]
                yield file.read(position - start)

    def _current_version(self) -> tuple[int, int] | None:
        try:
            status = self.paths[0].stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


class TextFile(IndexedFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        self.columns = ["text"]
        for _ in self._index_each_line():
            pass

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        return ({"text": record.decode().rstrip("\r\n")} for record in self._records(indices))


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
