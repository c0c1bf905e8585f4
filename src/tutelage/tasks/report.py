"""Grading rows that hold answers, and showing the result."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tutelage.errors import InputError
from tutelage.progress import counted
from tutelage.tasks.intervals import confidence_interval
from tutelage.tasks.task import Task

_UNBOUNDED = 1e100


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a benchmark."""

    task: str
    metrics: dict[str, float]  # plain means over the rows
    intervals: dict[str, tuple[float, float]]  # 95%
    rows: list[dict[str, Any]]  # each with its `score`, the task's headline metric
    cut_off: int = 0  # answers that reached max_tokens
    truncated: int = 0  # prompts that were cut to fit
    settings: dict[str, Any] = field(default_factory=dict)  # that were worked out for the task

    def to_dict(self) -> dict[str, Any]:
        """A summary for JSON, with the `count` of rows in place of the rows."""
        return {
            "task": self.task,
            "count": len(self.rows),
            "metrics": dict(self.metrics),
            "intervals": {
                metric: [low, high if high < _UNBOUNDED else None] for metric, (low, high) in self.intervals.items()
            },
            "cut_off": self.cut_off,
            "truncated": self.truncated,
            **self.settings,
        }

    def __str__(self) -> str:
        width = max(map(len, ["metric", *self.metrics]))
        lines = [f"{self.task} on {counted(len(self.rows), 'row')}", f"{'metric':{width}}  score  95% interval"]
        for metric, value in self.metrics.items():
            low, high = self.intervals[metric]
            bounds = f"{low:.3f} to {high:.3f}" if high < _UNBOUNDED else "too little to tell"
            lines.append(f"{metric:{width}}  {value:.3f}  {bounds}")
        if self.settings:
            lines.append(", ".join(f"{name} {value}" for name, value in self.settings.items()))
        if self.cut_off:
            lines.append(f"{counted(self.cut_off, 'answer')} cut off at max_tokens")
        if self.truncated:
            lines.append(f"{counted(self.truncated, 'prompt')} cut to fit the model")
        return "\n".join(lines)

    def __repr__(self) -> str:
        metrics = ", ".join(f"{metric}={value:.3f}" for metric, value in self.metrics.items())
        return f"Report({self.task!r}, {metrics}, rows={len(self.rows)})"


def make_report(task: Task, rows: list[dict[str, Any]], references: list[str], *, truncated: int = 0) -> Report:
    """Grades each row's `predict` against its reference. A row with several answers scores their mean."""
    if not rows:
        raise InputError("There are no rows to grade.")
    if len(rows) != len(references):
        raise InputError(f"Got {counted(len(rows), 'row')} to grade and {counted(len(references), 'reference')}.")
    # The row is the unit of the intervals: answers to one prompt are not independent.
    scores = [
        _means([task.score(answer, reference) for answer in _answers(row, number)])
        for number, (row, reference) in enumerate(zip(rows, references, strict=True), start=1)
    ]
    return Report(
        task=task.name,
        metrics=_means(scores),
        intervals={metric: confidence_interval([score[metric] for score in scores]) for metric in scores[0]},
        rows=[{**row, "score": score[task.headline]} for row, score in zip(rows, scores, strict=True)],
        cut_off=sum(_as_list(row.get("finish_reason")).count("length") for row in rows),
        truncated=truncated,
    )


def _answers(row: dict[str, Any], number: int) -> list[str]:
    answers = _as_list(row.get("predict"))
    if not answers or not all(isinstance(answer, str) for answer in answers):
        raise InputError(f"Row {number} has no answer to grade: its `predict` must be a text or a list of texts.")
    return answers


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _means(scores: list[dict[str, float]]) -> dict[str, float]:
    return {metric: fmean(score[metric] for score in scores) for metric in scores[0]}
