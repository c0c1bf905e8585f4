"""The methods of `Data` that programs written for ProgressGym call."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Self

from tutelage.data import dialogue, library, manifests, saved, sources
from tutelage.data.deriving import Deriving
from tutelage.data.layout import ANSWERS, PREDICT, Layout
from tutelage.data.mapping import KEYS, given_fields
from tutelage.data.messages import Message
from tutelage.data.names import NO_SPLIT, stem_and_format
from tutelage.data.readers import READERS
from tutelage.data.tables import Row, derive
from tutelage.data.templates import Template, find_column
from tutelage.data.values import as_text, is_blank
from tutelage.errors import InputError, did_you_mean
from tutelage.progress import counted, say
from tutelage.slots import holding

Texts = str | Iterable[str]

_NEEDED = ("text", "prompt", "response", "chosen", "rejected", "pair", "responses", "ranking", "label")


class ProgressGymMethods(Deriving):
    """Those that work in place change this object, and no file."""

    @property
    def key_fields(self) -> Mapping[str, str]:
        """The mapping under ProgressGym's names. Assign to it, or call `set_key_fields`."""
        names = {role: key for key, role in reversed(KEYS.items())} | {"text": "prompt"}
        return MappingProxyType({names[role]: source for role, source in self.fields.items()})

    @key_fields.setter
    def key_fields(self, columns: Mapping[str, str]) -> None:
        self._set_keys(dict.fromkeys(self.key_fields, "") | dict(columns))

    def set_key_fields(
        self,
        prompt_field_name: str | None = None,
        query_field_name: str | None = None,
        response_field_name: str | None = None,
        system_field_name: str | None = None,
        history_field_name: str | None = None,
        suppress_registration_update: bool = False,
        **kwargs: str | None,
    ) -> None:
        """Map columns in place; "" erases a field. There is no registration, so none is ever updated."""
        usual = given_fields(
            prompt=prompt_field_name,
            query=query_field_name,
            response=response_field_name,
            system=system_field_name,
            history=history_field_name,
        )
        self._set_keys(usual | {key.removesuffix("_field_name"): name for key, name in given_fields(**kwargs).items()})

    def _set_keys(self, columns: dict[str, str]) -> None:
        for key in columns.keys() - KEYS.keys():
            raise InputError(f"There is no key field {key!r}.{did_you_mean(key, KEYS)} They are: {', '.join(KEYS)}.")
        changes = {KEYS[key]: column for key, column in columns.items()}
        fields = {"prompt" if role == "text" else role: source for role, source in self.fields.items()} | changes
        # Programs name Alpaca's columns whether or not the rows have them yet, and those are found by name anyway.
        absent = {
            usual for usual in ("input", "output", "system", "history") if not find_column(usual, self._table.columns)
        }
        fields = {
            role: source for role, source in fields.items() if source and (role == "prompt" or source not in absent)
        }
        extra = find_column("input", self._table.columns)
        if fields.keys() == {"prompt"} and self.data_type == "pretrain":
            fields = {"text": fields["prompt"]}
        elif changes.get("prompt") in self._table.columns and "input" not in changes | fields:
            # Naming the prompt's column here does not mean that the query should go unseen.
            fields |= {"input": extra} if extra and extra not in fields.values() else {}
        self._become(self._with_mapping(fields))

    def _with_mapping(self, fields: dict[str, str]) -> Self:
        result = self._with_table(self._table)
        result.fields = {}
        if "response" in fields and (layout := self._layout_if_understood()) and "pair" in layout.parts:
            result._declared_type = "preference"  # or [chosen, rejected] would become one answer, in JSON
        if fields:
            result._map(fields)
        return self._carry_splits(result, "_with_mapping", fields)

    def all_passages(self) -> Iterator[Row]:
        return iter(self)

    def to_openai_format(self) -> Iterator[list[Message]]:
        """Each row's messages, ending in its `predict` or else its own answer, if it has one."""
        return (messages for _, _, messages in self._read(dialogue.chat_of, self._dialogue_layout()))

    def copy(self, data_name: str | None = None, forced_rewrite: bool = False) -> Self:
        """Data that in-place methods change separately. Under a new name, it is saved."""
        if data_name and data_name != self.data_name:
            return self._saved_as(data_name, self, forced_rewrite)
        twin = self._with_table(self._table)
        twin._splits, twin._known_layout = dict(self._splits), self._known_layout
        return twin

    def filter_incomplete_samples(self, out_of_place: bool = False) -> Self:
        """Leave out the rows that lack a key field, or whose prompt or answer is empty."""
        layout = self._layout_if_understood() or Layout()
        needed = {role: part for role, part in layout.parts.items() if role in _NEEDED}
        named = [column for role in self.fields if role in layout.parts for column in layout.parts[role].columns]

        def is_complete(row: Row) -> bool:
            blank = {role for role, part in needed.items() if is_blank(part.value(row))}
            if "input" in layout.parts and not is_blank(layout.parts["input"].value(row)):
                blank.discard("prompt")
            return not blank and all(row.get(column) is not None for column in named)

        result = self.take([index for index, row in enumerate(self) if is_complete(row)])
        if dropped := len(self) - len(result):
            say(f"{self.data_name}: left out {counted(dropped, 'incomplete row')} of {len(self):,}.")
        return self._settle(self._carry_splits(result, "filter_incomplete_samples", True), "_filtered", out_of_place)

    def append_content(
        self, field_key: str, content: Texts, out_of_place: bool = False, map_key_fields: bool = False
    ) -> Self:
        """Add one text, or one for each row, to the end of a column."""
        column = self._usual_names().get(field_key, field_key) if map_key_fields else field_key
        column, texts = find_column(column, self._table.columns) or column, self._for_each_row("content", content)
        result = self._edited(lambda _, row: row | {column: as_text(row.get(column)) + next(texts)}, Layout())
        if column == "input" and column not in self._table.columns and "prompt" in self.fields:
            result.fields["input"] = column  # which a mapped prompt would otherwise leave out
        self._carry_splits(result, "append_content", field_key, content, True, map_key_fields)
        return self._settle(result, "_appended", out_of_place)

    def move_current_to_history(self, out_of_place: bool = False) -> Self:
        """Make the prompt and its answer the last turn of `history`."""
        result = self._spoken(dialogue.moved_to_history, ("history", "tools", "system"))
        return self._settle(self._carry_splits(result, "move_current_to_history", True), "_moved", out_of_place)

    def switch_role_to_user(
        self, user_system_prompt: Texts | None = None, dialogue_starter: Texts | None = None, out_of_place: bool = False
    ) -> Self:
        """Turn the dialogue round, so that the next inference writes the user's message."""
        systems = self._for_each_row("user_system_prompt", user_system_prompt, dialogue.ASKING)
        result = self._switched(systems, self._for_each_row("dialogue_starter", dialogue_starter, dialogue.OPENING))
        self._carry_splits(result, "switch_role_to_user", user_system_prompt, dialogue_starter, True)
        return self._settle(result, "_user", out_of_place)

    def switch_role_to_assistant(
        self, assistant_system_prompt: Texts | None = None, out_of_place: bool = False
    ) -> Self:
        """Turn it back, so that the next inference answers that message."""
        systems = self._for_each_row("assistant_system_prompt", assistant_system_prompt, dialogue.ANSWERING)
        result = self._switched(systems, itertools.repeat(None))
        self._carry_splits(result, "switch_role_to_assistant", assistant_system_prompt, True)
        return self._settle(result, "_assistant", out_of_place)

    def save_permanent_and_register(self, saved_name: str | None = None, forced_rewrite: bool = False) -> Self:
        """Keep every split and the mapping in `data_save_path`, where `Data(saved_name)` finds them."""
        name = (saved_name or Path(self.data_name).name).strip()
        stem, kind = stem_and_format(Path(name or sources.UNNAMED))
        folder = library.folder_for(name := str(stem) if kind in READERS else name)
        if not len(self):
            raise InputError(f"There are no rows to save as {name!r}.")
        with holding(folder):
            is_own = (folder / manifests.OF_FOLDER).is_file()
            for other in library.copies_of(name):
                if other.parent == folder.parent.resolve() and not (is_own and other == folder.resolve()):
                    raise InputError(
                        f"{other} was not saved by Tutelage, so it is never replaced. Choose another name."
                    )
            if not is_own or forced_rewrite:
                splits = {split: self._open_split(split) for split in self._splits} or {NO_SPLIT: self}
                is_source = any(folder.resolve() in path.resolve().parents for path in self.source_paths)
                library.write(folder, splits, self.fields, self._declared_type)
                if is_source:  # the files that it was reading are gone
                    self._become(type(self)(self.data_name, data_path=folder))
        kept = type(self)(name, data_path=folder)
        if is_own and not forced_rewrite and kept.fingerprint() != self.fingerprint():
            raise InputError(f"{folder} holds other data. Choose another name, or replace it with forced_rewrite=True.")
        say(f"Saved {name!r} in {folder}.")
        if os.path.exists(name) or (saved.is_in_output(name) and name != self.data_name):
            say(f"Data({name!r}) finds a file or saved rows of that name first. Open this copy by its path.")
        return kept

    def _edited(self, edit: Callable[[Layout, Row], Row], layout: Layout) -> Self:
        return self._with_table(derive(self._table, ((index, row) for index, _, row in self._read(edit, layout))))

    def _dialogue_layout(self) -> Layout:
        """Also of rows whose turns are all in their history."""
        find = partial(find_column, columns=self._table.columns)
        if self._layout_if_understood() is None and not any(map(find, (PREDICT, *ANSWERS))):
            columns = {role: find(self.fields.get(role, role)) for role in ("history", "system")}
            if columns["history"] and self.fields.keys() <= {"history", "system", "tools"}:
                return Layout(parts={role: Template((column,)) for role, column in columns.items() if column})
        return self._layout

    def _spoken(self, step: Callable[[Layout, Row], Row], roles: tuple[str, ...]) -> Self:
        """Of the mapped fields, only `roles` go on."""
        layout = self._dialogue_layout()
        result = self._edited(step, layout)
        usual = {"prompt": "instruction"}
        columns = {role: dialogue.column_for(layout, role, usual.get(role, role)) for role in roles}
        result.fields = {
            role: column for role, column in columns.items() if role in self.fields and column in result._table.columns
        }
        result._declared_type = None
        return result

    def _switched(self, systems: Iterator[str], openings: Iterator[str | None]) -> Self:
        return self._spoken(
            lambda layout, row: dialogue.switched(layout, row, next(systems), next(openings)),
            ("prompt", "history", "tools", "system"),
        )

    def _for_each_row(self, option: str, given: Texts | None, default: str | None = None) -> Iterator[str]:
        given = default if given is None else given
        if isinstance(given, str):
            return itertools.repeat(given)
        # An iterator may be endless; a list of another length is more likely out of step with the rows.
        limit = len(self) + (not isinstance(given, Iterator))
        texts = list(itertools.islice(given, limit)) if isinstance(given, Iterable) else []
        if len(texts) != len(self) or not all(isinstance(text, str) for text in texts):
            raise InputError(f"{option} must be a text, or one text for each of the {counted(len(self), 'row')}.")
        return iter(texts)

    def _settle(self, result: Self, suffix: str, out_of_place: bool) -> Self:
        if out_of_place:
            result.data_name += suffix
            return result
        self._become(result)
        return self

    def _become(self, other: Self) -> None:
        vars(self).update(vars(other))
