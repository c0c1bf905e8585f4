"""How large and how deep input may be, so that a damaged or hostile file is refused before it fills the machine."""

from typing import Any

from tutelage.errors import InputError

ROW_BYTES = 128 << 20
DEPTH = 200  # where the JSON parser stops too
UNPACKED_BYTES, UNPACKED_RATIO = 128 << 20, 200  # a file must pass both to be refused
SHEET_CELLS, SHEET_RATIO = 10_000_000, 20  # likewise

_CONTAINERS = (dict, list, tuple, set, frozenset)


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: the row is larger than {ROW_BYTES / 2**20:g} MiB, the limit. Divide it into several rows, or check "
        "for lost line breaks or an unclosed quotation mark. A .txt file may have lines of any length."
    )


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where}: lists and dicts are nested more than {DEPTH} deep, the limit, or one contains itself. "
        "Flatten the row or leave it out."
    )


def check_unpacked(size: int, stored_size: int, name: str) -> None:
    if size > max(UNPACKED_BYTES, UNPACKED_RATIO * stored_size):
        raise InputError(
            f"{name} unpacks to over {UNPACKED_BYTES / 2**20:g} MiB and over {UNPACKED_RATIO} times its size, the "
            "limit. If you trust it, unpack it yourself or save it uncompressed, such as in CSV."
        )


def check_sheet_range(cells: int, filled: int, where: str) -> None:
    if cells > max(SHEET_CELLS, SHEET_RATIO * filled):
        raise InputError(
            f"{where}: {filled:,} values are scattered over {cells:,} cells, and the limit for so empty a sheet is "
            f"{SHEET_CELLS:,}. Delete the stray cells far from the table, or copy the table to a new workbook."
        )


def written_size(row: dict[Any, Any]) -> int | None:
    """At least how many characters the row has as JSON; None if it is nested too deeply.

    A list that is referred to many times is visited once for each depth, and counted for each use.
    """
    size = 0
    level: dict[int, tuple[Any, int]] = {id(row): (row, 1)}
    for _ in range(DEPTH):
        below: dict[int, tuple[Any, int]] = {}
        for container, uses in level.values():
            size += uses * len(container)
            for value in container.values() if isinstance(container, dict) else container:
                if isinstance(value, str):
                    size += uses * len(value)
                elif isinstance(value, _CONTAINERS):
                    below[id(value)] = value, uses + below.get(id(value), (None, 0))[1]
        if not below:
            return size
        level = below
    return None
