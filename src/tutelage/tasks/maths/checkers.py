"""The processes that do symbolic work, each of which is ended if it takes too long."""

import atexit
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tutelage.errors import RunError

SECONDS = 5  # for one comparison
_SECONDS_TO_START = 120
_thread = threading.local()


def symbolically_equal(found: str, expected: str) -> bool:
    idle = _idle_checkers(os.getpid())
    try:
        checker = idle.pop()
    except IndexError:
        checker = _Checker()
    try:
        return checker.compare(found, expected)
    finally:
        idle.append(checker)


@contextmanager
def in_threads(count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` whose comparisons run side by side, and are given up when the block is left."""
    if count < 2:
        yield map
        return
    is_over = threading.Event()
    pool = ThreadPoolExecutor(count, initializer=setattr, initargs=(_thread, "is_over", is_over))
    try:
        yield pool.map
    finally:
        is_over.set()
        pool.shutdown(cancel_futures=True)
        with suppress(IndexError):  # another thread may take the last
            while len(idle := _idle_checkers(os.getpid())) > 1:
                idle.pop().stop()


class _Checker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)

    def compare(self, found: str, expected: str) -> bool:
        reply = None
        try:
            process = self._process if self._process and self._process.poll() is None else self._start()
            assert process.stdin
            process.stdin.write(json.dumps([found, expected]).encode() + b"\n")
            process.stdin.flush()
            reply = self._reply(SECONDS)
        finally:
            if reply is None:  # after an interruption too, or the next question would get this one's reply
                self.stop()
        return reply == b"true"

    def _start(self) -> "subprocess.Popen[bytes]":
        self.stop()
        command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic.py")), str(SECONDS)]
        pipe, replies = subprocess.PIPE, queue.SimpleQueue[bytes | None]()
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self._process, self._replies = process, replies

        def listen() -> None:
            assert process.stdout
            with process.stdout as lines:
                for line in lines:
                    replies.put(line.strip())
            replies.put(None)

        threading.Thread(target=listen, daemon=True).start()
        if self._reply(_SECONDS_TO_START) != b"ready":
            raise RunError("The maths checker did not start. Repair it with: pip install --force-reinstall math-verify")
        return process

    def _reply(self, seconds: float) -> bytes | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if (is_over := getattr(_thread, "is_over", None)) and is_over.is_set():
                raise CancelledError
            with suppress(queue.Empty):
                return self._replies.get(timeout=0.1)
        return None

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()
            assert process.stdin
            process.stdin.close()


@cache
def _idle_checkers(process_id: int) -> list[_Checker]:
    """Threads that ask at once get one each. A forked process must not share its parent's."""
    return []
