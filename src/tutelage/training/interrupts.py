"""Ctrl-C waits while the weights belong to no whole step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tutelage.progress import say


class Interrupts:
    def __init__(self) -> None:
        self.is_between_steps, self._is_pending = True, False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """A program that has its own handler, as a rank does, keeps it."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def end_step(self) -> None:
        self.is_between_steps = True
        if self._is_pending:
            raise KeyboardInterrupt

    def _on_signal(self, *_: object) -> None:
        if self.is_between_steps or self._is_pending:
            raise KeyboardInterrupt
        self._is_pending = True
        say("Finishing this step, to save it. Ctrl-C again stops at once.")
