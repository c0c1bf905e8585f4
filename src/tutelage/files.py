"""Where results go, and writing them so that a crash or a full disk leaves no half of one."""

import glob
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tutelage.errors import InputError, RunError, TutelageError


def output_root() -> Path:
    return Path(os.environ.get("TUTELAGE_OUTPUT") or "output").expanduser().absolute()


def check_name(name: str) -> str:
    """Refuse a result name that could not be one file or folder under the output root."""
    if not re.fullmatch(r"\w[\w.+=, -]{0,119}", name) or name.endswith((".", " ")):
        raise InputError(
            f"{name!r} cannot be a name. Use up to 120 letters, digits, '-', '_' and '.', starting with a letter "
            "or digit. To save somewhere else, set TUTELAGE_OUTPUT."
        )
    return name


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into an error that says what to do."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers pass the system's error on as text only.
        if isinstance(error, TutelageError) or not (isinstance(error, OSError) or "(os error " in str(error)):
            raise
        raise RunError(
            f"Could not write {path}: {getattr(error, 'strerror', None) or error}. Everything saved earlier is intact. "
            "Free some space or choose another place, then run the same command again."
        ) from error


def scratch_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")


@contextmanager
def atomic(path: Path, put: Callable[[Path, Path], object] | None = None) -> Iterator[Path]:
    """Yield a scratch path to create as a file or a folder; it becomes `path` only if the block succeeds.

    A file replaces an existing one. A folder must be new, unless `put` can replace one.
    """
    scratch = scratch_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            for file in filter(Path.is_file, [scratch, *scratch.rglob("*")]):
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            (put or Path.replace)(scratch, path)
        finally:
            remove(scratch)


def remove_scratch(path: Path) -> None:
    """Remove what `atomic(path)` left when it was killed. Nothing else may be writing `path`."""
    for scratch in path.parent.glob(f".{'[0-9a-f]' * 8}-{glob.escape(path.name)}"):
        remove(scratch)


def share(source: str | Path, target: str | Path) -> None:
    """Saved weights never change, so a second name for them will do where the file system allows one."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
