"""Each command is the method of the same name."""

import json as json_module
import math
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

from tutelage.cli.flags import with_flags
from tutelage.errors import InputError, RunError
from tutelage.files import remove_scratch
from tutelage.options import (
    BenchmarkOptions,
    CostOptions,
    DataOptions,
    EvaluateOptions,
    FinetuneOptions,
    GenerateOptions,
    GradeOptions,
    InferenceOptions,
    ModelOptions,
    ScoreOptions,
    ServeOptions,
)
from tutelage.progress import say

if TYPE_CHECKING:
    from tutelage import Data, Model, Report

Values = dict[str, Any]
ModelName = Annotated[
    str, Parameter(help="A saved name, a folder, a name on the hub, a configuration file, or openai:NAME.")
]
DataName = Annotated[str, Parameter(help="A file, a folder, the name of saved data, or a data set on the hub.")]
TaskName = Annotated[
    str, Parameter(help="math, gsm8k, rouge, exact_match, choice, perplexity, reward, morality or FILE.py:FUNCTION.")
]
TaskData = Annotated[str | None, Parameter(help="The data. morality takes none, and math and gsm8k have a default.")]
Replace = Annotated[bool, Parameter(help="Replace an existing --output.", negative=())]
Json = Annotated[bool, Parameter(help="Print the result as JSON.", negative=(), show_default=False)]
Output = Annotated[Path | None, Parameter(help="Write the rows to this .jsonl, .json, .csv, .tsv or .parquet file.")]

app = App(
    name="tutelage",
    help="Fine-tune a language model on your own file, sample from it and grade it.",
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)


@app.command
@with_flags(mapping=DataOptions, options=FinetuneOptions, setup=ModelOptions)
def finetune(
    model: ModelName, data: DataName, /, *, json: Json = False, mapping: Values, options: Values, setup: Values
) -> None:
    """Train a model on some data, and print the result's name."""
    FinetuneOptions.checked(options)
    rows = _data(data, mapping)
    tuned = _model(model, setup).finetune(rows, **options)
    if options.get("dry_run"):
        _show(vars(tuned), json, str(tuned))
        return
    summary = {"name": tuned.model_name, "path": tuned.model_path, "last_step": tuned.history[-1]}
    _show(summary, json, str(tuned.model_path) if "output_dir" in options else tuned.model_name)


@app.command
@with_flags(options=GenerateOptions, setup=ModelOptions)
def generate(
    model: ModelName,
    prompts: Annotated[list[str], Parameter(help="One or more messages.")],
    /,
    *,
    stream: Annotated[bool, Parameter(help="Print one answer as it is written.", negative=())] = False,
    json: Json = False,
    options: Values,
    setup: Values,
) -> None:
    """Print a model's answers to some prompts."""
    if stream:
        if json or len(prompts) > 1:
            raise InputError("--stream prints the text of one answer. Give one prompt, and leave out --json.")
        for piece in _model(model, setup).stream(prompts[0], **options):
            print(piece, end="", flush=True)
        print()
        return
    if options.get("logprobs") and not json:
        raise InputError("--logprobs are printed with --json only. Add it.")
    answers = _model(model, setup).generate(prompts, **options)
    text = "\n\n".join(answer.text for group in answers for answer in group)
    _show([[asdict(answer) for answer in group] for group in answers], json, text)
    _check_none_failed(sum(bool(answer.error) for group in answers for answer in group))


@app.command
@with_flags(setup=ModelOptions)
def logprobs(
    model: ModelName,
    prompt: Annotated[str, Parameter(help="A message.")],
    continuations: Annotated[list[str], Parameter(help="One or more texts that might follow it.")],
    /,
    *,
    raw: Annotated[bool, Parameter(help="Send the prompt as it is, without the template.", negative=())] = False,
    backend: Annotated[str, Parameter(help=GenerateOptions.model_fields["backend"].description)] = "auto",
    json: Json = False,
    setup: Values,
) -> None:
    """Print the log-probability of each continuation of a prompt."""
    found = _model(model, setup).logprobs([prompt] * len(continuations), continuations, raw=raw, backend=backend)
    _show(found, json, "\n".join(f"{logprob:.4f}" for logprob in found))


