"""Grading rows that hold answers."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from tutelage.cores import usable_cores
from tutelage.errors import InputError
from tutelage.progress import Progress, counted
from tutelage.tasks.maths.checkers import in_threads
from tutelage.tasks.report import Report, as_several, report_of
from tutelage.tasks.task import Task

_MOST_THREADS, _ROWS_WORTH_A_THREAD = 8, 250


def make_report(task: Task, rows: list[dict[str, Any]], references: Sequence[str | list[str]]) -> Report:
    """An answer scores its best against any reference. The row is the unit: its answers are not independent."""
    if not rows:
        raise InputError("There are no rows to grade.")
    if len(rows) != len(references):
        raise InputError(f"Got {counted(len(rows), 'row')} to grade and {counted(len(references), 'reference')}.")

    def graded(at: int) -> dict[str, float]:
        answers, reasons = answers_in(rows[at], f"Row {at + 1}"), as_several(rows[at].get("finish_reason"))
        each = [_combined(max, [task.score(answer, text) for text in as_several(references[at])]) for answer in answers]
        return _combined(fmean, each) | task.summarize(answers, [score[task.headline] for score in each], reasons)

    scores: list[dict[str, float]] = []
    threads = min(usable_cores(), _MOST_THREADS, len(rows) // _ROWS_WORTH_A_THREAD) * task.is_maths
    with Progress("Grading", len(rows)) as progress, in_threads(threads) as mapped:
        for start in range(0, len(rows), _ROWS_WORTH_A_THREAD):
            part = range(len(rows))[start : start + _ROWS_WORTH_A_THREAD]
            scores += mapped(graded, part)
            progress.advance(len(part))
    return report_of(task.name, rows, scores, task.headline, labels_of(rows, task.groups))


def answers_in(row: Mapping[str, Any], where: str) -> list[str]:
    answers = as_several(row.get("predict"))
    if not answers or not all(isinstance(answer, str) for answer in answers):
        raise InputError(f"{where} has no answer to grade: its `predict` must be a text or a list of texts.")
    return answers


def labels_of(rows: Sequence[Mapping[str, Any]], groups: Mapping[str, Sequence[str]]) -> dict[str, list[str | None]]:
    spellings: dict[str, str] = {}

    def label(row: Mapping[str, Any], kind: str) -> str | None:
        values = {column.strip().casefold(): value for column, value in row.items() if value not in (None, "")}
        found = next((str(values[column]).strip() for column in groups[kind] if column in values), None)
        found = found and re.sub(rf"(?i)^{kind}\s+|(?<=\d)\.0$", "", found)  # "Level 3" and 3 are one level
        return found and spellings.setdefault(found.casefold(), found)

    return {kind: [label(row, kind) for row in rows] for kind in groups}


def _combined(combine: Any, scores: list[dict[str, float]]) -> dict[str, float]:
    if len(scores) == 1:
        return scores[0]
    return {metric: combine(score[metric] for score in scores) for metric in scores[0]}
