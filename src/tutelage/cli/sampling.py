"""The commands that sample and score."""

from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from tutelage.cli.flags import with_flags
from tutelage.cli.shared import (
    DataName,
    Json,
    ModelName,
    Output,
    Values,
    check_none_failed,
    open_data,
    open_model,
    show,
    write,
)
from tutelage.errors import InputError
from tutelage.files import remove_scratch
from tutelage.options import (
    CostOptions,
    DataOptions,
    GenerateOptions,
    InferenceOptions,
    ModelOptions,
    ScoreOptions,
    ServeOptions,
)
from tutelage.progress import printable, say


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
    if stream:
        if json or len(prompts) > 1:
            raise InputError("--stream prints the text of one answer. Give one prompt, and leave out --json.")
        for piece in open_model(model, setup).stream(prompts[0], **options):
            print(printable(piece), end="", flush=True)
        print()
        return
    if options.get("logprobs") and not json:
        raise InputError("--logprobs are printed with --json only. Add it.")
    answers = open_model(model, setup).generate(prompts, **options)
    text = "\n\n".join(answer.text for group in answers for answer in group)
    show([[asdict(answer) for answer in group] for group in answers], json, text)
    check_none_failed(sum(bool(answer.error) for group in answers for answer in group))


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
    found = open_model(model, setup).logprobs([prompt] * len(continuations), continuations, raw=raw, backend=backend)
    show(found, json, "\n".join(f"{logprob:.4f}" for logprob in found))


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
    found = open_model(model, setup).score([prompt] * len(completions), completions, **options)
    show(found, json, "\n".join(f"{value:.4f}" for value in found))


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
    from tutelage.data.journal import journal_path

    is_named = "result_data_name" in options
    # Beside its journal, the output may be this command's own, which only the job can tell.
    may_resume = output is not None and not is_named and bool(output.name) and journal_path(output).exists()
    rows = open_data(data, mapping, output, may_resume or options.get("forced_rewrite", False))
    if output is not None and not is_named:
        count, failed = open_model(model, setup)._inference_into(rows, output, **options)
        say(f"Wrote {output}.")
    else:
        answered, failed = open_model(model, setup).inference(rows, **options), 0
        count = len(answered)
        for row in answered:
            failed += "predict_error" in row and options.get("purpose") != "logprobs"
            if output is None:
                show(row)
        if output is not None:
            remove_scratch(output)
            write(answered, output)
    if json and output is not None:
        show({"rows": count, "path": str(output)})
    check_none_failed(failed)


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
    found = open_model(model, setup).estimate_cost(open_data(data, mapping), outputs, **options)
    show(found.to_dict(), json, str(found))


@with_flags(options=GenerateOptions, setup=ModelOptions)
def chat(model: ModelName, /, *, options: Values, setup: Values) -> None:
    open_model(model, setup).chat(**options)


@with_flags(options=ServeOptions, setup=ModelOptions)
def serve(model: ModelName, /, *, options: Values, setup: Values) -> None:
    open_model(model, setup).serve(**options)
