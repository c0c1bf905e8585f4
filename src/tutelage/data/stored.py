"""The rows of whole files, which a corpus can also take as bytes without opening them as rows."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from tutelage.data.lines import changed_error, version_of
from tutelage.data.names import COMPRESSIONS, stem_and_format, unpacking
from tutelage.data.readers import check_format, read_file
from tutelage.data.tables import Chain, Line, Row, Table
from tutelage.files import writing

OPENED_AT_ONCE = 32 << 20  # bytes
_BLOCK = 1 << 22


class Files(Table):
    def __init__(self, files: dict[str, Path]) -> None:
        """`files` are by the names that messages use."""
        self.files = {name: path.absolute() for name, path in files.items()}
        self.paths = list(self.files.values())
        self._versions = list(map(version_of, self.paths))
        for name, path in files.items():
            check_format(path, name)
        self.is_large = sum(version[0] for version in self._versions if version) > OPENED_AT_ONCE

    def __getstate__(self) -> dict[str, Any]:
        """Unpacked copies go with this process."""
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_unpacked")}

    @property
    def columns(self) -> list[str]:  # type: ignore[override]
        return self._table.columns

    @property
    def are_text(self) -> bool:
        return all(stem_and_format(path)[1] == ".txt" for path in self.paths)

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
        digest = xxhash.xxh3_128()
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
        tables = [read_file(self._plain(path, name), name) for name, path in self.files.items()]
        return Chain(tables) if len(tables) > 1 else tables[0]

    @cached_property
    def _unpacked(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()

    def _plain(self, path: Path, name: str) -> Path:
        """Rows are read in any order, which a compressed file does not allow."""
        if path.suffix.lower() not in COMPRESSIONS:
            return path

        def blocks() -> Iterator[bytes]:
            with unpacking(path, name) as packed:
                yield from iter(lambda: packed.read(_BLOCK), b"")

        with writing(Path(tempfile.gettempdir())):
            plain = Path(tempfile.mkdtemp(dir=self._unpacked.name), path.stem)
            with plain.open("wb") as file:
                file.writelines(blocks())
        return plain
