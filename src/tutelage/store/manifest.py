"""`tutelage.json`, which says where a model came from, and the identities recorded in it."""

import json
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from tutelage.errors import InputError
from tutelage.files import atomic, check_name

MANIFEST = "tutelage.json"
METRICS = "metrics.jsonl"
FORMAT_VERSION = 1


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a model that was not made here."""
    if not (folder / MANIFEST).exists():
        return {}
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer Tutelage. Upgrade to open it.")
    return manifest


def write_manifest(folder: Path, content: Mapping[str, Any]) -> None:
    versions = {name: version(name) for name in ("tutelage", "torch", "transformers", "tokenizers", "peft")}
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **content, "versions": versions})


def digest(identity: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())


def name_for(name: str, identity: Mapping[str, Any]) -> str:
    """`{id}` in a result's name stands for its identity."""
    return check_name(name.replace("{id}", digest(identity)[:8]))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """What differs between two identities, in words. Options show their values; the rest are fingerprints."""

    def found() -> Iterator[str]:
        yield from (f"the {name}" for name in {**old, **new} if name != "options" and old.get(name) != new.get(name))
        before, after = old.get("options", {}), new.get("options", {})
        for name in {**before, **after}:
            if before.get(name) != after.get(name):
                yield f"{name} ({before.get(name, 'default')} then, {after.get(name, 'default')} now)"

    return ", ".join(found())
