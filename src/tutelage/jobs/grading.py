"""What a task's name or function stands for, and grading answers that are already there."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from numbers import Real
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tutelage.data import Conversation, Data, as_data
from tutelage.data.templates import find_column
from tutelage.data.values import RowError, as_text, is_blank, structured
from tutelage.errors import InputError, did_you_mean
from tutelage.jobs.questions import listed_in, references_of
from tutelage.options import GradeOptions
from tutelage.progress import counted, say
from tutelage.tasks import TASKS, Report, make_report
from tutelage.tasks.choice import read_choices, score_choice
from tutelage.tasks.grading import answers_in, labels_of
from tutelage.tasks.report import report_of

if TYPE_CHECKING:
    from tutelage.jobs.judging import OpenJudge

GRADED_AGAINST = "graded_against"
REPLY = "predict_reply"  # what an API model wrote to pick an option
_OTHERS = ("choice", "perplexity", "morality", "reward")
_REFERENCE_COLUMNS = ("reference", "answer", "solution", "response", "output", "completion")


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


def grade(grader: Grader, source: Any, options: GradeOptions) -> Report:
    if grader.kind in ("perplexity", "morality"):
        raise InputError(f"{grader.name} has no answers to grade again. Run it with benchmark.")
    data = as_data(source).part("test")
    chats = list(_saved_chats(data, grader.kind))
    rows = [chat.row for chat in chats]
    if grader.kind == "choice":
        found = [choices_of(chat, data, options) for chat in chats]
        for chat, (texts, _) in zip(chats, found, strict=True):
            if REPLY in chat.row:
                continue
            own = chat.row.get("logprob")
            if not isinstance(own, list) or len(own) != len(texts) or not all(isinstance(each, Real) for each in own):
                raise InputError(f"{chat.where}: logprob must list each option's, as benchmark saves it.")
        report = grader.choice_report(rows, found)
    else:
        for chat in chats:
            answers_in(chat.row, chat.where)
        report = grader.report(chats, rows, _saved_references(grader, chats, data, options))
    record = {"data": data.fingerprint(), "options": grader.described(options), "tutelage": version("tutelage")}
    return replace(report, record=record)


def _saved_references(grader: Grader, chats: list[Conversation], data: Data, options: GradeOptions) -> list[list[str]]:
    """Those that a benchmark kept with the rows, unless the user names others."""
    found, differing = [], []
    for chat in chats:
        if not grader.task or "response" in data.fields or options.references or is_blank(chat.row.get(GRADED_AGAINST)):
            found.append(grader.references(chat) or [""])
            continue
        found.append(references_of(chat, grader.task, [GRADED_AGAINST]))
        with suppress(InputError):
            differing += [chat.where] * (not chat.tool_calls and grader.references(chat)[0] not in found[-1])
    if differing:
        say(
            f"In {counted(len(differing), 'row')} ({differing[0]}), the row's own answer is not what {GRADED_AGAINST} "
            "holds. To grade against that answer, name its column with response=."
        )
    return found


def _saved_chats(data: Data, kind: str) -> Iterator[Conversation]:
    """Answers can be graded against references without their prompts."""
    if kind in ("reward", "function") or data.data_type not in (None, "pretrain"):
        chats = data.prompts()
    else:
        chats = (
            Conversation([], None, _bare_reference(row, data), row, data.where(at), is_mapped="response" in data.fields)
            for at, row in enumerate(data)
        )
    for chat in chats:
        row = chat.row
        if (column := find_column("predict", list(row))) not in (None, "predict"):
            row["predict"] = row.pop(column or "")
        # A spreadsheet's cell holds a list as JSON. An answer may look like one too, so the other cells must agree.
        for column in ("logprob", "finish_reason", "predict"):
            is_listed = column != "predict" or isinstance(row.get("finish_reason"), list)
            if is_listed and isinstance(row.get(column), str) and row[column].startswith("["):
                with suppress(RowError):
                    row[column] = structured(row[column], column)
        if kind == "math" and isinstance(row.get("predict"), str):  # where no answer is a list of texts
            row["predict"] = several if len(several := listed_in(row["predict"])) > 1 else row["predict"]
        if type(row.get("predict")) in (int, float):
            row["predict"] = as_text(row["predict"])
        yield chat


def _bare_reference(row: dict[str, Any], data: Data) -> str | None:
    names = [data.fields["response"]] if "response" in data.fields else _REFERENCE_COLUMNS
    return next((as_text(row[column]) for name in names if (column := find_column(name, list(row)))), None)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Data):
        return value.data_name
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float | dict) else getattr(value, "__name__", type(value).__name__)
