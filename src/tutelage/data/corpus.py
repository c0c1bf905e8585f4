"""Plain text as documents, in pieces of bounded size."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import xxhash

from tutelage.data import limits
from tutelage.data.lines import not_utf8
from tutelage.data.names import unpacking
from tutelage.data.stored import Files
from tutelage.data.tables import Table
from tutelage.data.values import to_canonical_json

PIECE = 1 << 15  # characters, and at most three times as many
# Where a cut changes no token, best first: before the space between two words, and after the end of a line.
_CUTS = re.compile(r"(?<=\S)(?= \S)"), re.compile(r"(?<=\S\n)(?=\S)")


class Piece(NamedTuple):
    text: str
    where: str
    opens: bool  # whether a document begins with it


@dataclass
class Corpus:
    """A document is a row, or a text file or a run of its lines, or a part of one between separators."""

    name: str
    table: Table
    fields: dict[str, str]
    texts: Callable[[], Iterable[str]]  # of each row
    separator: str | None
    has_met_separator: bool = False

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(to_canonical_json([self.fields, self.separator]).encode())
        if isinstance(self.table, Files):
            digest.update(self.table.fingerprint().encode())
        else:
            for piece in self:
                digest.update(b"\xff" * piece.opens + piece.text.encode(errors="surrogatepass"))
        return digest.hexdigest()

    def __iter__(self) -> Iterator[Piece]:
        table = self.table
        if isinstance(table, Files) and table.are_text and self.fields in ({}, {"text": "text"}):
            for name, path in table.files.items():
                yield from self._pieces(_blocks(path, name), name)
        else:
            for first, texts in groupby(self._rows(), lambda row: row[0]):
                yield from self._pieces((text for _, text in texts), table.where(first))
        if isinstance(table, Files):
            table.check_unchanged()

    def _rows(self) -> Iterator[tuple[int, str]]:
        """Each row's text, with the row at which its document begins."""
        first, last = 0, None
        for index, text in enumerate(self.texts()):
            line = self.table.line(index)
            if line and last and (line.file, line.row) == (last.file, last.row + 1):
                text = "\n" * (line.number - last.number - 1) + text
            else:
                first = index
            yield first, text + "\n" if line else text
            last = line

    @cached_property
    def _separator(self) -> re.Pattern[str] | None:
        """A line of spaces is a blank line too."""
        lines = re.escape(self.separator or "").replace(re.escape("\n\n"), r"\n[ \t]*\n")
        return re.compile(lines) if lines else None

    def _pieces(self, texts: Iterable[str], where: str) -> Iterator[Piece]:
        """Of `texts` joined. A document that is only white space is none."""
        blocks = (text[start : start + PIECE] for text in texts for start in range(0, len(text), PIECE))
        separator, held, opens, number = self._separator, "", True, 0
        for block in chain(blocks, [None]):
            held += block or ""
            parts = separator.split(held) if separator else [held]
            self.has_met_separator |= len(parts) > 1
            ready = [(part, True) for part in parts]
            if block is not None:
                held = ready.pop()[0]
                if len(held) > 2 * PIECE:
                    found = (cut.search(held, PIECE, PIECE * 3 // 2) for cut in _CUTS)
                    at = next((match.start() for match in found if match), PIECE)
                    ready.append((held[:at], False))
                    held = held[at:]
            for text, ends in ready:
                if text.strip() if opens else text:
                    number += opens
                    yield Piece(text, f"{where}, document {number}" if separator else where, opens)
                    opens = False
                opens |= ends


def _blocks(path: Path, name: str) -> Iterator[str]:
    with unpacking(path, name) as file:
        text, lines = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"), 1
        size, stored_size = 0, path.stat().st_size
        while block := text.read(PIECE):
            try:
                size += len(block.encode())
            except UnicodeEncodeError as error:
                raise not_utf8(name, lines + block.count("\n", 0, error.start)) from None
            limits.check_unpacked(size, stored_size, name)
            lines += block.count("\n")
            yield block
