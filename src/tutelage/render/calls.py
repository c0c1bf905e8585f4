"""Finds the tool calls in an answer, written as the model's template writes them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tutelage.errors import InputError
from tutelage.render.call_forms import KEY, NAME, VALUE, Call, Form, Functions, JsonObject, learn_form
from tutelage.render.messages import Tools
from tutelage.render.scanner import CALL_ID, Mismatch, Scanner

_NUMBERED_ID = re.compile(r"call\d{5}")  # as `number_calls` makes them


@dataclass(frozen=True)
class CallFormat:
    """A run of calls is `opening`, the calls with `separator` between them, and `closing`."""

    form: Form
    opening: str
    separator: str
    closing: str

    def split(self, text: str, tools: Tools, *, ended: bool = True) -> tuple[str, list[dict[str, Any]] | None]:
        """The text without its calls, and the calls. Unless it has `ended`, only the text that is sure to stay."""
        functions = {
            function.get("name"): function for function in (tool.get("function", tool) for tool in tools or ())
        }
        first = self.opening.strip()[:1] or "{"
        starts = re.compile(r"(?<![\w-])[\w-]" if first == CALL_ID else re.escape(first))
        pieces: list[str] = []
        calls: list[Call] = []
        done = at = 0
        while start := starts.search(text, at):
            scanner = Scanner(text, start.start())
            found, end = self._read_run(scanner, functions)
            if scanner.ran_out and not ended:
                text = text[: start.start()]
                break
            at = start.end()
            if found:
                pieces.append(text[done : start.start()])
                calls += found
                done = at = end
        kept = _joined([*pieces, text[done:]])
        return kept if ended else kept.rstrip(), [_in_chat_form(call) for call in calls] or None

    def _read_run(self, scanner: Scanner, functions: Functions) -> tuple[list[Call], int]:
        """The calls up to the last that is properly closed, and where they end."""
        # With no marker, only its name and its place at the answer's end tell a call from JSON that is quoted.
        unmarked = not self.opening.replace(CALL_ID, "").strip()
        separator = self.separator.strip()
        calls: list[Call] = []
        count = end = 0
        try:
            scanner.expect(self.opening)
            while True:
                if unmarked and isinstance(self.form, JsonObject) and not self.form.may_start(scanner, functions):
                    break
                calls.append(call := self.form.read(scanner, functions))
                if not _can_be_saved(call) or (unmarked and call[0] not in functions):
                    break
                after_call = scanner.at
                if scanner.accept(self.closing) and (not unmarked or scanner.sees_end()):
                    count, end = len(calls), scanner.at
                scanner.at = after_call
                if separator:
                    scanner.expect(separator)
                elif not unmarked:
                    break
                elif not scanner.accept(";"):
                    scanner.accept(",")
        except Mismatch:
            pass
        return calls[:count], end


def learn_calls(write: Callable[[str, Tools], str]) -> CallFormat | None:
    """None if the format is not understood. `write` gives the answer's text for a turn's content and calls."""

    def sample(*calls: Call) -> str:
        try:
            return write("", [_in_chat_form(call) for call in calls])
        except InputError:
            return ""

    empty: Call = (NAME, {})
    samples = sample((NAME, {KEY: VALUE})), sample(empty), sample(empty, empty)
    try:
        learnt = learn_form(*(_NUMBERED_ID.sub(CALL_ID, text) for text in samples))
    except ValueError:  # The samples have no common form.
        return None
    if learnt is None:
        return None
    # A format that only looks like a known one would garble arguments, so it has to pass a harder sample.
    format_ = CallFormat(*learnt)
    call: Call = (NAME, {KEY: 'a "b"\n<c>', "count": 2, "items": [True, {"c": "d"}]})
    return format_ if format_.split(sample(call), [{"name": NAME}]) == ("", [_in_chat_form(call)]) else None


def _in_chat_form(call: Call) -> dict[str, Any]:
    return {"type": "function", "function": {"name": call[0], "arguments": call[1]}}


def _can_be_saved(call: Call) -> bool:
    """JSON can spell half of a surrogate pair or an infinite number, which no file or prompt can hold."""
    try:
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return False
    return True


def _joined(pieces: list[str]) -> str:
    """The texts around calls, without the white space that only set the calls off."""
    text = pieces[0]
    for piece in pieces[1:]:
        before = text.rstrip() if piece[:1].isspace() else text
        text = before + piece if text.strip() else piece.lstrip()
    return text if len(pieces) == 1 or pieces[-1].strip() else text.rstrip()
