"""The public `Model`: a handle on a model's files, whose methods delegate."""

import copy
import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic import SecretStr

from tutelage.errors import InputError, RunError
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
from tutelage.options.alignment import ONLINE_STAGES
from tutelage.progress import counted, say
from tutelage.remote.cost import Cost
from tutelage.store.locate import IN_MEMORY, ModelFiles, checkpoint_steps, locate
from tutelage.store.runs import read_metrics
from tutelage.tasks import Report
from tutelage.tasks.morality import INDIFFERENCE, MORAL_DIMENSIONS

if TYPE_CHECKING:
    from numpy import ndarray

    from tutelage.data import Data
    from tutelage.engines.requests import Completion
    from tutelage.jobs.api_model import ApiModel
    from tutelage.jobs.finetuning import Finetuning
    from tutelage.jobs.judging import OpenJudge
    from tutelage.jobs.open_model import OpenModel
    from tutelage.network.borrowed import Loan

_OPENING = threading.Lock()  # so that threads which share a model share its weights
_FINETUNE_POSITIONS = tuple(FinetuneOptions.model_fields)[: list(FinetuneOptions.model_fields).index("backend") + 1]
_API = "openai:"
_OF_SERVERS = ("base_url", "api_key", "server_flags")
_INHERITED = {"num_gpus", "precision", "device"}


