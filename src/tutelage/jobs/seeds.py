"""Each prompt's share of a call's randomness."""

import secrets
from array import array
from functools import cached_property

import numpy as np
import xxhash

from tutelage.errors import InputError
from tutelage.options import GenerateOptions
from tutelage.progress import counted


class Seeds:
    """One seed for a call follows each prompt's content and not its place, and gives each repeat of it another."""

    def __init__(self, options: GenerateOptions, count: int) -> None:
        self._given, self._fresh = options.seed, secrets.randbits(64)
        self._contents = array("Q")
        if isinstance(self._given, tuple) and len(self._given) != count:
            seeds, prompts = counted(len(self._given), "seed"), counted(count, "prompt")
            raise InputError(f"seed has {seeds} for {prompts}. Give a single number, or one for each prompt.")

    def note(self, prompt: bytes) -> None:
        """Every prompt, in order, before the first seed is asked for."""
        if self._given is not None:
            self._contents.append(xxhash.xxh3_64_intdigest(prompt))

    def of(self, index: int) -> tuple[int, ...]:
        if self._given is None:
            return self._fresh, index
        if isinstance(self._given, tuple):
            return self._given[index], self._contents[index], 0
        return self._given, self._contents[index], int(self._earlier_repeats[index])

    @cached_property
    def _earlier_repeats(self) -> np.ndarray:
        contents = np.frombuffer(self._contents, np.uint64)
        order = np.argsort(contents, kind="stable")
        repeats = np.empty_like(order)
        repeats[order] = np.arange(len(order)) - np.searchsorted(contents[order], contents[order])
        return repeats
