"""Fine-tune a language model on your own file, sample from it and grade it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tutelage.errors import InputError, RunError, TutelageError

if TYPE_CHECKING:
    from tutelage.data import Data
    from tutelage.engines.requests import Completion
    from tutelage.grades import compare, grade, report
    from tutelage.jobs.dry_run import Forecast
    from tutelage.model import Model
    from tutelage.recipes import run
    from tutelage.remote.cost import Cost
    from tutelage.store.shelf import list_models
    from tutelage.tasks import Report
    from tutelage.tasks.comparison import Comparison
    from tutelage.tasks.morality import MORAL_DIMENSIONS

__all__ = [
    "MORAL_DIMENSIONS",
    "Comparison",
    "Completion",
    "Cost",
    "Data",
    "Forecast",
    "InputError",
    "Model",
    "Report",
    "RunError",
    "TutelageError",
    "compare",
    "grade",
    "list_models",
    "report",
    "run",
]

_HOMES = {"Completion": "engines.requests", "Data": "data", "Model": "model", "Report": "tasks"}
_HOMES |= {
    "Cost": "remote.cost",
    "Forecast": "jobs.dry_run",
    "compare": "grades",
    "grade": "grades",
    "report": "grades",
    "run": "recipes",
    "list_models": "store.shelf",
    "Comparison": "tasks.comparison",
    "MORAL_DIMENSIONS": "tasks.morality",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tutelage' has no attribute {name!r}")
    return getattr(import_module(f"tutelage.{_HOMES[name]}"), name)
