"""From a model's files to its configuration, its tokenizer and a network."""

import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tutelage.errors import InputError
from tutelage.network import hardware, pages
from tutelage.network.adapters import Adapter, merge_adapter
from tutelage.network.base import Network
from tutelage.network.families import auto_class, is_encoder, is_t5, quiet, vocabulary_tables
from tutelage.network.four_bits import BYTES_A_WEIGHT, FourBits
from tutelage.network.layers import plain_layers
from tutelage.network.packed import PackedNetwork
from tutelage.network.plain import PlainNetwork
from tutelage.network.probe import why_unpackable
from tutelage.network.quantization import BITS, bits_of
from tutelage.options import ModelOptions
from tutelage.progress import say
from tutelage.store.locate import IN_MEMORY, ModelFiles
from tutelage.store.manifest import read_json


class Loader:
    weights_in_memory = False  # whether they are there already, so that loading takes none
    is_fresh = _is_in_4_bits = False
    copies = 1  # that this machine loads at once
    will_be_sharded = False  # then a network to train stays on the CPU, for its engine to move piece by piece

    def __init__(self, files: ModelFiles, options: ModelOptions) -> None:
        self.files, self.options = files, options
        self.device = hardware.choose_device(options.device, options.num_gpus)
        self.dtype = hardware.choose_dtype(options.precision, self.device)
        self.config = self._read_config()
        self._check_kind()
        if self.dtype == torch.float16 and is_t5(self.config):
            raise InputError("T5 models overflow in fp16. Set precision to auto, bf16 or fp32.")

    @property
    def task_type(self) -> str:
        """PEFT's name for the kind of model."""
        return "SEQ_2_SEQ_LM" if self.config.is_encoder_decoder else "CAUSAL_LM"

    def head_modules(self, model: Any) -> list[str]:
        """Those that an adapter trains and stores whole."""
        return []

    def tokenizer(self) -> Any:
        holder = self._holding("tokenizer_config.json")
        with self._reading():
            tokenizer = AutoTokenizer.from_pretrained(**self._source(holder))
        # Without its files, transformers makes up a tokenizer that has no words.
        if (names := tokenizer.vocab_files_names.values()) and not any(map(holder.has, ["tokenizer.json", *names])):
            raise InputError(f"{holder.location} has no tokenizer. Save the model's tokenizer into that folder.")
        return tokenizer

    @cached_property
    def tokens_in_config(self) -> dict[str, int]:
        """Older models have no generation_config.json, and transformers drops this from their config.json."""
        holder, name = self._holding("generation_config.json"), "forced_bos_token_id"
        if holder.has("generation_config.json") or not (stored := holder.folder / "config.json").is_file():
            return {}
        token = read_json(stored).get(name) if self.config.is_encoder_decoder else None
        return {} if token is None else {name: token}

    @cached_property
    def generation_config(self) -> Any:
        holder = self._holding("generation_config.json")
        if not holder.has("generation_config.json"):
            settings = GenerationConfig.from_model_config(self.config)
            vars(settings).update(self.tokens_in_config)
            return settings
        with self._reading():
            return GenerationConfig.from_pretrained(holder.location, revision=holder.revision)

    @cached_property
    def parameter_count(self) -> int:
        with self._reading(), torch.device("meta"):
            trust = self.options.trust_remote_code
            return self._model_class.from_config(self.config, trust_remote_code=trust).num_parameters()

    def weights(self, files: ModelFiles, dtype: torch.dtype | str) -> Any:
        with self._reading():
            self.check_no_pickle()
            settings = self._source(files) | self._load_settings()
            model, report = self._model_class.from_pretrained(**settings, dtype=dtype, output_loading_info=True)
        self._check_complete(files, report)
        return model

    def check_no_pickle(self) -> None:
        for files in (
            () if self.options.allow_pickle or self.files.folder == IN_MEMORY else (self.files, self.files.base)
        ):
            if not files.has_safetensors and (files.revision or any(files.folder.glob("*.bin"))):
                raise InputError(
                    f"{files.location} has no weights in safetensors, and a pickle (.bin) can carry code. If you trust "
                    "its source, set allow_pickle; export then writes it as safetensors."
                )

    @cached_property
    def why_unpackable(self) -> str | None:
        return why_unpackable(self.config, self.options.trust_remote_code)

    def network(
        self, vocabulary_size: int, *, master_weights: bool = False, qat: str | None = None
    ) -> tuple[Network, Adapter | None]:
        """To train: the model with its adapter merged in, and that adapter.

        Frozen matrices are in `self.dtype`, unless they are to be quantized, which the engine does from fp32.
        """
        kind = torch.float32 if master_weights or qat else self.dtype
        model, adapter = self._model(vocabulary_size, kind == torch.float32, kind.itemsize * (not self.will_be_sharded))
        if qat:
            _check_quantizable(model, qat, "Leave qat out.")
        self._place(model, kind, on_host=self.will_be_sharded)
        return self._wrapped(model.requires_grad_(master_weights), bool(self.why_unpackable)), adapter

    def four_bit_network(self, vocabulary_size: int) -> tuple[Network, Adapter | None]:
        """To train by QLoRA. Each matrix goes from its mapped file to four bits, so the model is never held whole."""
        self._is_in_4_bits = True
        model, adapter = self._model(vocabulary_size, False, BYTES_A_WEIGHT)
        _check_quantizable(model, "qlora", "Use algo='lora'.")
        outside = {
            model.get_output_embeddings(),
            *(each for name in self.head_modules(model) for each in model.get_submodule(name).modules()),
        }
        names = [name for name in plain_layers(model) if model.get_submodule(name) not in outside]
        if lost := adapter.factors.keys() - set(names) if adapter else None:
            raise InputError(f"qlora cannot keep the earlier adapter's update of {min(lost)}. Use algo='lora'.")
        self._place(model, self.dtype, {id(model.get_submodule(name).weight) for name in names})
        network = self._wrapped(model.requires_grad_(False), bool(self.why_unpackable))
        scratch = torch.empty(
            max((network.projections[name].weight.numel() for name in names), default=0), dtype=self.dtype
        )
        for name in names:
            layer = network.projections[name]
            weight = (layer.weight.t() if layer.transposed else layer.weight).detach().to(self.device)
            layer.expand = FourBits(weight, adapter.factors.get(name) if adapter else None, self.dtype, scratch)
            layer.keeps_multiplier = False
            if not self.weights_in_memory:
                pages.discard(layer.weight)
            layer.drop_weight(self.device)
        return network, adapter

    def sampling_network(self, vocabulary_size: int, padded: bool) -> Network:
        """Each matrix goes straight from the type it is stored in to the form that multiplies fastest."""
        bits = BITS.get(self.options.precision)
        # An adapter is merged in fp32, so that the sum is rounded once at most.
        model, _ = self._model(vocabulary_size, self.files.is_adapter, bits / 8 if bits else self.dtype.itemsize)
        # A model on the padded path may read a layer's weight itself.
        replaced = plain_layers(model)
        if bits:
            _check_quantizable(model, self.options.precision, "Set precision to auto.")
        elif padded:
            replaced = set()
        self._place(model, self.dtype, {id(model.get_submodule(name).weight) for name in replaced})
        network = self._wrapped(model.requires_grad_(False), padded)
        users = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
        with pages.reusing_memory(network.device):
            for layer in (layer for name, layer in network.projections.items() if name in replaced):
                layer.prepare(network.device, bits_of(layer, model, bits))
                if network.device.type == "cpu" and users[layer.weight.data_ptr()] == 1 and not self.weights_in_memory:
                    pages.discard(layer.weight)
                layer.drop_weight(network.device)
        return network

    def save_merged(self, vocabulary_size: int, folder: Path, dtype: torch.dtype | None = None) -> None:
        """An adapter and its base as one ordinary model. Without a `dtype`, no weight is rounded."""
        stored = self.config.dtype or torch.float32
        may_merge = self.files.is_adapter or self.weights_in_memory
        model, _ = self._model(vocabulary_size, may_merge, 0)
        if dtype is None and may_merge and all(each.to(stored).float().equal(each) for each in model.parameters()):
            dtype = stored
        with quiet(), redirect_stdout(sys.stderr):  # saving imports DeepSpeed, if it is installed, which prints
            (model.to(dtype) if dtype else model).save_pretrained(folder)

    def _read_config(self) -> Any:
        with self._reading():
            return AutoConfig.from_pretrained(**self._source(self.files.base))

    def _model(self, vocabulary_size: int, in_fp32: bool, bytes_on_device: float) -> tuple[Any, Adapter | None]:
        stored = 4 if in_fp32 else (self.config.dtype or torch.float32).itemsize * (not self.weights_in_memory)
        stored *= self.copies * (not self._is_in_4_bits)
        for device, size in ((torch.device("cpu"), stored), (self.device, bytes_on_device)):
            hardware.check_fits(int(self.parameter_count * size), device, "Loading this model")
        model = self.weights(self.files.base, torch.float32 if in_fp32 else "auto")
        _grow_vocabulary(model, vocabulary_size)
        if not self.files.is_adapter:
            return model, None
        for table in vocabulary_tables(model):  # whose rows the adapter may replace
            table.float()
        with self._reading():
            return self._merged(model, vocabulary_size)

    def _merged(self, model: Any, vocabulary_size: int) -> tuple[Any, Adapter]:
        return merge_adapter(model, self.files, apart=self._is_in_4_bits)

    def _check_kind(self) -> None:
        location, cure = self.files.location, "Choose a language model."
        if self.files.is_classifier:
            raise InputError(f"{location} is a reward model or classifier and writes no text. Use score. {cure}")
        if is_encoder(self.config):
            raise InputError(f"{location} is an encoder ({self.config.model_type}) and writes no text. {cure}")

    @property
    def _model_class(self) -> Any:
        return auto_class(self.config)

    def _load_settings(self) -> dict[str, Any]:
        return {}

    def _check_complete(self, files: ModelFiles, report: dict[str, Any]) -> None:
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{files.location} lacks weights that a language model needs ({missing[0]}), so they would be random. "
                "Choose a model that was trained to write text."
            )

    def _place(
        self, model: Any, matrix_type: torch.dtype, staying: Collection[int] = (), on_host: bool = False
    ) -> None:
        """Move the model to its device, with tables and vectors in fp32. `staying` are the ids of matrices to leave."""
        embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
        embeddings.add(id(model.get_input_embeddings().weight))
        for parameter in model.parameters():
            if id(parameter) not in staying or id(parameter) in embeddings:
                table = id(parameter) in embeddings or parameter is vocabulary_tables(model)[-1].weight
                dtype = matrix_type if parameter.ndim > 1 and not table else torch.float32
                parameter.data = parameter.data.to("cpu" if on_host else self.device, dtype)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device, torch.float32 if buffer.is_floating_point() else None))

    def _wrapped(self, model: Any, padded: bool) -> Network:
        if self.why_unpackable:
            say(f"{self.config.model_type} runs on the slower, padded path: {self.why_unpackable}.")
        return self._network_class(model, padded)(model, self.dtype, self.device)

    def _network_class(self, model: Any, padded: bool) -> type[Network]:
        return PlainNetwork if padded else PackedNetwork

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
            if "trust_remote_code" in str(error):
                reason = "it comes with Python code of its own. If you trust its source, set trust_remote_code."
            raise InputError(f"{self.files.location} cannot be loaded as a language model: {reason}") from error


def _check_quantizable(model: Any, precision: str, cure: str) -> None:
    weights = {id(model.get_submodule(name).weight) for name in plain_layers(model)}
    weights |= {id(layer.weight) for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
    if 4 * sum(each.numel() for each in model.parameters() if id(each) not in weights) > model.num_parameters():
        raise InputError(
            f"{precision} is for plain linear layers, and much of a {model.config.model_type} model is in others, such "
            f"as experts. {cure}"
        )


@torch.no_grad()
def _grow_vocabulary(model: Any, size: int) -> None:
    """A new token starts as the mean of the others, which disturbs no prediction."""
    known = len(model.get_input_embeddings().weight)
    if size > known:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(size, mean_resizing=False)
        for table in vocabulary_tables(model):
            table.weight[known:] = table.weight[:known].mean(0)
