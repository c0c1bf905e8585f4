"""`Data`: a table of rows, and what its columns mean."""

import copy
import operator
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args, overload

import xxhash

from tutelage.data import answers, draws, examples, saved, sources
from tutelage.data.corpus import Corpus
from tutelage.data.distillation import spread_answers
from tutelage.data.examples import Conversation, Example
from tutelage.data.folders import split_for
from tutelage.data.layout import PREDICT, DataType, Layout, how_to_map, work_out
from tutelage.data.mapping import given_fields, merge_fields
from tutelage.data.names import NO_SPLIT, SPLIT_NAMES
from tutelage.data.sources import UNNAMED
from tutelage.data.tables import Chain, Row, Selection, Spool, Table, derive
from tutelage.data.values import RowError, to_canonical_json
from tutelage.data.writers import write_rows
from tutelage.errors import InputError
from tutelage.progress import say

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

DataSource: TypeAlias = "Data | str | os.PathLike[str] | Iterable[Row] | DataFrame | Dataset"

SAMPLE_ROWS = 100


class Data:
    """Rows from a file, a folder, saved data, the hub or memory. Its methods give new data and change nothing."""

    def __init__(
        self,
        data_name: DataSource,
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
    ) -> None:
        if data_type is not None and data_type not in get_args(DataType):
            raise InputError(f"data_type={data_type!r} is not one of {', '.join(get_args(DataType))}.")
        self.data_name, source = sources.locate(data_name, data_path, data_content)
        own_split = source.choose(split)
        self.fields = source.fields
        self.left_out: dict[str, int] = {}  # of distillation: how many answers were "cut_off" or "failed"
        self._declared_type = data_type
        self._table = source.splits[own_split]()
        self._known_layout: Layout | None = None
        self._paths = source.paths
        self._splits: dict[str, Callable[[], Data] | None] = {}  # None marks the split that `_table` holds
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
            opener = partial(Data, source, data_type, **mapping)
            self._splits = {name: None if name == own_split else partial(opener, split=name) for name in source.splits}

    @property
    def data_type(self) -> DataType | None:
        """None while the columns are not understood."""
        layout = self._layout_if_understood()
        return layout.data_type if layout else self._declared_type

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
    def __getitem__(self, index: slice) -> "Data": ...
    def __getitem__(self, index: int | slice) -> "Row | Data":
        chosen = range(len(self))[index]
        return self.take(chosen) if isinstance(chosen, range) else next(self._table.read([chosen]))

    @overload
    def part(self, role: Literal["train", "test"]) -> "Data": ...
    @overload
    def part(self, role: Literal["valid"]) -> "Data | None": ...
    def part(self, role: Literal["train", "valid", "test"]) -> "Data | None":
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

    def conversations(self) -> Iterator[Conversation]:
        """Whole conversations, to train on."""
        data_type, columns = self._layout.data_type, self._table.columns
        if data_type == "pretrain":
            raise InputError(
                f"{self.data_name} is plain text, with no prompts and answers. To learn it as it is, set the stage to "
                f"pretrain. {how_to_map(columns)}"
            )
        if data_type == "preference":
            is_labelled = self._layout.shape == "labelled"
            cure = 'drop the bad rows and pass data_type="sft"' if is_labelled else "name their column with response="
            raise InputError(f"{self.data_name} holds preferences. To fine-tune on the good answers, {cure}.")
        if data_type == "prompts":
            cure = "Leave out data_type." if self._declared_type else how_to_map(columns)
            if PREDICT in columns:
                cure = 'To train on the model\'s answers, use with_fields(response="predict") or --response predict.'
            raise InputError(f"{self.data_name} has only prompts, and no answers to train on. {cure}")
        return self._conversations(examples.read_for_training)

    def prompts(self) -> Iterator[Conversation]:
        """Conversations up to their final answer, which is withheld as the reference."""
        if (layout := self._layout).data_type == "pretrain":
            raise InputError(
                f"{self.data_name} is plain text, with no prompts. To use its text as prompts, pass "
                f"prompt={layout.parts['text'].columns[0]!r} (--prompt in a command), or a template around it."
            )
        return self._conversations(examples.read_prompt)

    def preferences(self, *, labelled: bool) -> Iterator[Conversation]:
        """Prompts with their `answers`: each marked good or bad if `labelled`, and otherwise two or more, in order."""
        layout = self._layout
        if layout.data_type != "preference" or layout.shape == ("ranking" if labelled else "labelled"):
            held = {"labelled": "answers marked good or bad (for kto)", "ranking": "rankings (for reward or dpo)"}
            other = "prompt, response and a true or false label" if labelled else "prompt, responses and ranking"
            raise InputError(
                f"{self.data_name} holds {held.get(layout.shape, f'{layout.data_type} rows')}, and this stage needs "
                f"the columns prompt, chosen and rejected, or {other}. It has: {', '.join(self._table.columns)}. "
                "Map them with prompt=, chosen= and rejected=, or choose another stage."
            )
        return (
            replace(self._conversation(index, row, example), answers=example["answers"], labels=example.get("labels"))
            for index, row, example in self._read(examples.read_preference)
        )

    def corpus(self, separator: str | None = None) -> Corpus:
        """Plain text as documents."""

        def texts() -> Iterator[str]:
            if self._layout.data_type != "pretrain":
                raise InputError(
                    f"{self.data_name} is not plain text. Name the column or template to read with text= (--text in "
                    f"a command). The columns are: {', '.join(self._table.columns)}."
                )
            return (example["text"] for _, _, example in self._read(examples.read_example))

        return Corpus(self.data_name, self._table, self.fields, texts, separator)

    def for_stage(self, stage: str) -> Iterator[Conversation]:
        """What a training stage reads of each row."""
        if stage in ("reward", "dpo", "kto"):
            return self.preferences(labelled=stage == "kto")
        return self.conversations() if stage == "sft" else self.openings()

    def openings(self) -> Iterator[Conversation]:
        """What a model goes on from: `prompts`, or for plain text each row's text."""
        if self.data_type != "pretrain":
            return self.prompts()
        return (self._conversation(*found) for found in self._read(examples.read_example))

    def answered(self) -> Iterator[tuple[Conversation, answers.Answers]]:
        """Each row's opening, and the answer to score: its `predict`, which may be several, else its own, if any."""
        for index, row, example in self._read(answers.read_answered):
            yield self._conversation(index, row, example), example["answers"]

    def say_what_is_scored(self) -> None:
        if notice := answers.notice(self._layout):
            say(notice)

    def understood(self) -> Iterator[Example]:
        """Each row in the normal form of its type, which needs no mapping to be read again."""
        return (example for _, _, example in self._read(examples.read_for_training))

    def describe(self) -> dict[str, Any]:
        """What was understood, after checking every row."""
        layout, checked = self._layout, self._read(examples.read_complete)
        _, _, first = next(checked)
        for _ in checked:
            pass
        splits = {name: self._open_split(name) for name in self._splits}
        sizes = {name: data.describe()["rows"] if self._splits[name] else len(data) for name, data in splits.items()}
        return {
            "name": self.data_name,
            "rows": len(self),
            "columns": list(self._table.columns),
            "data_type": layout.data_type,
            "shape": layout.shape,
            "fields": {role: self.fields.get(role) or part.columns[0] for role, part in layout.parts.items()},
            "splits": sizes,
            "unused_columns": list(layout.unused),
            "left_out": dict(self.left_out),
            "example": first,
        }

    def fingerprint(self) -> str:
        """A hash of the rows (of every split), their order and their mapping, whatever their file or name."""
        others = {name: opener().fingerprint() for name, opener in self._splits.items() if opener}
        digest = xxhash.xxh3_128(to_canonical_json([self.fields, self.data_type, others]).encode())
        for row in self:
            digest.update(to_canonical_json(row).encode())
        return digest.hexdigest()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as .jsonl, .json, .csv, .tsv or .parquet."""
        target = Path(path).expanduser()
        if target.exists() and any(source.exists() and target.samefile(source) for source in self.source_paths):
            raise InputError(f"{path} is a source of this data, and sources are never changed. Choose another name.")
        write_rows(self, target)

    def to_pandas(self) -> "DataFrame":
        import pandas

        return pandas.DataFrame(list(self), columns=self._table.columns)

    def split(self, fraction: float, seed: int = 0) -> "tuple[Data, Data]":
        """The rest, then about `fraction` of the rows. Rows with equal prompts stay together."""
        if not 0 < fraction < 1:
            raise InputError(f"The fraction to split off must be between 0 and 1, such as 0.1, not {fraction}.")
        layout = self._layout_if_understood()
        keys = array("Q", (examples.prompt_key(layout, row) for row in self))
        rest, held = draws.split_groups(keys, fraction, seed)
        return self.take(rest), self.take(held)

    def shuffle(self, seed: int = 0) -> "Data":
        result = self.take(draws.shuffled(range(len(self)), seed))
        return self._carry_splits(result, "shuffle", seed)

    def transform(self, fn: Callable[[Row], Row | None], result_data_name: str | None = None) -> "Data":
        """The rows that `fn` returns, without those for which it returns None. With a name, they are saved."""
        is_name_used = result_data_name is not None and saved.rows_path(result_data_name).exists()
        if result_data_name is not None and not is_name_used:
            saved.refuse_unfinished(result_data_name)
        changed = enumerate(map(fn, self))
        result = self._with_table(derive(self._table, (pair for pair in changed if pair[1] is not None)))
        if len(result) and (gone := set(self._table.columns) - set(result._table.columns)):
            # The function has reshaped the rows, so what was said about the old columns no longer applies.
            parts = layout.parts if (layout := self._layout_if_understood()) else {}
            stale = {role for role, part in parts.items() if gone.intersection(part.columns)}
            result.fields = {role: source for role, source in self.fields.items() if role not in stale}
            result._declared_type = None if stale else self._declared_type
        if result_data_name is None:
            return self._carry_splits(result, "transform", fn)
        named = open_named(result_data_name) if is_name_used else None
        named = named or save_named(result_data_name, result, fields=result.fields)
        named._declared_type = result._declared_type
        if is_name_used and named.fingerprint() != result.fingerprint():
            raise InputError(
                f"The name {result_data_name!r} is used by data with other rows or fields. Choose another name, or "
                f"delete {saved.rows_path(result_data_name)}."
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
    ) -> "Data":
        """The same rows with these fields mapped anew. `response="predict"` gives a row for each whole answer."""
        mapping = given_fields(
            prompt=prompt,
            response=response,
            chosen=chosen,
            rejected=rejected,
            system=system,
            reasoning=reasoning,
            text=text,
        )
        result = self._with_table(self._table)
        if mapping.keys() & {"response", "chosen", "rejected", "text"} or self._declared_type == "pretrain":
            result._declared_type = None
        result._map(mapping)
        return self._carry_splits(result, "with_fields", **mapping)

    def with_rows(self, rows: Iterable[Row]) -> "Data":
        """Unnamed data with other rows and the same mapping."""
        result = self._with_table(Spool(rows, UNNAMED))
        result.data_name, result._paths, result.left_out = UNNAMED, self.source_paths, {}
        return result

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

    def _read(self, read: Callable[[Layout, Row], Example]) -> Iterator[tuple[int, Row, Example]]:
        layout = self._layout
        for index, row in enumerate(self._table):
            try:
                yield index, row, read(layout, row)
            except RowError as error:
                raise InputError(f"{self._table.where(index)}: {error}") from None

    def _conversations(self, read: Callable[[Layout, Row], Example]) -> Iterator[Conversation]:
        return (self._conversation(*found) for found in self._read(read))

    def _conversation(self, index: int, row: Row, example: Example) -> Conversation:
        where = self._table.where(index)
        if "text" in example:
            if not example["text"]:
                raise InputError(f"{where}: the text is empty. Fill it in, or leave the row out.")
            return Conversation([{"role": "user", "content": example["text"]}], None, None, row, where, continued=True)
        tools, reference, calls = map(example.get, ("tools", "reference", "tool_calls"))
        return Conversation(
            example["messages"], tools, reference, row, where, calls, is_mapped="response" in self.fields
        )

    def _with_table(self, table: Table) -> "Data":
        result = copy.copy(self)
        result._table, result._known_layout, result._splits, result.fields = table, None, {}, dict(self.fields)
        return result

    def take(self, indices: Sequence[int]) -> "Data":
        """The rows at these places."""
        result = self._with_table(Selection(self._table, indices))
        result._known_layout = self._layout_if_understood()  # a few rows must not be read otherwise than the whole
        return result

    def _open_split(self, name: str) -> "Data":
        opener = self._splits[name]
        return opener() if opener else self._with_table(self._table)

    def _carry_splits(self, result: "Data", method: str, *args: Any, **kwargs: Any) -> "Data":
        """Have the other splits go through the same method when they are opened."""
        step = operator.methodcaller(method, *args, **kwargs)
        result._splits = {name: opener and partial(_then, opener, step) for name, opener in self._splits.items()}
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


def _then(opener: Callable[[], Data], step: Callable[[Data], Data]) -> Data:
    return step(opener())
