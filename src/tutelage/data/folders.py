"""A folder's data files, sorted into splits by their names."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tutelage.data.names import COMPRESSIONS, SPLIT_NAMES, split_of, stem_and_format
from tutelage.data.readers import READERS
from tutelage.data.stored import Files
from tutelage.data.workbooks import WORKBOOKS
from tutelage.errors import InputError
from tutelage.progress import counted, say

_NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state"}


def split_for(role: str, splits: Iterable[str]) -> str | None:
    return next((name for name in SPLIT_NAMES.get(role, ()) if name in splits), None)


def some_names(files: list[Path]) -> str:
    return ", ".join(map(str, files[:5])) + ", ..." * (len(files) > 5)


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Paths relative to `folder`, in the order of their names."""
    splits: dict[str, list[Path]] = defaultdict(list)
    workbooks: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        file = path.relative_to(folder)
        (stem, kind), split = stem_and_format(file), split_of(file)
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.parts)
        is_hidden |= kind in WORKBOOKS and file.name.startswith("~$")  # Excel's lock file
        is_data = kind in READERS and stem.name.lower() not in _NOT_DATA and not is_hidden and path.is_file()
        is_packed_copy = file.suffix.lower() in COMPRESSIONS and path.with_suffix("").is_file()
        if is_data and split is not None and not is_packed_copy:
            (workbooks if kind in WORKBOOKS else splits)[split].append(file)
    if splits and workbooks:  # beside other data, they are mostly its originals, or notes
        names = [file for files in workbooks.values() for file in files]
        say(f"In {folder}, workbooks beside other data files are not read: {some_names(names)}.")
    if not (splits := splits or workbooks):
        raise InputError(f"The folder {folder} holds no data files. Tutelage reads {', '.join(READERS)}.")
    return dict(splits)


def read_files(folder: Path, files: list[Path], encoding: str | None = None) -> Files:
    by_stem: dict[Path, Path] = {}
    for file in files:
        if (twin := by_stem.setdefault(stem_and_format(file)[0], file)) != file:
            raise InputError(
                f"{folder} has both {twin} and {file}, which may be the same rows twice. Name the file to read, or "
                "rename one if they differ."
            )
    if 0 < len(packed := [file for file in files if file.suffix.lower() in COMPRESSIONS]) < len(files):
        say(f"In {folder}, {counted(len(packed), 'compressed file')} ({packed[0]}) will be read with the others.")
    return Files({(folder.name / file).as_posix(): folder / file for file in files}, encoding=encoding)
