"""Lengths, duplicates and overlap, from 24 bytes a row."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import accumulate, compress, count
from typing import Any

from tutelage.data.examples import Example, measure

_BUCKETS = 64  # keys are compared a bucket at a time, since a set of them all would take ten times their room


class Tally:
    """Of some data's examples. `where` gives a row's place."""

    def __init__(self, examples: Iterable[Example], where: Callable[[int], str]) -> None:
        self._where, self._prompts, self._rows = where, array("q"), array("q")
        self._prompt_lengths, self._answer_lengths = array("I"), array("I")
        for prompt, row, prompt_length, answer_length in map(measure, examples):
            self._prompts.append(prompt)
            self._rows.append(row)
            self._prompt_lengths.append(prompt_length)
            self._answer_lengths.append(answer_length)

    def __len__(self) -> int:
        return len(self._rows)

    def lengths(self, *, is_text: bool) -> dict[str, dict[str, float]]:
        """In characters."""
        found = {"text" if is_text else "prompt": self._prompt_lengths, "answer": self._answer_lengths}
        return {name: _spread(lengths) for name, lengths in found.items() if any(lengths)}

    def duplicates(self) -> dict[str, Any]:
        """How many rows repeat an earlier row, and an earlier row's prompt."""
        repeated, prompts = _repeats(self._prompts)
        if not repeated:
            return {"rows": 0, "prompts": 0, "first": None}
        suspects = array("q", compress(self._rows, map(repeated.__contains__, self._prompts)))
        first = _first_in(repeated, self._prompts)
        places = f"{self._where(first)} and {self._where(self._prompts.index(self._prompts[first], first + 1))}"
        return {"rows": _repeats(suspects)[1], "prompts": prompts, "first": places}

    def overlap(self, training: "Tally") -> dict[str, Any]:
        """How many of these rows, and of their prompts, are also among the training rows."""
        rows, prompts = _shared(self._rows, training._rows), _shared(self._prompts, training._prompts)
        example = None
        if prompts:
            first = _first_in(prompts, self._prompts)
            example = f"{self._where(first)} and {training._where(training._prompts.index(self._prompts[first]))}"
        return {
            "rows": sum(map(rows.__contains__, self._rows)),
            "prompts": sum(map(prompts.__contains__, self._prompts)),
            "of": len(self),
            "first": example,
        }


def _buckets(keys: Sequence[int]) -> Sequence[Sequence[int]]:
    buckets = [array("q") for _ in range(_BUCKETS)]
    for key in keys:
        buckets[key % _BUCKETS].append(key)
    return buckets


def _repeats(keys: Sequence[int]) -> tuple[set[int], int]:
    """The keys that occur again, and how often they do."""
    repeated: set[int] = set()
    distinct = 0
    for uses in map(Counter, _buckets(keys)):
        repeated.update(compress(uses, map((1).__lt__, uses.values())))
        distinct += len(uses)
    return repeated, len(keys) - distinct


def _shared(keys: Sequence[int], others: Sequence[int]) -> set[int]:
    pairs = zip(_buckets(keys), _buckets(others), strict=True)
    return {key for mine, theirs in pairs for key in set(mine).intersection(theirs)}


def _first_in(wanted: Container[int], keys: Sequence[int]) -> int:
    return next(compress(count(), map(wanted.__contains__, keys)))


def _spread(lengths: Sequence[int]) -> dict[str, float]:
    uses = Counter(lengths)
    sizes = sorted(uses)
    at_most = list(accumulate(uses[size] for size in sizes))
    median, p95 = (sizes[bisect_left(at_most, share * len(lengths) / 100)] for share in (50, 95))
    mean = round(sum(lengths) / len(lengths), 1)
    return {"min": sizes[0], "median": median, "mean": mean, "p95": p95, "max": sizes[-1]}