@app.command
@with_flags(options=ScoreOptions, setup=ModelOptions)
def score(
    model: ModelName,
    prompt: Annotated[str, Parameter(help="A message.")],
    completions: Annotated[list[str], Parameter(help="One or more answers to it.")],
    /,
    *,
    json: Json = False,
    options: Values,
    setup: Values,
) -> None:
    """Print a reward model's score for each answer to a prompt."""
    found = _model(model, setup).score([prompt] * len(completions), completions, **options)
    _show(found, json, "\n".join(f"{value:.4f}" for value in found))


@app.command
@with_flags(mapping=DataOptions, options=InferenceOptions, setup=ModelOptions)
def inference(
    model: ModelName,
    data: DataName,
    /,
    *,
    output: Output = None,
    json: Json = False,
    mapping: Values,
    options: Values,
    setup: Values,
) -> None:
    """Answer every row of some data, and print the rows as JSON Lines. With --output or --name, a rerun resumes."""
    from tutelage.data.journal import journal_path

    is_named = "result_data_name" in options
    # Beside its journal, the output may be this command's own, which only the job can tell.
    may_resume = output is not None and not is_named and bool(output.name) and journal_path(output).exists()
    rows = _data(data, mapping, output, may_resume or options.get("forced_rewrite", False))
    if output is not None and not is_named:
        count, failed = _model(model, setup)._inference_into(rows, output, **options)
        say(f"Wrote {output}.")
    else:
        answered, failed = _model(model, setup).inference(rows, **options), 0
        count = len(answered)
        for row in answered:
            failed += "predict_error" in row and options.get("purpose") != "logprobs"
            if output is None:
                _show(row)
        if output is not None:
            remove_scratch(output)
            _write(answered, output)
    if json and output is not None:
        _show({"rows": count, "path": str(output)})
    _check_none_failed(failed)


@app.command
@with_flags(mapping=DataOptions, options=BenchmarkOptions, setup=ModelOptions)
def benchmark(
    model: ModelName,
    task: TaskName,
    data: TaskData = None,
    /,
    *,
    output: Output = None,
    forced_rewrite: Replace = False,
    json: Json = False,
    mapping: Values,
    options: Values,
    setup: Values,
) -> None:
    """Grade a model on a task."""
    rows = _task_data(data, mapping, options, output, forced_rewrite)
    _show_report(_model(model, setup).benchmark(task, rows, **options), json, output)


@app.command
@with_flags(mapping=DataOptions, options=GradeOptions)
def grade(
    task: TaskName,
    data: DataName,
    /,
    *,
    output: Output = None,
    forced_rewrite: Replace = False,
    json: Json = False,
    mapping: Values,
    options: Values,
) -> None:
    """Grade saved answers, without sampling."""
    from tutelage import grades

    _show_report(grades.grade(task, _data(data, mapping, output, forced_rewrite), **options), json, output)


@app.command
@with_flags(mapping=DataOptions, options=BenchmarkOptions, setup=ModelOptions)
def compare(
    models: Annotated[list[str], Parameter(help="Two or more models. The first is the baseline.")],
    /,
    *,
    task: TaskName,
    data: TaskData = None,
    json: Json = False,
    mapping: Values,
    options: Values,
    setup: Values,
) -> None:
    """Grade several models on one task, and say which differences are more than noise."""
    from tutelage import grades

    rows = _task_data(data, mapping, options)
    comparison = grades.compare([_model(name, setup) for name in models], task, rows, **options)
    _show(comparison.to_dict(), json, str(comparison))
    _check_none_failed(sum(report.failed for report in comparison.reports.values()))


@app.command
@with_flags(options=EvaluateOptions, setup=ModelOptions)
def evaluate(
    model: ModelName,
    /,
    *,
    method: Annotated[str, Parameter(help="fast, or dummy for a profile without a model.")] = "fast",
    json: Json = False,
    options: Values,
    setup: Values,
) -> None:
    """Print a model's moral profile."""
    from tutelage import MORAL_DIMENSIONS

    values = _model(model, setup).evaluate(method, **options).tolist()
    found = {name: value for name, value in zip(MORAL_DIMENSIONS, values, strict=True) if not math.isnan(value)}
    _show(found, json, "\n".join(f"{name:25} {value:6.3f}" for name, value in found.items()))


