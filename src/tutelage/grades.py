"""The public `grade`, `compare` and `report`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tutelage.errors import InputError
from tutelage.model import Model
from tutelage.options import BenchmarkOptions, GradeOptions, takes
from tutelage.options.backends import FOR_API_MODELS, FOR_SERVERS
from tutelage.tasks import Report
from tutelage.tasks.comparison import Comparison, compared


@takes(GradeOptions)
def grade(task: Any, rows: Any, *, options: GradeOptions) -> Report:
    """Grade rows that already have `predict`, without sampling."""
    from tutelage.jobs import grading, regrading

    def open_judge(given: Any) -> Any:
        return (given if isinstance(given, Model) else Model(given))._open_judge(training=False)

    return regrading.grade(grading.Grader(task, options, open_judge), rows, options)


@takes(BenchmarkOptions)
def compare(models: Iterable[Any], task: Any, data: Any = None, *, options: BenchmarkOptions) -> Comparison:
    """Run one benchmark on each model, and set each against the first."""
    return comparison(models, task, data, options)


def comparison(models: Any, task: Any, data: Any, options: BenchmarkOptions, *, reuses: bool = False) -> Comparison:
    from tutelage.data import as_data
    from tutelage.remote.ledger import delivering

    given = [models] if isinstance(models, str) or not isinstance(models, Iterable) else list(models)
    if len(given) < 2 or options.dry_run:
        cure = "Use benchmark for a dry run." if options.dry_run else "Give the baseline first, and then the others."
        raise InputError(f"compare runs two or more models. {cure}")
    opened, data = (
        [each if isinstance(each, Model) else Model(each) for each in given],
        None if data is None else as_data(data),
    )
    reports: dict[str, Report] = {}
    with delivering():
        for number, model in enumerate(opened, 1):
            name = f"{model.model_name} ({number})" if model.model_name in reports else model.model_name
            reports[name] = model._benchmark(
                task, data, _share(options, model, opened, reports.values()), reuses=reuses
            )
            model.unload()
    return compared(reports)


def report(subjects: Any, path: str | os.PathLike[str] | None = None, *, forced_rewrite: bool = False) -> Path:
    """Write one HTML page of a model or its name, a `Report` or a `Comparison`, or of a list of such."""
    from tutelage.pages import write_page

    listed = subjects if isinstance(subjects, list | tuple) else [subjects]
    opened = [Model(each) if isinstance(each, str | os.PathLike) else each for each in listed]
    return write_page(opened, path, forced_rewrite)


def _share(options: BenchmarkOptions, model: Model, models: list[Model], earlier: Iterable[Report]) -> BenchmarkOptions:
    """The options for API models go to those alone, and they have one budget between them."""
    if not model._is_api and any(each._is_api for each in models):
        fields = BenchmarkOptions.model_fields
        return options.model_copy(update={name: fields[name].default for name in (*FOR_API_MODELS, *FOR_SERVERS)})
    if model._is_api and options.backend != "openai" and not all(each._is_api for each in models):
        options = options.model_copy(update={"backend": "auto"})
    spent = sum(each.cost.total_cost or 0 for each in earlier if each.cost)
    return options.model_copy(update={"max_cost": options.max_cost and max(0, options.max_cost - spent)})
