"""From what the user named to tables: a file, a folder, saved data or a data set on the hub."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tutelage.data import saved
from tutelage.data.folders import files_by_split, read_files, split_for
from tutelage.data.journal import journal_path
from tutelage.data.names import COMPRESSIONS, NO_SPLIT, SPLIT_NAMES, stem_and_format
from tutelage.data.readers import READERS, read_memory
from tutelage.data.stored import Files
from tutelage.data.tables import DatasetTable, Table
from tutelage.errors import InputError, did_you_mean
from tutelage.progress import say

UNNAMED = "data"

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>.+))?")
_FILE_SUFFIXES = {*READERS, *COMPRESSIONS, ".xlsx", ".xls", ".zip"}


@dataclass
class Source:
    """Splits are opened on demand. A source without any has the one entry NO_SPLIT."""

    name: str
    splits: dict[str, Callable[[], Table]]
    fields: dict[str, str] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)

    def choose(self, split: str | None) -> str:
        """The split that was asked for under any of its names; by default the training rows."""
        if split is None:
            return split_for("train", self.splits) or next(iter(self.splits))
        role = next((role for role, names in SPLIT_NAMES.items() if split in names), split)
        if chosen := split if split in self.splits else split_for(role, self.splits):
            return chosen
        if NO_SPLIT in self.splits:
            raise InputError(f"{self.name} has no splits. Leave out split={split!r}, or divide it with Data.split().")
        raise InputError(f"{self.name} has no split {split!r}. Its splits are: {', '.join(self.splits)}.")


def locate(named: Any, path: str | os.PathLike[str] | None, content: Any) -> tuple[str, Source]:
    """The name and the source that the arguments of `Data` stand for."""
    if isinstance(named, Source):
        return named.name, named
    if path is not None and content is not None:
        raise InputError("Give either data_path or data_content, not both.")
    if isinstance(named, str | os.PathLike):
        name = os.fspath(named)
    elif path is None and content is None and named is not None:
        name, content = UNNAMED, named
    else:
        raise InputError(f"data_name must be a path, a name or rows, not {named!r:.60}.")
    if content is not None:
        return name, Source(name, {NO_SPLIT: partial(read_memory, content, name)})
    source = _find(name) if path is None else _at_path(Path(path).expanduser())
    source.name = name
    return name, source


def _find(name: str) -> Source:
    path = Path(name).expanduser()
    if not name.strip() or len(name.encode(errors="replace")) > 1024 or "\n" in name:
        raise InputError(f"{name!r:.60} is not a path or a name. Pass rows themselves as a list of dicts.")
    try:
        is_there, is_saved = path.exists(), saved.exists(name)
    except OSError as error:
        raise InputError(f"Could not read {name:.80}: {error.strerror}.") from error
    if is_there:
        return _at_path(path)
    if is_saved:
        return saved_source(name)
    saved.refuse_unfinished(name)
    _refuse_unfinished_file(path)
    on_hub = _HUB_NAME.fullmatch(name)
    if on_hub and path.suffix.lower() not in _FILE_SUFFIXES and not path.parent.is_dir():
        return _on_hub(name, on_hub["repo"], on_hub["subset"])
    hint = did_you_mean(name, [*_neighbours(path), *saved.names()])
    raise InputError(
        f"There is no file, folder or saved data named {name!r} (the working folder is {Path.cwd()}).{hint}"
        + ("" if hint or path.suffix else " A data set on the hub is named 'owner/name'.")
    )


def saved_source(name: str) -> Source:
    file = saved.rows_path(name)
    return Source(name, {NO_SPLIT: partial(Files, {file.name: file})}, saved.manifest(name).get("fields", {}))


def _at_path(path: Path) -> Source:
    if not path.exists():
        _refuse_unfinished_file(path)
        raise InputError(f"There is no file or folder {path}.{did_you_mean(str(path), _neighbours(path))}")
    if not path.is_dir():
        return Source(str(path), {NO_SPLIT: partial(Files, {path.name: path})})
    folder = path.resolve()
    files = files_by_split(folder)
    if len(files) > 1 and (others := files.pop(NO_SPLIT, None)):
        names = ", ".join(map(str, others[:5])) + ", ..." * (len(others) > 5)
        # Among books, "The Great Train Robbery" is no split.
        named = [stem_and_format(file) for members in files.values() for file in members]
        are_titles = len(others) > len(named) and all(
            kind == ".txt" and stem.parts[0].lower() not in files for stem, kind in named
        )
        if len(files) == 1 or are_titles:
            split, members = next(iter(files.items()))
            raise InputError(
                f"In {path}, {members[0]} is named like a {split} split, and other files are not ({names}). "
                "To read them all together, rename it or move them into a sub-folder named train. Or name the one "
                "file to read."
            )
        say(f"{path} has splits, so these files, which are in none, are not read: {names}.")
    return Source(
        str(path),
        {split: partial(read_files, folder, members) for split, members in files.items()},
        paths=[folder / file for members in files.values() for file in members],
    )


def _refuse_unfinished_file(path: Path) -> None:
    if os.path.isfile(journal_path(path)):
        raise InputError(f"The inference that writes {path} has not finished. Run the same command again to resume it.")


def _neighbours(path: Path) -> list[str]:
    return [str(neighbour) for neighbour in path.parent.glob("*")]


def _on_hub(name: str, repo: str, subset: str | None) -> Source:
    import datasets

    try:
        splits = datasets.load_dataset(repo, subset)
    except Exception as error:  # the hub client, the builders and the network each have their own kinds
        raise InputError(
            f"{name!r} is no file, folder or saved data, and loading it from the hub failed: {error}\n"
            "Check the name and the connection. A subset is named 'owner/name:subset'; private data needs HF_TOKEN."
        ) from error
    return Source(
        name, {str(split): partial(DatasetTable, rows, f"{name} ({split})") for split, rows in splits.items()}
    )
