"""Grading answers that are already there."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from numbers import Real
from typing import Any

from tutelage.data import Conversation, Data, as_data
from tutelage.data.templates import find_column
from tutelage.data.values import RowError, as_text, is_blank, structured
from tutelage.errors import InputError
from tutelage.jobs.grading import GRADED_AGAINST, REPLY, Grader, choices_of
from tutelage.jobs.questions import listed_in, references_of
from tutelage.options import GradeOptions
from tutelage.progress import counted, say
from tutelage.tasks import Report
from tutelage.tasks.grading import answers_in

_REFERENCE_COLUMNS = ("reference", "answer", "solution", "response", "output", "completion")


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
