"""Data that is kept for good, in the configured save path and search paths."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tutelage.data import manifests
from tutelage.data.names import COMPRESSIONS, stem_and_format
from tutelage.data.readers import READERS
from tutelage.data.tables import Row
from tutelage.data.writers import write_json_lines
from tutelage.files import atomic, check_name
from tutelage.places import places
from tutelage.slots import put, replaced_folder

_ENDINGS = ["", *(kind + packing for kind in READERS for packing in ("", *COMPRESSIONS))]


def _folders() -> list[Path]:
    configured = places()
    return [configured.data_save_path, *configured.data_search_paths]


def _is_data(path: Path) -> bool:
    return os.path.isdir(path) or (os.path.isfile(path) and stem_and_format(path)[1] in READERS)


def copies_of(name: str) -> list[Path]:
    if not Path(name).parts or Path(name).is_absolute() or ".." in Path(name).parts:
        return []
    tried = (folder / (name + ending) for folder in _folders() for ending in _ENDINGS)
    # A kill between the two renames that replace a folder leaves the earlier one under another name.
    standing = (path if os.path.exists(path) else replaced_folder(path) for path in tried)
    return list(dict.fromkeys(path.resolve() for path in standing if _is_data(path)))


def names() -> set[str]:
    found = (path for folder in _folders() for path in folder.glob("[!.~]*") if _is_data(path))
    return {path.name.removesuffix("~replaced") if path.is_dir() else stem_and_format(path)[0].name for path in found}


def folder_for(name: str) -> Path:
    return places().data_save_path / check_name(name)


def rows_file(folder: Path, split: str) -> Path:
    return folder / f"{check_name(split or 'rows')}.jsonl"


def write(folder: Path, splits: Mapping[str, Iterable[Row]], fields: dict[str, str], data_type: str | None) -> None:
    """One folder, so that the rows and their mapping appear at once, and move together. Its name must be held."""
    with atomic(folder, put) as scratch:
        scratch.mkdir()
        for split, rows in splits.items():
            write_json_lines(rows, rows_file(scratch, split))
        manifests.write(scratch / manifests.OF_FOLDER, fields=fields, data_type=data_type, splits=list(splits))
