"""What every task is made of."""

from dataclasses import dataclass, field
from typing import Protocol


class Scorer(Protocol):
    """Grades one answer: named metrics from 0 to 1, higher being better.

    A scorer takes any text without raising and keeps no state, so it serves unchanged as a reward.
    """

    def __call__(self, prediction: str, reference: str) -> dict[str, float]: ...


@dataclass(frozen=True)
class Task:
    name: str
    headline: str  # the metric that stands for the task: a row's score, or its reward
    max_tokens: int  # the default cap of new tokens
    score: Scorer = field(repr=False)
