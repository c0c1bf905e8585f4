"""What a data file's name says: its compression, its format and its split."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tutelage.errors import InputError

# Where several names of one role are present, they are separate splits and the earliest here fills the role.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test", "testing"),
}
NO_SPLIT = ""

_SPLIT_WORDS = {name for names in SPLIT_NAMES.values() for name in names}
_WIKITEXT = re.compile(r"wiki\.(train|valid|test)\.(tokens|raw)")
_BILLION_WORD = re.compile(r"news\.en(?P<held_out>\.heldout)?-(?P<shard>\d{5})-of-\d{5}")


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, "zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def stem_and_format(file: Path) -> tuple[Path, str]:
    """The path without its suffixes, and the suffix of the format under any compression."""
    file = file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file
    if _WIKITEXT.fullmatch(file.name) or _BILLION_WORD.fullmatch(file.name):
        return file, ".txt"
    return file.with_suffix(""), file.suffix.lower()


def split_of(file: Path) -> str | None:
    """None for One Billion Word's shard 0, which is all of its held-out shards once more."""
    stem = stem_and_format(file)[0].name
    if news := _BILLION_WORD.fullmatch(stem):
        later, first = ("valid", "test") if news["held_out"] else ("train", None)
        return later if int(news["shard"]) else first
    return split_named_in(stem, file.parts[:-1])


def split_named_in(title: str, folders: tuple[str, ...] = ()) -> str:
    words = [*map(str.lower, folders), *re.findall("[a-z]+", title.lower())]
    return next((word for word in words if word in _SPLIT_WORDS), NO_SPLIT)


@contextmanager
def unpacking(path: Path, name: str, *, as_stored: bool = False) -> Iterator[IO[bytes]]:
    """The file's bytes, without the compression that its name shows."""
    unpack = None if as_stored else COMPRESSIONS.get(path.suffix.lower())
    try:
        with unpack(path) if unpack else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cure = " Download or compress it again." if unpack and not getattr(error, "errno", None) else ""
        raise InputError(f"Could not read {name}: {getattr(error, 'strerror', None) or error}.{cure}") from error
