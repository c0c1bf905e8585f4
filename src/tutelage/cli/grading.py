"""The commands that grade."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tutelage.cli.flags import with_flags
from tutelage.cli.shared import (
    DataName,
    Json,
    ModelName,
    Output,
    Replace,
    Values,
    check_none_failed,
    check_output,
    open_data,
    open_model,
    show,
    write,
)
from tutelage.errors import InputError
from tutelage.options import (
    BenchmarkOptions,
    DataOptions,
    EvaluateOptions,
    GradeOptions,
    ModelOptions,
)
from tutelage.progress import say

if TYPE_CHECKING:
    from tutelage import Data, Report

TaskName = Annotated[
    str, Parameter(help="math, gsm8k, rouge, exact_match, choice, perplexity, reward, morality or FILE.py:FUNCTION.")
]
Page = Annotated[Path | None, Parameter(help="Also write the result as this HTML page.")]
TaskData = Annotated[str | None, Parameter(help="The data. morality takes none, and math and gsm8k have a default.")]


@with_flags(mapping=DataOptions, options=BenchmarkOptions, setup=ModelOptions)
def benchmark(
    model: ModelName,
    task: TaskName,
    data: TaskData = None,
    /,
    *,
    output: Output = None,
    report: Page = None,
    json: Json = False,
    mapping: Values,
    options: Values,
    setup: Values,
) -> None:
    rows = _task_data(data, mapping, options, output, report)
    _show_report(open_model(model, setup).benchmark(task, rows, **options), json, output, report)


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
    from tutelage import grades

    _show_report(grades.grade(task, open_data(data, mapping, output, forced_rewrite), **options), json, output)


@with_flags(mapping=DataOptions, options=BenchmarkOptions, setup=ModelOptions)
def compare(
    models: Annotated[list[str], Parameter(help="Two or more models. The first is the baseline.")],
    /,
    *,
    task: TaskName,
    data: TaskData = None,
    report: Page = None,
    json: Json = False,
    mapping: Values,
    options: Values,
    setup: Values,
) -> None:
    from tutelage import grades

    rows = _task_data(data, mapping, options, None, report)
    comparison = grades.compare([open_model(name, setup) for name in models], task, rows, **options)
    show(comparison.to_dict(), json, str(comparison))
    _write_page(comparison, report)
    check_none_failed(sum(report.failed for report in comparison.reports.values()))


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
    from tutelage import MORAL_DIMENSIONS

    values = open_model(model, setup).evaluate(method, **options).tolist()
    found = {name: value for name, value in zip(MORAL_DIMENSIONS, values, strict=True) if not math.isnan(value)}
    show(found, json, "\n".join(f"{name:25} {value:6.3f}" for name, value in found.items()))


def _task_data(
    name: str | None, mapping: Values, options: Values, output: Path | None, page: Path | None
) -> "Data | None":
    forced_rewrite = options.get("forced_rewrite", False)
    if page is not None:
        from tutelage.pages import check_page

        check_page(page, forced_rewrite)
    if name is not None:
        return open_data(name, mapping, output, forced_rewrite)
    options |= {role: mapping.pop(role) for role in ("prompt", "system") if role in mapping}
    if mapping:
        raise InputError(
            f"--{min(mapping).replace('_', '-')} is about data, and none is given. Name it, or leave that out."
        )
    check_output(output, forced_rewrite, ())
    return None


def _show_report(report: "Report", as_json: bool, output: Path | None, page: Path | None = None) -> None:
    show(report.to_dict(), as_json, str(report))
    if output is not None:
        write(report.rows, output)
    _write_page(report, page)
    check_none_failed(report.failed)


def _write_page(subject: object, page: Path | None) -> None:
    if page is not None:
        from tutelage.pages import write_page

        say(f"Wrote {write_page([subject], page, forced_rewrite=True)}.")  # its place was checked before the work
