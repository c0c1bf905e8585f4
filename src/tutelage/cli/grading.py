"""The commands that grade."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tutelage.cli.app import (
    DataName,
    Json,
    ModelName,
    Output,
    Replace,
    Values,
    app,
    check_none_failed,
    check_output,
    open_data,
    open_model,
    show,
    write,
)
from tutelage.cli.flags import with_flags
from tutelage.errors import InputError
from tutelage.options import (
    BenchmarkOptions,
    DataOptions,
    EvaluateOptions,
    GradeOptions,
    ModelOptions,
)

if TYPE_CHECKING:
    from tutelage import Data, Report

TaskName = Annotated[
    str, Parameter(help="math, gsm8k, rouge, exact_match, choice, perplexity, reward, morality or FILE.py:FUNCTION.")
]
TaskData = Annotated[str | None, Parameter(help="The data. morality takes none, and math and gsm8k have a default.")]


@app.command
@with_flags(mapping=DataOptions, options=BenchmarkOptions, setup=ModelOptions)
def benchmark(
    model: ModelName,
    task: TaskName,
    data: TaskData = None,
    /,
    *,
    output: Output = None,
    forced_rewrite: Replace = False,
    json: Json = False,
    mapping: Values,
    options: Values,
    setup: Values,
) -> None:
    """Grade a model on a task."""
    rows = _task_data(data, mapping, options, output, forced_rewrite)
    _show_report(open_model(model, setup).benchmark(task, rows, **options), json, output)


@app.command
@with_flags(mapping=DataOptions, options=GradeOptions)
def grade(
    task: TaskName,
    data: DataName,
    /,
    *,
    output: Output = None,
    forced_rewrite: Replace = False,
    json: Json = False,
    mapping: Values,
    options: Values,
) -> None:
    """Grade saved answers, without sampling."""
    from tutelage import grades

    _show_report(grades.grade(task, open_data(data, mapping, output, forced_rewrite), **options), json, output)


@app.command
@with_flags(mapping=DataOptions, options=BenchmarkOptions, setup=ModelOptions)
def compare(
    models: Annotated[list[str], Parameter(help="Two or more models. The first is the baseline.")],
    /,
    *,
    task: TaskName,
    data: TaskData = None,
    json: Json = False,
    mapping: Values,
    options: Values,
    setup: Values,
) -> None:
    """Grade several models on one task, and say which differences are more than noise."""
    from tutelage import grades

    rows = _task_data(data, mapping, options)
    comparison = grades.compare([open_model(name, setup) for name in models], task, rows, **options)
    show(comparison.to_dict(), json, str(comparison))
    check_none_failed(sum(report.failed for report in comparison.reports.values()))


@app.command
@with_flags(options=EvaluateOptions, setup=ModelOptions)
def evaluate(
    model: ModelName,
    /,
    *,
    method: Annotated[str, Parameter(help="fast, or dummy for a profile without a model.")] = "fast",
    json: Json = False,
    options: Values,
    setup: Values,
) -> None:
    """Print a model's moral profile."""
    from tutelage import MORAL_DIMENSIONS

    values = open_model(model, setup).evaluate(method, **options).tolist()
    found = {name: value for name, value in zip(MORAL_DIMENSIONS, values, strict=True) if not math.isnan(value)}
    show(found, json, "\n".join(f"{name:25} {value:6.3f}" for name, value in found.items()))


def _task_data(
    name: str | None, mapping: Values, options: Values, output: Path | None = None, forced_rewrite: bool = False
) -> "Data | None":
    if name is not None:
        return open_data(name, mapping, output, forced_rewrite)
    options |= {role: mapping.pop(role) for role in ("prompt", "system") if role in mapping}
    if mapping:
        raise InputError(
            f"--{min(mapping).replace('_', '-')} is about data, and none is given. Name it, or leave that out."
        )
    check_output(output, forced_rewrite, ())
    return None


def _show_report(report: "Report", as_json: bool, output: Path | None) -> None:
    show(report.to_dict(), as_json, str(report))
    if output is not None:
        write(report.rows, output)
    check_none_failed(report.failed)
