"""The public `grade` and `compare`."""

from collections.abc import Iterable
from typing import Any

from tutelage.errors import InputError
from tutelage.model import Model
from tutelage.options import BenchmarkOptions, GradeOptions, takes
from tutelage.tasks import Report
from tutelage.tasks.comparison import Comparison, compared


@takes(GradeOptions)
def grade(task: Any, rows: Any, *, options: GradeOptions) -> Report:
    """Grade rows that already have `predict`, without sampling."""
    from tutelage.jobs import grading

    def open_judge(given: Any) -> Any:
        return (given if isinstance(given, Model) else Model(given))._open_judge(training=False)

    return grading.grade(grading.Grader(task, options, open_judge), rows, options)


@takes(BenchmarkOptions)
def compare(models: Iterable[Any], task: Any, data: Any = None, *, options: BenchmarkOptions) -> Comparison:
    """Run one benchmark on each model, and set each against the first."""
    from tutelage.data import as_data

    given = [models] if isinstance(models, str) or not isinstance(models, Iterable) else list(models)
    if len(given) < 2 or options.dry_run:
        cure = "Use benchmark for a dry run." if options.dry_run else "Give the baseline first, and then the others."
        raise InputError(f"compare runs two or more models. {cure}")
    opened, data = (
        [each if isinstance(each, Model) else Model(each) for each in given],
        None if data is None else as_data(data),
    )
    reports: dict[str, Report] = {}
    for number, model in enumerate(opened, 1):
        name = f"{model.model_name} ({number})" if model.model_name in reports else model.model_name
        reports[name] = model._benchmark(task, data, options)
        model.unload()
    return compared(reports)
