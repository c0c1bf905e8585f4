"""A model that the user holds in memory. Only its configuration and weights are read, and nothing is changed."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash
from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tutelage.errors import InputError, RunError
from tutelage.network.classifiers import ClassifierLoader
from tutelage.network.families import essentials
from tutelage.network.loading import Loader
from tutelage.options import ModelOptions
from tutelage.store.locate import locate

ADAPTED = (BaseTunerLayer, AuxiliaryTrainingWrapper)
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
        self.classifies = is_classifier(self.model)
        self.name: str = self.model.name_or_path or self.model.config.model_type
        self.tokenizer = _own_tokenizer(self.model, options) if tokenizer is None else tokenizer
        if not isinstance(self.tokenizer, PreTrainedTokenizerBase):
            raise InputError(f"The tokenizer is a {type(tokenizer).__name__}. Give one from AutoTokenizer.")
        self._options, self._last_seen = options, ""
        self.tensors()

    @property
    def options(self) -> ModelOptions:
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
        return [module for module in self.model.modules() if isinstance(module, ADAPTED)]

    def tensors(self) -> dict[str, Tensor]:
        tensors = dict([*self.model.named_parameters(), *self.model.named_buffers()])
        if getattr(self.model, "is_quantized", False) or any(tensor.is_meta for tensor in tensors.values()):
            raise InputError(
                f"{self.name} is quantized, or some of its weights are not in memory. Load it whole and unquantized; "
                "precision='int8' or 'int4' quantizes it here."
            )
        # Rotary tables and their like follow from the configuration, and some change as the model runs.
        passing = {id(module._buffers.get(name)) for module in self.model.modules() for name in unsaved(module)}
        return {name: tensor for name, tensor in tensors.items() if id(tensor) not in passing}


def is_classifier(model: Any) -> bool:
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
    if not model.can_generate() and not is_classifier(model):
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
        loader = ClassifierLoader(files, options, training=True) if is_classifier(model) else Loader(files, options)
        return loader.tokenizer()
    except InputError as error:
        raise refusal from error


def unsaved(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def content(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy()


def _checksum(tensor: Tensor) -> Any:
    return content(tensor if tensor.is_cpu or tensor.ndim < 2 or tensor.itemsize < 2 else _margins(tensor))


def _margins(matrix: Tensor) -> Tensor:
    """The sums of the bits in each row and column, which are far less to fetch from an accelerator."""
    words = matrix.detach().contiguous().view(-1, matrix.shape[-1]).view(torch.int16)
    blocks = words.split(max(1, _SUMMED_AT_ONCE // words.shape[1]))
    return torch.cat([block.sum(side, dtype=torch.int32) for block in blocks for side in (0, 1)])
