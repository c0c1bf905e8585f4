"""Converts a transformers folder to a GGUF file, one tensor at a time."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig

from tutelage.export.architectures import architecture_of, head_size, rope_divisors, write_settings
from tutelage.export.prompts import jinja_template
from tutelage.export.refusal import no_gguf
from tutelage.export.vocabulary import Vocabulary
from tutelage.network.families import quiet
from tutelage.render import Renderer

_TABLES = ("token_embd.weight", "output.weight")


def write_gguf(
    folder: Path, path: Path, renderer: Renderer, vocabulary: Vocabulary, quantization: str, stamp: str
) -> None:
    with quiet():
        config = AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture_of(config).name])
    writer.add_string("tutelage.export", stamp)  # first, so that it is found without parsing the file
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quantization == "f32" else f"MOSTLY_{quantization.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    write_settings(writer, config)
    vocabulary.write(writer, config.vocab_size)
    writer.add_chat_template(jinja_template(renderer))
    for name, tensor in _tensors(folder, config, _shape_only):
        kind = _kind(name, tensor, quantization)
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in _tensors(folder, config, lambda file, key: file.get_tensor(key).float()):
            if quantization != "f32" and not tensor.half().isfinite().all():
                raise no_gguf(f"{name} has values beyond the range of f16")
            writer.write_tensor_data(gguf.quantize(tensor.contiguous().numpy(), _kind(name, tensor, quantization)))
    finally:
        writer.close()


def _shape_only(file: Any, key: str) -> Tensor:
    return torch.empty(file.get_slice(key).get_shape(), device="meta")


def _tensors(folder: Path, config: Any, read: Callable[[Any, str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    architecture = architecture_of(config)
    names = gguf.get_tensor_name_map(architecture.name, config.num_hidden_layers)
    if (divisors := rope_divisors(config)) is not None:
        yield "rope_freqs.weight", divisors
    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            for key in file.offset_keys():
                if (name := names.get_name(key, (".weight", ".bias"))) is None:
                    raise no_gguf(f"llama.cpp has no place for its weight {key}")
                tensor = read(file, key)
                if config.model_type == "gpt2" and name.startswith("blk.") and tensor.ndim == 2:
                    tensor = tensor.T
                if architecture.rotates_neighbours and (".attn_q." in name or ".attn_k." in name):
                    tensor = tensor.unflatten(0, (-1, 2, head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
                yield name, tensor + architecture.norm_offset if name.endswith("norm.weight") else tensor


def _kind(name: str, tensor: Tensor, quantization: str) -> Kind:
    if tensor.ndim == 1 or name == "position_embd.weight":
        return Kind.F32
    # The head loses most by four bits, and the embedding is often the head.
    kind = Kind.Q8_0 if quantization == "q4_0" and name in _TABLES else Kind[quantization.upper()]
    return Kind.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
