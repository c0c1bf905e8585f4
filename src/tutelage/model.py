"""The public `Model`: a handle on a model's files, whose methods delegate."""

import gc
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutelage.errors import InputError
from tutelage.options import BenchmarkOptions, FinetuneOptions, GenerateOptions, InferenceOptions, ModelOptions, takes
from tutelage.store.locate import checkpoint_steps, locate
from tutelage.store.runs import read_metrics
from tutelage.tasks import Report, get_task

if TYPE_CHECKING:
    from tutelage.data import Data
    from tutelage.engines.requests import Completion
    from tutelage.jobs.open_model import OpenModel

_FINETUNE_POSITIONS = tuple(FinetuneOptions.model_fields)[: list(FinetuneOptions.model_fields).index("backend") + 1]


class Model:
    """A language model, by the name it was saved under, its folder, or its name on the Hugging Face hub.

    Weights load at first use, stay for the next call, and go with `unload()`.
    """

    @takes(ModelOptions, "is_instruct_finetuned", "model_path", "num_gpus", "template_type")
    def __init__(self, model_name: str | os.PathLike[str], *, options: ModelOptions) -> None:
        if not isinstance(model_name, str | os.PathLike) or not model_name:
            raise InputError(f"A model is given by its name or folder, not by {model_name!r}.")
        self.model_name = os.fspath(model_name)
        self._options = options
        self._files = locate(self.model_name, options.model_path, options.revision)
        self.model_path = self._files.location

    def __repr__(self) -> str:
        return f"Model({self.model_name!r})"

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
        from tutelage.jobs.splits import Splits

        splits, earlier = Splits.of(data, options), options.resume_from
        extending = None if earlier is None else (earlier if isinstance(earlier, Model) else Model(earlier))._files

        from tutelage.jobs.finetuning import Finetuning

        self.unload()  # training loads its own copy
        folder: Path = Finetuning(self.model_name, self._open(training=True), splits, options, extending).result()
        gc.collect()  # a network's modules refer to each other, and hold its weights until collected
        kept = self._options.model_dump(include={"num_gpus", "precision", "device", "trust_remote_code"})
        return Model(folder.name, model_path=folder, **kept)

    @takes(GenerateOptions)
    def generate(self, prompts: Any, *, options: GenerateOptions) -> "list[list[Completion]]":
        """`n` completions for each prompt, which is a user's message or a list of messages."""
        from tutelage.jobs.generating import generate

        return generate(lambda: self._opened, prompts, options)

    @takes(InferenceOptions, "result_data_name", "backend", "batch_size_multiplier_log2", "temperature")
    def inference(self, data: Any, *, options: InferenceOptions) -> "Data | list[dict[str, Any]]":
        """Each row of `data`, with the model's answer as `predict`. A list gives a list."""
        from tutelage.jobs.inference import inference

        return inference(lambda: self._opened, data, options)

    @takes(BenchmarkOptions)
    def benchmark(self, task: str, data: Any = None, *, options: BenchmarkOptions) -> Report:
        """Grade the model's answers against those in `data`, by `rouge` or `exact_match`."""
        scorer = get_task(task)

        from tutelage.jobs.inference import benchmark

        return benchmark(lambda: self._opened, scorer, data, options)

    def unload(self) -> None:
        """Free the weights. The next call loads them again."""
        vars(self).pop("_opened", None)
        gc.collect()

    @cached_property
    def _opened(self) -> "OpenModel":
        return self._open(training=False)

    def _open(self, *, training: bool) -> "OpenModel":
        from tutelage.jobs.open_model import OpenModel
        from tutelage.network.loading import Loader

        # A fresh copy has nothing cached, as the folder may have been replaced since.
        return OpenModel(Loader(replace(self._files), self._options), training=training)
