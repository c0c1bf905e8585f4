"""Notices and progress, on standard error: a bar in a terminal or a notebook, plain lines anywhere else."""

import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 15
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_is_silent = False


@contextmanager
def silenced(is_silent: bool = True) -> Iterator[None]:
    """For all ranks but the first, which would each say the same."""
    global _is_silent
    earlier, _is_silent = _is_silent, is_silent
    try:
        yield
    finally:
        _is_silent = earlier


def printable(text: str) -> str:
    """A control character could move the cursor, retitle the window or write to the clipboard. JSON stays JSON."""
    return _CONTROL.sub(lambda mark: f"\\u{ord(mark[0]):04x}", text)


def say(message: str) -> None:
    if not _is_silent:
        tqdm.write(printable(message), file=sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Progress:
    """Shows nothing for work that ends within a moment."""

    def __init__(self, label: str, total: int | None, done: int = 0, *, lines: bool = True) -> None:
        """`total` may be unknown. Without `lines` there is only the bar."""
        self._lines = lines
        self._label, self._total, self._done, self._first = label, total, done, done
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if not _is_silent and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            shape = "{desc} {bar} {n_fmt}/{total_fmt}, {remaining} left{postfix}" if total else "{desc} {n_fmt}"
            self._bar = tqdm(
                desc=label,
                total=total,
                initial=done,
                bar_format=shape,
                delay=1,
                smoothing=0.05,
                leave=False,
                miniters=0,
            )

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif self._lines and count and self._done < (self._total or math.inf):
            self._say_if_due(note)

    def _say_if_due(self, note: str) -> None:
        if (now := time.monotonic()) - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, position = now, f"{self._label} {self._done}"
            if self._total:
                left = (now - self._started) / (self._done - self._first) * (self._total - self._done)
                position += f"/{self._total}, {tqdm.format_interval(left)} left"
            say(f"{position}, {note}" if note else position)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.close()
