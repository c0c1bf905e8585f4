"""Whether an answer's final result equals the reference's, as mathematics."""

from collections.abc import Sequence
from dataclasses import replace
from math import comb
from statistics import fmean
from typing import Any

from tutelage.errors import InputError
from tutelage.tasks.maths.equivalence import equivalent
from tutelage.tasks.maths.results import final_answer, reference_answer
from tutelage.tasks.task import Task


def score_maths(prediction: str, reference: str) -> dict[str, float]:
    found, expected = final_answer(prediction), reference_answer(reference)
    return {"accuracy": float(bool(found and expected and equivalent(found, expected)))}


def check_reference(reference: str) -> None:
    if not reference_answer(reference):
        raise InputError(
            r"the solution has no final answer to grade against. Put that in \boxed{}, or in a column named answer."
        )


def pass_at(k: int, right: int, answers: int) -> float:
    """Chen et al.'s unbiased estimate that one of `k` answers is right."""
    return 1 - comb(answers - right, k) / comb(answers, k)


def majority(results: Sequence[str | None], scores: Sequence[float]) -> float:
    """Equivalent results vote together, and missing ones do not vote. A tie scores the mean of those tied."""
    votes: dict[str, list[float]] = {}
    for result, score in zip(results, scores, strict=True):
        if result:
            same = (each for each, own in votes.items() if own[0] == score and (score or equivalent(result, each)))
            votes.setdefault(result if result in votes else next(same, result), []).append(score)
    most = max(map(len, votes.values()), default=0)
    return fmean([own[0] for own in votes.values() if len(own) == most] or [0])


def _summarize(answers: Sequence[str], scores: Sequence[float], reasons: Sequence[Any]) -> dict[str, float]:
    results, count, right = list(map(final_answer, answers)), len(answers), round(sum(scores))
    found = {}
    if count > 1:
        sizes = dict.fromkeys([*(2**power for power in range(count.bit_length())), count])
        found = {f"maj@{count}": majority(results, scores), **{f"pass@{k}": pass_at(k, right, count) for k in sizes}}
    found["no_answer"] = results.count(None) / count
    return found | ({"cut_off": reasons.count("length") / count} if reasons else {})


MATHS = Task(
    "math",
    headline="accuracy",
    max_tokens=1024,
    score=score_maths,
    check_reference=check_reference,
    summarize=_summarize,
    answer_column="answer",
    groups={"subject": ("subject", "type"), "level": ("level",)},
    hub_data="HuggingFaceH4/MATH-500",
    is_maths=True,
)
GSM8K = replace(MATHS, name="gsm8k", max_tokens=512, hub_data="openai/gsm8k:main")
