"""From a model's files to its configuration, its tokenizer and a network."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto import modeling_auto

from tutelage.errors import InputError
from tutelage.network import hardware
from tutelage.network.adapters import Adapter, merge_adapter
from tutelage.network.base import Network
from tutelage.network.families import auto_class, is_t5, quiet
from tutelage.network.packed import PackedNetwork
from tutelage.network.plain import PlainNetwork
from tutelage.network.probe import why_unpackable
from tutelage.options import ModelOptions
from tutelage.progress import say
from tutelage.store.locate import ModelFiles


class Loader:
    def __init__(self, files: ModelFiles, options: ModelOptions) -> None:
        self.files, self.options = files, options
        self.device = hardware.choose_device(options.device, options.num_gpus)
        self.dtype = hardware.choose_dtype(options.precision, self.device)
        with self._reading():
            self.config = AutoConfig.from_pretrained(**self._source(files.base))
        kind = self.config.model_type
        encoder_only = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
            self.config.is_encoder_decoder or getattr(self.config, "is_decoder", False)
        )
        if encoder_only:
            raise InputError(f"{files.location} is an encoder ({kind}) and writes no text. Choose a language model.")
        if self.dtype == torch.float16 and is_t5(self.config):
            raise InputError("T5 models overflow in fp16. Set precision to auto, bf16 or fp32.")

    def tokenizer(self) -> Any:
        holder = self._holding("tokenizer_config.json")
        with self._reading():
            tokenizer = AutoTokenizer.from_pretrained(**self._source(holder))
        # Without its files, transformers makes up a tokenizer that has no words.
        if (names := tokenizer.vocab_files_names.values()) and not any(map(holder.has, ["tokenizer.json", *names])):
            raise InputError(f"{holder.location} has no tokenizer. Save the model's tokenizer into that folder.")
        return tokenizer

    @cached_property
    def generation_config(self) -> Any:
        holder = self._holding("generation_config.json")
        if not holder.has("generation_config.json"):
            return GenerationConfig.from_model_config(self.config)
        with self._reading():
            return GenerationConfig.from_pretrained(holder.location, revision=holder.revision)

    @cached_property
    def parameter_count(self) -> int:
        with self._reading(), torch.device("meta"):
            trust = self.options.trust_remote_code
            return auto_class(self.config).from_config(self.config, trust_remote_code=trust).num_parameters()

    def weights(self, files: ModelFiles, dtype: torch.dtype | str) -> Any:
        with self._reading():
            load = auto_class(self.config).from_pretrained
            model, report = load(**self._source(files), dtype=dtype, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{files.location} lacks weights that a language model needs ({missing[0]}), so they would be random. "
                "Choose a model that was trained to write text."
            )
        return model

    def network(self, vocabulary_size: int, *, master_weights: bool = False) -> tuple[Network, Adapter | None]:
        """The model with its adapter merged in, and that adapter. Frozen matrices are held in the arithmetic's type."""
        in_fp32 = (
            master_weights or self.dtype == torch.float32 or (self.files.is_adapter and self.dtype == torch.float16)
        )
        stored = 4 if in_fp32 else (self.config.dtype or torch.float32).itemsize
        for device, size in (
            (torch.device("cpu"), stored),
            (self.device, 4 if master_weights else self.dtype.itemsize),
        ):
            hardware.check_fits(self.parameter_count * size, device, "Loading this model")
        model = self.weights(self.files.base, torch.float32 if in_fp32 else "auto")
        _grow_vocabulary(model, vocabulary_size)
        adapter = None
        if self.files.is_adapter:
            with self._reading():
                model, adapter = merge_adapter(model, self.files)
        tables = {id(layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
        tables |= {id(layer.weight) for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
        for parameter in model.parameters():
            rounded = not master_weights and parameter.ndim > 1 and id(parameter) not in tables
            parameter.data = parameter.data.to(self.device, self.dtype if rounded else torch.float32)
        model.to(self.device).requires_grad_(master_weights)

        if reason := why_unpackable(self.config, self.options.trust_remote_code):
            say(f"{self.config.model_type} runs on the slower, padded path: {reason}.")
            return PlainNetwork(model, self.dtype), adapter
        return PackedNetwork(model, self.dtype), adapter

    def _holding(self, file: str) -> ModelFiles:
        return self.files if not self.files.is_adapter or self.files.has(file) else self.files.base

    def _source(self, files: ModelFiles) -> dict[str, Any]:
        return {
            "pretrained_model_name_or_path": files.location,
            "revision": files.revision,
            "trust_remote_code": self.options.trust_remote_code,
        }

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with quiet():
                yield
        except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
            reason = " ".join(str(error).split())[:400]
            raise InputError(f"{self.files.location} cannot be loaded as a language model: {reason}") from error


@torch.no_grad()
def _grow_vocabulary(model: Any, size: int) -> None:
    """A new token starts as the mean of the others, which disturbs no prediction."""
    known = len(model.get_input_embeddings().weight)
    if size > known:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(size, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight[known:] = table.weight[:known].mean(0)
