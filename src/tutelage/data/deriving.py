"""The methods of `Data` that make new data from it."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any, Self

from tutelage.data import draws, examples, saved, sources
from tutelage.data.base import BaseData
from tutelage.data.mapping import USUAL_COLUMNS, given_fields
from tutelage.data.sources import UNNAMED
from tutelage.data.tables import Row, Spool, derive
from tutelage.data.templates import find_column
from tutelage.data.transforms import transformed
from tutelage.data.values import RowError
from tutelage.errors import InputError
from tutelage.progress import counted, say


class Deriving(BaseData):
    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """The rest, then about `fraction` of the rows. Rows with equal prompts stay together."""
        if not 0 < fraction < 1:
            raise InputError(f"The fraction to split off must be between 0 and 1, such as 0.1, not {fraction}.")
        layout = self._layout_if_understood()
        keys = array("q", (examples.prompt_key(layout, row) for row in self))
        rest, held = draws.split_groups(keys, fraction, seed)
        return self.take(rest), self.take(held)

    def shuffle(self, seed: int = 0) -> Self:
        result = self.take(draws.shuffled(range(len(self)), seed))
        return self._carry_splits(result, "shuffle", seed)

    def usable(self) -> Self:
        """Without the rows that training would refuse, which are counted."""
        layout, kept, faults = self._layout, array("q"), list[str]()
        read = examples.read_preference if layout.data_type == "preference" else examples.read_complete
        for index, row in enumerate(self):
            try:
                read(layout, row)
                kept.append(index)
            except RowError as error:
                faults = faults or [f"{self.where(index)}: {str(error).partition('. ')[0]}"]
        if faults:
            say(f"Left out {counted(len(self) - len(kept), 'row')} of {len(self):,}, such as {faults[0]}.")
        return self._carry_splits(self.take(kept), "usable")

    def transform(
        self,
        fn: Callable[[Any], Any] | None = None,
        result_data_name: str | None = None,
        forced_rewrite: bool = False,
        max_batch_size: int = 1,
        keep_key_fields: bool = True,
        map_key_fields: bool = False,
        *,
        transformation: Callable[[Any], Any] | None = None,
    ) -> Self:
        """The rows that `fn` returns, without those for which it returns None. With a name, they are saved.

        With a `max_batch_size` over 1, it takes and returns lists of rows. With `map_key_fields`, it sees the mapped
        columns under Alpaca's names. `transformation` is ProgressGym's name for it.
        """
        function = fn if transformation is None else transformation
        if not callable(function) or (fn is not None and transformation is not None):
            raise InputError("transform needs one function, which takes a row and returns a row or None.")
        if not isinstance(max_batch_size, int) or max_batch_size < 1:
            raise InputError(f"max_batch_size must be a whole number, 1 or more, not {max_batch_size!r}.")
        if result_data_name is not None and not saved.rows_path(result_data_name).exists():
            saved.refuse_unfinished(result_data_name)
        columns = self._usual_names() if map_key_fields else {}
        result = self._with_table(derive(self._table, transformed(self._table, function, max_batch_size, columns)))
        if not keep_key_fields:
            result.fields = {}
        if len(result) and (gone := set(self._table.columns) - set(result._table.columns)):
            # The function has reshaped the rows, so what was said about the old columns no longer applies.
            parts = layout.parts if (layout := self._layout_if_understood()) else {}
            stale = {role for role, part in parts.items() if gone.intersection(part.columns)}
            result.fields = {role: source for role, source in result.fields.items() if role not in stale}
            result._declared_type = None if stale else self._declared_type
        if result_data_name is not None:
            return self._saved_as(result_data_name, result, forced_rewrite)
        options = (max_batch_size, keep_key_fields, map_key_fields)
        return self._carry_splits(result, "transform", function, None, False, *options)

    def _usual_names(self) -> dict[str, str]:
        """The mapped columns, by the names that Alpaca has for them."""
        mapped = {usual: self.fields[role] for role, usual in USUAL_COLUMNS.items() if role in self.fields}
        columns = {usual: find_column(source, self._table.columns) for usual, source in mapped.items()}
        for usual, column in columns.items():
            if column is None:
                raise InputError(f"map_key_fields renames columns, and {mapped[usual]!r:.60} is none. Leave it out.")
        return {usual: column for usual, column in columns.items() if column and column != usual}

    def _saved_as(self, name: str, result: Self, forced_rewrite: bool) -> Self:
        path = saved.rows_path(name)
        is_kept = path.exists() and not forced_rewrite
        if not is_kept:
            saved.refuse_unfinished(name)
            if path.exists() and any(source.exists() and path.samefile(source) for source in self._table.paths):
                self._table, self._path = Spool(self._table, self.data_name), None  # it keeps the rows that it had
            saved.write(name, result, result.fields, None)
        named = type(self)(sources.saved_source(name))
        named._declared_type = result._declared_type
        if is_kept and named.fingerprint() != result._with_table(result._table).fingerprint():
            raise InputError(
                f"The name {name!r} is used by data with other rows or fields. Choose another name, replace it with "
                f"forced_rewrite=True, or delete {path}."
            )
        return named

    def with_fields(
        self,
        *,
        prompt: str | None = None,
        response: str | None = None,
        chosen: str | None = None,
        rejected: str | None = None,
        system: str | None = None,
        reasoning: str | None = None,
        text: str | None = None,
        input: str | None = None,
        history: str | None = None,
        tools: str | None = None,
        label: str | None = None,
    ) -> Self:
        """The same rows with these fields mapped anew. `response="predict"` gives a row for each whole answer."""
        mapping = given_fields(
            prompt=prompt,
            response=response,
            chosen=chosen,
            rejected=rejected,
            system=system,
            reasoning=reasoning,
            text=text,
            input=input,
            history=history,
            tools=tools,
            label=label,
        )
        result = self._with_table(self._table)
        if mapping.keys() & {"response", "chosen", "rejected", "text"} or self._declared_type == "pretrain":
            result._declared_type = None
        result._map(mapping)
        return self._carry_splits(result, "with_fields", **mapping)

    def with_rows(self, rows: Iterable[Row]) -> Self:
        """Unnamed data with other rows and the same mapping."""
        result = self._with_table(Spool(rows, UNNAMED))
        result.data_name, result._paths, result.left_out = UNNAMED, self.source_paths, {}
        return result
