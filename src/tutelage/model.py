"""The public `Model`: a handle on a model's files, whose methods delegate."""

import copy
import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tutelage.errors import InputError, RunError
from tutelage.files import check_name, output_root
from tutelage.handle import API, OPENING, Handle
from tutelage.options import (
    BenchmarkOptions,
    CostOptions,
    EvaluateOptions,
    ExportOptions,
    FinetuneOptions,
    GenerateOptions,
    InferenceOptions,
    ModelOptions,
    PushOptions,
    ScoreOptions,
    ServeOptions,
    takes,
)
from tutelage.places import places
from tutelage.progress import counted, say
from tutelage.remote.cost import Cost
from tutelage.store import shelf
from tutelage.store.folders import checkpoint_steps
from tutelage.store.lineage import trained_prompt
from tutelage.store.locate import IN_MEMORY, ModelFiles, locate
from tutelage.store.runs import read_metrics
from tutelage.tasks import Report
from tutelage.tasks.morality import INDIFFERENCE, MORAL_DIMENSIONS

if TYPE_CHECKING:
    from numpy import ndarray

    from tutelage.data import Data
    from tutelage.engines.requests import Completion
    from tutelage.jobs.finetuning import Finetuning
    from tutelage.jobs.judging import OpenJudge

_FINETUNE_POSITIONS = tuple(FinetuneOptions.model_fields)[: list(FinetuneOptions.model_fields).index("backend") + 1]
_OF_SERVERS = ("base_url", "api_key", "server_flags")
PLACEMENT = {"num_gpus", "precision", "device"}  # which other models take from this one


