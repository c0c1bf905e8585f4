"""The commands that show and keep models."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from tutelage.cli.shared import Json, ModelName, open_model, show
from tutelage.progress import counted, say

Forced = Annotated[bool, Parameter(help="Replace what has that name.", negative=())]
_COLUMNS = ("name", "kind", "stage", "parent", "data", "step", "scores", "changed", "place")


def list_models(*, json: Json = False) -> None:
    from tutelage.data import saved_names
    from tutelage.store import shelf

    entries = shelf.list_models()
    if not json and (names := saved_names()):
        say(f"Saved data: {', '.join(names)}.")
    if not entries and not json:
        say("No model is kept here yet. finetune makes one.")
        return
    worded = [
        entry | {"scores": ", ".join(map(_headline, entry["scores"][-3:])), "place": Path(entry["path"]).parent.name}
        for entry in entries
    ]
    table = [_COLUMNS, *([_short(entry[column], column) for column in _COLUMNS] for entry in worded)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    show(entries, json, "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))


def show_model(model: ModelName, /, *, json: Json = False) -> None:
    from tutelage.store.lineage import facts

    found = open_model(model, {}).show()
    lines = [f"{field}: {found[field]}" for field in ("name", "path", "kind", "base", "template") if found[field]]
    lines += [f"prompt: {found['prompt']!r}"] * bool(found["prompt"])
    lines += [f"checkpoints: {', '.join(map(str, found['checkpoints']))}"] * bool(found["checkpoints"])
    for number, run in enumerate(found["lineage"], 1):
        lines += [f"\nrun {number}: {run['name']}", *(f"  {field}: {text}" for field, text in facts(run).items())]
    for score in found["scores"]:
        record = score["record"]
        options = (f"{name}={value!r}" for name, value in record["options"].items())
        details = [record["data_name"], counted(score["count"], "row"), *options]
        lines.append(f"\n{score['task']}: {', '.join(filter(None, details))}")
        lines += [f"  {metric} {_with_interval(score, metric)}" for metric in score["metrics"]]
    show(found, json, "\n".join(lines))


def report(
    models: Annotated[list[str], Parameter(help="One model, or several to compare. The first is the baseline.")],
    /,
    *,
    output: Annotated[Path | None, Parameter(help="The page. By default it goes in output/reports.")] = None,
    forced_rewrite: Forced = False,
) -> None:
    from tutelage import grades

    show(None, False, str(grades.report(models, output, forced_rewrite=forced_rewrite)))


def save_permanent(
    model: ModelName,
    /,
    *,
    name: Annotated[str | None, Parameter(help="The copy's name. By default the model's.")] = None,
    forced_rewrite: Forced = False,
) -> None:
    show(None, False, str(open_model(model, {}).save_permanent(name, forced_rewrite).model_path))


def _headline(score: dict[str, Any]) -> str:
    metrics = score["metrics"]
    metric = next((name for name in ("accuracy", "rougeL", "perplexity", "reward", "score") if name in metrics), None)
    return score["task"] + (f" {metrics[metric]:.3f}" if metric else "")


def _with_interval(score: dict[str, Any], metric: str) -> str:
    bounds = score["intervals"].get(metric, [None])
    return f"{score['metrics'][metric]:.3f}" + ("" if None in bounds else " ({:.3f} to {:.3f})".format(*bounds))


def _short(value: Any, column: str) -> str:
    text = "" if value is None else str(value)
    return f"…{text[-31:]}" if len(text) > 32 and column in ("parent", "data") else text
