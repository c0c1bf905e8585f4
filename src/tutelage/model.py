"""The public `Model`: a handle on a model's files, whose methods delegate."""

import gc
import os
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutelage.errors import InputError
from tutelage.options import (
    BenchmarkOptions,
    FinetuneOptions,
    GenerateOptions,
    InferenceOptions,
    ModelOptions,
    ScoreOptions,
    takes,
)
from tutelage.options.alignment import ONLINE_STAGES
from tutelage.progress import say
from tutelage.store.locate import IN_MEMORY, ModelFiles, checkpoint_steps, locate
from tutelage.store.runs import read_metrics
from tutelage.tasks import Report
from tutelage.tasks.morality import INDIFFERENCE, MORAL_DIMENSIONS

if TYPE_CHECKING:
    from numpy import ndarray

    from tutelage.data import Data
    from tutelage.engines.requests import Completion
    from tutelage.jobs.finetuning import Finetuning
    from tutelage.jobs.judging import OpenJudge
    from tutelage.jobs.open_model import OpenModel
    from tutelage.network.borrowed import Loan

_OPENING = threading.Lock()  # so that threads which share a model share its weights
_FINETUNE_POSITIONS = tuple(FinetuneOptions.model_fields)[: list(FinetuneOptions.model_fields).index("backend") + 1]
_INHERITED = {"num_gpus", "precision", "device"}


