"""Answering every row of some data, and grading the answers."""

from collections.abc import Callable, Iterator
from typing import Any

from tutelage.data import Conversation, Data, as_data, save_named, saved_identity
from tutelage.engines.requests import Completion
from tutelage.errors import InputError
from tutelage.files import check_name
from tutelage.jobs.generating import Sampler
from tutelage.jobs.open_model import OpenModel
from tutelage.options import BenchmarkOptions, InferenceOptions
from tutelage.progress import say
from tutelage.store.manifest import differences
from tutelage.tasks import Report, Task, make_report

_OUTSIDE_IDENTITY = {"result_data_name", "forced_rewrite", "batch_size_multiplier_log2", "backend", "start", "end"}
_ADDED_FIELDS = ("predict", "finish_reason", "predict_reasoning", "predict_logprobs")


def inference(
    open_model: Callable[[], OpenModel], source: Any, options: InferenceOptions
) -> Data | list[dict[str, Any]]:
    if isinstance(source, list) and not source:
        return []
    data = _chosen_rows(as_data(source), options)
    next(data.prompts())  # a wrong mapping shows before the model is opened
    model, name = open_model(), options.result_data_name
    sampler = Sampler(model, options, batch_scale=2.0**options.batch_size_multiplier_log2)
    rows = (_answered(chat, answers) for chat, answers in sampler.answers(data.prompts, len(data)))
    if name is None:
        result = list(rows) if isinstance(source, list) else data.with_rows(rows)
    else:
        given = options.model_dump(mode="json", exclude=_OUTSIDE_IDENTITY, exclude_defaults=True)
        result = _saved(
            check_name(name), data, rows, {"data": data.fingerprint(), **model.identity(), "options": given}, options
        )
    sampler.say_counts()
    return list(result) if isinstance(source, list) else result


def _saved(
    name: str, data: Data, rows: Iterator[dict[str, Any]], identity: dict[str, Any], options: InferenceOptions
) -> Data:
    earlier = saved_identity(name)
    if earlier == identity:
        say(f"{name!r} already holds these answers.")
        return Data(name)
    if earlier is not None and not options.forced_rewrite:
        how = f"answers that differ in: {differences(earlier, identity)}" if earlier else "other data"
        raise InputError(f"The name {name!r} is used by {how}. Choose another name, or replace it with forced_rewrite.")
    return save_named(name, rows, fields=data.fields, identity=identity)


def benchmark(open_model: Callable[[], OpenModel], task: Task, source: Any, options: BenchmarkOptions) -> Report:
    if source is None:
        raise InputError(f"The task {task.name!r} needs data with reference answers. Give a file or a Data.")
    data = as_data(source)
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
    sampler = Sampler(model, options, cap=max(task.max_tokens, 2 * longest))
    rows = [_answered(chat, answers) for chat, answers in sampler.answers(data.prompts, len(data))]
    return make_report(task, rows, references, truncated=sampler.truncated)


def _chosen_rows(data: Data, options: InferenceOptions | BenchmarkOptions) -> Data:
    rows = data.part("test") or data
    if not range(len(rows))[options.start : options.end]:
        raise InputError(
            f"start={options.start} and end={options.end} leave none of {data.data_name}'s {len(rows)} rows."
        )
    return rows[options.start : options.end] if options.start or options.end else rows


def _answered(chat: Conversation, answers: list[Completion]) -> dict[str, Any]:
    row = {key: value for key, value in chat.row.items() if key not in _ADDED_FIELDS}
    found = [(answer.text, answer.finish_reason, answer.reasoning, answer.logprobs) for answer in answers]
    for key, values in zip(_ADDED_FIELDS, zip(*found, strict=True), strict=True):
        if any(value is not None for value in values):
            row[key] = list(values) if len(values) > 1 else values[0]
    return row
