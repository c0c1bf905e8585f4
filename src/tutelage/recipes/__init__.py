"""`run`: a recipe's steps, checked whole and then done in order. What is done already is found by its identity."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tutelage.data import Data
from tutelage.errors import InputError, RunError, did_you_mean
from tutelage.model import Model
from tutelage.progress import counted, say, silenced
from tutelage.recipes.context import Context, ToCome
from tutelage.recipes.reading import Step, find, read_steps
from tutelage.recipes.steps import DOINGS
from tutelage.tasks import Report
from tutelage.tasks.comparison import Comparison


def run(
    recipe: str | os.PathLike[str], settings: Mapping[str, Any] | None = None, *, dry_run: bool = False
) -> dict[str, Any]:
    """Each step's result by its name. `settings` replace the recipe's own, and `dry_run` only checks it."""
    path = find(recipe)
    changes = {name: os.fspath(each) if isinstance(each, Path) else each for name, each in (settings or {}).items()}
    steps = read_steps(path, changes)
    context = Context(re.sub(r"\W+", "-", path.stem).strip("-")[:40] or "recipe", steps)
    for step in steps:
        with silenced(step.values.get("do") != "data"):  # the others say it all again when they run
            result = context.results[step.name] = _done(context, step)
            context.kinds[step.name] = result.kind if isinstance(result, ToCome) else "data"
    if dry_run:
        say(f"{path.name} has {counted(len(steps), 'step')}, and no fault that shows before they run.")
        return {}
    context.is_checking = False
    for number, step in enumerate(steps, 1):
        say(f"[{number}/{len(steps)}] {step.name}: {step.values['do']}")
        checked = context.results[step.name]
        if not isinstance(checked[0] if isinstance(checked, tuple) else checked, ToCome):
            continue  # data that the check has opened
        result = context.results[step.name] = _done(context, step)
        reports = result.reports.values() if isinstance(result, Comparison) else [result] * isinstance(result, Report)
        for report in reports:
            if report.record["options"].get("dry_run") and report.cost:  # of use only before the next step spends it
                say(f"It would cost {report.cost}.")
            if report.failed:
                raise RunError(f"{step.where()}: {counted(report.failed, 'answer')} failed. Run the recipe again.")
    return context.results


def summary(result: Any) -> tuple[Any, str]:
    """A step's result, for JSON and in words."""
    if isinstance(result, tuple):
        train, test = map(len, result)
        return {"train": train, "test": test}, f"{counted(train, 'row')} to train on, and {test:,} to test"
    if isinstance(result, Data):
        return {"name": result.data_name}, result.data_name
    if isinstance(result, Model):
        return {"name": result.model_name, "path": result.model_path}, result.model_name
    if isinstance(result, Report | Comparison):
        return result.to_dict(), str(result).replace("\n", "\n  ")
    return {"path": str(result)}, str(result)


def _done(context: Context, step: Step) -> Any:
    context.step, doing = step, step.values.get("do")
    if not isinstance(doing, str) or doing not in DOINGS:
        fault = (
            "do is missing." if doing is None else f"it cannot do {doing!r}.{did_you_mean(str(doing).lower(), DOINGS)}"
        )
        raise InputError(f"{step.where('do')}: {fault} A step does one of: {', '.join(DOINGS)}.")
    try:
        return DOINGS[doing](context)
    except (InputError, RunError) as error:
        raise type(error)(f"{step.where(_field_at_fault(step, str(error)))}: {error}") from error.__cause__


def _field_at_fault(step: Step, message: str) -> str | None:
    """Messages begin with the option that they are about, or quote it or its value."""
    said = {message.partition(" ")[0].partition("=")[0], *re.findall(r"'([^']+)'", message)[:1]}
    fields = {field: value for field, value in step.values.items() if field != "do"}
    return next((field for field, value in fields.items() if field in said or str(value) in said), None)
