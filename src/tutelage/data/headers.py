"""Finding the header among the first rows of a CSV file or a sheet."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress, count, islice

from tutelage.data.layout import USUAL_NAMES
from tutelage.errors import InputError
from tutelage.progress import say

SAMPLE_ROWS = 200
_MOST_DETAILS = 12  # rows above a header that only its names show to be one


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
    # Details may be as wide as a narrow table, and a note may make a row wider than its header. Only names tell.
    opening = islice((at for at, cells in enumerate(records) if filled(cells)), _MOST_DETAILS + 1)
    named = next((at for at in opening if _usual(records[at]) > 1), position)
    is_apart = named == position + 1 or not filled(records[named - 1]) if records else False
    return named if named < position or (is_apart and not _usual(records[position])) else position


def say_if_rows_are_skipped(above: list[list[str]], where: str) -> None:
    """A title or a few details are what they seem to be."""
    if (rows := sum(filled(cells) > 1 for cells in above)) > 1:
        say(f"{where} is taken for the header, so the {rows} rows of cells above it are not read.")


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
