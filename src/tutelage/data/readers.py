"""One file, or rows in memory, as a table."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from tutelage.data import limits
from tutelage.data.delimited import DelimitedFile
from tutelage.data.lines import JsonLinesFile, Lines, TextFile, check_depth
from tutelage.data.names import stem_and_format
from tutelage.data.tables import DatasetTable, Row, Spool, Table
from tutelage.data.workbooks import WORKBOOKS, Sheet
from tutelage.errors import InputError

_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items")
PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".npy", ".npz")


def _is_json_lines(path: Path, name: str) -> bool:
    """Both layouts are found under both suffixes, so the content decides."""
    is_json = path.suffix.lower() == ".json"
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        may_be_one_line = is_json or file.read(100).lstrip().startswith("[")  # a whole array, of many rows
    lines = (line.strip() for line in Lines(path, name, are_limited=not may_be_one_line) if not line.isspace())
    first, second = next(lines, ""), next(lines, "")
    if is_json:
        return not first or (first.startswith("{") and first.endswith("}") and second.startswith("{"))
    return not first.startswith("[") or (first.endswith("]") and bool(second))


def _read_json(path: Path, name: str) -> Table:
    if _is_json_lines(path, name):
        return JsonLinesFile(path, name)
    text = "".join(Lines(path, name, are_limited=False))
    try:
        content = from_json(text)
    except ValueError as error:
        check_depth(error, f"{name}, {str(error).partition(' at ')[2]}")
        raise InputError(
            f"{name} is not valid JSON: {error}. It begins {text.lstrip()[:30]!r}. Repair it there; JSON allows no "
            "comments, code fences or comma after the last item."
        ) from None
    if isinstance(content, dict):
        wrapped = (content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), list))
        content = next((rows for rows in wrapped if rows and isinstance(rows[0], dict)), content)
    return Spool(content if isinstance(content, list) else [content], name, [path])


def _parquet_batches(path: Path, name: str) -> Iterator[list[Row]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limits.check_unpacked(sum(group.total_byte_size for group in groups), path.stat().st_size, name)
            json_columns = [field.name for field in file.schema_arrow if isinstance(field.type, pa.JsonType)]
            for batch in file.iter_batches(1024, use_threads=False):
                columns = batch.to_pydict()
                for column in json_columns:
                    columns[column] = [from_json(text or "null") for text in columns[column]]
                yield list(map(dict, map(zip, repeat(list(columns)), zip(*columns.values(), strict=True))))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{name} is not a whole Parquet file ({error}). Export or download it again.") from None


def _read_parquet(path: Path, name: str) -> Table:
    # Parquet is compressed in large blocks, so reading it in a shuffled order would unpack a block for each row.
    table = Spool((), name, [path])
    for rows in _parquet_batches(path, name):
        table.extend(rows)
    return table


READERS: dict[str, Callable[[Path, str], Table]] = {
    ".csv": DelimitedFile,
    ".tsv": DelimitedFile,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".txt": TextFile,
    **dict.fromkeys(WORKBOOKS, Sheet),
}


def check_format(path: Path, name: str) -> None:
    if (kind := stem_and_format(path)[1]) in PICKLES:
        raise InputError(
            f"{name} may be a pickle, and opening one can run any code in it. If you trust it, load it yourself and "
            "pass the rows to Data(), or save them as .jsonl or .parquet."
        )
    if kind not in READERS:
        raise InputError(f"{name} is not a kind of file that Tutelage reads. Save it as one of {', '.join(READERS)}.")


def read_file(path: Path, name: str, sheet: str | None = None) -> Table:
    try:
        if sheet is not None:
            return Sheet(path.absolute(), name, sheet)
        return READERS[stem_and_format(path)[1]](path.absolute(), name)
    except OSError as error:
        raise InputError(f"Could not read {name}: {error.strerror or error}.") from error


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """Without importing the library: if nobody has, the value cannot be one of its objects."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _frame_rows(frame: Any, name: str) -> Iterator[Row]:
    if not frame.columns.is_unique:
        raise InputError(f"{name}: two columns are named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one.")
    columns = [str(column) for column in frame.columns]
    for values in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        plain = (value.tolist() if hasattr(value, "tolist") else value for value in values)
        yield dict(zip(columns, plain, strict=True))


def read_memory(content: Any, name: str) -> Table:
    if _is_instance(content, "pandas", "DataFrame"):
        return Spool(_frame_rows(content, name), name)
    if _is_instance(content, "datasets", "Dataset"):
        return DatasetTable(content, name)
    if isinstance(content, str | bytes | Mapping) or not isinstance(content, Iterable):
        raise InputError(
            f"Data cannot be made from a value of type {type(content).__name__}. Give a path, a name, a list of "
            "dicts, a pandas frame or one datasets.Dataset."
        )
    return Spool(content, name)
