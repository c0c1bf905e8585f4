"""A model that the user holds in memory. Only its configuration and weights are read, and nothing is changed."""

import copy
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate import init_empty_weights
from filelock import FileLock
from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from tutelage.errors import InputError, RunError
from tutelage.files import atomic, remove_scratch, writing
from tutelage.network.classifiers import ClassifierLoader
from tutelage.network.configs import essentials
from tutelage.network.families import auto_class, note_if_untied, quiet
from tutelage.network.loading import Loader
from tutelage.options import ModelOptions
from tutelage.progress import say
from tutelage.store.locate import IN_MEMORY, ModelFiles, locate

_ADAPTED = (BaseTunerLayer, AuxiliaryTrainingWrapper)
_ADAPTER_SETTINGS = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_SUMMED_AT_ONCE = 1 << 25


class Loan:
    """The user's objects, watched for changes between calls."""

    def __init__(self, model: Any, tokenizer: Any, options: ModelOptions) -> None:
        for name in ("model_path", "revision"):
            if getattr(options, name) is not None:
                raise InputError(f"A model in memory has no {name}. Leave it out.")
        if not isinstance(model, nn.Module) and hasattr(model, "model") and hasattr(model, "tokenizer"):  # a pipeline
            model, tokenizer = model.model, model.tokenizer if tokenizer is None else tokenizer
        self.model = _unwrapped(model)
        self.classifies = _classifies(self.model)
        self.name: str = self.model.name_or_path or self.model.config.model_type
        self.tokenizer = _own_tokenizer(self.model, options) if tokenizer is None else tokenizer
        if not isinstance(self.tokenizer, PreTrainedTokenizerBase):
            raise InputError(f"The tokenizer is a {type(tokenizer).__name__}. Give one from AutoTokenizer.")
        self._options, self._last_seen = options, ""
        self.tensors()

    def loader(self, name: str, *, training: bool) -> "BorrowedLoader":
        return BorrowedLoader(self, name, self._placed(), shares=not training)

    def classifier_loader(self, name: str, *, training: bool) -> ClassifierLoader:
        return _BorrowedClassifierLoader(self, name, self._placed(), shares=not training, training=training)

    def _placed(self) -> ModelOptions:
        options, device = self._options, self.model.device
        if options.device == "auto" and options.num_gpus != 0 and device.type == "cuda":
            options = options.model_copy(update={"device": str(device)})  # on another, no storage would be shared
        return options

    def has_changed(self) -> bool:
        """Since it was last asked."""
        earlier, self._last_seen = self._last_seen, self._state()
        return earlier != self._last_seen

    def watching(self, pieces: Iterator[str]) -> Iterator[str]:
        """A stream's reader runs between its pieces, and could change the model under it."""

        def watched(state: str) -> Iterator[str]:
            yield from pieces
            if self._state() != state:
                raise RunError("The model was changed during the stream, so its answer mixes old and new. Ask again.")

        return watched(self._last_seen)

    def _state(self) -> str:
        """It reads every weight, since a write through `.data` leaves no other trace."""
        tokenizer = self.tokenizer
        generation = self.model.can_generate() and self.model.generation_config.to_dict()
        around = [generation, tokenizer.chat_template, tokenizer.special_tokens_map]
        return repr([self.digest(_checksum), len(tokenizer), around])

    def digest(self, read: Callable[[Tensor], Any]) -> str:
        config = essentials(self.model.config, "use_cache")
        adapters = [[getattr(layer, name, None) for name in _ADAPTER_SETTINGS] for layer in self.adapted_layers()]
        hasher = xxhash.xxh3_128(json.dumps([config, adapters], sort_keys=True, default=str).encode())
        for name, tensor in self.tensors().items():
            hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            hasher.update(read(tensor))
        return hasher.hexdigest()

    def adapted_layers(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, _ADAPTED)]

    def tensors(self) -> dict[str, Tensor]:
        tensors = dict([*self.model.named_parameters(), *self.model.named_buffers()])
        if getattr(self.model, "is_quantized", False) or any(tensor.is_meta for tensor in tensors.values()):
            raise InputError(
                f"{self.name} is quantized, or some of its weights are not in memory. Load it whole and unquantized; "
                "precision='int8' or 'int4' quantizes it here."
            )
        # Rotary tables and their like follow from the configuration, and some change as the model runs.
        passing = {id(module._buffers.get(name)) for module in self.model.modules() for name in _unsaved(module)}
        return {name: tensor for name, tensor in tensors.items() if id(tensor) not in passing}


