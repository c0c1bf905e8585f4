"""The commands that train."""

from typing import Annotated

from cyclopts import Parameter

from tutelage.cli.flags import with_flags
from tutelage.cli.shared import DataName, Json, ModelName, Values, open_data, open_model, show
from tutelage.errors import InputError
from tutelage.options import (
    DataOptions,
    FinetuneOptions,
    ModelOptions,
)


@with_flags(mapping=DataOptions, options=FinetuneOptions, setup=ModelOptions)
def finetune(
    model: ModelName, data: DataName, /, *, json: Json = False, mapping: Values, options: Values, setup: Values
) -> None:
    FinetuneOptions.checked(options)
    rows = open_data(data, mapping)
    tuned = open_model(model, setup).finetune(rows, **options)
    if options.get("dry_run"):
        show(vars(tuned), json, str(tuned))
        return
    summary = {"name": tuned.model_name, "path": tuned.model_path, "last_step": tuned.history[-1]}
    show(summary, json, str(tuned.model_path) if "output_dir" in options else tuned.model_name)


def run(
    recipe: Annotated[str, Parameter(help="A YAML file, or one that is shipped: summarizer, tiny-gpt, math, morals.")],
    /,
    *,
    set: Annotated[list[str] | None, Parameter(help="Change one of its settings, as NAME=VALUE.", negative=())] = None,
    dry_run: Annotated[bool, Parameter(help="Only check the recipe.", negative=())] = False,
    print_: Annotated[bool, Parameter(name="--print", help="Print the recipe, to copy it.", negative=())] = False,
    json: Json = False,
) -> None:
    from tutelage import recipes
    from tutelage.recipes import reading

    if print_:
        if set or dry_run or json:
            raise InputError("--print gives the recipe's file as it is. Leave out the other options.")
        show(None, False, reading.text_of(reading.find(recipe)).rstrip())
        return
    results = recipes.run(recipe, reading.typed_settings(set or []), dry_run=dry_run)
    summaries = {name: recipes.summary(result) for name, result in results.items()}
    text = "\n".join(f"{name}: {words}" for name, (_, words) in summaries.items())
    if json or text:
        show({name: content for name, (content, _) in summaries.items()}, json, text)


def demo() -> None:
    from tutelage.demo import run_demo

    run_demo()
