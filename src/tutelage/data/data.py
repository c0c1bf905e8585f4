"""`Data`: a table of rows, and what its columns mean."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tutelage.data import draws, examples, saved, sources
from tutelage.data.base import DataSource as DataSource
from tutelage.data.examples import Example
from tutelage.data.layout import Layout
from tutelage.data.progressgym import ProgressGymMethods
from tutelage.data.reading import Reading
from tutelage.data.statistics import Tally
from tutelage.data.tables import Chain, Row, Selection, derive
from tutelage.errors import InputError


class Data(Reading, ProgressGymMethods):
    """Rows from a file, a folder, saved data, the hub or memory. Its source files never change."""

    def describe(self, against: "DataSource | None" = None) -> dict[str, Any]:
        """What was understood, after checking every row. `against` is test data, to look for among these rows."""
        layout, own = self._layout, self._tally()
        tallies = {name: opener()._tally() if opener else own for name, opener in self._splits.items()}
        overlap = {name: tally.overlap(own) for name, tally in tallies.items() if tally is not own}
        if against is not None:
            other = as_data(against)
            test = other.part("test") if other.has_split("test") else other
            name = other.data_name + " (given)" * (other.data_name in overlap)
            overlap[name] = test._tally(examples.read_example).overlap(own)
        return {
            "name": self.data_name,
            "rows": len(self),
            "columns": list(self._table.columns),
            "data_type": layout.data_type,
            "shape": layout.shape,
            "fields": {role: self.fields.get(role) or part.columns[0] for role, part in layout.parts.items()},
            "splits": {name: len(tally) for name, tally in tallies.items()},
            "unused_columns": list(layout.unused),
            "left_out": dict(self.left_out),
            "lengths": own.lengths(is_text=layout.shape == "text"),
            "duplicates": own.duplicates(),
            "overlap": overlap,
            "example": next(self._read(examples.read_complete))[2],
        }

    def _tally(self, read: Callable[[Layout, Row], Example] = examples.read_complete) -> Tally:
        return Tally(map(operator.itemgetter(2), self._read(read)), self.where)

    @staticmethod
    def mix(datasets: Sequence[DataSource], weights: Sequence[float] | None = None, seed: int = 0) -> "Data":
        """As many rows as the data sets have together, shuffled; `weights` are each one's share of them."""
        members = [as_data(source) for source in datasets]
        if not members or not all(members):
            raise InputError("Data.mix needs one or more data sets, each with rows.")
        lengths = [len(data) for data in members]
        order = draws.mixture(lengths, lengths if weights is None else weights, seed)
        first, tables = members[0], [data._table for data in members]
        readings = [(data.fields, data._layout_if_understood()) for data in members]
        is_uniform = all(reading == readings[0] for reading in readings)
        if not is_uniform:
            kinds = {data._layout.shape if data.data_type == "preference" else data.data_type for data in members}
            if len(kinds) > 1:
                found = ", ".join(f"{data.data_name} is {data.data_type} ({data._layout.shape})" for data in members)
                raise InputError(f"Only data of one kind can be mixed, but {found}. Map them alike with with_fields.")
            tables = [derive(data._table, enumerate(data.understood())) for data in members]
        result = first._with_table(Selection(Chain(tables), order))
        result.data_name, result.left_out = " + ".join(data.data_name for data in members), {}
        result.fields = dict(first.fields) if is_uniform else {}
        result._paths = [path for data in members for path in data.source_paths]
        return result


def as_data(source: DataSource) -> Data:
    return source if isinstance(source, Data) else Data(source)


def save_named(
    name: str, rows: Iterable[Row], *, fields: dict[str, str], identity: dict[str, Any] | None = None
) -> Data:
    """Save rows, replacing any under `name`, so that `Data(name)` opens them with the mapping `fields`."""
    saved.write(name, rows, fields, identity)
    return open_named(name)


def open_named(name: str) -> Data:
    """Saved data, even where a file or folder has the same name."""
    return Data(sources.saved_source(name))
