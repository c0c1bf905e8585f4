"""Rows with random access, each of which knows where it came from. What the rows mean is decided elsewhere."""

import pickle
import reprlib
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tutelage.data import limits
from tutelage.errors import InputError
from tutelage.files import writing

Row = dict[str, Any]

SPOOL_BYTES_IN_MEMORY = 16 << 20
BLOCK_BYTES = 1 << 18


class Line(NamedTuple):
    """Of a text file."""

    file: Path
    row: int
    number: int  # blank lines count


class Table(ABC):
    columns: list[str]  # of all rows together, in order of appearance
    paths: list[Path]
    is_large = False  # so that it is opened only once a row is wanted

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        """These rows in this order, each a fresh object that the caller may change."""

    @abstractmethod
    def where(self, index: int) -> str: ...

    def line(self, index: int) -> Line | None:
        """The one that the row comes from, if any."""
        return None

    def __iter__(self) -> Iterator[Row]:
        return self.read(range(len(self)))


class Selection(Table):
    """Some rows of another table, in any order and possibly repeated."""

    def __init__(self, table: Table, indices: Sequence[int]) -> None:
        self._table, self._indices = table, indices
        self.columns, self.paths = table.columns, table.paths

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        return self._table.read(map(self._indices.__getitem__, indices))

    def where(self, index: int) -> str:
        return self._table.where(self._indices[index])

    def line(self, index: int) -> Line | None:
        return self._table.line(self._indices[index])


class Chain(Table):
    """Several tables, end to end."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._starts = [0, *accumulate(map(len, tables))]
        self.columns = list(dict.fromkeys(column for table in tables for column in table.columns))
        self.paths = list(dict.fromkeys(path for table in tables for path in table.paths))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        for owner, run in groupby(indices, self._owner):
            start = self._starts[owner]
            yield from self._tables[owner].read(index - start for index in run)

    def where(self, index: int) -> str:
        owner = self._owner(index)
        return self._tables[owner].where(index - self._starts[owner])

    def line(self, index: int) -> Line | None:
        owner = self._owner(index)
        return self._tables[owner].line(index - self._starts[owner])

    def _owner(self, index: int) -> int:
        return bisect_right(self._starts, index) - 1


class Spool(Table):
    """A private copy of rows that have no file to seek in. It moves to a temporary file once it is large.

    `origin` is a name, or the table whose rows these were made from, one for one.
    """

    def __init__(self, rows: Iterable[Any], origin: str | Table, paths: Sequence[Path] = ()) -> None:
        self._origin, self.paths = origin, list(paths)
        self._file = tempfile.SpooledTemporaryFile(SPOOL_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets = array("q", [0])
        self._columns: Row = {}
        for row in rows:
            self._append([self._pickled(row)])
            self._columns.update(row)
        if odd := [column for column in self._columns if not isinstance(column, str)]:
            raise InputError(f"{self.where(0)}: the column {odd[0]!r} needs a name that is text. Rename it.")

    @property
    def columns(self) -> list[str]:  # type: ignore[override]
        return list(self._columns)

    def extend(self, rows: list[Row]) -> None:
        """Add rows with the same columns from a parser, which has bounded their depth."""
        self._append(list(map(pickle.dumps, rows)))
        self._columns.update(*rows[:1])

    def _append(self, records: list[bytes]) -> None:
        for record in records:
            if len(record) > limits.ROW_BYTES:
                raise limits.too_large(self.where(len(self)))
            self._offsets.append(self._offsets[-1] + len(record))
        try:
            self._file.write(b"".join(records))
        except OSError:
            with writing(Path(tempfile.gettempdir())):
                raise

    def _pickled(self, row: Any) -> bytes:
        if not isinstance(row, dict | Mapping):
            raise not_a_row(row, self.where(len(self)))
        size = limits.written_size(row := dict(row))
        if size is None or size > limits.ROW_BYTES:
            raise (limits.too_deep if size is None else limits.too_large)(self.where(len(self)))
        try:
            return pickle.dumps(row)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{self.where(len(self))}: {error}. Use text, numbers, lists and dicts.") from error

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (list(self), self._origin, self.paths)

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        offsets = self._offsets
        for first, end in runs(indices, offsets):
            with self._lock:
                self._file.seek(start := offsets[first])
                block = self._file.read(offsets[end] - start)
            for low, high in pairwise(offsets[first : end + 1]):
                yield pickle.loads(block[low - start : high - start])

    def where(self, index: int) -> str:
        return f"{self._origin}, row {index + 1}" if isinstance(self._origin, str) else self._origin.where(index)

    def line(self, index: int) -> Line | None:
        return None if isinstance(self._origin, str) else self._origin.line(index)


def runs(indices: Iterable[int], starts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first row and the end of each block to read at once. `starts` has the byte at which each row begins."""
    if not (isinstance(indices, range) and indices.step == 1):
        yield from ((index, index + 1) for index in indices)
        return
    first = indices.start
    while first < indices.stop:
        yield first, (first := bisect_right(starts, starts[first] + BLOCK_BYTES, first, indices.stop))


def derive(table: Table, rows_by_origin: Iterable[tuple[int, Any]]) -> Table:
    """New rows, each paired with the index of the row of `table` that messages about it should point to."""
    origins = array("q")

    def rows() -> Iterator[Any]:
        for origin, row in rows_by_origin:
            origins.append(origin)
            yield row

    return Spool(rows(), Selection(table, origins), table.paths)


class DatasetTable(Table):
    """A `datasets.Dataset`, which is memory-mapped already."""

    def __init__(self, dataset: Any, name: str) -> None:
        for column, feature in dataset.features.items():
            if any(f"{medium}(" in repr(feature) for medium in ("Image", "Audio", "Video")):
                raise InputError(
                    f"{name}: the column {column!r} holds images, audio or video, and Tutelage reads only text. "
                    f"If the text stands alone, pass dataset.remove_columns({column!r})."
                )
        self._dataset, self._name = dataset.with_format(None), name
        self._arrow = dataset.with_format("arrow")
        self.columns, self.paths = list(dataset.column_names), []

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        remaining = iter(indices)
        while batch := list(islice(remaining, 256)):
            if (piece := self._arrow[batch]).nbytes > limits.ROW_BYTES:
                for at, index in enumerate(batch):
                    if piece.slice(at, 1).nbytes > limits.ROW_BYTES:
                        raise limits.too_large(self.where(index))
            columns = self._dataset[batch]
            yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

    def where(self, index: int) -> str:
        return f"{self._name}, row {index + 1}"


def not_a_row(value: Any, where: str) -> InputError:
    shown = reprlib.repr(value)  # which, unlike repr, can show any depth
    return InputError(
        f'{where}: a row must have named fields, like {{"prompt": "...", "response": "..."}}, not {shown:.60}.'
    )