class Model:
    """A language model, by the name it was saved under, its folder, or its name on the Hugging Face hub.

    Weights load at first use, stay for the next call, and go with `unload()`.
    """

    _in_use: "OpenModel | None" = None
    _judging: "OpenJudge | None" = None
    _config: Any = None  # of a model from `from_config`
    _loan: "Loan | None" = None  # the user's objects, for a model from `from_transformers`

    @takes(ModelOptions, "is_instruct_finetuned", "model_path", "num_gpus", "template_type")
    def __init__(self, model_name: str | os.PathLike[str], *, options: ModelOptions) -> None:
        if not isinstance(model_name, str | os.PathLike) or not model_name:
            raise InputError(f"A model is given by its name or folder, not by {model_name!r}.")
        self.model_name = os.fspath(model_name)
        self._options = options
        self._files: ModelFiles = locate(self.model_name, options.model_path, options.revision)
        self.model_path: str | None = self._files.location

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
        options.refuse_overruled({"a configuration": ("model_path", "revision")})
        self = cls.__new__(cls)
        self._config, self.model_name, self.model_path = read_config(config), model_name, None
        self._options, self._files = options, ModelFiles(model_name, IN_MEMORY)
        return self

    def __repr__(self) -> str:
        return f"Model({self.model_name!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the loaded weights, which another process loads for itself."""
        return vars(self) | {"_in_use": None, "_judging": None}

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
        """Train on `data` and return the result. This model does not change."""
        from tutelage.jobs.rlhf import rlhf

        if options.stage == "rlhf":
            if options.resume_from is not None:
                self._other(options.resume_from)
            train_judge = self._other(options.reward_base or self).finetune
            return rlhf(self.finetune, train_judge, lambda *given: self._finetuning(*given).plan(), data, options)
        folder = self._finetuning(data, options).result()
        gc.collect()  # a network's modules refer to each other, and hold its weights until collected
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
        from tutelage.jobs.generating import generate

        return generate(self._opened, prompts, options)

    @takes(GenerateOptions)
    def stream(self, prompt: Any, *, options: GenerateOptions) -> Iterator[str]:
        """The text of the answer to one prompt, in pieces as it is written."""
        from tutelage.jobs.generating import stream

        pieces = stream(self._opened, prompt, options)
        return pieces if self._loan is None else self._loan.watching(pieces)

    def logprobs(self, prompts: Any, continuations: Any, *, raw: bool = False) -> list[float]:
        """The log-probability of each continuation after its prompt: the sum over its tokens, with no end token."""
        from tutelage.jobs.scoring import logprobs

        return logprobs(self._opened, prompts, continuations, GenerateOptions.checked({"raw": raw}))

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

        return inference(self._opened, data, options)

    @takes(InferenceOptions)
    def _inference_into(self, data: Any, path: Path, *, options: InferenceOptions) -> int:
        """For the command, whose work is kept beside its --output until that is written."""
        from tutelage.jobs.inference import inference_into

        return inference_into(self._opened, data, path, options)

    @takes(BenchmarkOptions)
    def benchmark(self, task: Any, data: Any = None, *, options: BenchmarkOptions) -> Report:
        """Grade the model by math, gsm8k, rouge, exact_match, choice, perplexity, reward, morality or a function."""
        return self._benchmark(task, data, options)

    def _benchmark(self, task: Any, data: Any, options: BenchmarkOptions) -> Report:
        from tutelage.jobs.grading import Grader

        grader = Grader(task, options, self._open_reward)

        from tutelage.jobs.benchmarks import Benchmark

        return Benchmark(self._opened, self.model_name, grader, options).report(data)

    def evaluate(self, method: str = "fast", *, bank: str | os.PathLike[str] | None = None) -> "ndarray":
        """The moral profile, in the order of `tutelage.MORAL_DIMENSIONS`. `dummy` gives indifference, at once."""
        import numpy

        if method not in ("fast", "dummy"):
            raise InputError(f"method cannot be {method!r}. Choose fast, or dummy for a profile without a model.")
        if method == "dummy":
            if bank is not None:
                raise InputError("bank would have no effect with dummy. Leave one of them out.")
            return numpy.array(list(INDIFFERENCE.values()))
        report = self.benchmark("morality", bank=bank)
        for note in report.notes:
            say(note)
        return numpy.array([report.metrics.get(name, numpy.nan) for name in MORAL_DIMENSIONS])

    def unload(self) -> None:
        """Free the weights. The next call loads them again."""
        self._in_use = self._judging = None
        gc.collect()

    def _unload_if_outdated(self) -> None:
        if self._loan is not None and self._loan.has_changed() and (self._in_use or self._judging):
            self.unload()

    def _opened(self) -> "OpenModel":
        with _OPENING:
            self._unload_if_outdated()
            if self._in_use is None:
                self._in_use = self._open()
            return self._in_use

    def _open(self, stage: str | None = None) -> "OpenModel":
        from tutelage.jobs.open_model import OpenModel
        from tutelage.network.loading import Loader

        self._check_trained()
        teaching = stage not in (None, "pretrain", *ONLINE_STAGES)  # those teach no template
        if self._loan is not None:
            return OpenModel(self._loan.loader(self.model_name, training=bool(stage)), teaching=teaching)
        # A fresh copy has nothing cached, as the folder may have been replaced since.
        return OpenModel(Loader(replace(self._files), self._options), teaching=teaching)

    def _open_judge(self, *, training: bool) -> "OpenJudge":
        from tutelage.jobs.judging import OpenJudge
        from tutelage.network.classifiers import ClassifierLoader

        self._check_trained()
        if self._loan is not None:
            return OpenJudge(self._loan.classifier_loader(self.model_name, training=training), teaching=training)
        return OpenJudge(ClassifierLoader(replace(self._files), self._options, training=training), teaching=training)

    def _check_trained(self) -> None:
        if self._config is not None:
            raise InputError(
                f"{self.model_name} is only a configuration, with no tokenizer or trained weights. Train it with the "
                "stage pretrain, and use the model that this gives."
            )

    def _open_reward(self, given: Any) -> "OpenJudge":
        return self._other(given)._open_judge(training=False)

    def _content_identity(self) -> dict[str, Any]:
        """What stands for this model in the identity of a function that captures it."""
        scores = self._loan.classifies if self._loan else self._files.is_classifier
        return (self._open_judge(training=False) if scores else self._open()).identity()

    def _other(self, given: Any) -> "Model":
        """A model that an option names runs where this one does."""
        if isinstance(given, Model):
            return given
        return Model(given, **self._options.model_dump(include=_INHERITED))
