"""Keys and values kept for decoding. Each token has one slot, however many sequences see it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from tutelage.network import pages
from tutelage.network.attention.interface import Scoring
from tutelage.network.attention.tiled import in_lanes


class Cache:
    """A slot holds either a decoder's token or an encoder's, so a layer's two kinds of attention share its tensors."""

    def __init__(self) -> None:
        self.slots = 0
        self._depths: dict[bool, dict[nn.Module, int]] = {True: {}, False: {}}
        self._layers: list[list[Tensor]] = []  # keys and values, each [slots, heads, width]

    def grow(self, slots: int) -> None:
        for layer in self._layers:
            for index, old in enumerate(layer):
                new = self._allocate(slots, old)
                new[: len(old)] = old
                layer[index] = new
        self.slots = slots

    def of(self, layer: nn.Module, causal: bool, like: Tensor) -> list[Tensor]:
        depths = self._depths[causal]
        depth = depths.setdefault(layer, len(depths))
        if depth == len(self._layers):
            self._layers.append([self._allocate(self.slots, like) for _ in range(2)])
        return self._layers[depth]

    @staticmethod
    def _allocate(slots: int, like: Tensor) -> Tensor:
        return pages.lasting_zeros((slots, *like.shape[1:]), like.dtype, like.device)


class Reader(Protocol):
    def attend(
        self, layer: nn.Module, query: Tensor, new: list[Tensor], cached: list[Tensor], scoring: Scoring
    ) -> Tensor:
        """Store the `new` keys and values that it has slots for, and attend over those `cached`."""


@dataclass
class CachedLayout:
    cache: Cache
    causal: bool
    reader: Reader

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        width, dtype = value.shape[-1], value.dtype
        states = [each.to(dtype) for each in (query, key, value)]
        query, *new = in_lanes(*states) if value.is_cpu else states
        with torch.autocast(value.device.type, enabled=False):
            output = self.reader.attend(layer, query, new, self.cache.of(layer, self.causal, new[0]), scoring)
        return output[..., :width].to(dtype)
