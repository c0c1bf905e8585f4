"""What all of `Data`'s methods stand on: its rows, its splits and its mapping."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, get_args, overload

import xxhash

from tutelage.data import sources
from tutelage.data.distillation import spread_answers
from tutelage.data.folders import split_for
from tutelage.data.layout import PREDICT, DataType, Layout, work_out
from tutelage.data.mapping import given_fields, merge_fields
from tutelage.data.names import NO_SPLIT, SPLIT_NAMES
from tutelage.data.source import Source
from tutelage.data.tables import Row, Selection, Table
from tutelage.data.values import RowError, to_canonical_json
from tutelage.data.writers import write_rows
from tutelage.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

    from tutelage.data.data import Data

DataSource: TypeAlias = "Data | str | os.PathLike[str] | Iterable[Row] | DataFrame | Dataset"

T = TypeVar("T")

SAMPLE_ROWS = 100


class BaseData:
    def __init__(
        self,
        data_name: "DataSource | Source",
        data_type: DataType | None = None,
        data_path: str | os.PathLike[str] | None = None,
        data_content: "Iterable[Row] | DataFrame | Dataset | None" = None,
        *,
        prompt: str | None = None,
        response: str | None = None,
        chosen: str | None = None,
        rejected: str | None = None,
        system: str | None = None,
        reasoning: str | None = None,
        text: str | None = None,
        split: str | None = None,
        encoding: str | None = None,
        is_instruction_data: bool | None = None,
    ) -> None:
        if is_instruction_data is not None:
            if data_type is not None and (data_type == "pretrain") == bool(is_instruction_data):
                raise InputError(f"is_instruction_data={is_instruction_data} contradicts {data_type=}. Leave it out.")
            data_type = data_type or ("sft" if is_instruction_data else "pretrain")
        if data_type is not None and data_type not in get_args(DataType):
            raise InputError(f"data_type={data_type!r} is not one of {', '.join(get_args(DataType))}.")
        self.data_name, source = sources.locate(data_name, data_path, data_content, encoding)
        own_split = source.choose(split)
        self.fields = source.fields
        self.left_out: dict[str, int] = {}  # of distillation: how many answers were "cut_off" or "failed"
        self._declared_type: DataType | None = data_type or source.data_type
        self._table = source.open(own_split)
        self._path = source.path
        self._known_layout: Layout | None = None
        self._paths = source.paths
        self._splits: dict[str, Callable[[], Self] | None] = {}  # None marks the split that `_table` holds
        if not self._table.is_large and not len(self._table):
            empty = self.data_name if own_split == NO_SPLIT else f"The {own_split} split of {self.data_name}"
            raise InputError(f"{empty} has no rows. Check that it was saved or exported whole.")
        mapping = given_fields(
            prompt=prompt,
            response=response,
            chosen=chosen,
            rejected=rejected,
            system=system,
            reasoning=reasoning,
            text=text,
        )
        if mapping:
            self._map(mapping)
        if split is None and own_split != NO_SPLIT:
            kind: Any = type(self)
            opener = partial(kind, source, data_type, **mapping)
            self._splits = {name: None if name == own_split else partial(opener, split=name) for name in source.splits}

    @property
    def data_type(self) -> DataType | None:
        """None while the columns are not understood."""
        layout = self._layout_if_understood()
        return layout.data_type if layout else self._declared_type

    @property
    def data_path(self) -> str | None:
        """The file or folder that holds these rows; None for rows that were given in memory, chosen or changed."""
        return None if self._path is None else str(self._path)

    @property
    def source_paths(self) -> list[Path]:
        return list(dict.fromkeys([*self._table.paths, *self._paths]))

    def __repr__(self) -> str:
        return f"Data({self.data_name!r}, {self.data_type!r}, {len(self):,} rows)"

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._table)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Row | Self:
        chosen = range(len(self))[index]
        return self.take(chosen) if isinstance(chosen, range) else next(self._table.read([chosen]))

    @overload
    def part(self, role: Literal["train", "test"]) -> Self: ...
    @overload
    def part(self, role: Literal["valid"]) -> Self | None: ...
    def part(self, role: Literal["train", "valid", "test"]) -> Self | None:
        """The rows to train, validate or test on. Only validation rows may be missing."""
        if role not in SPLIT_NAMES:
            raise InputError(f"{role!r} is not one of {', '.join(SPLIT_NAMES)}.")
        if name := split_for(role, self._splits):
            return self._open_split(name)
        if role == "valid":
            return None
        if self._splits:
            raise InputError(
                f"{self.data_name} has no {role} split. Its splits are: {', '.join(self._splits)}. "
                "Choose one with split=, or name its file."
            )
        return self

    def has_split(self, role: str) -> bool:
        return split_for(role, self._splits) is not None

    def where(self, index: int) -> str:
        """The row's file and line."""
        return self._table.where(index)

    def fingerprint(self) -> str:
        """A hash of the rows (of every split), their order and their mapping, whatever their file or name."""
        others = {name: opener().fingerprint() for name, opener in self._splits.items() if opener}
        digest = xxhash.xxh3_128(to_canonical_json([self.fields, self.data_type, others]).encode())
        for row in self:
            digest.update(to_canonical_json(row).encode())
        return digest.hexdigest()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as .jsonl, .json, .csv, .tsv, .parquet or .xlsx."""
        target = Path(path).expanduser()
        if target.exists() and any(source.exists() and target.samefile(source) for source in self.source_paths):
            raise InputError(f"{path} is a source of this data, and sources are never changed. Choose another name.")
        write_rows(self, target)

    def to_pandas(self) -> "DataFrame":
        import pandas

        return pandas.DataFrame(list(self), columns=self._table.columns)

    @property
    def _layout(self) -> Layout:
        if not len(self):
            raise InputError(f"No rows of {self.data_name} are left. Check the slice, split or transform that made it.")
        if self._known_layout is None:
            sample = list(islice(self, SAMPLE_ROWS))
            try:
                self._known_layout = work_out(self._table.columns, self.fields, self._declared_type, sample)
            except InputError as error:
                raise InputError(f"{self.data_name}: {error}") from None
        return self._known_layout

    def _layout_if_understood(self) -> Layout | None:
        try:
            return self._known_layout or self._layout
        except InputError:
            return None

    def _map(self, mapping: dict[str, str]) -> None:
        """Check and adopt a mapping. Only for data that no caller has seen yet."""
        self.fields = merge_fields(self.fields, mapping)
        if mapping.keys() == {"text"} and self._table.is_large:  # a corpus that is in the cache is never opened
            return
        if mapping.keys() == {"response"} and PREDICT in self._table.columns and not self._layout_if_understood():
            return  # answers can be graded without their prompts
        if mapping and self._layout.distills and "response" in mapping:
            self._table, self.left_out = spread_answers(self._table, self._layout, self.data_name)
            self._path = None

    def _read(self, read: Callable[[Layout, Row], T], layout: Layout | None = None) -> Iterator[tuple[int, Row, T]]:
        layout = layout or self._layout
        for index, row in enumerate(self._table):
            try:
                yield index, row, read(layout, row)
            except RowError as error:
                raise InputError(f"{self._table.where(index)}: {error}") from None

    def _with_table(self, table: Table) -> Self:
        result = copy.copy(self)
        result._table, result._known_layout, result._splits, result.fields = table, None, {}, dict(self.fields)
        result._path = self._path if table is self._table else None
        return result

    def take(self, indices: Sequence[int]) -> Self:
        """The rows at these places."""
        result = self._with_table(Selection(self._table, indices))
        result._known_layout = self._layout_if_understood()  # a few rows must not be read otherwise than the whole
        return result

    def _open_split(self, name: str) -> Self:
        opener = self._splits[name]
        return opener() if opener else self._with_table(self._table)

    def _carry_splits(self, result: Self, method: str, *args: Any, **kwargs: Any) -> Self:
        """Have the other splits go through the same method when they are opened."""
        step = operator.methodcaller(method, *args, **kwargs)
        result._splits = {name: opener and partial(_then, opener, step) for name, opener in self._splits.items()}
        return result


def _then(opener: Callable[[], T], step: Callable[[T], T]) -> T:
    return step(opener())
