"""Finding the header among the first rows of a CSV file or a sheet."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress, count

from tutelage.data.layout import USUAL_NAMES
from tutelage.errors import InputError

SAMPLE_ROWS = 200


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_position(records: list[list[str]]) -> int:
    """Of the first row that is no title and no block of export details."""
    widths = Counter(len(cells) for cells in records if filled(cells))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    full = max((filled(cells) for cells in records if len(cells) == width), default=0)
    # The first cell does not count, since pandas leaves its index column unnamed.
    is_full = (filled(cells) and filled(cells[1:]) >= full - 1 for cells in records)
    first_full = next(compress(count(), is_full), 0)
    position = max((index + 1 for index in range(first_full) if not filled(records[index])), default=0)
    # A lone word is the header of a single column, whose cells may well hold commas.
    while position < first_full and filled(cells := records[position]) == 1 and cells[0].strip():
        if len(cells) == 1 and cells[0].strip().isidentifier():
            break
        position += 1
    if records and not _usual(records[position]):  # details may be as wide as a narrow table, and only names tell
        below_gaps = (at for at in range(position + 2, len(records)) if not filled(records[at - 1]))
        return next((at for at in below_gaps if _usual(records[at]) > 1), position)
    return position


def _usual(cells: list[str]) -> int:
    return len(USUAL_NAMES.intersection(cell.strip().casefold() for cell in cells))


def column_names(header: Iterable[str], where: str) -> list[str]:
    """Empty for a column without one."""
    names = [cell.strip() for cell in header]
    while names and not names[-1]:
        names.pop()
    if names and not names[0]:
        names[0] = "Unnamed: 0"  # the index that pandas and R write, under the name that pandas gives it
    if repeated := [column for column, uses in Counter(names).items() if column and uses > 1]:
        raise InputError(
            f"{where}: two columns are named {repeated[0]!r}. The header must be one row that gives each column its "
            "own name."
        )
    return names


def first_unnamed(cells: list[str], names: list[str]) -> int | None:
    """The place of a value that the header gives no name."""
    return next((at for at, cell in enumerate(cells) if cell.strip() and (at >= len(names) or not names[at])), None)
