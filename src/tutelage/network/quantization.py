"""Weights as small integers, with a scale for each group of an output's inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

BITS = {"int8": 8, "int4": 4}
_GROUPS = {8: 128, 4: 32}


@dataclass
class Quantized:
    levels: Tensor  # int8, [outputs, groups, inputs in a group]; zeros fill the last group
    scales: Tensor  # [outputs, groups]


def quantize(weight: Tensor, bits: int) -> Quantized:
    """A group's largest weight goes to the lowest level, since there is one more below zero than above."""
    size, lowest = _GROUPS[bits], -(2 ** (bits - 1))
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
    low, high = groups.amin(2), groups.amax(2)
    scales = torch.where(high > -low, high, low) / lowest
    levels = (groups / scales[..., None]).nan_to_num_(0).round_().clamp_(lowest, -lowest - 1)
    return Quantized(levels.to(torch.int8), scales)


def as_quantized(weight: Tensor, bits: int) -> Tensor:
    """The values that its levels stand for."""
    quantized = quantize(weight, bits)
    return (quantized.levels * quantized.scales[..., None]).flatten(1)[:, : weight.shape[1]].contiguous()


def bits_of(layer: Any, model: Any, bits: int | None) -> int | None:
    """The head's errors are the logits', so it keeps 8 bits."""
    return 8 if bits and layer is model.get_output_embeddings() else bits


def two_to_a_byte(low: Tensor, high: Tensor) -> Tensor:
    return (low & 15) | (high << 4)
