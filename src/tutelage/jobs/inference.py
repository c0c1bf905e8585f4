"""Answering every row of some data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutelage.data import Data, as_data
from tutelage.data.journal import Journal
from tutelage.engines.requests import Completion
from tutelage.errors import InputError
from tutelage.jobs.answerer import Answerer, Job
from tutelage.jobs.prompts import say_truncated
from tutelage.jobs.saving import RowJob
from tutelage.jobs.scoring import Scorer, check_scoring_options
from tutelage.jobs.splits import chosen_rows
from tutelage.options import InferenceOptions
from tutelage.options.backends import OUTSIDE_IDENTITY
from tutelage.store.manifest import name_for

if TYPE_CHECKING:
    from tutelage.jobs.open_model import OpenModel

_OUTSIDE_IDENTITY = {"result_data_name", "forced_rewrite", "batch_size_multiplier_log2", "start", "end"}
_OUTSIDE_IDENTITY |= OUTSIDE_IDENTITY
ADDED_FIELDS = {  # and the attribute of a Completion that each holds
    "predict": "text",
    "finish_reason": "finish_reason",
    "predict_reasoning": "reasoning",
    "predict_logprobs": "logprobs",
    "predict_tool_calls": "tool_calls",
    "predict_error": "error",
}


def inference(open_model: Callable[[], Any], source: Any, options: InferenceOptions) -> Data | list[dict[str, Any]]:
    _check(options)
    if isinstance(source, list) and not source:
        return []
    job, name = _job(open_model, source, options), options.result_data_name
    result = job.unsaved() if name is None else job.under_name(name)
    return list(result) if isinstance(source, list) else result


def inference_into(
    open_model: Callable[[], Any], source: Any, path: Path, options: InferenceOptions
) -> tuple[int, int]:
    """Write the rows to `path`, and count them and those that failed. The same call resumes."""
    _check(options)
    job = _job(open_model, source, options)
    return len(job.data), job.into_file(path)


def _check(options: InferenceOptions) -> None:
    if options.result_data_name is not None:
        name_for(options.result_data_name, {})
    if options.purpose == "logprobs":
        check_scoring_options(options)


def _job(open_model: Callable[[], Any], source: Any, options: InferenceOptions) -> RowJob:
    data, scores = chosen_rows(as_data(source), options), options.purpose == "logprobs"
    next(data.answered() if scores else data.openings())  # a wrong mapping shows before the model is opened
    if data.data_type == "pretrain" and (options.system or options.tools):
        raise InputError(
            f"{data.data_name} is plain text, which gets no template, so there is no place for system or tools. "
            "Leave them out, or make prompts of the text with prompt=."
        )
    model = open_model()

    def identity() -> dict[str, Any]:
        # Without defaults, so that a new option does not disown the rows that were saved before it existed.
        given = options.model_dump(mode="json", exclude=_OUTSIDE_IDENTITY, exclude_defaults=True)
        return {"data": data.fingerprint(), **model.identity(), "options": given}

    work = partial(_score if scores else _sample, model, data, options)
    return RowJob(data, () if scores else tuple(ADDED_FIELDS), work, identity, options.forced_rewrite)


def _sample(model: Answerer, data: Data, options: InferenceOptions, journal: Journal) -> None:
    job = Job(
        batch_scale=2.0**options.batch_size_multiplier_log2, owner=journal.path.name if journal.is_lasting else None
    )
    sampler = model.sampler(options, job)
    for reasons in (journal[index]["finish_reason"] for index in range(journal.count) if index in journal):
        sampler.cut_off += (reasons if isinstance(reasons, list) else [reasons]).count("length")
    for index, chat, answers in sampler.finished(data.openings, len(data), journal):
        offered = (
            {"tools": options.tools} if options.tools and not chat.tools else {}
        )  # calls mean nothing without them
        journal.add(index, fields_of(answers, options.n) | offered, failed=any(each.error for each in answers))
    sampler.say_counts()


def _score(model: "OpenModel", data: Data, options: InferenceOptions, journal: Journal) -> None:
    data.say_what_is_scored()
    scorer = Scorer(model, options)
    for index, logprob in scorer.finished(data.answered, len(data) - journal.done, journal):
        journal.add(index, {"logprob": logprob})
    say_truncated(len(scorer.truncated_rows))


def fields_of(answers: list[Completion], n: int) -> dict[str, Any]:
    found = {field: [getattr(answer, name) for answer in answers] for field, name in ADDED_FIELDS.items()}
    present = {field: values for field, values in found.items() if any(value is not None for value in values)}
    return {field: values if n > 1 else values[0] for field, values in present.items()}
