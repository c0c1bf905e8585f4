"""Finds the peer's fastest settings."""

import sys
from collections.abc import Callable

from benchmarks.errors import BenchmarkError
from benchmarks.workers.protocol import Settings


def search(start: Settings, choices: list[list[Settings]], seconds: Callable[[Settings], float]) -> list[Settings]:
    """Tries each group of changes on the fastest settings so far. Gives all that ran, fastest first."""
    tried, timed = [start], [(seconds(start), start)]
    for changes in choices:
        best = min(timed, key=lambda trial: trial[0])[1]
        for change in changes:
            settings = best | change
            if settings in tried:
                continue
            tried.append(settings)
            try:
                timed.append((seconds(settings), settings))
            except BenchmarkError as error:  # such as too little memory, or no compiler
                print(f"Left out {settings}: {error}", file=sys.stderr)
    return [settings for _, settings in sorted(timed, key=lambda trial: trial[0])]
