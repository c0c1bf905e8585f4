"""Results that take long to make and can be made again, kept under a digest of all that they follow from."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from tutelage.files import atomic, output_root, remove_scratch, writing
from tutelage.store.manifest import digest


def cached(kind: str, key: Mapping[str, Any], make: Callable[[Path], object]) -> Path:
    """The file or folder, which `make` writes unless it is there. Of several processes, one makes it."""
    path = output_root() / "cache" / kind / digest(key)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                remove_scratch(path)
                with atomic(path) as scratch:
                    make(scratch)
    return path
