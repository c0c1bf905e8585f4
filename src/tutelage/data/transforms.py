"""A user's function, run over rows one at a time or in batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from tutelage.data.tables import Table
from tutelage.errors import InputError


def transformed(
    table: Table, function: Callable[[Any], Any], batch_size: int, columns: dict[str, str]
) -> Iterator[tuple[int, Any]]:
    """Each new row, with the index of the row that it stands for. `columns` are by the names that `function` sees."""
    rows: Iterator[Any] = iter(table)
    if columns:
        names = {column: name for name, column in columns.items()}
        if hidden := [name for name in columns if name in table.columns and name not in names]:
            raise InputError(f"map_key_fields would hide the column {hidden[0]!r}. Rename it, or leave the option out.")
        rows = (_renamed(row, names) for row in rows)
    changed = enumerate(map(function, rows)) if batch_size == 1 else _in_batches(table, rows, function, batch_size)
    return ((index, _renamed(row, columns) if columns else row) for index, row in changed if row is not None)


def _renamed(row: Any, names: dict[str, str]) -> Any:
    return {names.get(name, name): value for name, value in row.items()} if isinstance(row, Mapping) else row


def _in_batches(
    table: Table, rows: Iterator[Any], function: Callable[[Any], Any], size: int
) -> Iterator[tuple[int, Any]]:
    for start in range(0, len(table), size):
        made = function(list(islice(rows, size)))
        if isinstance(made, Mapping | str) or not isinstance(made, Iterable):
            raise InputError(
                f"{table.where(start)}: with max_batch_size, the function must return a list of rows, not {made!r:.60}."
            )
        last = min(start + size, len(table)) - 1
        yield from ((min(index, last), row) for index, row in enumerate(made, start))
