"""The command that shows data."""

import json as json_module
from typing import TYPE_CHECKING, Any

from tutelage.cli.app import (
    DataName,
    Json,
    Output,
    Replace,
    Values,
    app,
    open_data,
    show,
    write,
)
from tutelage.cli.flags import with_flags
from tutelage.options import (
    DataOptions,
)

if TYPE_CHECKING:
    pass


@app.command
@with_flags(mapping=DataOptions)
def data(
    data: DataName,
    /,
    *,
    output: Output = None,
    forced_rewrite: Replace = False,
    json: Json = False,
    mapping: Values,
) -> None:
    """Check every row of some data, and show what was understood."""
    rows = open_data(data, mapping, output, forced_rewrite)
    found = rows.describe()
    lines = [f"{key.replace('_', ' ')}: {_plain(value)}" for key, value in found.items() if value]
    show(found, json, "\n".join(lines))
    if output is not None:
        write(rows.understood(), output)


def _plain(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return ", ".join(value)
    if isinstance(value, list | dict):
        return json_module.dumps(value, ensure_ascii=False, indent=2, default=str)
    return str(value)
