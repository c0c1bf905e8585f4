"""What a long job has found for each row so far, in a file that is only appended to."""

import json
import tempfile
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tutelage.data.tables import SPOOL_BYTES_IN_MEMORY, Row
from tutelage.files import writing
from tutelage.slots import locked

Identity = dict[str, Any]


def journal_path(result: Path) -> Path:
    return result.with_name(f"{result.name}~unfinished")


class Journal:
    """Fields for each of `count` rows, added in any order and read back in the rows' order.

    The first line is the job's identity. Each line has a checksum, so one that a crash damaged counts as never written.
    A row that failed is read back, but is not done.
    """

    def __init__(self, file: IO[bytes], path: Path, identity: Identity, count: int) -> None:
        self._file, self.path, self._identity = file, path, identity
        self._starts, self._sizes = array("q", [0]) * count, array("I", [0]) * count
        self._end = 0  # of the last whole line
        self._has_written = False
        self.count, self.done, self.failed = count, 0, set[int]()
        self.notes: dict[str, Any] = {}  # about the job as a whole
        self.stays = False  # even after the job has ended
        self.foreign: Identity | None = None  # of another job whose rows the file holds; empty if it is unreadable

    @property
    def is_lasting(self) -> bool:
        return bool(self._identity)

    def __contains__(self, index: object) -> bool:
        return isinstance(index, int) and self._sizes[index] > 0 and index not in self.failed

    def __getitem__(self, index: int) -> Row:
        self._file.seek(self._starts[index])
        return _decoded(self._file.read(self._sizes[index]))[1]

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index, size in enumerate(self._sizes) if size)

    def add(self, index: int, fields: Row, *, failed: bool = False) -> None:
        self._write([index, fields, *["failed"] * failed])

    def note(self, name: str, value: Any) -> None:
        self._write([name, value])

    def _write(self, entry: list[Any]) -> None:
        with writing(self.path):
            if not self._has_written:  # only now, so that a call which fails before any work destroys nothing
                self._file.truncate(self._end)
                self._has_written, self.foreign = True, None
            if not self._end:
                self._end = self._append(self._identity)
            self._take(entry, self._end, size := self._append(entry))
            self._end += size

    def recover(self) -> None:
        """Take over the rows that an earlier call left in the file, if they are this job's."""
        with self.path.open("rb") as lines:
            position = len(header := lines.readline())
            identity = _decoded(header)
            for line in lines:
                if entry := _decoded(line):
                    if identity != self._identity:
                        self.foreign = identity or {}
                        return
                    self._take(entry, position, len(line))
                    self._end = position + len(line)
                position += len(line)

    def _take(self, entry: list[Any], start: int, size: int) -> None:
        index, content, *failed = entry
        if isinstance(index, str):
            self.notes[index] = content
            return
        self.done += (not failed) - (index in self)
        (self.failed.add if failed else self.failed.discard)(index)
        self._starts[index], self._sizes[index] = start, size

    def _append(self, content: Any) -> int:
        text = json.dumps(content).encode()
        rest = line = b"%08x %s\n" % (zlib.crc32(text), text)
        self._file.seek(self._end)
        while rest:  # a disk that is filling up takes a part, and raises only at the next write
            rest = rest[self._file.write(rest) :]
        return len(line)


def _decoded(line: bytes) -> Any:
    text = line[9:-1]
    return json.loads(text) if text and line == b"%08x %s\n" % (zlib.crc32(text), text) else None


@contextmanager
def passing_journal(count: int) -> Iterator[Journal]:
    """For a result that is not saved, but may still be larger than memory."""
    with tempfile.SpooledTemporaryFile(SPOOL_BYTES_IN_MEMORY, buffering=0) as file:
        yield Journal(file, Path(tempfile.gettempdir()), {}, count)


@contextmanager
def lasting_journal(result: Path, identity: Identity, count: int) -> Iterator[Journal]:
    """The journal beside `result`, for this process alone. It is removed if the block succeeds, unless it `stays`."""
    path = journal_path(result)
    with locked(result):
        with writing(path):
            file = path.open("a+b", buffering=0)
        journal, is_spent = Journal(file, path, identity, count), False
        try:
            journal.recover()
            try:
                yield journal
                is_spent = not journal.stays
            finally:
                is_spent = journal.foreign is None and (is_spent or not (journal.done or any(journal.notes.values())))
        finally:
            file.close()
            if is_spent:
                path.unlink(missing_ok=True)
