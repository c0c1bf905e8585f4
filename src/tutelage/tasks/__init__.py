"""Benchmarks: how an answer is scored against its reference, and how scores become a report."""

from tutelage.errors import InputError, did_you_mean
from tutelage.tasks.exact_match import EXACT_MATCH
from tutelage.tasks.maths import MATHS
from tutelage.tasks.report import Report, make_report
from tutelage.tasks.rouge import ROUGE
from tutelage.tasks.task import Scorer, Task

__all__ = ["REWARDS", "Report", "Scorer", "Task", "get_task", "make_report"]

_TASKS = {task.name: task for task in (ROUGE, EXACT_MATCH)}
REWARDS = _TASKS | {MATHS.name: MATHS}


def get_task(name: str, others: tuple[str, ...] = ()) -> Task:
    """The built-in task of that name. A message also offers the `others` that the caller takes."""
    names = [*_TASKS, *others]
    if not isinstance(name, str):
        raise InputError(f"The task comes first, as a name: {' or '.join(names)}. Got {name!r:.60}.")
    if name not in _TASKS:
        raise InputError(f"There is no task {name!r}.{did_you_mean(name, names)} The tasks are: {', '.join(names)}.")
    return _TASKS[name]
