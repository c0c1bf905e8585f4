"""What the commands share."""

import json as json_module
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from tutelage.errors import InputError, RunError
from tutelage.progress import printable, say

if TYPE_CHECKING:
    from tutelage import Data, Model

Values = dict[str, Any]
ModelName = Annotated[
    str, Parameter(help="A saved name, a folder, a name on the hub, a configuration file, or openai:NAME.")
]
DataName = Annotated[str, Parameter(help="A file, a folder, the name of saved data, or a data set on the hub.")]
Replace = Annotated[bool, Parameter(help="Replace an existing --output.", negative=())]
Json = Annotated[bool, Parameter(help="Print the result as JSON.", negative=(), show_default=False)]
Output = Annotated[
    Path | None, Parameter(help="Write the rows to this .jsonl, .json, .csv, .tsv, .xlsx or .parquet file.")
]


def open_model(name: str, setup: Values) -> "Model":
    from tutelage.model import Model

    return Model._typed(name, **setup)


def open_data(name: str, mapping: Values, output: Path | None = None, forced_rewrite: bool = False) -> "Data":
    """Also refuses, before any work, an output that could not be written or would replace something."""
    from tutelage.data import Data

    rows = Data(name, **mapping)
    check_output(output, forced_rewrite, rows.source_paths if output else ())
    return rows


def check_output(output: Path | None, forced_rewrite: bool, sources: Iterable[Path]) -> None:
    from tutelage.data import check_writable

    if output is not None:
        check_writable(output)
        if output.exists() and any(map(output.samefile, sources)):
            raise InputError(f"{output} is the data's own file, which never changes. Choose another --output.")
        if output.exists() and not forced_rewrite:
            raise InputError(f"{output} exists. Choose another --output, or replace it with --forced-rewrite.")


def check_none_failed(count: int) -> None:
    """After the results, so that a script knows them to be incomplete."""
    if count:
        raise RunError("Some answers failed. The others are in the results.")


def write(rows: Any, output: Path) -> None:
    from tutelage.data import write_rows

    write_rows(rows, output)
    say(f"Wrote {output}.")


def show(result: Any, as_json: bool = True, text: str = "") -> None:
    print(printable(json_module.dumps(result, ensure_ascii=False, default=str) if as_json else text))
