"""What `list` and `show` say."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any

from tutelage.errors import InputError
from tutelage.store.dependents import other_shelves
from tutelage.store.folders import checkpoint_steps, is_model, shelves
from tutelage.store.lineage import lineage, scores, trained_prompt
from tutelage.store.locate import IN_MEMORY, ModelFiles
from tutelage.store.manifest import MANIFEST
from tutelage.store.runs import resumable_step


def plain_name(name: str) -> str:
    """For a copy of a hub model, a folder or a checkpoint."""
    return os.path.basename(os.path.abspath(name)).replace("@", "-step-")


def description(name: str, files: ModelFiles) -> dict[str, Any]:
    is_stored = files.folder != IN_MEMORY
    return {
        "name": name,
        "path": files.location if is_stored else None,
        "kind": _kind(files) if is_stored else None,
        "base": files.base.location if files.is_adapter else None,
        "template": files.manifest.get("template"),
        "prompt": trained_prompt(files),
        "checkpoints": checkpoint_steps(files.folder),
        "lineage": lineage(files),
        "scores": scores(files),
        "versions": files.manifest.get("versions"),
    }


def list_models() -> list[dict[str, Any]]:
    """Every model and unfinished run on the shelves, the oldest first. No weights are read but an old run's."""
    found = (folder for shelf in [*shelves(), *other_shelves()] for folder in sorted(shelf.glob("[!.]*")))
    folders = dict.fromkeys(folder.resolve() for folder in found if not folder.name.startswith("base~"))
    entries = [_entry(folder) for folder in folders if is_model(folder) or os.path.isfile(folder / MANIFEST)]
    return sorted(entries, key=lambda entry: entry["changed"])


def _entry(folder: Path) -> dict[str, Any]:
    name, _, state = folder.name.partition("~")
    changed = datetime.fromtimestamp(folder.stat().st_mtime).isoformat(" ", "seconds")
    entry: dict[str, Any] = {"name": name, "path": str(folder), "changed": changed}
    entry |= {"kind": None, "stage": None, "parent": None, "data": None, "step": None, "scores": []}
    if state == "unfinished":
        return entry | {"kind": state, "step": resumable_step(folder)}
    try:
        files = ModelFiles(str(folder), folder)
        entry["kind"] = _kind(files)
        for run in lineage(files)[-1:]:
            entry |= {"stage": run["stage"], "parent": run["parent"]["name"], "data": run["data"]["name"]}
            entry |= {"step": run["step"], "scores": scores(files, files.manifest.get("fingerprint"))}
    except InputError:  # `show` says why
        entry["kind"] = "damaged"
    return entry


def _kind(files: ModelFiles) -> str:
    return "reward " * files.is_classifier + ("adapter" if files.is_adapter else "model")
