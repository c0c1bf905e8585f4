"""A recipe's file: its steps, with its settings filled in and the line of each of their fields."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from tutelage.errors import InputError, did_you_mean

_SHIPPED = Path(__file__).parent / "shipped"
_SETTING = re.compile(r"\$\{([\w-]+)\}")
_MOST_BYTES, _MOST_VALUES, _DEEPEST = 1 << 20, 100_000, 50
_EXAMPLE = "such as: steps: {tuned: {do: sft, model: NAME, data: FILE}}"


@dataclass(frozen=True)
class Step:
    name: str
    values: dict[str, Any]  # without those that are null
    unset: dict[str, str]  # the setting that each null one has come from
    file: str
    lines: dict[str | None, int]

    def where(self, field: str | None = None) -> str:
        return f"{self.file}, line {self.lines.get(field, self.lines[None])} (step {self.name!r})"


def find(recipe: str | os.PathLike[str]) -> Path:
    if os.path.isfile(path := Path(recipe).expanduser()):
        return path
    shipped = {file.stem: file for file in sorted(_SHIPPED.glob("*.yaml"))}
    if (name := os.fspath(recipe)) in shipped:
        return shipped[name]
    near = did_you_mean(name, [*map(str, path.parent.glob("*.y*ml")), *shipped])
    raise InputError(f"There is no recipe {name!r}.{near} These are shipped: {', '.join(shipped)}.")


def text_of(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over 1 MB, which no recipe is. Keep rows in a file of their own.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from None


def typed_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """A number, true, false, null, a list or a mapping is read as YAML. Anything else is the text as typed."""
    settings = {}
    for assignment in assignments:
        name, is_given, text = assignment.partition("=")
        if not is_given:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r}.")
        is_yaml = re.fullmatch(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|\[.*\]|\{.*:.*\}", text)
        settings[name] = _plain(_parsed(text, f"--set {name}"), name, count()) if is_yaml else text
    return settings


def read_steps(path: Path, changes: Mapping[str, Any]) -> list[Step]:
    file = path.name if path.parent == _SHIPPED else str(path)
    document = _parsed(text_of(path), file)
    content = _plain(document, file, count())
    if not isinstance(content, dict):
        raise InputError(f"{file} must name its steps, {_EXAMPLE}")
    for key in content.keys() - {"settings", "steps"}:
        raise InputError(f"{file} has {key!r}, but takes settings and steps.{did_you_mean(key, ['settings', 'steps'])}")
    steps, settings = content.get("steps"), content.get("settings") or {}
    if not isinstance(steps, dict) or not steps or not isinstance(settings, dict):
        raise InputError(f"In {file}, steps and settings must each be names with their values, {_EXAMPLE}")
    for name in changes.keys() - settings.keys():
        raise InputError(
            f"{file} has no setting {name!r}.{did_you_mean(name, settings)} It has: {', '.join(settings)}."
        )
    used = set[str]()
    found = [
        _step(name, fields, document["steps"], file, settings | dict(changes), used) for name, fields in steps.items()
    ]
    for name in changes.keys() - used:
        raise InputError(f"The setting {name!r} would have no effect, as no step of {file} has ${{{name}}}.")
    return found


def _step(name: str, fields: Any, document: Any, file: str, settings: dict[str, Any], used: set[str]) -> Step:
    key = next(key for key in document if str(key) == name)
    lines: dict[str | None, int] = {None: _lines(document).get(key, 1)}
    step = Step(name, {}, {}, file, lines)
    if not re.fullmatch(r"\w[\w-]{0,39}", name):
        raise InputError(f"{step.where()}: a step's name is up to 40 letters, digits, '-' and '_'. Rename it.")
    if not isinstance(fields, dict):
        raise InputError(f"{step.where()}: a step is fields with their values, {_EXAMPLE}")

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(filled, value))
        if isinstance(value, dict):
            return {key: filled(each) for key, each in value.items()}
        if not isinstance(value, str):
            return value
        if whole := _SETTING.fullmatch(value):
            if whole[1] not in settings:
                raise InputError(
                    f"{step.where(field)}: there is no setting {whole[1]!r}.{did_you_mean(whole[1], settings)}"
                )
            used.add(whole[1])
            return settings[whole[1]]
        return _SETTING.sub(within_text, value)

    def within_text(match: re.Match[str]) -> str:
        """In a template, ${price} may be a dollar sign and a column."""
        if match[1] not in settings:
            return match[0]
        if (value := filled(match[0])) is None:
            raise InputError(f"{step.where(field)}: give the setting, as in --set {match[1]}=VALUE.")
        return str(value)

    for written, value in fields.items():
        lines[field := written.replace("-", "_")] = _lines(document[key]).get(written, lines[None])
        if (own := filled(value)) is not None:
            step.values[field] = own
        elif value is not None:
            step.unset[field] = value[2:-1]
    return step


def _lines(mapping: Any) -> dict[Any, int]:
    return {key: place[0] + 1 for key, place in (mapping.lc.data or {}).items()}


def _parsed(text: str, file: str) -> Any:
    try:
        return YAML().load(text)
    except RecursionError:
        raise InputError(f"{file} is nested more than {_DEEPEST} deep. Flatten it.") from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{file}{f', line {mark.line + 1}' if mark else ''}: this is not valid YAML "
            f"({getattr(error, 'problem', None) or error!s:.120}). Indent with spaces, name each field once, and put "
            "quotes around a text that holds ': ' or begins with a brace."
        ) from None


def _plain(value: Any, file: str, counter: Iterator[int], depth: int = 0) -> Any:
    """Without the parser's own types. An alias may repeat much, or hold itself."""
    if next(counter) > _MOST_VALUES or depth > _DEEPEST:
        raise InputError(f"{file} has over {_MOST_VALUES:,} values or is nested more than {_DEEPEST} deep. Shorten it.")
    if isinstance(value, dict):
        return {str(key): _plain(each, file, counter, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, file, counter, depth + 1) for each in value]
    if hasattr(value, "tag"):
        raise InputError(f"{file} has the tag {value.tag}, and a recipe takes plain values only. Put it in quotes.")
    if value is None or "Bool" in type(value).__name__ or isinstance(value, bool):
        return value if value is None else bool(value)
    return next((kind(value) for kind in (int, float) if isinstance(value, kind)), str(value))