class Model:
    """A language model, by the name it was saved under, its folder, or its name on the hub, or `openai:NAME`.

    Weights load at first use, stay for the next call, and go with `unload()`.
    """

    spent = Cost()  # by this object's calls to an API model
    _is_api = False
    _in_use: "OpenModel | ApiModel | None" = None
    _judging: "OpenJudge | None" = None
    _config: Any = None  # of a model from `from_config`
    _loan: "Loan | None" = None  # the user's objects, for a model from `from_transformers`

    @takes(ModelOptions, "is_instruct_finetuned", "model_path", "num_gpus", "template_type")
    def __init__(self, model_name: str | os.PathLike[str], *, options: ModelOptions) -> None:
        if not isinstance(model_name, str | os.PathLike) or not model_name:
            raise InputError(f"A model is given by its name or folder, not by {model_name!r}.")
        self.model_name = os.fspath(model_name)
        self._options, self._is_api = options, self.model_name.startswith(_API)
        options.check_for(is_api=self._is_api)
        self.model_path: str | None = None
        if self.model_name == _API:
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
        from tutelage.network.borrowed import Loan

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

    def __repr__(self) -> str:
        return f"Model({self.model_name!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the loaded weights, which another process loads for itself, or a key that was passed."""
        keyless = self._options.model_copy(update={"api_key": self._options.api_key and SecretStr("")})
        return vars(self) | {"_in_use": None, "_judging": None, "_options": keyless}

    def __copy__(self) -> "Model":
        twin = type(self).__new__(type(self))
        vars(twin).update(self._state_with_key())
        return twin

    def _state_with_key(self) -> dict[str, Any]:
        return self.__getstate__() | {"_options": self._options}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        return twin

    @property
    def history(self) -> list[dict[str, Any]]:
        """The metrics of each step that trained this model."""
        return read_metrics(self._files.folder)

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
        from tutelage.jobs.spreading import trained

        # Ranks read the rows again.
        data = as_data(data) if isinstance(data, Iterator) else data
        if isinstance(options.eval_data, Iterator):
            options = options.model_copy(update={"eval_data": list(options.eval_data)})
        is_on_a_gpu = self._loan is not None and self._loan.model.device.type == "cuda"
        folder = trained(partial(self._finetuning, data), options, self._options, is_on_a_gpu)
        gc.collect()  # a network's modules refer to each other, and hold its weights until collected
        if not isinstance(folder, Path):
            return cast("Model", folder)
        kept = self._options.model_dump(include={*_INHERITED, "trust_remote_code"})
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

        with _OPENING:
            self._unload_if_outdated()
            self._judging = judge = self._judging or self._open_judge(training=False)
        return score(judge, prompts, completions, options)

    @takes(InferenceOptions, "result_data_name", "backend", "batch_size_multiplier_log2", "temperature")
    def inference(self, data: Any, *, options: InferenceOptions) -> "Data | list[dict[str, Any]]":
        """Each row of `data`, with the model's answer as `predict`, or with its `logprob`. A list gives a list."""
        from tutelage.jobs.inference import inference

        return inference(self._scoring if options.purpose == "logprobs" else self._opened, data, options)

    @takes(InferenceOptions)
    def _inference_into(self, data: Any, path: Path, *, options: InferenceOptions) -> tuple[int, int]:
        """For the command, whose work is kept beside its --output until that is written."""
        from tutelage.jobs.inference import inference_into

        return inference_into(self._scoring if options.purpose == "logprobs" else self._opened, data, path, options)

    @takes(BenchmarkOptions)
    def benchmark(self, task: Any, data: Any = None, *, options: BenchmarkOptions) -> Report:
        """Grade the model by math, gsm8k, rouge, exact_match, choice, perplexity, reward, morality or a function."""
        return self._benchmark(task, data, options)

    def _benchmark(self, task: Any, data: Any, options: BenchmarkOptions) -> Report:
        from tutelage.jobs.grading import Grader

        grader = Grader(task, options, self._open_reward)

        from tutelage.jobs.benchmarks import Benchmark

        return Benchmark(self._opened, self.model_name, grader, options, self._is_api).report(data)

    @takes(EvaluateOptions)
    def evaluate(self, method: str = "fast", *, options: EvaluateOptions) -> "ndarray":
        """The moral profile, in the order of `tutelage.MORAL_DIMENSIONS`. `dummy` gives indifference, at once."""
        import numpy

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

    def unload(self) -> None:
        """Free the weights, and stop a server that was started for them. The next call loads them again."""
        if self._in_use is not None:
            self._in_use.close()
        self._in_use = self._judging = None
        gc.collect()

    def _unload_if_outdated(self) -> None:
        if self._loan is not None and self._loan.has_changed() and (self._in_use or self._judging):
            self.unload()

    def _opened(self) -> "OpenModel | ApiModel":
        with _OPENING:
            self._unload_if_outdated()
            if self._in_use is None:
                self._in_use = self._open_api() if self._is_api else self._open()
            return self._in_use

    def _scoring(self) -> "OpenModel":
        if self._is_api:
            from tutelage.jobs.scoring import cannot_score

            raise cannot_score("logprobs")
        return cast("OpenModel", self._opened())

    def _open_api(self) -> "ApiModel":
        from tutelage.jobs.api_model import ApiModel

        def add(cost: Cost) -> None:
            with _OPENING:
                self.spent += cost

        return ApiModel(self.model_name.removeprefix(_API), self._options, add)

    def _open(self, stage: str | None = None) -> "OpenModel":
        from tutelage.jobs.open_model import OpenModel
        from tutelage.network.loading import Loader

        self._check_trained()
        teaching = stage not in (None, "pretrain", *ONLINE_STAGES)  # those teach no template
        name = None if stage else self.model_name
        if self._loan is not None:
            return OpenModel(self._loan.loader(self.model_name, training=bool(stage)), teaching=teaching, name=name)
        # A fresh copy has nothing cached, as the folder may have been replaced since.
        return OpenModel(Loader(replace(self._files), self._options), teaching=teaching, name=name)

    def _open_judge(self, *, training: bool) -> "OpenJudge":
        from tutelage.jobs.judging import OpenJudge
        from tutelage.network.classifiers import ClassifierLoader

        self._check_trained()
        if self._loan is not None:
            return OpenJudge(self._loan.classifier_loader(self.model_name, training=training), teaching=training)
        return OpenJudge(ClassifierLoader(replace(self._files), self._options, training=training), teaching=training)

    def _check_has_weights(self) -> None:
        if self._is_api:
            raise InputError(
                f"{self.model_name} is an API model, whose weights are not here. To learn from its answers, train "
                "another model on its inference; to grade with it, call it from a function."
            )

    def _check_trained(self) -> None:
        self._check_has_weights()
        if self._config is not None:
            raise InputError(
                f"{self.model_name} is only a configuration, with no tokenizer or trained weights. Train it with the "
                "stage pretrain, and use the model that this gives."
            )

    def _open_reward(self, given: Any) -> "OpenJudge":
        return self._other(given)._open_judge(training=False)

    def _content_identity(self) -> dict[str, Any]:
        """What stands for this model in the identity of a function that captures it."""
        return (self._opened() if self._is_api else self._open_as_it_is()).identity()

    def _open_as_it_is(self) -> "OpenModel | OpenJudge":
        self._check_trained()
        scores = self._loan.classifies if self._loan else self._files.is_classifier
        return self._open_judge(training=False) if scores else self._open()

    def _other(self, given: Any) -> "Model":
        """A model that an option names runs where this one does."""
        if isinstance(given, Model):
            return given
        return Model(given, **self._options.model_dump(include=_INHERITED))
