"""A benchmark's result, and showing it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tutelage.progress import counted
from tutelage.remote.cost import Cost
from tutelage.tasks.intervals import confidence_interval, mean_interval

Interval = tuple[float, float]
_UNBOUNDED = 1e100


@dataclass(frozen=True)
class Group:
    """The headline metric on some of the rows."""

    count: int
    score: float
    interval: Interval


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a benchmark."""

    task: str
    metrics: dict[str, float]  # plain means over the rows
    intervals: dict[str, Interval]  # 95%
    rows: list[dict[str, Any]]  # each with its `score`, the task's headline metric
    cut_off: int = 0  # answers that reached max_tokens
    truncated: int = 0  # prompts that were cut to fit
    groups: dict[str, dict[str, Group]] = field(default_factory=dict)  # such as by subject, and then by its name
    record: dict[str, Any] = field(default_factory=dict)  # the model, prompt, options and data that it is of
    notes: list[str] = field(default_factory=list)
    units: dict[str, list[float]] = field(default_factory=dict)  # that each metric is the mean of
    failed: int = 0  # answers that a server did not give
    cost: Cost | None = None  # of an API model's answers, or of a dry run's

    def to_dict(self) -> dict[str, Any]:
        """A summary for JSON, with the `count` of rows in place of the rows."""
        groups = {
            kind: {name: vars(each) | {"interval": as_json(each.interval)} for name, each in own.items()}
            for kind, own in self.groups.items()
        }
        extras: dict[str, Any] = {"groups": groups, "notes": self.notes, "record": self.record}
        extras |= {"failed": self.failed, "cost": self.cost and self.cost.to_dict()}
        return {
            "task": self.task,
            "count": len(self.rows),
            "metrics": dict(self.metrics),
            "intervals": {metric: as_json(bounds) for metric, bounds in self.intervals.items()},
            "cut_off": self.cut_off,
            "truncated": self.truncated,
            **{name: value for name, value in extras.items() if value},
        }

    def __str__(self) -> str:
        entries = [(metric, value, self.intervals.get(metric)) for metric, value in self.metrics.items()]
        for kind, own in self.groups.items():
            entries += [(f"{kind} {name} ({each.count:,})", each.score, each.interval) for name, each in own.items()]
        width = max(len("metric"), *(len(name) for name, _, _ in entries))
        lines = [f"{self.task} on {counted(len(self.rows), 'row')}", f"{'metric':{width}}  score  95% interval"]
        for name, value, bounds in entries:
            lines.append(f"{name:{width}}  {value:.3f}  {as_words(bounds)}" if bounds else f"{name:{width}}  {value:,}")
        return "\n".join([*lines, *self.remarks()])

    def remarks(self) -> list[str]:
        lines = []
        if self.cut_off:
            lines.append(f"{counted(self.cut_off, 'answer')} cut off at max_tokens")
        if self.truncated:
            lines.append(f"{counted(self.truncated, 'prompt')} cut to fit the model")
        if self.failed:
            fate = "whose questions are left out" if self.task == "morality" else "and scored on what text they have"
            lines.append(f"{counted(self.failed, 'answer')} failed, {fate}. The same call tries again.")
        if self.cost:
            lines.append(f"cost: {self.cost}")
        return [*lines, *self.notes]

    def __repr__(self) -> str:
        metrics = ", ".join(f"{metric}={value:.3f}" for metric, value in self.metrics.items())
        return f"Report({self.task!r}, {metrics}, rows={len(self.rows)})"


def as_json(bounds: Interval) -> list[float | None]:
    return [bound if abs(bound) < _UNBOUNDED else None for bound in bounds]


def as_words(bounds: Interval) -> str:
    return "too little to tell" if None in as_json(bounds) else "{:.3f} to {:.3f}".format(*bounds)


def report_of(
    task: str,
    rows: Sequence[Mapping[str, Any]],
    scores: Sequence[dict[str, float]],
    headline: str,
    labels: Mapping[str, Sequence[str | None]] | None = None,
    *,
    bounded: bool = True,
) -> Report:
    """From each row's metrics. `labels` puts each row in a group of each kind. Scores are `bounded` by 0 and 1."""
    interval = confidence_interval if bounded else mean_interval
    # Rows with other numbers of answers have other metrics, such as maj@4 and maj@8.
    units = {name: [own[name] for own in scores] for name in scores[0] if all(name in own for own in scores)}
    groups = {}
    for kind, names in (labels or {}).items():
        members = defaultdict(list)
        for name, score in zip(names, units[headline], strict=True):
            members[name or "none"].append(score)
        if any(names):
            groups[kind] = {name: Group(len(own), fmean(own), interval(own)) for name, own in sorted(members.items())}
    return Report(
        task,
        metrics={name: fmean(values) for name, values in units.items()},
        intervals={name: interval(values) for name, values in units.items()},
        rows=[{**row, "score": own[headline]} for row, own in zip(rows, scores, strict=True)],
        cut_off=sum(as_several(row.get("finish_reason")).count("length") for row in rows),
        failed=sum(as_several(row.get("finish_reason")).count("error") for row in rows),
        groups=groups,
        units=units,
    )


def as_several(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
