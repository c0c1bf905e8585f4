"""The ways in which templates write a single tool call. The markup of each is learnt from samples."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tutelage.render.arguments import typed
from tutelage.render.codec import shared_length
from tutelage.render.scanner import DECODER, Mismatch, Scanner

Functions = Mapping[str, Mapping[str, Any]]  # those on offer, by name
Call = tuple[str, dict[str, Any]]  # a name and arguments

NAME, KEY, VALUE = "Nprobe", "Kprobe", "Vprobe"

_NAME = re.compile(r"(?:[\w./-]|:(?=\w|\Z))*")  # A colon may be part of a name, or end it.
_KEY = re.compile(r'[^<>"\n]*')


@dataclass(frozen=True)
class JsonObject:
    """{"name": "weather", "arguments": {"city": "Rome"}}"""

    name_key: str
    argument_keys: tuple[str, ...]

    def read(self, scanner: Scanner, functions: Functions) -> Call:
        fields = scanner.json_object()
        arguments = next((fields[key] for key in self.argument_keys if key in fields), None)
        if arguments is None and fields.keys() <= {self.name_key, *self.argument_keys, "id", "type"}:
            arguments = {}
        elif isinstance(arguments, str):  # as OpenAI's API has them
            inner = Scanner(arguments, 0)
            arguments = inner.json_object()
            if not inner.sees_end():
                raise Mismatch
        name = fields.get(self.name_key)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            raise Mismatch
        return name, arguments

    def may_start(self, scanner: Scanner, functions: Functions) -> bool:
        """Tells most other JSON from a call by its first field, so that a stream need not wait for its end."""
        starts = [f'{{ "{self.name_key}" : {json.dumps(name, ensure_ascii=False)} ,' for name in functions]
        starts += ['{ "type" : "function"', *(f'{{ "{key}"' for key in self.argument_keys)]
        return any(map(scanner.sees, starts))


@dataclass(frozen=True)
class NameThenJson:
    """weather[ARGS]{"city": "Rome"}"""

    between: str

    def read(self, scanner: Scanner, functions: Functions) -> Call:
        name = scanner.word(_NAME)
        scanner.expect(self.between)
        return name, scanner.json_object()


@dataclass(frozen=True)
class TaggedArguments:
    """weather<key>city</key><value>Rome</value>"""

    name_end: str
    key_start: str
    value_start: str
    value_end: str
    followers: tuple[str, ...]  # what can come after the last value

    def read(self, scanner: Scanner, functions: Functions) -> Call:
        name, arguments = scanner.word(_NAME), {}
        scanner.expect(self.name_end)
        while scanner.accept(self.key_start):
            key = scanner.word(_KEY)
            arguments[key] = typed(self._value(scanner), functions.get(name, {}), key)
        return name, arguments

    def _value(self, scanner: Scanner) -> str:
        scanner.expect(self.value_start)
        start, end_tag = scanner.at, self.value_end.strip()
        end = scanner.skip_past(end_tag)
        while not any(map(scanner.sees, (self.key_start, *self.followers))):  # Nothing is escaped in a value.
            end = scanner.skip_past(end_tag)
        # Only the template's own white space goes: a value's may be a program's indentation.
        before, after = self.value_start[len(self.value_start.rstrip()) :], self.value_end.partition(end_tag)[0]
        return scanner.text[start:end].removeprefix(before).removesuffix(after)


Form = JsonObject | NameThenJson | TaggedArguments


def learn_form(full: str, empty: str, twice: str) -> tuple[Form, str, str, str] | None:
    """A call's form, and the markup before, between and after calls. There is none between if calls come singly.

    The samples are a call with one argument, a call with none, and two calls with none.
    """
    arguments = {KEY: VALUE}
    opening, _, rest = full.partition(NAME)
    separator = twice.split(NAME)[1] if twice.count(NAME) == 2 else ""
    for start in (match.start() for match in re.finditer("{", full)):
        try:
            fields, end = DECODER.raw_decode(full, start)
        except ValueError:
            continue
        if fields == arguments:
            form = NameThenJson(full[len(opening + NAME) : start])
            return form, opening, separator.partition("}")[2], full[end:]
        keys = {repr(value): key for key, value in fields.items()}
        if repr(NAME) in keys and repr(arguments) in keys:
            if separator:
                separator = twice[DECODER.raw_decode(twice, start)[1] : twice.rindex(NAME)].rpartition("{")[0]
            argument_keys = (keys[repr(arguments)], "arguments", "parameters")
            return JsonObject(keys[repr(NAME)], argument_keys), full[:start], separator, full[end:]

    if not (match := re.fullmatch(f"(.+){KEY}(.+){VALUE}(.+)", rest.rstrip(), re.DOTALL)):
        return None
    key_start, value_start, after_value = match.groups()
    after_name = empty.partition(NAME)[2].rstrip()
    closing = after_name[len(after_name) - shared_length(after_name[::-1], after_value[::-1]) :]
    name_end, value_end = after_name.removesuffix(closing), after_value.removesuffix(closing)
    if not (closing and value_end.strip()):
        return None
    separator = separator.removeprefix(name_end)
    followers = (closing, separator) if separator else (closing,)
    tagged = TaggedArguments(name_end, key_start.removeprefix(name_end), value_start, value_end, followers)
    return tagged, opening, separator, closing
