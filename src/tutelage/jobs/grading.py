"""What a task's name or function stands for."""

import os
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tutelage.data import Conversation, Data
from tutelage.data.templates import find_column
from tutelage.data.values import RowError
from tutelage.errors import InputError, did_you_mean
from tutelage.jobs.questions import references_of
from tutelage.options import GradeOptions
from tutelage.tasks import TASKS, Report, make_report
from tutelage.tasks.choice import read_choices, score_choice
from tutelage.tasks.grading import answers_in, labels_of
from tutelage.tasks.report import report_of

if TYPE_CHECKING:
    from tutelage.jobs.judging import OpenJudge

GRADED_AGAINST = "graded_against"
REPLY = "predict_reply"  # what an API model wrote to pick an option
_OTHERS = ("choice", "perplexity", "morality", "reward")


def names_function(given: Any) -> bool:
    return isinstance(given, str) and given.rpartition(":")[0].endswith(".py")


class Grader:
    def __init__(self, task: Any, options: GradeOptions, open_judge: "Callable[[Any], OpenJudge]") -> None:
        self._options, self._rewards = options, None
        is_function = callable(task) or names_function(task)
        if is_function:
            self.name, self.kind, self.task = getattr(task, "__name__", task), "function", None
            self.name = self.name if isinstance(self.name, str) else type(task).__name__
        else:
            names = [*TASKS, *_OTHERS]
            if not isinstance(task, str):
                raise InputError(
                    f"The task comes first, as a function or a name: {', '.join(names)}. Got {task!r:.60}."
                )
            if (name := task.strip().lower()) not in names:
                raise InputError(
                    f"There is no task {task!r}.{did_you_mean(name, names)} The tasks are: {', '.join(names)}."
                )
            self.name, self.task = name, TASKS.get(name)
            self.kind = name if self.task is None else "math" if self.task.is_maths else "text"
        options.check_against(self.name, self.kind)
        if self.kind == "reward" and options.reward is None:
            raise InputError("The task reward needs a reward model or a function to score by. Give it as reward.")
        if self.kind in ("reward", "function"):
            from tutelage.jobs.rewards import Rewards

            self._rewards = Rewards(task if is_function else options.reward, options, None, open_judge)

    def references(self, chat: Conversation) -> list[str]:
        if self._rewards:
            self._rewards.check(chat)
        return references_of(chat, self.task, self._options.references) if self.task else []

    def report(self, chats: Sequence[Conversation], rows: list[dict[str, Any]], references: list[list[str]]) -> Report:
        if self.task:
            return make_report(self.task, rows, references)
        assert self._rewards
        answers = [answers_in(row, chat.where) for chat, row in zip(chats, rows, strict=True)]
        repeated = [chat for chat, own in zip(chats, answers, strict=True) for _ in own]
        earned = iter(self._rewards.of(repeated, [answer for own in answers for answer in own]))
        headline, scores = "reward" if self.kind == "reward" else "score", []
        for own in answers:
            totals, parts = zip(*(next(earned) for _ in own), strict=True)
            names = parts[0] if len(parts[0]) > 1 else ()
            scores.append(
                {headline: fmean(totals)} | {f"reward/{name}": fmean(each[name] for each in parts) for name in names}
            )
        for judge in self._rewards.judges:
            judge.say_counts()
        are_verdicts = all(value in (0, 1) for own in scores for value in own.values())
        return report_of(self.name, rows, scores, headline, bounded=are_verdicts)

    def choice_report(self, rows: list[dict[str, Any]], found: list[tuple[list[str], int]]) -> Report:
        scores = [
            score_choice(row["logprob"], texts, right)
            if REPLY not in row
            else {"accuracy": float(row["predict"] == texts[right])}
            for row, (texts, right) in zip(rows, found, strict=True)
        ]
        return report_of(self.name, rows, scores, "accuracy", labels_of(rows, {"subject": ("subject",)}))

    def identity(self) -> list[Any]:
        return self._rewards.identity() if self._rewards else []

    def described(self, options: GradeOptions) -> dict[str, Any]:
        """The options that were set, as JSON."""
        given = {name: getattr(options, name) for name in type(options).model_fields if options.is_changed(name)}
        given |= {"reward": self._rewards.description()} if self._rewards else {}
        return {name: _plain(value) for name, value in given.items()}


def check_data_is_given(grader: Grader, source: Any) -> None:
    if grader.kind == "morality" and source is not None:
        raise InputError("morality takes no data. Give other questions as bank.")
    if grader.kind != "morality" and source is None and not (grader.task and grader.task.hub_data):
        raise InputError(f"The task {grader.name!r} needs data. Give a file or a Data.")


def choices_of(chat: Conversation, data: Data, options: GradeOptions) -> tuple[list[str], int]:
    column = data.fields.get("response")
    is_template = column is not None and not find_column(column, list(chat.row))
    row, column = (chat.row | {"answer": chat.reference}, "answer") if is_template else (chat.row, column)
    try:
        return read_choices(row, options.choices, column)
    except RowError as error:
        raise InputError(f"{chat.where}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Data):
        return value.data_name
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float | dict) else getattr(value, "__name__", type(value).__name__)
