"""The layout of a forest's spans, which picks the kernel that suits the device."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from tutelage.network.attention import flash
from tutelage.network.attention.interface import Scoring
from tutelage.network.attention.padded import PaddedSpans
from tutelage.network.attention.tiled import TiledSpans
from tutelage.network.forest import Span


class SpanLayout:
    def __init__(self, spans: Sequence[Span], causal: bool, device: torch.device) -> None:
        self._spans, self._causal, self._device = spans, causal, device

    @cached_property
    def _tiled(self) -> TiledSpans:
        return TiledSpans(self._spans, self._causal)

    @cached_property
    def _padded(self) -> PaddedSpans:
        return PaddedSpans(self._spans, self._causal, self._device)

    @cached_property
    def _flash(self) -> flash.FlashSpans:
        return flash.FlashSpans.of(self._spans, self._causal, self._device)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        kernel: flash.FlashSpans | TiledSpans | PaddedSpans
        if flash.suits(value, scoring):
            kernel = self._flash
        else:
            kernel = self._tiled if self._device.type == "cpu" and not scoring.dropout else self._padded
        with torch.autocast(self._device.type, enabled=False):
            return kernel.attend(query.to(value.dtype), key.to(value.dtype), value, scoring)
