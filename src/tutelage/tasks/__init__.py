"""Benchmarks: how an answer is scored against its reference, and how scores become a report."""

from tutelage.errors import InputError, did_you_mean
from tutelage.tasks.exact_match import EXACT_MATCH
from tutelage.tasks.grading import make_report
from tutelage.tasks.maths import GSM8K, MATHS
from tutelage.tasks.report import Report
from tutelage.tasks.rouge import ROUGE
from tutelage.tasks.task import Scorer, Task

__all__ = ["TASKS", "Report", "Scorer", "Task", "get_task", "make_report"]

TASKS = {task.name: task for task in (MATHS, GSM8K, ROUGE, EXACT_MATCH)}  # that grade a text against a reference


def get_task(name: str) -> Task:
    if name not in TASKS:
        raise InputError(f"There is no task {name!r}.{did_you_mean(name, TASKS)} The tasks are: {', '.join(TASKS)}.")
    return TASKS[name]
