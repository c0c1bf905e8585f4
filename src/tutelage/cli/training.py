"""The commands that train."""

from typing import TYPE_CHECKING

from tutelage.cli.app import DataName, Json, ModelName, Values, app, open_data, open_model, show
from tutelage.cli.flags import with_flags
from tutelage.options import (
    DataOptions,
    FinetuneOptions,
    ModelOptions,
)

if TYPE_CHECKING:
    pass


@app.command
@with_flags(mapping=DataOptions, options=FinetuneOptions, setup=ModelOptions)
def finetune(
    model: ModelName, data: DataName, /, *, json: Json = False, mapping: Values, options: Values, setup: Values
) -> None:
    """Train a model on some data, and print the result's name."""
    FinetuneOptions.checked(options)
    rows = open_data(data, mapping)
    tuned = open_model(model, setup).finetune(rows, **options)
    if options.get("dry_run"):
        show(vars(tuned), json, str(tuned))
        return
    summary = {"name": tuned.model_name, "path": tuned.model_path, "last_step": tuned.history[-1]}
    show(summary, json, str(tuned.model_path) if "output_dir" in options else tuned.model_name)


@app.command
def demo() -> None:
    """Teach a small model to turn support messages into JSON, and grade it before and after."""
    from tutelage.demo import run_demo

    run_demo()
