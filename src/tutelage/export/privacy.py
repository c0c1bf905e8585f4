"""Keeps this machine's paths, and keys, out of what is exported."""

import re
from pathlib import Path
from typing import Any

from tutelage.store.manifest import read_json, write_json

_PLACE = re.compile(r"(?:[/~]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|\w+://)[^\n]*|[^\n]*[/\\][^\n/\\]*\.(?:jinja|json|py)\b.*")
_SECRET = re.compile(r"(?:api_|hf_|use_auth_)?(?:key|token)")
_LOCATION = re.compile(r".*(?:path|_file|_dir)")


def without_paths(value: Any) -> Any:
    """Each path or address in a JSON value is cut to its last name."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(each) for key, each in value.items() if not _SECRET.fullmatch(key)}
    if isinstance(value, list):
        return list(map(without_paths, value))
    return last_name(value) if isinstance(value, str) and _PLACE.fullmatch(value) else value


def last_name(place: str) -> str:
    return re.split(r"[/\\@]" if "://" in place else r"[/\\]", place.partition("?")[0].rstrip("/\\"))[-1]


def clean_configurations(folder: Path) -> None:
    """transformers saves whatever a tokenizer or configuration was loaded with."""
    for path in folder.glob("*config.json"):
        content = read_json(path)
        kept = {
            key: value
            for key, value in content.items()
            if not (isinstance(value, str) and (_SECRET.fullmatch(key) or _LOCATION.fullmatch(key)))
        }
        if kept != content:
            write_json(path, kept)
