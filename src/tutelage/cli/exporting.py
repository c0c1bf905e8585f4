"""The commands that take a model elsewhere."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tutelage.cli.flags import with_flags
from tutelage.cli.shared import Json, ModelName, Values, open_model, show
from tutelage.options import ExportOptions, ModelOptions, PushOptions

Place = Annotated[Path, Parameter(help="The folder to write, or with --format gguf also a file NAME.gguf.")]
Repository = Annotated[str, Parameter(help="The repository on the hub, as NAME or OWNER/NAME.")]


@with_flags(options=ExportOptions, setup=ModelOptions)
def export(model: ModelName, /, *, output: Place, json: Json = False, options: Values, setup: Values) -> None:
    path = open_model(model, setup).export(output, **options)
    show({"path": path}, json, str(path))


@with_flags(options=PushOptions, setup=ModelOptions)
def push_to_hub(
    model: ModelName, repo_id: Repository, /, *, json: Json = False, options: Values, setup: Values
) -> None:
    url = open_model(model, setup).push_to_hub(repo_id, **options)
    show({"url": url}, json, url)
