"""A workbook's sheets, sorted into splits by their titles."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tutelage.data.folders import split_for
from tutelage.data.names import NO_SPLIT, split_named_in
from tutelage.data.source import Source
from tutelage.data.stored import Files
from tutelage.data.tables import Chain, Table
from tutelage.data.workbooks import sheets_of

_NOTES = ("readme", "notes", "about", "license", "licence")  # titles of sheets


def in_workbook(path: Path, encoding: str | None) -> Source:
    shown, hidden = sheets_of(path, path.name)
    file = partial(Files, {path.name: path.absolute()}, encoding=encoding)
    source = Source(str(path), {}, sheets={title: partial(file, title) for title in [*shown, *hidden]})
    notes = [title for title in shown if re.sub(r"[\W_]", "", title.lower()) in _NOTES]
    if len(notes) < len(shown):
        shown, hidden = [title for title in shown if title not in notes], [*notes, *hidden]
    titles: dict[str, list[str]] = {}
    for title in shown:
        titles.setdefault(split_named_in(title), []).append(title)
    others = titles.pop(NO_SPLIT, [])
    if len(shown) == 1 or not source.sheets:
        source.splits, others = {NO_SPLIT: partial(file, *shown)}, []
    elif len(titles) > 1 or split_for("train", titles):
        source.splits = {split: partial(_chained, file, members) for split, members in titles.items()}
    if unread := [*others, *hidden]:
        source.notice = (
            f"In {path}, these sheets are notes, hidden or in no split, and are not read: {', '.join(unread)}."
        )
    return source


def _chained(open_sheet: Callable[[str], Table], titles: list[str]) -> Table:
    return Chain(list(map(open_sheet, titles)))
