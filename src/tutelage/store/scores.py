"""Finished benchmarks, kept by the weights that they are of.

A file is JSON Lines: the report's summary, then its other fields, then its rows.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tutelage.errors import InputError
from tutelage.files import atomic, output_root
from tutelage.store.locate import IN_MEMORY, ModelFiles
from tutelage.store.manifest import FORMAT_VERSION, digest

_SCORES = "scores"


def folder_of(name: str, fingerprint: str | None) -> Path:
    """An API model has only its name."""
    return output_root() / _SCORES / (fingerprint or digest({"name": name}))


def write(path: Path, summary: dict[str, Any], lines: Iterable[str]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="replace") as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **summary}, default=str) + "\n")
        file.writelines(f"{line}\n" for line in lines)


def read(path: Path, *, whole: bool = True) -> list[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            lines = list(map(json.loads, file if whole else [file.readline()]))
        if lines[0].pop("format_version") > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer Tutelage. Upgrade to open it.")
        if whole and len(lines) != lines[0]["count"] + 2:
            raise ValueError("rows are missing")
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and run that benchmark again.") from None
    return lines


def paths_of(files: ModelFiles, fingerprint: str | None = None) -> list[Path]:
    """The earliest first. A `fingerprint` that is known saves reading the weights."""
    fingerprint = fingerprint or (None if files.folder == IN_MEMORY else files.fingerprint)
    folder = folder_of(files.location, fingerprint)
    found = {path.name: path for place in (files.folder / _SCORES / folder.name, folder) for path in _in(place)}
    return sorted(found.values(), key=lambda path: path.stat().st_mtime_ns)


def take_along(files: ModelFiles, copy: Path) -> None:
    for path in paths_of(files):
        if not (own := copy / _SCORES / path.parent.name / path.name).exists():
            with atomic(own) as scratch:
                shutil.copy2(path, scratch)


def _in(folder: Path) -> list[Path]:
    return list(folder.glob("[!.]*.jsonl")) if folder.is_dir() else []
