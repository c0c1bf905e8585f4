"""What each kind of step does. While the recipe is checked, each stops before its work."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from tutelage import grades
from tutelage.data import Data, check_writable, write_rows
from tutelage.errors import InputError
from tutelage.export.destinations import check_apart, checked_path
from tutelage.files import check_name, output_root
from tutelage.model import PLACEMENT, Model
from tutelage.options import (
    BenchmarkOptions,
    DataOptions,
    ExportOptions,
    FinetuneOptions,
    InferenceOptions,
    ModelOptions,
    RowsOptions,
)
from tutelage.pages import check_page
from tutelage.places import places
from tutelage.recipes.context import OPENING, ROLES, Context, Kind, ToCome
from tutelage.store.manifest import name_for
from tutelage.tasks import TASKS, get_task
from tutelage.tasks.morality.bank import read_bank

_WRITER: Kind = "a language model"
_JUDGE: Kind = "a reward model"
_STAGES = get_args(FinetuneOptions.model_fields["stage"].annotation)


def _data(context: Context) -> Any:
    own, mapping, given = context.fields(["from"], [], DataOptions, RowsOptions)
    options = RowsOptions.checked(given)
    DataOptions.checked(mapping)
    change = options.transform and _function(options.transform)
    opening = {name: mapping.pop(name) for name in mapping.keys() & OPENING}
    data = context.data(own["from"], opening | ({} if change else mapping))
    if isinstance(data, ToCome):
        return (data, data) if options.hold_out else data
    if any(map(data.has_split, ROLES)) and (options.start or options.end or options.hold_out):
        raise InputError(f"{data.data_name} has splits. Name the one to take rows from, as in split: train.")
    data = data[options.start : options.end] if options.start or options.end else data
    if change:
        data = data.transform(change).with_fields(**mapping)
    data = data.usable() if options.drop_unusable else data
    return data.split(options.hold_out, options.seed) if options.hold_out else data


def _finetune(context: Context) -> Any:
    own, mapping, given, setup = context.fields(["model", "data"], ["name"], DataOptions, FinetuneOptions, ModelOptions)
    if (stage := context.step.values["do"]) != "finetune" and given.setdefault("stage", stage) != stage:
        raise InputError(f"do is {stage}, and stage is {given['stage']}. Leave stage out.")
    if given.get("dry_run"):
        raise InputError("dry_run gives no model for later steps. Check the recipe with --dry-run instead.")
    given["result_model_name"] = context.result_name(own.get("name", given.get("result_model_name")))
    options = FinetuneOptions.checked(given)
    kinds = (_WRITER, _JUDGE) if options.stage == "reward" else (_WRITER,)
    model, data = context.model(own["model"], setup, *kinds), context.data(own["data"], mapping)
    for field in given.keys() & {"eval_data", "ppo_data"}:
        given[field] = _rows(context, given[field])
    for field in given.keys() & {"reward_base", "resume_from"}:
        given[field] = context.model(given[field], _shared(setup), _WRITER, _JUDGE)
    if isinstance(other := context.earlier(given.get("vocab_type"), _WRITER), Model):
        given["vocab_type"] = other.model_path
    given |= _reward(context, given, setup)
    if not context.is_checking:
        return model.finetune(data, **given)

    from tutelage.training.trackers import check_installed

    name_for(name := given["result_model_name"], {})
    if "{id}" not in name:
        context.reserve(Path(options.output_dir or output_root() / "training_results", name).expanduser())
    check_installed(options.log_with)
    if options.eval_task:
        get_task(options.eval_task)
    if isinstance(model, ToCome) or (model._config is not None and options.stage == "pretrain"):
        config = context.config_of(model)
    else:
        opened = model._open_judge(training=True) if options.stage == "reward" else model._open(options.stage)
        config = opened.loader.config
    if isinstance(data, Data) and options.stage != "pretrain":
        deque(data.part("train").for_stage("reward" if options.stage == "rlhf" else options.stage), 0)
    elif isinstance(data, Data):
        next(iter(data.part("train").corpus(options.document_separator)), None)
    return ToCome(_JUDGE if options.stage == "reward" else _WRITER, config)


def _inference(context: Context) -> Any:
    own, given, mapping, setup = context.fields(
        ["model", "data"], ["name", "output"], InferenceOptions, DataOptions, ModelOptions
    )
    given["result_data_name"] = context.result_name(own.get("name", given.get("result_data_name")))
    name_for(InferenceOptions.checked(given).result_data_name or "", {})
    model, data = context.model(own["model"], setup, _WRITER), context.data(own["data"], mapping)
    if context.is_checking and isinstance(data, Data):
        deque(data.part("test").openings(), 0)
    answered = ToCome("data") if context.is_checking else model.inference(data, **given)
    _write_rows(context, own.get("output"), lambda: answered)
    return answered


def _benchmark(context: Context) -> Any:
    is_one = context.step.values["do"] == "benchmark"
    own, given, mapping, setup = context.fields(
        ["model" if is_one else "models", "task"],
        ["data", *["output"] * is_one],
        BenchmarkOptions,
        DataOptions,
        ModelOptions,
    )
    if not is_one and (not isinstance(own["models"], list) or len(own["models"]) < 2):
        raise InputError("models must list two or more, as in [base, tuned]. The first is the baseline.")
    models = [context.model(each, setup, _WRITER) for each in ([own["model"]] if is_one else own["models"])]
    if mapping and "data" not in own:
        raise InputError(f"{min(mapping)} is about data, and none is given. Name it, or leave that out.")
    mapping |= {"prompt": given.pop("prompt")} if "prompt" in given and "data" in own else {}
    data = context.data(own["data"], mapping) if "data" in own else None
    given |= {"shots": _rows(context, given["shots"])} if isinstance(given.get("shots"), str) else {}
    given |= _reward(context, given, setup)
    options = BenchmarkOptions.checked(given)
    result: Any
    if context.is_checking:
        _check_benchmark(own["task"], data, options)
        result = ToCome("scores")
    elif is_one:
        result = models[0]._benchmark(own["task"], data, options, reuses=True)
    else:
        result = grades.comparison(models, own["task"], data, options, reuses=True)
    _write_rows(context, own.get("output"), lambda: result.rows)
    return result


def _check_benchmark(task: Any, data: Any, options: BenchmarkOptions) -> None:
    from tutelage.jobs.grading import Grader, check_data_is_given, choices_of
    from tutelage.jobs.questions import Questions

    if options.reward is not None:  # which has been checked, and may be still to come
        options = options.model_copy(update={"reward": _function, "reward_label": None, "reward_input": None})
    grader = Grader(task, options, lambda given: given)
    check_data_is_given(grader, data)
    if grader.kind == "morality" and str(options.bank).casefold() != "progressgym":  # which would be downloaded
        read_bank(options.bank)
    if isinstance(data, Data) and grader.kind != "perplexity" and not isinstance(options.shots, ToCome):
        rows = Questions.of(data, options, grader.kind == "math").data
        for chat in rows.prompts():
            choices_of(chat, rows, options) if grader.kind == "choice" else grader.references(chat)


def _export(context: Context) -> Any:
    own, given, setup = context.fields(["model", "path"], [], ExportOptions, ModelOptions)
    options, model = ExportOptions.checked(given), context.model(own["model"], setup, _WRITER, _JUDGE)
    with context.replacing(path := checked_path(own["path"], options), options.forced_rewrite):
        if not context.is_checking:
            return model.export(path, **given | {"forced_rewrite": True})

        from tutelage.jobs.exporting import check_exportable

        check_exportable(context.config_of(model), _kind(model) == _JUDGE, setup.get("precision", "auto"), options)
        if isinstance(model, Model):
            check_apart(path, model._files)
        return ToCome("a file")


def _save(context: Context) -> Any:
    (own,) = context.fields(["model", "name"], ["forced_rewrite"])
    model, name = context.model(own["model"], {}, _WRITER, _JUDGE), check_name(str(own["name"]))
    with context.replacing(places().model_save_path / name, own.get("forced_rewrite") is True):
        if context.is_checking:
            return ToCome(_kind(model), context.config_of(model))
        return model.save_permanent(name, forced_rewrite=True)


def _kind(model: Model | ToCome) -> Kind:
    return model.kind if isinstance(model, ToCome) else _JUDGE if model._files.is_classifier else _WRITER


def _report(context: Context) -> Any:
    (own,) = context.fields(["of"], ["path"])
    subjects = [
        context.earlier(each, _WRITER, _JUDGE, "scores") or context.model(each, {})
        for each in (own["of"] if isinstance(own["of"], list) else [own["of"]])
    ]
    path = (
        check_page(_path(own["path"]), False)
        if "path" in own
        else output_root() / "reports" / f"{context.name}-{context.step.name}.html"
    )
    return ToCome("a file") if context.is_checking else grades.report(subjects, path)


def _reward(context: Context, given: dict[str, Any], setup: dict[str, Any]) -> dict[str, Any]:
    from tutelage.jobs.grading import names_function
    from tutelage.jobs.rewards import weighted

    def opened(reward: Any) -> Any:
        if isinstance(reward, str) and reward in TASKS and context.kinds.get(reward) != _JUDGE:
            return reward
        return _function(reward) if names_function(reward) else context.model(reward, _shared(setup), _JUDGE)

    if "reward" not in given:
        return {}
    return {"reward": [(opened(reward), weight) for reward, weight in weighted(given["reward"])]}


def _rows(context: Context, given: Any) -> Any:
    """A file stays a path, which is read with the mapping of the step's own data."""
    if (found := context.earlier(given, "data")) is None and context.is_checking:
        context.data(given, {})
    return given if found is None else found


def _write_rows(context: Context, output: Any, rows: Callable[[], Any]) -> None:
    if output is not None:
        check_writable(path := _path(output))
        with context.replacing(path):
            if not context.is_checking:
                write_rows(rows(), path)


def _function(given: str) -> Any:
    from tutelage.jobs.functions import load_function

    file, _, name = given.rpartition(":")
    return load_function(file or name, name)


def _path(given: Any) -> Path:
    if not isinstance(given, str) or not given.strip():
        raise InputError(f"{given!r} is not a path. Put it in quotes.")
    return Path(given).expanduser()


def _shared(setup: dict[str, Any]) -> dict[str, Any]:
    """A model that an option names runs where the step's own does."""
    return {name: value for name, value in setup.items() if name in PLACEMENT}


DOINGS: dict[str, Callable[[Context], Any]] = {
    "data": _data,
    **dict.fromkeys([*_STAGES, "finetune"], _finetune),
    "inference": _inference,
    **dict.fromkeys(["benchmark", "compare"], _benchmark),
    "export": _export,
    "save": _save,
    "report": _report,
}
