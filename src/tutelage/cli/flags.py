"""Turns the options' definitions into a command's flags, and the flags given into each definition's values."""

import json
import re
from collections.abc import Callable
from functools import wraps
from inspect import Parameter as Argument
from inspect import signature
from typing import Annotated, Any

from cyclopts import Group, Parameter

from tutelage.errors import InputError
from tutelage.options import Options

_PYTHON_ONLY = {"callbacks", "api_key", "key"}  # other users can read a command line
_AS_JSON = {"extra_body", "json_schema", "lr_scheduler_kwargs", "template_kwargs", "tools"}
_AS_TEXT = {"eval_data", "lora_targets", "model_path", "output_dir", "resume_from", "template_type"}
_AS_TEXT |= {"ppo_data", "reward", "reward_base", "reward_label", "shots", "bank", "deepspeed_config"}
_WITH_ESCAPES = {"prompt", "response", "chosen", "rejected", "system", "reasoning", "text", "document_separator"}
_SHORT_NAMES = {"result_model_name": "--name", "result_data_name": "--name"}
_NEWLINE = re.compile(r"\\\\n|\\n(?!(?:e|eq|eg|u|i|ot|otin|abla|ewline|mid|leq|geq)(?![a-zA-Z).:]))")


def unescaped(text: str) -> str:
    r"""A shell passes "\n" on as two characters. LaTeX's \neq and its like stay, and so does "\\n", as "\n"."""
    return text if "\n" in text else _NEWLINE.sub(lambda match: "\n" if len(match[0]) == 2 else "\\n", text)


def with_flags(**groups: type[Options]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command each group's options as flags. It gets the values that were given as one dict for each group.

    A name that two groups have belongs to the first.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = [argument for argument in signature(command).parameters.values() if argument.name not in groups]
        owners: dict[str, str] = {}
        for group, definition in groups.items():
            heading = Group.create_ordered(f"{definition.__name__.removesuffix('Options')} options")
            for argument in definition.parameters():
                if argument.name not in _PYTHON_ONLY and owners.setdefault(argument.name, group) == group:
                    own.append(_flag(argument, definition.model_fields[argument.name].description, heading))

        @wraps(command)
        def call(*args: Any, **flags: Any) -> None:
            values: dict[str, dict[str, Any]] = {group: {} for group in groups}
            for name in flags.keys() & owners.keys():
                values[owners[name]][name] = _value(name, flags.pop(name))
            command(*args, **flags, **values)

        call.__signature__ = signature(command).replace(parameters=own)  # type: ignore[attr-defined]
        call.__annotations__ = {argument.name: argument.annotation for argument in own}
        del call.__wrapped__
        return call

    return decorate


def _flag(argument: Argument, description: str | None, heading: Group) -> Argument:
    name, kind, default = argument.name, argument.annotation, argument.default
    if name == "stop":
        kind, default = list[str] | None, None
    elif name in ("lr_scheduler_type", "log_with"):  # which has nicknames, or commas
        kind, default = str | None, None
    elif name == "seed":
        kind = int | None
    elif name in _AS_TEXT | _AS_JSON or (name == "max_tokens" and kind != int | None):  # it may be a range
        kind = str | None
    flag = f"--{name.replace('_', '-')}"
    settings = Parameter(
        name=[_SHORT_NAMES[name], flag] if name in _SHORT_NAMES else flag,
        help=f"{description} As JSON." if name in _AS_JSON else description,
        group=heading,
        negative=None if kind in (bool, bool | None) and default is not False else (),
        show_default=default not in (None, False),
        allow_leading_hyphen=name in _WITH_ESCAPES or name in ("stop", "server_flags"),
        consume_multiple=True if name in ("choices", "references") else None,
    )
    return argument.replace(annotation=Annotated[kind, settings], default=default)


def _value(name: str, typed: Any) -> Any:
    if name == "stop":
        return [unescaped(text) for text in typed]
    if name == "shots":
        return int(typed) if re.fullmatch(r"-?\d+", typed) else typed
    if name in _AS_JSON or (name == "reward" and typed.startswith("[")):
        try:
            return json.loads(typed)
        except ValueError as error:
            raise InputError(f"--{name.replace('_', '-')} is not JSON ({error}). Put it in single quotes.") from None
    return unescaped(typed) if name in _WITH_ESCAPES else typed
