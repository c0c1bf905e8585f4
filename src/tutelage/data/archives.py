"""Zip files, which workbooks are too."""

import atexit
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from tutelage.data import limits
from tutelage.errors import InputError
from tutelage.files import writing

# RuntimeError is zipfile's for a password or an unknown compression.
ZIP_ERRORS = (BadZipFile, EOFError, OSError, RuntimeError, UnicodeError, zlib.error, lzma.LZMAError)


@contextmanager
def open_zip(path: Path, name: str) -> Iterator[ZipFile]:
    with ZipFile(path) as archive:
        limits.check_unpacked(sum(member.file_size for member in archive.infolist()), path.stat().st_size, name)
        yield archive


def unzipped(path: Path) -> Path:
    """A folder of the archive's name with its files, until this process ends."""
    with writing(Path(tempfile.gettempdir())):
        folder = Path(tempfile.mkdtemp(), path.name)
        atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    try:
        with open_zip(path, path.name) as archive:
            archive.extractall(folder)
    except ZIP_ERRORS as error:
        raise InputError(f"Could not unpack {path} ({error}). Unpack it yourself, or download it again.") from None
    return folder
