"""A result's name, which one process holds while it makes what will stand under it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tutelage.errors import InputError
from tutelage.files import remove, remove_scratch, scratch_path, writing


class InUse(InputError):
    """Another call holds the name."""


def replaced_folder(result: Path) -> Path:
    """Where the earlier folder is between the two renames that replace it."""
    return result.with_name(f"{result.name}~replaced")


@contextmanager
def locked(result: Path) -> Iterator[None]:
    path = result.with_name(f".{result.name}.lock")
    with writing(result):
        result.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InUse(f"Another process is writing {result}. Wait, or choose another name.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes no open file, and there the lock removes its own
            path.unlink()
        lock.release()


@contextmanager
def holding(result: Path) -> Iterator[None]:
    """Also mends what a process that was killed while it held the name has left."""
    with locked(result):
        with writing(result):
            _settle(result)
            remove_scratch(result)
        yield


def put(folder: Path, result: Path) -> None:
    """Give a whole folder the name `result`, which is held, in place of any that has it."""
    try:
        if result.exists():
            result.rename(replaced_folder(result))
        folder.rename(result)
    finally:
        _settle(result)


def _settle(result: Path) -> None:
    if (earlier := replaced_folder(result)).exists():
        if result.exists():
            remove(earlier.rename(scratch_path(result)))
        else:
            earlier.rename(result)
