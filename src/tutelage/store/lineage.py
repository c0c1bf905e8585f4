"""What a model is, and how it came to be: what `show`, reports and model cards say of it."""

from typing import Any

from tutelage.store.locate import ModelFiles


def lineage(files: ModelFiles) -> list[dict[str, Any]]:
    """The runs that made the model, the earliest first. Empty for one that was not trained here."""
    manifest = files.manifest
    return [*manifest.get("ancestors", ()), run_of(manifest)] if "stage" in manifest else []


def run_of(manifest: dict[str, Any]) -> dict[str, Any]:
    kept = {name: manifest.get(name) for name in ("name", "parent", "stage", "step", "data", "settings", "validation")}
    return kept | {"options": manifest["identity"]["options"], "rewards": manifest.get("rewards")}


def trained_prompt(files: ModelFiles) -> str | None:
    """The latest `prompt=` template, which the model has learnt to expect around a user's text."""
    for run in reversed(lineage(files)):
        if run["stage"] != "pretrain":
            prompt = (run["data"] or {}).get("fields", {}).get("prompt", "")
            return prompt if "{" in prompt and not (prompt[0] + prompt[-1] == "{}" and prompt.count("{") == 1) else None
    return None


def scores(files: ModelFiles) -> list[dict[str, Any]]:
    """`Report.to_dict()` of each benchmark that was run on these weights, the earliest first."""
    return []
