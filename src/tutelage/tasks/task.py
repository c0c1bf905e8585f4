"""What every task is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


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
    check_reference: Callable[[str], None] = lambda _: None
    # Further metrics of a row, from its answers, their headline scores and their finish reasons.
    summarize: Callable[[Sequence[str], Sequence[float], Sequence[Any]], dict[str, float]] = lambda *_: {}
    answer_column: str | None = None  # that holds the reference, where a row has it beside a worked solution
    groups: Mapping[str, Sequence[str]] = field(default_factory=dict)  # to report by, with the columns that name each
    hub_data: str | None = None  # to grade on by default
    is_maths: bool = False
