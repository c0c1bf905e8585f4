"""What a page shows of training."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from tutelage.pages.axes import Axis
from tutelage.store.lineage import facts, lineage, trained_prompt
from tutelage.store.locate import ModelFiles
from tutelage.store.runs import SAMPLES, read_metrics

_TITLES = {"loss": "Loss", "reward": "Reward", "kl": "KL from the reference, nats an answer", "accuracy": "Accuracy"}
_TITLES |= {"rougeL": "ROUGE-L", "length": "Tokens in an answer", "grad_norm": "Gradient norm", "lr": "Learning rate"}
_MOST_POINTS, _SAMPLED_STEPS = 300, 4
Points = list[tuple[float, float]]


def run_section(name: str, files: ModelFiles) -> dict[str, Any]:
    samples = read_metrics(files.folder, SAMPLES)
    steps = sorted({row["step"] for row in samples})
    shown = {steps[place * (len(steps) - 1) // (_SAMPLED_STEPS - 1)] for place in range(_SAMPLED_STEPS) if steps}
    return {
        "name": name,
        "lineage": [(run["name"], facts(run)) for run in lineage(files)],
        "prompt": trained_prompt(files),
        "samples": [row for row in samples if row["step"] in shown],
    }


def curves(models: Mapping[str, ModelFiles]) -> list[dict[str, Any]]:
    """For each metric, a line for each model's training and dots for its validations."""
    histories = {name: read_metrics(files.folder) for name, files in models.items()}
    charts = []
    for metric, title in _TITLES.items():
        series = {}
        for name, rows in histories.items():
            before = (models[name].manifest.get("validation") or {}).get("before") or {}
            series[name] = _thinned(_points(rows, metric)), _points([{"step": 0, **before}, *rows], f"eval_{metric}")
        if every := [point for both in series.values() for points in both for point in points]:
            across, up = Axis.around([0, *(step for step, _ in every)], 1), Axis.around(value for _, value in every)
            placed = {
                name: [[(across.at(step), up.at(value)) for step, value in points] for points in both]
                for name, both in series.items()
            }
            charts.append({"title": title, "across": across.ticks, "up": up.ticks, "series": placed})
    return charts


def _points(rows: list[dict[str, Any]], metric: str) -> Points:
    return [(row["step"], row[metric]) for row in rows if row.get(metric) is not None and math.isfinite(row[metric])]


def _thinned(points: Points) -> Points:
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in run), fmean(value for _, value in run)) for run in runs]
