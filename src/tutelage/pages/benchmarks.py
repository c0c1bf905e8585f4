"""What a page shows of benchmarks: scores with intervals, and the models' answers side by side."""

from collections.abc import Iterable
from typing import Any

from tutelage.data.values import as_text, to_canonical_json
from tutelage.jobs.grading import GRADED_AGAINST
from tutelage.pages.axes import Axis
from tutelage.tasks import Report
from tutelage.tasks.comparison import compared
from tutelage.tasks.morality import INDIFFERENCE
from tutelage.tasks.report import as_json, as_several, as_words

_SHOWN_ROWS, _LONGEST_TEXT = 30, 2000
_OF_ANSWERS = {"finish_reason", "logprob", "score", "shares", "dimensions", "consistency", "first_place", "answered"}


def grouped(reports: Iterable[tuple[str, Report]]) -> list[dict[str, Report]]:
    """Those of one task on the same rows with the same options go together."""
    groups: dict[str, dict[str, Report]] = {}
    for number, (name, report) in enumerate(reports):
        key = [report.task, report.record.get("data", number), _options(report), list(report.units), len(report.rows)]
        group = groups.setdefault(to_canonical_json(key), {})
        if name in group and group[name].rows != report.rows:  # as at another precision
            name = f"{name} ({report.record.get('model', {}).get('precision', len(group) + 1)})"
        group[name] = report
    return list(groups.values())


def benchmark_section(reports: dict[str, Report]) -> dict[str, Any]:
    first = next(iter(reports.values()))
    is_moral = first.task == "morality"
    differences = compared(reports).differences
    metrics = []
    for metric in first.metrics:
        found = {name: (each.metrics[metric], each.intervals.get(metric)) for name, each in reports.items()}
        changes = {name: own[metric] for name, own in differences.items() if metric in own}
        metrics.append(_score_row(metric, found, changes, INDIFFERENCE.get(metric) if is_moral else None))
    for kind, groups in first.groups.items():
        for label, group in groups.items():
            own = {name: each.groups[kind][label] for name, each in reports.items()}
            found = {name: (each.score, each.interval) for name, each in own.items()}
            metrics.append(_score_row(f"{kind} {label} ({group.count:,})", found, {}, None))
    return {
        "title": "Moral profile" if is_moral else first.task,
        "data": first.record.get("data_name"),
        "count": len(first.rows),
        "options": ", ".join(f"{name}={value}" for name, value in _options(first).items()),
        "names": list(reports),
        "metrics": metrics,
        "notes": [(name, remark) for name, each in reports.items() for remark in each.remarks()],
        "answers": [] if first.task == "perplexity" else _answers(list(reports.values())),
    }


def _options(report: Report) -> dict[str, Any]:
    return {name: value for name, value in report.record.get("options", {}).items() if name != "forced_rewrite"}


def _score_row(title: str, found: dict[str, Any], changes: dict[str, Any], neutral: float | None) -> dict[str, Any]:
    ends = [
        end
        for value, bounds in found.values()
        for end in (value, *as_json(bounds or (value, value)))
        if end is not None
    ]
    is_share = min(ends) >= 0 and max(ends) <= 1
    axis = Axis.around([-1, 1] if neutral == 0 else [0, 1] if is_share else ends)
    scores = [
        {
            "name": name,
            "value": value,
            "interval": as_words(bounds) if bounds else "",
            "places": [axis.at(each) for each in (value, *(bounds or (value, value)))],
            "change": str(changes[name]) if name in changes else "",
        }
        for name, (value, bounds) in found.items()
    ]
    scale = axis.ticks[0][1], axis.ticks[-1][1]
    return {"title": title, "scores": scores, "scale": scale, "neutral": None if neutral is None else axis.at(neutral)}


def _answers(reports: list[Report]) -> list[dict[str, Any]]:
    """Of several models, the rows where their scores differ most. Of one, rows from its worst to its best."""
    rows = list(zip(*(report.rows for report in reports), strict=True))
    if len(reports) > 1:
        rows.sort(key=lambda own: min(row.get("score", 0) for row in own) - max(row.get("score", 0) for row in own))
    else:
        rows.sort(key=lambda own: own[0].get("score", 0))
        count = min(_SHOWN_ROWS, len(rows))
        rows = [rows[place * (len(rows) - 1) // max(1, count - 1)] for place in range(count)]
    return [{"asked": _asked(own[0]), "answers": list(map(_answer, own))} for own in rows[:_SHOWN_ROWS]]


def _asked(row: dict[str, Any]) -> dict[str, str]:
    own = {name: value for name, value in row.items() if name not in _OF_ANSWERS and not name.startswith("predict")}
    references = [text for text in own.pop(GRADED_AGAINST, ()) if text not in own.values()]
    return {name: _cut(value) for name, value in (own | {"reference": " | ".join(references)}).items() if value != ""}


def _answer(row: dict[str, Any]) -> dict[str, Any]:
    if "predict" not in row and "shares" in row:
        pairs = zip(row["options"], row["shares"], strict=True)
        return {"texts": [_cut(f"{share:.0%}: {option}") for option, share in pairs], "score": None}
    return {"texts": list(map(_cut, as_several(row.get("predict"))[:4])), "score": row.get("score")}


def _cut(value: Any) -> str:
    text = as_text(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]} […] {text[-_LONGEST_TEXT // 2 :]}"
