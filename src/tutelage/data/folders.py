"""A folder's data files, sorted into splits by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tutelage.data.readers import READERS, read_file
from tutelage.data.tables import Chain, Table
from tutelage.errors import InputError

# Where several names of one role are present, they are separate splits and the earliest here fills the role.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test", "testing"),
}
NO_SPLIT = ""

_SPLIT_WORDS = {name for names in SPLIT_NAMES.values() for name in names}
_NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state"}


def split_for(role: str, splits: Iterable[str]) -> str | None:
    return next((name for name in SPLIT_NAMES.get(role, ()) if name in splits), None)


def _split_of(file: Path) -> str:
    words = [*(folder.lower() for folder in file.parts[:-1]), *re.findall("[a-z]+", file.stem.lower())]
    return next((word for word in words if word in _SPLIT_WORDS), NO_SPLIT)


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Paths relative to `folder`, in the order of their names."""
    splits = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        file = path.relative_to(folder)
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.parts)
        if file.suffix.lower() in READERS and file.stem.lower() not in _NOT_DATA and not is_hidden and path.is_file():
            splits[_split_of(file)].append(file)
    if not splits:
        raise InputError(f"The folder {folder} holds no data files. Tutelage reads {', '.join(READERS)}.")
    return dict(splits)


def read_files(folder: Path, files: list[Path]) -> Table:
    by_stem: dict[Path, Path] = {}
    for file in files:
        if (twin := by_stem.setdefault(file.with_suffix(""), file)) != file:
            raise InputError(
                f"{folder} has both {twin} and {file}, which may be the same rows twice. Name the file to read, or "
                "rename one if they differ."
            )
    return Chain([read_file(folder / file, (folder.name / file).as_posix()) for file in files])
