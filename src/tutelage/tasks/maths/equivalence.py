"""Whether two results are equal. Symbolic work runs in another process, which is ended if it takes too long."""

import atexit
import json
import os
import queue
import re
import subprocess
import sys
import threading
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path

from tutelage.errors import RunError
from tutelage.tasks.maths.spelling import respelt, time_of_day
from tutelage.tasks.maths.units import without_unit

SECONDS = 5  # for one comparison
_SECONDS_TO_START = 120
_BASE = re.compile(r"\d\)?_\{?(\d+)\}?$")
_RATIONAL = re.compile(r"(-?\d{1,300})(?:\.0*)?|(-?)\\[dt]?frac\{(\d{1,300})\}\{([1-9]\d{0,300})\}", re.ASCII)


@lru_cache(maxsize=4096)
def equivalent(found: str, expected: str) -> bool:
    if found == expected:
        return True
    found, expected = respelt(found), respelt(expected)
    given, right = time_of_day(found), time_of_day(expected)
    if given and right:
        return given[:2] == right[:2] and len({given[2], right[2]} - {None}) < 2
    if len({base[1] for each in (found, expected) if (base := _BASE.search(each))}) > 1:
        return False
    (given_value, given_unit), (right_value, right_unit) = without_unit(found), without_unit(expected)
    if given_unit and right_unit and given_unit != right_unit:
        return False
    values = respelt(given_value), respelt(right_value)
    return _equal_amounts(*values) or (values != (found, expected) and _equal_amounts(found, expected))


def _equal_amounts(found: str, expected: str) -> bool:
    bare = [respelt(each.removesuffix("%")) for each in (found, expected)]
    if found.endswith("%") == expected.endswith("%"):
        return _equal(*bare)
    # A percentage is also the number before its sign.
    shares = (
        rf"\frac{{{own}}}{{100}}" if each.endswith("%") else own
        for each, own in zip((found, expected), bare, strict=True)
    )
    return _equal(*bare) or _equal(*shares)


def _equal(found: str, expected: str) -> bool:
    if None not in (numbers := (_rational(found), _rational(expected))):
        return numbers[0] == numbers[1]
    if found == expected:
        return True
    idle = _idle_checkers(os.getpid())
    try:
        checker = idle.pop()
    except IndexError:
        checker = _Checker()
    try:
        return checker.compare(found, expected)
    finally:
        idle.append(checker)


def _rational(result: str) -> Fraction | None:
    match = _RATIONAL.fullmatch(result)
    return Fraction(match[1] or f"{match[2]}{match[3]}/{match[4]}") if match else None


class _Checker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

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
                self._stop()
        return reply == b"true"

    def _start(self) -> "subprocess.Popen[bytes]":
        self._stop()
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
        try:
            return self._replies.get(timeout=seconds)
        except queue.Empty:
            return None

    def _stop(self) -> None:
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
