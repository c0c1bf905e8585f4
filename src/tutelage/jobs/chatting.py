"""A conversation in the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from tutelage.errors import TutelageError
from tutelage.progress import printable, say
from tutelage.render.messages import Message

_HELP = "/reset starts again, /exit or Ctrl-D ends, Ctrl-C stops an answer, and \\ at a line's end continues it."


def chat(answer: Callable[[list[Message]], Iterator[str]]) -> None:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
        say(_HELP)
    messages: list[Message] = []
    while (said := _read(is_typed)) not in (None, "/exit"):
        if said == "/reset":
            messages = []
        elif said:
            asked, pieces = [*messages, {"role": "user", "content": said}], []
            try:
                for piece in answer(asked):
                    pieces.append(piece)
                    print(printable(piece), end="", flush=True)
            except KeyboardInterrupt:
                pass
            except TutelageError as error:
                if not messages:
                    raise
                say(f"{error} /reset starts again.")
            print()
            if pieces:
                messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _read(is_typed: bool) -> str | None:
    try:
        said = input("> " * is_typed)
        while said.endswith("\\"):
            said = f"{said[:-1]}\n{input('  ' * is_typed)}"
    except EOFError:
        return None
    return said.strip()
