"""The rows of whole files, which a corpus can also take as bytes without opening them as rows."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from tutelage.data import limits
from tutelage.data.lines import changed_error, version_of
from tutelage.data.names import COMPRESSIONS, stem_and_format, unpacking
from tutelage.data.readers import check_format, read_file
from tutelage.data.tables import Chain, Line, Row, Table
from tutelage.data.workbooks import WORKBOOKS
from tutelage.errors import InputError
from tutelage.files import writing

OPENED_AT_ONCE = 32 << 20  # bytes
_BLOCK = 1 << 22


class Files(Table):
    def __init__(self, files: dict[str, Path], sheet: str | None = None, encoding: str | None = None) -> None:
        """`files` are by the names that messages use."""
        self.files = {name: path.absolute() for name, path in files.items()}
        self.paths = list(self.files.values())
        self.encoding, self._sheet = encoding, sheet
        self._versions = list(map(version_of, self.paths))
        for name, path in files.items():
            check_format(path, name)
        if encoding is not None:
            _check_encoding(encoding, self.files)
        self.is_large = sum(version[0] for version in self._versions if version) > OPENED_AT_ONCE

    def __getstate__(self) -> dict[str, Any]:
        """Unpacked copies go with this process."""
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_unpacked")}

    @property
    def columns(self) -> list[str]:  # type: ignore[override]
        return self._table.columns

    @property
    def are_text(self) -> bool:
        """Whether they can be streamed as UTF-8."""
        return self.encoding is None and all(stem_and_format(path)[1] == ".txt" for path in self.paths)

    def __len__(self) -> int:
        return len(self._table)

    def read(self, indices: Iterable[int]) -> Iterator[Row]:
        return self._table.read(indices)

    def where(self, index: int) -> str:
        return self._table.where(index)

    def line(self, index: int) -> Line | None:
        return self._table.line(index)

    def fingerprint(self) -> str:
        self.check_unchanged()
        digest = xxhash.xxh3_128(f"{self._sheet or ''}{self.encoding or ''}".encode())
        for name, path in self.files.items():
            with unpacking(path, name, as_stored=True) as file:
                while block := file.read(_BLOCK):
                    digest.update(block)
                digest.update(f"\0{file.tell()}{stem_and_format(path)[1]}".encode())
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        for (name, path), version in zip(self.files.items(), self._versions, strict=True):
            if version_of(path) != version:
                raise changed_error(name)

    @cached_property
    def _table(self) -> Table:
        self.check_unchanged()
        tables = [read_file(self._plain(path, name), name, self._sheet) for name, path in self.files.items()]
        return Chain(tables) if len(tables) > 1 else tables[0]

    @cached_property
    def _unpacked(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()

    def _plain(self, path: Path, name: str) -> Path:
        """Uncompressed and in UTF-8, so that rows can be read in any order."""
        is_packed, encoding = path.suffix.lower() in COMPRESSIONS, self.encoding if _is_text(path) else None
        if not is_packed and encoding is None:
            return path
        with writing(Path(tempfile.gettempdir())):
            plain = Path(tempfile.mkdtemp(dir=self._unpacked.name), path.stem if is_packed else path.name)
            with plain.open("wb") as file:
                for block in _blocks(path, name, encoding):
                    file.write(block)
                    limits.check_unpacked(file.tell(), path.stat().st_size, name)
        return plain


def _blocks(path: Path, name: str, encoding: str | None) -> Iterator[bytes]:
    with unpacking(path, name) as file:
        if encoding is None:
            yield from iter(lambda: file.read(_BLOCK), b"")
            return
        text = io.TextIOWrapper(file, encoding, newline="")
        try:
            yield from iter(lambda: text.read(_BLOCK).encode(), b"")
        except UnicodeError as error:
            raise InputError(
                f"{name} is not {encoding} text ({error}). Name the encoding that it was saved in, or save it as UTF-8."
            ) from None


def _is_text(path: Path) -> bool:
    return stem_and_format(path)[1] not in (".parquet", *WORKBOOKS)


def needs_no_encoding(name: str) -> InputError:
    return InputError(f"encoding= is for CSV, JSON and text files, and {name} needs none. Leave it out.")


def _check_encoding(encoding: str, files: dict[str, Path]) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"encoding={encoding!r} is unknown. Use a name such as cp1252, gbk or utf-16.") from None
    if not any(map(_is_text, files.values())):
        raise needs_no_encoding(next(iter(files)))
