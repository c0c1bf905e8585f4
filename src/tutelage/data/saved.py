"""Data saved under a name: its rows as JSON Lines, and beside them a manifest with the mapping."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from tutelage.data import library, manifests
from tutelage.data.journal import journal_path
from tutelage.data.tables import Row
from tutelage.data.writers import write_json_lines
from tutelage.errors import InputError
from tutelage.files import atomic, check_name, output_root


def _folder() -> Path:
    return output_root() / "datasets"


def rows_path(name: str) -> Path:
    return _folder() / f"{check_name(name)}.jsonl"


def exists(name: str) -> bool:
    """Anywhere that names are looked for."""
    return is_in_output(name) or bool(library.copies_of(name))


def is_in_output(name: str) -> bool:
    try:
        return rows_path(name).is_file()
    except InputError:
        return False


def refuse_unfinished(name: str) -> None:
    try:
        journal = journal_path(rows_path(name))
    except InputError:
        return
    if journal.is_file():
        raise InputError(
            f"The inference that saves {name!r} has not finished. Run the same call again to resume it, or delete "
            f"{journal} to give it up."
        )


def names() -> list[str]:
    """Of all the data that `Data(name)` finds."""
    return sorted({*(path.stem for path in _folder().glob("[!.]*.jsonl")), *library.names()})


def manifest_path(name: str) -> Path:
    return rows_path(name).with_suffix(manifests.SUFFIX)


def saved_identity(name: str) -> dict[str, Any] | None:
    """What the data under `name` was made from: None if the name is free, empty if that was not recorded."""
    return (manifests.read(manifest_path(name)).get("identity") or {}) if rows_path(name).exists() else None


def write(name: str, rows: Iterable[Row], fields: dict[str, str], identity: dict[str, Any] | None) -> None:
    path, remaining = rows_path(name), iter(rows)
    if (first := next(remaining, None)) is None:
        raise InputError(f"There are no rows to save as {name!r}.")
    with atomic(manifest_path(name)) as new_manifest:
        manifests.write(new_manifest, fields=fields, identity=identity)
        with atomic(path) as new_rows:
            write_json_lines(chain([first], remaining), new_rows)
            # A crash between the two renames must not leave the old identity vouching for the new rows.
            manifest_path(name).unlink(missing_ok=True)
