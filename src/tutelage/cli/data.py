"""The command that shows data."""

import json as json_module
from typing import Annotated, Any

from cyclopts import Parameter

from tutelage.cli.flags import with_flags
from tutelage.cli.shared import (
    DataName,
    Json,
    Output,
    Replace,
    Values,
    check_output,
    open_data,
    show,
    write,
)
from tutelage.errors import InputError
from tutelage.options import (
    DataOptions,
)
from tutelage.progress import counted

Against = Annotated[str | None, Parameter(help="Test data to look for among these rows, read with the same mapping.")]
AgainstEncoding = Annotated[str | None, Parameter(help="The encoding of --against, if it is not UTF-8.")]


@with_flags(mapping=DataOptions)
def data(
    data: DataName,
    /,
    *,
    against: Against = None,
    against_encoding: AgainstEncoding = None,
    output: Output = None,
    forced_rewrite: Replace = False,
    json: Json = False,
    mapping: Values,
) -> None:
    from tutelage.data import Data

    rows = open_data(data, mapping, output, forced_rewrite)
    test = None
    if against is not None:
        test = Data(against, encoding=against_encoding)
        try:
            test = test.with_fields(**rows.fields)
        except InputError:
            if test.data_type is None:  # otherwise it has the usual columns, and needs no mapping
                raise
        check_output(output, forced_rewrite, test.source_paths)
    elif against_encoding is not None:
        raise InputError("--against-encoding goes with --against. For the data itself, use --encoding.")
    found = rows.describe(test)
    lines = [line for key, value in found.items() if value for line in _lines(key, value)]
    show(found, json, "\n".join(lines))
    if output is not None:
        write(rows.understood(), output)


def _lines(key: str, value: Any) -> list[str]:
    if key == "lengths":
        return [
            f"{part} length in characters: {', '.join(f'{name} {size:,}' for name, size in spread.items())}"
            for part, spread in value.items()
        ]
    if key == "duplicates":
        return [f"duplicates: {_repeats(value)}"]
    if key == "overlap":
        return [
            f"overlap with {name} ({counted(found['of'], 'row')}): {_repeats(found)}" for name, found in value.items()
        ]
    return [f"{key.replace('_', ' ')}: {_plain(value)}"]


def _repeats(found: dict[str, Any]) -> str:
    if not found["prompts"]:
        return "none"
    return f"{counted(found['prompts'], 'prompt')}, {found['rows']:,} in wholly equal rows (such as {found['first']})"


def _plain(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return ", ".join(value)
    if isinstance(value, list | dict):
        return json_module.dumps(value, ensure_ascii=False, indent=2, default=str)
    return str(value)
