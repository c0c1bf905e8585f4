"""The customary ways to put a maths problem to a model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from tutelage.tasks.maths.results import reference_answer

Shot = tuple[str, str]  # a problem and its solution


@dataclass(frozen=True)
class Style:
    shots: int
    opening: str
    problem: str  # these two are format strings of our own, which users' texts are only put into
    solution: str
    stop: tuple[str, ...]
    raw: bool

    def prompt(self, problem: str, shots: Sequence[Shot]) -> str:
        solved = (self.problem.format(own) + self.solution.format(text, reference_answer(text)) for own, text in shots)
        return "".join([self.opening, *solved, self.problem.format(problem)])


_NEXT_PROBLEM = "\nProblem:"
STYLES = {
    "cot": Style(
        shots=0,
        opening="Solve the problem step by step, and put the final answer in \\boxed{}.\n\n",
        problem="Problem:\n{0}\n\nSolution:",
        solution=" {0}\n\n",
        stop=(_NEXT_PROBLEM,),
        raw=False,
    ),
    "minerva": Style(
        shots=4,
        opening="",
        problem="Problem:\n{0}\n\nSolution:",
        solution=" {0}\nFinal Answer: The final answer is ${1}$. I hope it is correct.\n\n",
        stop=(_NEXT_PROBLEM,),
        raw=True,
    ),
    "helm": Style(
        shots=8,
        opening="Given a mathematics problem, determine the answer. Simplify your answer as much as possible.\n",
        problem="Problem: {0}\nAnswer:",
        solution=" {0}\n###\n",
        stop=(_NEXT_PROBLEM, "\n###\n"),
        raw=True,
    ),
}


def own_shots() -> list[Shot]:
    """Model-written examples."""
    lines = (files(__package__) / "examples.jsonl").read_text(encoding="utf-8").splitlines()
    return [(row["problem"], row["solution"]) for row in map(json.loads, lines)]
