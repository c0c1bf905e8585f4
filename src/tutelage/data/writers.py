"""Rows to a file, in the format that its suffix names."""

import csv
import filecmp
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tutelage.data.delimited import protect
from tutelage.data.tables import Row, Spool
from tutelage.data.values import as_text, to_json
from tutelage.data.xlsx_writer import write_xlsx
from tutelage.errors import InputError
from tutelage.files import atomic, writing

ROWS_PER_PARQUET_GROUP = 10_000
_DEEPEST_TYPED = 20  # Parquet's readers refuse deep schemas


def write_json_lines(rows: Iterable[Row], path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.writelines(f"{to_json(row)}\n" for row in rows)


def _write_json(rows: Iterable[Row], path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.write("[")
        file.writelines(f"{',' if index else ''}\n{to_json(row)}" for index, row in enumerate(rows))
        file.write("\n]\n")


def _write_delimited(rows: Iterable[Row], path: Path, delimiter: str) -> None:
    table = Spool(rows, "the rows to save")  # the last row may bring a column that the header needs
    # Excel needs the byte-order mark to read UTF-8. With the quoted header, it also tells our reader to unprotect.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(map(protect, columns := table.columns))
        writer.writerows([protect(as_text(row.get(column))) for column in columns] for row in table)


def _form(value: Any, depth: int = 0) -> Any:
    """A hashable outline of a value's types; None if Arrow would not give the value back as it is."""
    if depth > _DEEPEST_TYPED:
        return None
    if isinstance(value, list):
        forms = {_form(item, depth + 1) for item in value}
        return (list, *forms) if len(forms) == 1 and None not in forms else None
    if isinstance(value, dict):
        members = frozenset((key, _form(item, depth + 1)) for key, item in value.items())
        return members if members and all(isinstance(key, str) and form for key, form in members) else None
    if isinstance(value, int) and abs(value) >= 2**63:
        return None
    return type(value) if isinstance(value, str | int | float | bytes) else None


def _write_parquet(rows: Iterable[Row], path: Path) -> None:
    """A column of one form is typed. Any other is JSON, since Arrow would pad its dicts and convert its numbers."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = Spool(rows, "the rows to save")
    samples: dict[str, dict[Any, Any]] = {column: {} for column in table.columns}
    for row in table:
        for column, value in row.items():
            if value is not None and len(samples[column]) < 2:
                samples[column][_form(value)] = value
    as_json = {column for column, forms in samples.items() if len(forms) > 1 or None in forms}
    schema = pa.schema(
        (column, pa.json_() if column in as_json else pa.array(list(forms.values())).type)
        for column, forms in samples.items()
    )
    encoded = (row | {key: to_json(row[key]) for key in as_json if row.get(key) is not None} for row in table)
    with pq.ParquetWriter(path, schema) as writer:
        while group := list(islice(encoded, ROWS_PER_PARQUET_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


_WRITERS: dict[str, Callable[[Iterable[Row], Path], None]] = {
    ".jsonl": write_json_lines,
    ".json": _write_json,
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".parquet": _write_parquet,
    ".xlsx": lambda rows, path: write_xlsx(Spool(rows, "the rows to save"), path),
}


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what `write_rows` would raise about `path` after long work."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'rows.jsonl'}.")
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot tell what to write to {path}. End its name with one of {', '.join(_WRITERS)}.")
    if blocker := next((parent for parent in path.parents if parent.is_file()), None):
        raise InputError(f"Cannot write {path}, because {blocker} is a file. Choose another folder.")


def holds_rows(path: Path, rows: Iterable[Row]) -> bool:
    """Whether `write_rows` would leave the file `path` as it is."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        _WRITERS[path.suffix.lower()](rows, trial := Path(folder, "rows"))
        return filecmp.cmp(path, trial, shallow=False)


def write_rows(rows: Iterable[Row], path: str | os.PathLike[str]) -> None:
    """Write all of the rows or, on any failure, leave `path` as it was."""
    check_writable(path)
    path = Path(path).expanduser()
    with atomic(path) as scratch:
        _WRITERS[path.suffix.lower()](rows, scratch)
