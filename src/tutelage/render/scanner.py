"""A cursor over generated text that knows when more text could change what it found."""

import json
import re
from typing import Any, NoReturn

CALL_ID = "\udbfd"  # In markup, it stands for any call's id. No valid text has it.

_SPACE = re.compile(r"\s*")
_ID = re.compile(r"[\w-]*")
_MARKUP_PART = re.compile(f"{CALL_ID}|[^\\s{CALL_ID}]+")
_UNFINISHED_LITERAL = re.compile(r"[\w.+\\-]*\Z")


class Mismatch(Exception):
    """The text is not what was expected."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON.")


DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse)  # Models do write line breaks in strings.


class Scanner:
    def __init__(self, text: str, at: int) -> None:
        self.text, self.at = text, at
        self.ran_out = False  # something was looked for at the text's end

    def accept(self, markup: str) -> bool:
        """Move past `markup` if it comes next. Models vary the white space in it, so any will do, or none."""
        start = self.at
        for part in _MARKUP_PART.findall(markup):
            self.take(_SPACE)
            if part == CALL_ID:
                if self.take(_ID):
                    continue
            elif self.text.startswith(part, self.at):
                self.at += len(part)
                continue
            else:
                self.ran_out |= part.startswith(self.text[self.at : self.at + len(part)])
            self.at = start
            return False
        return True

    def expect(self, markup: str) -> None:
        if not self.accept(markup):
            raise Mismatch

    def sees(self, markup: str) -> bool:
        start = self.at
        found, self.at = self.accept(markup), start
        return found

    def sees_end(self) -> bool:
        self.ran_out |= (found := not self.text[self.at :].strip())
        return found

    def take(self, run: re.Pattern[str]) -> str:
        """Move past a run of characters, which may be empty."""
        found = match[0] if (match := run.match(self.text, self.at)) else ""
        self.at += len(found)
        self.ran_out |= self.at == len(self.text)
        return found

    def word(self, run: re.Pattern[str]) -> str:
        self.take(_SPACE)
        if not (found := self.take(run)):
            raise Mismatch
        return found

    def skip_past(self, text: str) -> int:
        """Move past the next `text`, and return where it starts."""
        if (start := self.text.find(text, self.at)) < 0:
            self.ran_out = True
            raise Mismatch
        self.at = start + len(text)
        return start

    def json_object(self) -> dict[str, Any]:
        self.expect("{")
        try:
            value, self.at = DECODER.raw_decode(self.text, self.at - 1)
        except json.JSONDecodeError as error:
            self.ran_out |= error.msg.startswith("Unterminated") or bool(
                _UNFINISHED_LITERAL.match(self.text, error.pos)
            )
            raise Mismatch from None
        except (ValueError, RecursionError):
            raise Mismatch from None
        return value