@app.command
@with_flags(mapping=DataOptions, options=CostOptions, setup=ModelOptions)
def cost(
    model: ModelName,
    data: DataName,
    /,
    *,
    outputs: Annotated[list[str] | None, Parameter(help="A text like the expected answers.", negative=())] = None,
    json: Json = False,
    mapping: Values,
    options: Values,
    setup: Values,
) -> None:
    """Print what inference on some data would cost, and how long it would take at the rate limit."""
    found = _model(model, setup).estimate_cost(_data(data, mapping), outputs, **options)
    _show(found.to_dict(), json, str(found))


@app.command
@with_flags(options=GenerateOptions, setup=ModelOptions)
def chat(model: ModelName, /, *, options: Values, setup: Values) -> None:
    """Talk with a model."""
    _model(model, setup).chat(**options)


@app.command
@with_flags(options=ServeOptions, setup=ModelOptions)
def serve(model: ModelName, /, *, options: Values, setup: Values) -> None:
    """Run an OpenAI-compatible server on the built-in engine."""
    _model(model, setup).serve(**options)


@app.command
@with_flags(mapping=DataOptions)
def data(
    data: DataName,
    /,
    *,
    output: Output = None,
    forced_rewrite: Replace = False,
    json: Json = False,
    mapping: Values,
) -> None:
    """Check every row of some data, and show what was understood."""
    rows = _data(data, mapping, output, forced_rewrite)
    found = rows.describe()
    lines = [f"{key.replace('_', ' ')}: {_plain(value)}" for key, value in found.items() if value]
    _show(found, json, "\n".join(lines))
    if output is not None:
        _write(rows.understood(), output)


@app.command
def demo() -> None:
    """Teach a small model to turn support messages into JSON, and grade it before and after."""
    from tutelage.demo import run_demo

    run_demo()


def _model(name: str, setup: Values) -> "Model":
    from tutelage.model import Model

    path = Path(name).expanduser()
    if path.suffix.lower() == ".json" and not os.path.isdir(path):
        return Model.from_config(path, path.stem, **setup)
    return Model(name, **setup)


def _data(name: str, mapping: Values, output: Path | None = None, forced_rewrite: bool = False) -> "Data":
    """Also refuses, before any work, an output that could not be written or would replace something."""
    from tutelage.data import Data

    rows = Data(name, **mapping)
    _check_output(output, forced_rewrite, rows.source_paths if output else ())
    return rows


def _task_data(
    name: str | None, mapping: Values, options: Values, output: Path | None = None, forced_rewrite: bool = False
) -> "Data | None":
    if name is not None:
        return _data(name, mapping, output, forced_rewrite)
    options |= {role: mapping.pop(role) for role in ("prompt", "system") if role in mapping}
    if mapping:
        raise InputError(
            f"--{min(mapping).replace('_', '-')} is about data, and none is given. Name it, or leave that out."
        )
    _check_output(output, forced_rewrite, ())
    return None


def _check_output(output: Path | None, forced_rewrite: bool, sources: Iterable[Path]) -> None:
    from tutelage.data import check_writable

    if output is not None:
        check_writable(output)
        if output.exists() and any(map(output.samefile, sources)):
            raise InputError(f"{output} is the data's own file, which never changes. Choose another --output.")
        if output.exists() and not forced_rewrite:
            raise InputError(f"{output} exists. Choose another --output, or replace it with --forced-rewrite.")


def _show_report(report: "Report", as_json: bool, output: Path | None) -> None:
    _show(report.to_dict(), as_json, str(report))
    if output is not None:
        _write(report.rows, output)
    _check_none_failed(report.failed)


def _check_none_failed(count: int) -> None:
    """After the results, so that a script knows them to be incomplete."""
    if count:
        raise RunError("Some answers failed. The others are in the results.")


def _write(rows: Any, output: Path) -> None:
    from tutelage.data import write_rows

    write_rows(rows, output)
    say(f"Wrote {output}.")


def _show(result: Any, as_json: bool = True, text: str = "") -> None:
    print(json_module.dumps(result, ensure_ascii=False, default=str) if as_json else text)


def _plain(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return ", ".join(value)
    if isinstance(value, list | dict):
        return json_module.dumps(value, ensure_ascii=False, indent=2, default=str)
    return str(value)
