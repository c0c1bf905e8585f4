"""What a model is, and how it came to be: what `show`, reports and model cards say of it."""

from typing import Any

from tutelage.store.locate import ModelFiles
from tutelage.store.scores import paths_of, read


def lineage(files: ModelFiles) -> list[dict[str, Any]]:
    """The runs that made the model, the earliest first. Empty for one that was not trained here."""
    manifest = files.manifest
    return [*manifest.get("ancestors", ()), *([run_of(manifest)] if "stage" in manifest else [])]


def run_of(manifest: dict[str, Any]) -> dict[str, Any]:
    kept = {name: manifest.get(name) for name in ("name", "parent", "stage", "step", "data", "settings", "validation")}
    return kept | {"options": manifest["identity"]["options"], "rewards": manifest.get("rewards")}


def facts(run: dict[str, Any]) -> dict[str, str]:
    """One of `lineage`'s runs, in words."""

    def listed(values: dict[str, Any] | None) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in (values or {}).items())

    data, settings, validation = dict(run["data"]), run["settings"], run["validation"] or {}
    name, fields = data.pop("name"), data.pop("fields", None)
    before, best = validation.get("before") or {}, validation.get("best") or {}
    found = {
        "stage": run["stage"],
        "from": run["parent"]["name"],
        "data": f"{name} ({', '.join(f'{kind} {count}'.replace('_', ' ') for kind, count in data.items())})",
        "mapping": listed(fields),
        "options": listed(run["options"]),
        "rewards": listed(run["rewards"]),
        "steps": f"kept {run['step']} of {settings['steps']}, with batches of {settings['batch_size']}, "
        f"{settings['optimizer']} and lr {settings['schedule']['lr']:g}",
        "validation": ", ".join(
            f"{metric.removeprefix('eval_')} {before[metric]:.4g} to {best[metric]:.4g}"
            for metric in best
            if metric in before
        ),
    }
    return {name: text for name, text in found.items() if text}


def trained_prompt(files: ModelFiles) -> str | None:
    """The latest `prompt=` template, which the model has learnt to expect around a user's text."""
    for run in reversed(lineage(files)):
        if run["stage"] != "pretrain":
            prompt = (run["data"] or {}).get("fields", {}).get("prompt", "")
            return prompt if "{" in prompt and not (prompt[0] + prompt[-1] == "{}" and prompt.count("{") == 1) else None
    return None


def scores(files: ModelFiles, fingerprint: str | None = None) -> list[dict[str, Any]]:
    """`Report.to_dict()` of each benchmark that was run on these weights, the earliest first."""
    return [read(path, whole=False)[0] for path in paths_of(files, fingerprint)]