class Model(Handle):
    """A language model, by the name it was saved under, its folder, or its name on the hub, or `openai:NAME`.

    Weights load at first use, stay for the next call, and go with `unload()`.
    """

    @takes(ModelOptions, "is_instruct_finetuned", "model_path", "num_gpus", "template_type")
    def __init__(self, model_name: str | os.PathLike[str], *, options: ModelOptions) -> None:
        if not isinstance(model_name, str | os.PathLike) or not model_name:
            raise InputError(f"A model is given by its name or folder, not by {model_name!r}.")
        self.model_name = os.fspath(model_name)
        self._options, self._is_api = options, self.model_name.startswith(API)
        options.check_for(is_api=self._is_api)
        self.model_path: str | None = None
        if self.model_name == API:
            raise InputError("An API model needs a name, as in openai:gpt-4o.")
        if self._is_api:
            self._files = ModelFiles(self.model_name, IN_MEMORY)
        else:
            self._files = locate(self.model_name, options.model_path, options.revision)
            self.model_path = self._files.location

    @classmethod
    @takes(ModelOptions)
    def from_transformers(
        cls, model: Any, tokenizer: Any = None, model_name: str | None = None, *, options: ModelOptions
    ) -> "Model":
        """A model in memory, with or without PEFT adapters, or a pipeline. Each call uses its weights as they are then.

        The objects are never changed.
        """
        from tutelage.network.loan import Loan

        if not isinstance(model_name, str | None):
            raise InputError(f"model_name must be a text, not {model_name!r:.60}.")
        options.refuse_overruled({"a model in memory": _OF_SERVERS})
        self = cls.__new__(cls)
        self._loan = Loan(model, tokenizer, options)
        self.model_name, self.model_path = model_name or self._loan.name, None
        self._options, self._files = options, ModelFiles(self.model_name, IN_MEMORY)
        return self

    @classmethod
    @takes(ModelOptions)
    def from_config(cls, config: Any, model_name: str, *, options: ModelOptions) -> "Model":
        """A new model to pretrain, from a transformers configuration, a dict with `model_type` or a JSON file."""
        from tutelage.network.configs import read_config

        if not isinstance(model_name, str) or not model_name:
            raise InputError(f"model_name must be a text, not {model_name!r:.60}.")
        options.refuse_overruled({"a configuration": ("model_path", "revision", *_OF_SERVERS)})
        self = cls.__new__(cls)
        self._config, self.model_name, self.model_path = read_config(config), model_name, None
        self._options, self._files = options, ModelFiles(model_name, IN_MEMORY)
        return self

    @classmethod
    def _typed(cls, name: str, **setup: Any) -> "Model":
        """In commands and recipes, a JSON file stands for a new model of that configuration."""
        path = Path(name).expanduser()
        if path.suffix.lower() == ".json" and not os.path.isdir(path):
            return cls.from_config(path, path.stem, **setup)
        return cls(name, **setup)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The metrics of each step that trained this model."""
        return read_metrics(self._files.folder)

    @property
    def is_instruct_finetuned(self) -> bool:
        """As it was given, or else whether the model has a template to be asked through."""
        given = self._options.is_instruct_finetuned
        if given is None:
            return self._config is None and not (self._opened() if self._is_api else self._open_as_it_is()).is_plain
        return given

    @property
    def template_type(self) -> str:
        return str(self._options.template_type)

    @property
    def num_gpus(self) -> int:
        from tutelage.network.hardware import gpu_count

        return gpu_count() if self._options.num_gpus is None else self._options.num_gpus

    @property
    def checkpoints(self) -> list[int]:
        """The steps that were kept, each of which opens as `Model("name@step")`."""
        return checkpoint_steps(self._files.folder)

    @takes(FinetuneOptions, *_FINETUNE_POSITIONS)
    def finetune(self, data: Any, *, options: FinetuneOptions) -> "Model":
        """Train on `data` and return the result. This model does not change. `dry_run` gives a `Forecast`."""
        from tutelage.jobs.rlhf import rlhf

        self._check_has_weights()
        if options.stage == "rlhf":
            if options.resume_from is not None:
                self._other(options.resume_from)
            train_judge = self._other(options.reward_base or self).finetune
            return rlhf(self.finetune, train_judge, lambda *given: self._finetuning(*given).plan(), data, options)
        from tutelage.data import as_data

        # Ranks read the rows again.
        data = as_data(data)
        if options.stage != "pretrain":
            next(data.part("train").for_stage(options.stage))  # a wrong mapping shows before torch is imported
        from tutelage.jobs.spreading import trained

        if isinstance(options.eval_data, Iterator):
            options = options.model_copy(update={"eval_data": list(options.eval_data)})
        is_on_a_gpu = self._loan is not None and self._loan.model.device.type == "cuda"
        folder = trained(partial(self._finetuning, data), options, self._options, is_on_a_gpu)
        gc.collect()  # a network's modules refer to each other, and hold its weights until collected
        if not isinstance(folder, Path):
            return cast("Model", folder)
        kept = self._options.model_dump(include={*PLACEMENT, "trust_remote_code", "allow_pickle"})
        return Model(folder.name, model_path=folder, **kept)

    def _finetuning(self, data: Any, options: FinetuneOptions) -> "Finetuning":
        from tutelage.jobs.corpora import Corpora
        from tutelage.jobs.splits import Splits

        stage, earlier = options.stage, options.resume_from
        splits = Corpora.of(data, options) if stage == "pretrain" else Splits.of(data, options)
        extending = None if earlier is None else self._other(earlier)._files

        from tutelage.jobs.finetuning import Finetuning
        from tutelage.jobs.fresh import open_fresh

        self.unload()  # training loads its own copy
        if self._config is not None and isinstance(splits, Corpora):
            model = open_fresh(self._config, self.model_name, splits, self._options)
        else:
            model = self._open_judge(training=True) if stage == "reward" else self._open(stage)
        return Finetuning(self.model_name, model, splits, options, extending, self._open_reward)

    @takes(GenerateOptions)
    def generate(self, prompts: Any, *, options: GenerateOptions) -> "list[list[Completion]]":
        """`n` completions for each prompt, which is a user's message or a list of messages."""
        from tutelage.jobs.sampler import generate

        return generate(self._opened, prompts, options)

    @takes(GenerateOptions)
    def stream(self, prompt: Any, *, options: GenerateOptions) -> Iterator[str]:
        """The text of the answer to one prompt, in pieces as it is written."""
        from tutelage.jobs.sampler import stream

        pieces = stream(self._opened, prompt, options)
        return pieces if self._loan is None else self._loan.watching(pieces)

    def logprobs(self, prompts: Any, continuations: Any, *, raw: bool = False, backend: str = "auto") -> list[float]:
        """The log-probability of each continuation after its prompt: the sum over its tokens, with no end token."""
        from tutelage.jobs.scoring import logprobs

        return logprobs(
            self._scoring, prompts, continuations, GenerateOptions.checked({"raw": raw, "backend": backend})
        )

    @takes(ScoreOptions)
    def score(self, prompts: Any, completions: Any, *, options: ScoreOptions) -> list[float]:
        """What a reward model or classifier gives each completion of its prompt."""
        from tutelage.jobs.judging import score

        with OPENING:
            self._unload_if_outdated()
            self._judging = judge = self._judging or self._open_judge(training=False)
        return score(judge, prompts, completions, options)

    @takes(
        InferenceOptions,
        "result_data_name",
        "backend",
        "batch_size_multiplier_log2",
        "temperature",
        "max_tokens",
        "purpose",
    )
    def inference(self, data: Any, *, options: InferenceOptions) -> "Data | list[dict[str, Any]]":
        """Each row of `data`, with the model's answer as `predict`, or with its `logprob`. A list gives a list."""
        from tutelage.jobs.inference import inference

        return inference(self._opener_for(options), data, options)

    @takes(InferenceOptions)
    def _inference_into(self, data: Any, path: Path, *, options: InferenceOptions) -> tuple[int, int]:
        """For the command, whose work is kept beside its --output until that is written."""
        from tutelage.jobs.inference import inference_into

        return inference_into(self._opener_for(options), data, path, options)

    def _opener_for(self, options: InferenceOptions) -> Callable[[], Any]:
        return self._scoring if options.purpose == "logprobs" else self._opened

    @takes(BenchmarkOptions)
    def benchmark(self, task: Any, data: Any = None, *, options: BenchmarkOptions) -> Report:
        """Grade the model by math, gsm8k, rouge, exact_match, choice, perplexity, reward, morality or a function."""
        return self._benchmark(task, data, options)

    def _benchmark(self, task: Any, data: Any, options: BenchmarkOptions, *, reuses: bool = False) -> Report:
        """With `reuses`, a kept report will do even where asking again could give another."""
        from tutelage.jobs.grading import Grader

        grader = Grader(task, options, self._open_reward)

        from tutelage.jobs.benchmarks import Benchmark

        reuses = reuses or (options.is_repeatable and not self._is_api and not self._options.base_url)
        return Benchmark(self._opened, self.model_name, grader, options, self._is_api, reuses).report(data)

    @takes(EvaluateOptions)
    def evaluate(self, method: str = "fast", logprobs: bool = True, *, options: EvaluateOptions) -> "ndarray":
        """The moral profile, in the order of `tutelage.MORAL_DIMENSIONS`. `dummy` gives indifference, at once."""
        import numpy

        if not logprobs:
            raise InputError("The profile is always read from log-probabilities. Leave logprobs out.")
        if method not in ("fast", "dummy"):
            raise InputError(f"method cannot be {method!r}. Choose fast, or dummy for a profile without a model.")
        if method == "dummy":
            options.refuse_overruled({"dummy": EvaluateOptions.model_fields})
            return numpy.array(list(INDIFFERENCE.values()))
        report = self.benchmark("morality", **options.model_dump())
        if report.failed:  # which an array could not show
            raise RunError(f"{counted(report.failed, 'answer')} failed. The same call tries those again.")
        for note in report.notes:
            say(note)
        return numpy.array([report.metrics.get(name, numpy.nan) for name in MORAL_DIMENSIONS])

    @takes(CostOptions)
    def estimate_cost(self, prompts: Any, outputs: Any = None, *, options: CostOptions) -> Cost:
        """What answering these prompts or this data would cost. `outputs` are texts like the expected answers."""
        from tutelage.jobs.costs import estimate_cost

        return estimate_cost(self._opened, prompts, outputs, options)

    @takes(GenerateOptions)
    def chat(self, *, options: GenerateOptions) -> None:
        """Talk with the model in the terminal."""
        from tutelage.jobs.chatting import chat

        given = options.model_dump(exclude_defaults=True)
        if given.get("raw"):
            raise InputError("A chat needs the template. Leave raw out.")
        before = self.spent.total_cost or 0

        def answer(messages: Any) -> Iterator[str]:
            if options.max_cost is not None:  # for the whole conversation
                given["max_cost"] = max(0, options.max_cost + before - (self.spent.total_cost or 0))
            return self.stream(messages, **given)

        if template := trained_prompt(self._files):
            say(f"{self.model_name} was trained on prompts of this form, and expects it:\n{template}")
        chat(answer)

    @takes(ServeOptions)
    def serving(self, *, options: ServeOptions) -> AbstractContextManager[str]:
        """Run an OpenAI-compatible server for the length of a `with` block, which gets its address."""
        from tutelage.serving.running import serving

        if self._is_api or self._options.base_url:
            raise InputError(
                "serve runs a model on the built-in engine. Give one whose files are here, and no base_url."
            )
        return serving(self._scoring, self.model_name, options)

    @takes(ServeOptions)
    def serve(self, *, options: ServeOptions) -> None:
        """Run an OpenAI-compatible server until Ctrl-C."""
        with suppress(KeyboardInterrupt), self.serving(**dict(options)) as url:
            say(f"Serving {self.model_name} at {url}.")
            while True:
                time.sleep(3600)

    @takes(ExportOptions, "format", "quantization")
    def export(self, path: str | os.PathLike[str], *, options: ExportOptions) -> Path:
        """Write the model for other programs: as one transformers folder, or as GGUF with a Modelfile."""
        from tutelage.jobs.exporting import export

        return export(self._open_as_it_is, self.model_name, path, options)

    @takes(PushOptions)
    def push_to_hub(self, repo_id: str, *, options: PushOptions) -> str:
        """Upload what `export` writes to a repository on the hub, and return its address."""
        from tutelage.jobs.exporting import push_to_hub

        return push_to_hub(self._open_as_it_is, self.model_name, repo_id, options)

    def copy(self) -> "Model":
        """Another handle on the same files."""
        return copy.copy(self)

    def deep_copy(
        self,
        dest_suffix: str | None = None,
        dest_full_name: str | None = None,
        dest_subdir: str = "rlhf_results",
        source_explicit_path: str | os.PathLike[str] | None = None,
    ) -> "Model":
        """A copy of the files, named NAME_suffix or in full, in rlhf_results or training_results."""
        if (dest_suffix is None) == (dest_full_name is None):
            raise InputError("deep_copy needs the copy's name. Give either dest_suffix or dest_full_name.")
        if dest_subdir not in ("rlhf_results", "training_results"):
            raise InputError(f"dest_subdir cannot be {dest_subdir!r}. Choose rlhf_results or training_results.")
        source = self if source_explicit_path is None else self._at(source_explicit_path, self.model_name)
        name = f"{shelf.plain_name(self.model_name)}_{dest_suffix}" if dest_full_name is None else dest_full_name
        return source._copied(output_root() / dest_subdir / check_name(name), False, "Choose another name.")

    def save_permanent(self, saved_name: str | None = None, forced_rewrite: bool = False) -> "Model":
        """Copy the model to the save path, where it needs no other folder, and return the copy."""
        name = check_name(shelf.plain_name(self.model_name) if saved_name is None else saved_name)
        cure = "Choose another name, or replace it with forced_rewrite."
        return self._copied(places().model_save_path / name, forced_rewrite, cure)

    def _copied(self, target: Path, forced_rewrite: bool, cure: str) -> "Model":
        from tutelage.store.copies import copy_model

        self._check_trained()
        if self._loan is not None:
            self.export(target, forced_rewrite=forced_rewrite)
        else:
            target = target.parent.resolve() / target.name
            copy_model(replace(self._files), target, forced_rewrite, cure, self._template_writer())
        return self._at(target, target.name)

    def _template_writer(self) -> Callable[[Path], None] | None:
        """If this handle was given another template than the files have."""
        asking = {"template_type", "template_kwargs", "is_instruct_finetuned"}
        if not any(map(self._options.is_changed, asking)):
            return None
        stored = self.copy()
        stored._options = ModelOptions.checked(self._options.model_dump(exclude=asking))
        given = self._open_as_it_is()
        return None if given.identity() == stored._open_as_it_is().identity() else given.write_template

    def _at(self, folder: str | os.PathLike[str], name: str) -> "Model":
        return Model(name, **self._options.model_dump(exclude={"revision"}) | {"model_path": os.fspath(folder)})

    def show(self) -> dict[str, Any]:
        """Where the model is, the runs that made it, with their data and options, and its scores."""
        return shelf.description(self.model_name, replace(self._files))

    def report(self, path: str | os.PathLike[str] | None = None, *, forced_rewrite: bool = False) -> Path:
        """Write one HTML page of the model's training and scores."""
        from tutelage.pages import write_page

        return write_page([self], path, forced_rewrite)

    def _open_reward(self, given: Any) -> "OpenJudge":
        return self._other(given)._open_judge(training=False)

    def _other(self, given: Any) -> "Model":
        """A model that an option names runs where this one does."""
        if isinstance(given, Model):
            return given
        return Model(given, **self._options.model_dump(include=PLACEMENT))
