"""Files whose rows are runs of lines. Only each row's place in the file is kept in memory."""

import codecs
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, compress, count, repeat
from operator import not_
from pathlib import Path

from pydantic_core import from_json

from tutelage.data import limits
from tutelage.data.tables import BLOCK_BYTES, Line, Row, Table, not_a_row, runs
from tutelage.errors import InputError


def not_utf8(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: this is not UTF-8 text. Save the file again as UTF-8 (in a spreadsheet, as 'CSV "
        "UTF-8'), or name its encoding with encoding= (--encoding in a command): 'cp1252' for Western Windows, "
        "'utf-16' for what Windows calls Unicode."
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
    """A UTF-8 file's lines, with their ends."""

    def __init__(self, path: Path, name: str, *, are_limited: bool = True) -> None:
        self._path, self._name, self._are_limited = path, name, are_limited
        with path.open("rb") as file:
            self.has_byte_order_mark = file.read(3) == codecs.BOM_UTF8

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(texts for _, _, texts in self.blocks())

    def blocks(self) -> Iterator[tuple[int, list[int], list[str]]]:
        """The number of a block's first line, the bytes at which its lines begin and the last ends, and the lines."""
        number, position, held = 1, 3 * self.has_byte_order_mark, b""
        with self._path.open("rb") as file:
            file.seek(position)
            while True:
                room = max(BLOCK_BYTES, len(held))
                block = file.read(min(room, limits.ROW_BYTES + 1 - len(held)) if self._are_limited else room)
                lines = (held + block).splitlines(keepends=True)
                if self._are_limited and lines and len(lines[0]) > limits.ROW_BYTES:
                    raise limits.too_large(f"{self._name}, line {number}")
                held = lines.pop() if block else b""  # it may go on in the next block
                bounds = list(accumulate(map(len, lines), initial=position))
                try:
                    texts = list(map(bytes.decode, lines))
                except UnicodeDecodeError as error:
                    raise not_utf8(self._name, number + lines.index(error.object)) from None
                yield number, bounds, texts
                if not block:
                    return
                number, position = number + len(lines), bounds[-1]


class IndexedFile(Table):
    def __init__(self, path: Path, name: str) -> None:
        self.paths, self._name = [path], name
        self._version = version_of(path)
        self._starts, self._ends, self._line_numbers = array("q"), array("q"), array("q")

    def __len__(self) -> int:
        return len(self._starts)

    def where(self, index: int) -> str:
        return f"{self._name}, line {self._line_numbers[index]}"

    def _index_each_line(self, lines: Lines) -> Iterator[list[str]]:
        """Make a row of every line that is not blank, and yield them in blocks."""
        for number, bounds, texts in lines.blocks():
            are_rows = list(map(not_, map(str.isspace, texts)))
            self._starts.extend(compress(bounds, are_rows))
            self._ends.extend(compress(bounds[1:], are_rows))
            self._line_numbers.extend(compress(count(number), are_rows))
            yield list(compress(texts, are_rows))

    def _blocks(self, indices: Iterable[int]) -> Iterator[list[bytes]]:
        """The rows' bytes, as many at a time as lie together."""
        if version_of(self.paths[0]) != self._version:
            raise changed_error(self._name)
        starts, ends = self._starts, self._ends
        with self.paths[0].open("rb") as file:
            for first, end in runs(indices, starts):
                file.seek(start := starts[first])
                block = file.read(ends[end - 1] - start)
                if end - first == 1:
                    yield [block]
                else:
                    bounds = zip(starts[first:end], ends[first:end], strict=True)
                    yield [block[low - start : high - start] for low, high in bounds]

    def _texts(self, indices: Iterable[int]) -> Iterator[str]:
        """Without the end of the last line."""
        return map(str.rstrip, map(bytes.decode, chain.from_iterable(self._blocks(indices))), repeat("\r\n"))


class TextFile(IndexedFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        self.columns = ["text"]
        for _ in self._index_each_line(Lines(path, name, are_limited=False)):  # a whole corpus may be one line
            pass

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        return ({"text": text} for text in self._texts(indices))

    def line(self, index: int) -> Line:
        return Line(self.paths[0], index, self._line_numbers[index])


class JsonLinesFile(IndexedFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        columns: Row = {}
        for lines in self._index_each_line(Lines(path, name)):
            for index, line in enumerate(lines, -len(lines)):
                try:
                    row = from_json(line, cache_strings="keys")
                except ValueError as error:
                    check_depth(error, self.where(index))
                    reason = str(error).replace("at line 1 column", "at column").partition(" at line")[0]
                    raise InputError(
                        f"{self.where(index)}: {line.strip()[:60]!r} is not valid JSON ({reason}). Each line must be "
                        "one whole JSON object, with no comma after it. Repair or delete the line."
                    ) from None
                if not isinstance(row, dict):
                    raise not_a_row(row, self.where(index))
                columns |= row
        self.columns = list(columns)

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        return chain.from_iterable(map(_parsed, self._blocks(indices)))


def _parsed(lines: list[bytes]) -> list[Row]:
    try:
        return from_json(b"[%b]" % b",".join(lines), cache_strings="keys")
    except ValueError:  # the brackets took a row past the deepest nesting
        return [from_json(line) for line in lines]


def check_depth(json_error: ValueError, where: str) -> None:
    if str(json_error).startswith("recursion limit"):
        raise limits.too_deep(where) from None
