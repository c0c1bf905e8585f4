"""Where an export goes, and what it may replace: only an earlier export, which its stamp shows it to be."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tutelage.errors import InputError
from tutelage.options import ExportOptions
from tutelage.store.dependents import check_no_dependents
from tutelage.store.locate import ModelFiles
from tutelage.store.manifest import MANIFEST, digest, read_manifest

CARD = "README.md"
_STAMP = re.compile(rb"Exported by Tutelage as [0-9a-f]{32}")


def stamp_of(identity: Mapping[str, Any]) -> str:
    return f"Exported by Tutelage as {digest(identity)}"


def checked_path(path: Any, options: ExportOptions) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"An export needs a path, not {path!r:.60}.")
    path = Path(path).expanduser().resolve()
    is_file = path.suffix.lower() == ".gguf"
    if options.format == "hf" and (options.quantization or is_file):
        cause = "A path ending in .gguf" if is_file else "quantization"
        raise InputError(f"{cause} is for gguf, but the format is hf. Set format to gguf.")
    if is_file and ('"' in path.name or not path.name.isprintable()):
        raise InputError(f"A Modelfile cannot refer to {path.name!r}. Choose a name without quotes or line breaks.")
    if Path.cwd().is_relative_to(path):
        raise InputError(f"{path} holds the working folder, which cannot be replaced. Choose a folder inside it.")
    return path


def check_apart(path: Path, files: ModelFiles) -> None:
    own = {files.folder, files.base.folder}
    if inside := next((each for each in path.parents if each in own or (each / MANIFEST).exists()), None):
        raise InputError(f"{path} is inside the model {inside}, which never changes. Choose a path outside it.")
    if any(folder.is_relative_to(path) for folder in own):
        raise InputError(f"{path} holds the model being exported, or its base. Choose another path.")


def folder_is_done(path: Path, stamp: str, forced: bool) -> bool:
    """Whether it holds this whole export. If not, it may be replaced."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return False
    record = read_manifest(path).get("export", {})
    _check_replaceable(path, record.get("stamp"), stamp, forced)
    present = {each.name for each in path.iterdir()} - {MANIFEST}
    if record["stamp"] == stamp and present >= set(record["files"]):
        return True
    if added := present - set(record["files"]):
        raise InputError(f"{path} also holds {min(added)}, which would be lost. Move that, or choose another path.")
    if has_own_card(path):
        raise InputError(f"{path / CARD} has been edited, and would be lost. Move it, or choose another path.")
    check_no_dependents(path)
    return False


def card_digest(content: bytes) -> str:
    return digest({"content": content.hex()})


def has_own_card(folder: Path) -> bool:
    card = folder / CARD
    return card.exists() and card_digest(card.read_bytes()) != read_manifest(folder)["export"]["card"]


def file_is_done(path: Path, stamp: str, forced: bool) -> bool:
    """As `folder_is_done`, for a file with a stamp near its start."""
    if not path.exists():
        return False
    found = None
    if path.is_file():
        with path.open("rb") as file:
            found = match[0].decode() if (match := _STAMP.search(file.read(512))) else None
    _check_replaceable(path, found, stamp, forced)
    return found == stamp


def _check_replaceable(path: Path, found: str | None, stamp: str, forced: bool) -> None:
    if found is None:
        raise InputError(f"{path} exists and was not exported by Tutelage. Choose another path, or move it.")
    if found != stamp and not forced:
        raise InputError(
            f"{path} is an export of another model, or with other options. Choose another path, or replace it with "
            "forced_rewrite."
        )
