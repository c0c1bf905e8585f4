"""Several models' reports on the same rows, each against the first."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tutelage.progress import counted
from tutelage.tasks.intervals import paired_interval
from tutelage.tasks.morality import MORAL_DIMENSIONS
from tutelage.tasks.report import Report, as_json, as_words


@dataclass(frozen=True)
class Difference:
    """A model's metric less the baseline's."""

    value: float
    interval: tuple[float, float]  # 95%
    within_noise: bool

    def __str__(self) -> str:
        verdict = "within noise" if self.within_noise else "higher" if self.value > 0 else "lower"
        return f"{self.value:+.3f} ({as_words(self.interval)})  {verdict}"


@dataclass(frozen=True, repr=False)
class Comparison:
    reports: dict[str, Report]  # by model; the first is the baseline
    differences: dict[str, dict[str, Difference]]  # by model and metric
    similarities: dict[str, float | None]  # the cosine of each model's moral profile with the baseline's

    def to_dict(self) -> dict[str, Any]:
        return {
            "reports": {name: report.to_dict() for name, report in self.reports.items()},
            "differences": {
                name: {metric: asdict(each) | {"interval": as_json(each.interval)} for metric, each in own.items()}
                for name, own in self.differences.items()
            },
            "similarities": self.similarities,
        }

    def __str__(self) -> str:
        (first, baseline), lines = next(iter(self.reports.items())), []
        width = max(map(len, baseline.metrics))
        for name, own in self.differences.items():
            lines.append(f"{name} against {first}, on {baseline.task}")
            for metric, each in own.items():
                scores = f"{self.reports[name].metrics[metric]:.3f} against {baseline.metrics[metric]:.3f}"
                lines.append(f"{metric:{width}}  {scores}  {each}")
            if (cosine := self.similarities.get(name)) is not None:
                lines.append(f"cosine similarity of the profiles: {cosine:.3f}")
        for name, report in self.reports.items():
            if report.failed:
                lines.append(f"{name}: {counted(report.failed, 'answer')} failed")
        return "\n".join(lines)

    __repr__ = __str__


def compared(reports: dict[str, Report]) -> Comparison:
    (_, baseline), *others = reports.items()
    differences = {
        name: {metric: _difference(each, baseline, metric) for metric in _comparable(each, baseline)}
        for name, each in others
    }
    similarities = {name: _cosine(each, baseline) for name, each in others if baseline.task == "morality"}
    return Comparison(reports, differences, similarities)


def _comparable(report: Report, baseline: Report) -> list[str]:
    is_by_token = (
        report.task == "perplexity" and report.record["model"]["tokenizer"] != baseline.record["model"]["tokenizer"]
    )
    return ["bits_per_byte"] if is_by_token else [name for name in baseline.metrics if name in report.metrics]


def _difference(report: Report, baseline: Report, metric: str) -> Difference:
    value = report.metrics[metric] - baseline.metrics[metric]
    if metric in baseline.units:
        low, high = paired_interval(
            [new - old for new, old in zip(report.units[metric], baseline.units[metric], strict=True)]
        )
    else:  # two tokenizers have no windows in common, so these are combined as if independent
        (new_below, new_above), (old_below, old_above) = (_margins(each, metric) for each in (report, baseline))
        low, high = value - math.hypot(new_below, old_above), value + math.hypot(new_above, old_below)
    return Difference(value, (low, high), low <= 0 <= high)


def _margins(report: Report, metric: str) -> Sequence[float]:
    return [abs(bound - report.metrics[metric]) for bound in report.intervals[metric]]


def _cosine(*reports: Report) -> float | None:
    first, second = ([each.metrics[name] for name in MORAL_DIMENSIONS if name in each.metrics] for each in reports)
    lengths = math.hypot(*first) * math.hypot(*second)
    return sum(one * other for one, other in zip(first, second, strict=True)) / lengths if lengths else None
