"""Loaders for a model in memory, with its adapters merged into copies of their layers."""

import copy
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from filelock import FileLock
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification
from transformers.models.auto import modeling_auto

from tutelage.errors import InputError
from tutelage.files import atomic, remove_scratch, writing
from tutelage.network.classifiers import ClassifierLoader
from tutelage.network.families import auto_class, note_if_untied, quiet
from tutelage.network.loading import Loader
from tutelage.network.loan import ADAPTED, Loan, content, is_classifier, unsaved
from tutelage.progress import say
from tutelage.store.locate import IN_MEMORY, ModelFiles


@dataclass(frozen=True)
class _BorrowedFiles(ModelFiles):
    loan: Any = None

    @property
    def is_classifier(self) -> bool:
        return self.loan.classifies

    @cached_property
    def fingerprint(self) -> str:
        return self.loan.digest(content)


class BorrowedLoader(Loader):
    """Builds modules of its own around the user's tensors, or around copies of them where training would write."""

    def __init__(self, loan: Loan, name: str, *, shares: bool, **more: Any) -> None:
        self._loan, self.weights_in_memory, options = loan, shares, loan.options
        config = copy.deepcopy(loan.model.config)
        config.dtype, config.architectures = loan.model.dtype, [type(loan.model).__name__]
        with tempfile.TemporaryDirectory() as folder, quiet():  # so that it is read and checked as any other is
            config.to_json_file(Path(folder, "config.json"))
            super().__init__(ModelFiles(folder, Path(folder)), options, **more)
            self._their_config = AutoConfig.from_pretrained(**self._source(self.files))  # a reward model's differs
        self.config.name_or_path = self._their_config.name_or_path = ""
        self.files = _BorrowedFiles(name, IN_MEMORY, loan=loan)

    def tokenizer(self) -> Any:
        return copy.deepcopy(self._loan.tokenizer)

    @cached_property
    def generation_config(self) -> Any:
        model = self._loan.model
        return copy.deepcopy(model.generation_config) if model.can_generate() else super().generation_config

    def weights(self, files: ModelFiles, dtype: torch.dtype | str) -> Any:
        return self._rebuilt(dtype, self.weights_in_memory) if files is self.files else super().weights(files, dtype)

    def kept_in(self, shelf: Path) -> Loader:
        return Loader(self._saved_in(shelf), self.options)

    def _saved_in(self, shelf: Path) -> ModelFiles:
        """The same model in a folder, which is named after its content and so written once."""
        folder = shelf / f"base~{self.files.fingerprint}"
        with writing(folder), FileLock(shelf / f".{folder.name}.lock"):
            if not folder.exists():
                remove_scratch(folder)
                # Rounding would lose much of a merged update.
                model = self._rebuilt(torch.float32 if self._loan.adapted_layers() else "auto", shares=True)
                with atomic(folder) as scratch, quiet():
                    model.save_pretrained(scratch)
                say(f"Saved the model in memory to {folder}, as the adapter's base. Keep that folder.")
        return ModelFiles(str(folder), folder)

    def _rebuilt(self, dtype: torch.dtype | str, shares: bool) -> Any:
        theirs, kind = self._loan.model, dtype if isinstance(dtype, torch.dtype) else None
        maker = AutoModelForSequenceClassification if self._loan.classifies else auto_class(self.config)
        with quiet(), torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
            model = maker.from_config(
                copy.deepcopy(self._their_config),
                dtype=kind or self.config.dtype,
                trust_remote_code=self.options.trust_remote_code,
            )
        if type(model).__name__ != type(theirs).__name__:
            raise InputError(f"{self.files.location} is a {type(theirs).__name__}. Load it as {type(model).__name__}.")
        found = dict(_plain_tensors(theirs, "", kind))
        shapes = [{name: tensor.shape for name, tensor in each.items()} for each in (found, model.state_dict())]
        if odd := {name for name, _ in shapes[0].items() ^ shapes[1].items()}:
            raise InputError(
                f"{self.files.location} has other layers than its configuration describes ({min(odd)}). "
                "Give a model that from_pretrained could load again."
            )
        own: dict[int, Tensor] = {}  # by the user's tensor, so that what is tied stays tied
        for name, tensor in found.items():
            if id(tensor) not in own:
                data = tensor.detach().to(
                    kind if kind and tensor.is_floating_point() else tensor.dtype, copy=not shares
                )
                own[id(tensor)] = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, own[id(tensor)])
        note_if_untied(model)
        return model.eval()


class BorrowedClassifierLoader(BorrowedLoader, ClassifierLoader):
    def weights(self, files: ModelFiles, dtype: torch.dtype | str) -> Any:
        model = super().weights(files, dtype)
        if files is not self.files or (is_classifier(model) and model.config.num_labels == self.config.num_labels):
            return model
        kind = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(self.config)]
        with self._reading():  # the same body under a new head
            return kind.from_pretrained(None, state_dict=model.state_dict(), dtype=model.dtype, **self._load_settings())

    def kept_in(self, shelf: Path) -> Loader:
        return ClassifierLoader(self._saved_in(shelf), self.options, training=True)


def _plain_tensors(module: nn.Module, prefix: str, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    """What the module would save if it had no adapters and computed the same."""
    if isinstance(module, ADAPTED):
        module = _merged(module, dtype)
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in unsaved(module):
            yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None:
            yield from _plain_tensors(child, f"{prefix}{name}.", dtype)


def _merged(layer: Any, dtype: torch.dtype | None) -> nn.Module:
    """A copy of one adapted layer, with its active adapters added in fp32."""
    dtype = dtype or next(layer.parameters()).dtype
    layer, is_on = copy.deepcopy(layer).float(), not layer.disable_adapters
    with _merging():
        if not is_on and getattr(layer, "merged", False):
            layer.unmerge()
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(is_on, False, None).to(dtype)
        if is_on and not layer.merged:
            layer.merge()
        return layer.get_base_layer().to(dtype)


@contextmanager
def _merging() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise InputError(f"This model's adapter cannot be merged into its weights: {error}") from error