@dataclass(frozen=True)
class _BorrowedFiles(ModelFiles):
    loan: Any = None

    @property
    def is_classifier(self) -> bool:
        return self.loan.classifies

    @cached_property
    def fingerprint(self) -> str:
        return self.loan.digest(_content)


class BorrowedLoader(Loader):
    """Builds modules of its own around the user's tensors, or around copies of them where training would write."""

    def __init__(self, loan: Loan, name: str, options: ModelOptions, *, shares: bool, **more: Any) -> None:
        self._loan, self.weights_in_memory = loan, shares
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


class _BorrowedClassifierLoader(BorrowedLoader, ClassifierLoader):
    def weights(self, files: ModelFiles, dtype: torch.dtype | str) -> Any:
        model = super().weights(files, dtype)
        if files is not self.files or (_classifies(model) and model.config.num_labels == self.config.num_labels):
            return model
        kind = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(self.config)]
        with self._reading():  # the same body under a new head
            return kind.from_pretrained(None, state_dict=model.state_dict(), dtype=model.dtype, **self._load_settings())

    def kept_in(self, shelf: Path) -> Loader:
        return ClassifierLoader(self._saved_in(shelf), self.options, training=True)


def _classifies(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def _unwrapped(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # of torch.compile
    if isinstance(model, PeftMixedModel):
        model = model.base_model.model
    elif isinstance(model, PeftModel):
        if model.active_peft_config.is_prompt_learning or model.active_peft_config.is_adaption_prompt:
            raise InputError("This is a prompt-tuning adapter. Only adapters that change weights can be used.")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"from_transformers takes a transformers model or pipeline, not a {type(model).__name__}. "
            "For a name or a folder, use Model(name)."
        )
    if not model.can_generate() and not _classifies(model):
        raise InputError(
            f"A {type(model).__name__} writes no text. Load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM, "
            "or, to score, with AutoModelForSequenceClassification."
        )
    return model


def _own_tokenizer(model: Any, options: ModelOptions) -> Any:
    refusal = InputError("No tokenizer was found where this model came from. Give it as the second argument.")
    if not model.name_or_path:
        raise refusal
    try:
        files = locate(model.name_or_path, model.name_or_path)
        loader = ClassifierLoader(files, options, training=True) if _classifies(model) else Loader(files, options)
        return loader.tokenizer()
    except InputError as error:
        raise refusal from error


def _unsaved(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def _plain_tensors(module: nn.Module, prefix: str, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    """What the module would save if it had no adapters and computed the same."""
    if isinstance(module, _ADAPTED):
        module = _merged(module, dtype)
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in _unsaved(module):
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


def _content(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy()


def _checksum(tensor: Tensor) -> Any:
    return _content(tensor if tensor.is_cpu or tensor.ndim < 2 or tensor.itemsize < 2 else _margins(tensor))


def _margins(matrix: Tensor) -> Tensor:
    """The sums of the bits in each row and column, which are far less to fetch from an accelerator."""
    words = matrix.detach().contiguous().view(-1, matrix.shape[-1]).view(torch.int16)
    blocks = words.split(max(1, _SUMMED_AT_ONCE // words.shape[1]))
    return torch.cat([block.sum(side, dtype=torch.int32) for block in blocks for side in (0, 1)])
