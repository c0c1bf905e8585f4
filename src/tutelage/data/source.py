"""Where some data lies, and the splits that can be opened there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tutelage.data.folders import split_for
from tutelage.data.names import NO_SPLIT, SPLIT_NAMES
from tutelage.data.tables import Table
from tutelage.errors import InputError
from tutelage.progress import say


@dataclass
class Source:
    """Splits are opened on demand. A source without any has the one entry NO_SPLIT."""

    name: str
    splits: dict[str, Callable[[], Table]]
    fields: dict[str, str] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)
    path: Path | None = None  # the file or folder
    data_type: Any = None  # the one that was declared when it was saved
    sheets: dict[str, Callable[[], Table]] = field(default_factory=dict)  # of a workbook, which split= may name too
    notice: str = ""  # about what is left out unless split= chooses

    def open(self, split: str) -> Table:
        return (self.sheets | self.splits)[split]()

    def choose(self, split: str | None) -> str:
        """The split that was asked for under any of its names; by default the training rows."""
        if split is None and not self.splits:
            raise InputError(
                f"{self.name} has the sheets {', '.join(map(repr, self.sheets))}. Choose one with split= (--split in "
                "a command), or name them train, valid and test."
            )
        if split is None:
            if self.notice:
                say(self.notice)
            return split_for("train", self.splits) or next(iter(self.splits))
        if split in self.sheets:
            return split
        role = next((role for role, names in SPLIT_NAMES.items() if split in names), split)
        if chosen := split if split in self.splits else split_for(role, self.splits):
            return chosen
        if self.sheets:
            raise InputError(f"{self.name} has no sheet {split!r}. Its sheets are: {', '.join(self.sheets)}.")
        if NO_SPLIT in self.splits:
            raise InputError(f"{self.name} has no splits. Leave out split={split!r}, or divide it with Data.split().")
        raise InputError(f"{self.name} has no split {split!r}. Its splits are: {', '.join(self.splits)}.")
