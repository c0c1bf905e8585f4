"""Answering every row of some data, and grading the answers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tutelage.data import Data, as_data
from tutelage.data.journal import Journal
from tutelage.engines.requests import Completion
from tutelage.errors import InputError
from tutelage.files import check_name
from tutelage.jobs.generating import Sampler
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.perplexity import perplexity
from tutelage.jobs.prompts import say_truncated
from tutelage.jobs.saving import RowJob, updated
from tutelage.jobs.scoring import Scorer, check_scoring_options
from tutelage.options import BenchmarkOptions, InferenceOptions
from tutelage.tasks import Report, Task, make_report
from tutelage.tasks.perplexity import PERPLEXITY

_OUTSIDE_IDENTITY = {"result_data_name", "forced_rewrite", "batch_size_multiplier_log2", "backend", "start", "end"}
_ADDED_FIELDS = {  # and the attribute of a Completion that each holds
    "predict": "text",
    "finish_reason": "finish_reason",
    "predict_reasoning": "reasoning",
    "predict_logprobs": "logprobs",
    "predict_tool_calls": "tool_calls",
}


def inference(
    open_model: Callable[[], OpenModel], source: Any, options: InferenceOptions
) -> Data | list[dict[str, Any]]:
    _check(options)
    if isinstance(source, list) and not source:
        return []
    job, name = _job(open_model, source, options), options.result_data_name
    result = job.unsaved() if name is None else job.under_name(name)
    return list(result) if isinstance(source, list) else result


def inference_into(open_model: Callable[[], OpenModel], source: Any, path: Path, options: InferenceOptions) -> int:
    """Write the rows to `path`, and count them. The same call resumes."""
    _check(options)
    job = _job(open_model, source, options)
    job.into_file(path)
    return len(job.data)


def _check(options: InferenceOptions) -> None:
    if options.result_data_name is not None:
        check_name(options.result_data_name)
    if options.purpose == "logprobs":
        check_scoring_options(options)


def _job(open_model: Callable[[], OpenModel], source: Any, options: InferenceOptions) -> RowJob:
    data, scores = _chosen_rows(as_data(source), options), options.purpose == "logprobs"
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
    return RowJob(data, () if scores else tuple(_ADDED_FIELDS), work, identity, options.forced_rewrite)


def _sample(model: OpenModel, data: Data, options: InferenceOptions, journal: Journal) -> None:
    sampler = Sampler(model, options, batch_scale=2.0**options.batch_size_multiplier_log2)
    for reasons in (fields["finish_reason"] for fields in journal):
        sampler.cut_off += (reasons if isinstance(reasons, list) else [reasons]).count("length")
    for index, chat, answers in sampler.finished(data.openings, len(data), journal):
        offered = (
            {"tools": options.tools} if options.tools and not chat.tools else {}
        )  # calls mean nothing without them
        journal.add(index, _fields(answers, options.n) | offered)
    sampler.say_counts()


def _score(model: OpenModel, data: Data, options: InferenceOptions, journal: Journal) -> None:
    data.say_what_is_scored()
    scorer = Scorer(model, options)
    for index, logprob in scorer.finished(data.answered, len(data) - journal.done, journal):
        journal.add(index, {"logprob": logprob})
    say_truncated(scorer.truncated)


def benchmark(open_model: Callable[[], OpenModel], task: Task, source: Any, options: BenchmarkOptions) -> Report:
    data = _needed(source, task.name, options)
    data = _chosen_rows(data.with_fields(prompt=options.prompt) if options.prompt else data, options)
    withheld = []
    for chat in data.prompts():
        if chat.reference is None and not chat.tool_calls:
            raise InputError(f"{chat.where}: there is no reference answer to grade against. Name it with response=.")
        withheld.append((chat.reference or "", chat.tool_calls))
    model = open_model()
    references = [model.renderer.reference(*answer) for answer in withheld]
    longest = len(
        model.renderer.tokenizer.tokenize(max([*references, *(text for text, _ in withheld)], key=len), verbose=False)
    )
    sampler = Sampler(model, options, cap=max(task.max_tokens, 2 * longest), parse_calls=False)
    answered = sampler.answers(data.prompts, len(data))
    rows = [updated(chat.row, _fields(answers, options.n), _ADDED_FIELDS) for chat, answers in answered]
    return make_report(task, rows, references, truncated=sampler.truncated)


def benchmark_text(open_model: Callable[[], OpenModel], source: Any, options: BenchmarkOptions) -> Report:
    data = _needed(source, PERPLEXITY, options)
    data = _chosen_rows(data, options) if options.start or options.end else data.part("test")  # without counting lines
    return perplexity(open_model(), data, options)


def _needed(source: Any, task: str, options: BenchmarkOptions) -> Data:
    options.check_against(task)
    if source is None:
        kind = "plain text" if task == PERPLEXITY else "data with reference answers"
        raise InputError(f"The task {task!r} needs {kind}. Give a file or a Data.")
    return as_data(source)


def _chosen_rows(data: Data, options: InferenceOptions | BenchmarkOptions) -> Data:
    rows = data.part("test")
    if not range(len(rows))[options.start : options.end]:
        raise InputError(
            f"start={options.start} and end={options.end} leave none of {data.data_name}'s {len(rows)} rows."
        )
    return rows[options.start : options.end] if options.start or options.end else rows


def _fields(answers: list[Completion], n: int) -> dict[str, Any]:
    found = {field: [getattr(answer, name) for answer in answers] for field, name in _ADDED_FIELDS.items()}
    present = {field: values for field, values in found.items() if any(value is not None for value in values)}
    return {field: values if n > 1 else values[0] for field, values in present.items()}
