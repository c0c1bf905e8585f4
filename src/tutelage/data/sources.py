"""From what the user named to tables: a file, a folder, saved data or a data set on the hub."""

import filecmp
import os
import re
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tutelage.data import library, manifests, saved
from tutelage.data.archives import unzipped
from tutelage.data.folders import files_by_split, read_files, some_names
from tutelage.data.journal import journal_path
from tutelage.data.names import COMPRESSIONS, NO_SPLIT, stem_and_format
from tutelage.data.readers import PICKLES, READERS, read_memory
from tutelage.data.sheet_splits import in_workbook
from tutelage.data.source import Source
from tutelage.data.stored import Files, needs_no_encoding
from tutelage.data.tables import DatasetTable
from tutelage.data.workbooks import WORKBOOKS
from tutelage.errors import InputError, did_you_mean
from tutelage.progress import say

UNNAMED = "data"

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>.+))?")
_FILE_SUFFIXES = {*READERS, *COMPRESSIONS, *PICKLES, ".zip"}


def locate(named: Any, path: str | os.PathLike[str] | None, content: Any, encoding: str | None) -> tuple[str, Source]:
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
        if encoding is not None:
            raise needs_no_encoding(name)
        return name, Source(name, {NO_SPLIT: partial(read_memory, content, name)})
    source = _find(name, encoding) if path is None else at_path(Path(path).expanduser(), encoding)
    source.name = name
    return name, source


def _find(name: str, encoding: str | None) -> Source:
    path = Path(name).expanduser()
    if not name.strip() or len(name.encode(errors="replace")) > 1024 or "\n" in name:
        raise InputError(f"{name!r:.60} is not a path or a name. Pass rows themselves as a list of dicts.")
    try:
        is_there, is_saved = path.exists(), saved.is_in_output(name)
    except OSError as error:
        raise InputError(f"Could not read {name:.80}: {error.strerror}.") from error
    if is_there:
        return at_path(path, encoding)
    if is_saved:
        if encoding is not None:
            raise needs_no_encoding(name)
        return saved_source(name)
    saved.refuse_unfinished(name)
    _refuse_unfinished_file(path)
    if copies := library.copies_of(name):
        return _only_one(name, [_kept_at(copy, encoding) for copy in copies])
    on_hub = _HUB_NAME.fullmatch(name)
    if on_hub and path.suffix.lower() not in _FILE_SUFFIXES and not path.parent.is_dir():
        if encoding is not None:
            raise needs_no_encoding(f"{name}, which is no file here,")
        return _on_hub(name, on_hub["repo"], on_hub["subset"])
    hint = did_you_mean(name, [*_neighbours(path), *saved.names()])
    raise InputError(
        f"There is no file, folder or saved data named {name!r} (the working folder is {Path.cwd()}).{hint}"
        + ("" if hint or path.suffix else " A data set on the hub is named 'owner/name'.")
    )


def saved_source(name: str) -> Source:
    source = _kept_at(saved.rows_path(name), None)
    source.name = name
    return source


def _kept_at(path: Path, encoding: str | None) -> Source:
    """With any mapping that lies beside the rows."""
    source = at_path(path, encoding)
    if path.suffix == ".jsonl":
        source.fields = manifests.read(path.with_suffix(manifests.SUFFIX)).get("fields", {})
    return source


def _only_one(name: str, copies: list[Source]) -> Source:
    def are_equal(one: Source, other: Source) -> bool:
        if (one.fields, one.splits.keys()) != (other.fields, other.splits.keys()):
            return False
        if filecmp.cmp(str(one.path), str(other.path), shallow=False):
            return True
        pairs = (pair for split in one.splits for pair in zip_longest(one.open(split), other.open(split)))
        return bool(one.splits) and all(mine == theirs for mine, theirs in pairs)

    if not all(are_equal(copies[0], other) for other in copies[1:]):
        raise InputError(
            f"{name!r} names data that differs: {', '.join(str(copy.path) for copy in copies)}. Give the path of "
            "the one to read, or rename the others."
        )
    return copies[0]


def at_path(path: Path, encoding: str | None = None) -> Source:
    if not path.exists():
        _refuse_unfinished_file(path)
        raise InputError(f"There is no file or folder {path}.{did_you_mean(str(path), _neighbours(path))}")
    if path.is_dir():
        source = _in_folder(path, encoding)
    elif path.suffix.lower() == ".zip":
        source = _in_folder(unzipped(path), encoding)
        if len(source.paths) == 1:  # a lone train.csv is no more a split than it would be unpacked
            source = at_path(source.paths[0], encoding)
        source.paths.append(path.absolute())
    elif path.suffix.lower() in WORKBOOKS:
        source = in_workbook(path, encoding)
    else:
        source = Source(str(path), {NO_SPLIT: partial(Files, {path.name: path}, encoding=encoding)})
    source.path = path.absolute()
    return source


def _in_folder(path: Path, encoding: str | None) -> Source:
    folder = path.resolve()
    kept = manifests.read(folder / manifests.OF_FOLDER)
    files = {split: [library.rows_file(Path(), split)] for split in kept.get("splits", ())} or files_by_split(folder)
    if len(files) > 1 and (others := files.pop(NO_SPLIT, None)):
        names = some_names(others)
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
        {split: partial(read_files, folder, members, encoding) for split, members in files.items()},
        kept.get("fields", {}),
        data_type=kept.get("data_type"),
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
