"""The ways to attend over the cache: spans of any length, and one new token for each row."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutelage.network.attention import flash
from tutelage.network.attention.interface import Scoring
from tutelage.network.attention.spans import SpanLayout
from tutelage.network.forest import Ids, Span
from tutelage.network.kernels.decoding import BLOCK, attend_blocks
from tutelage.network.kernels.launch import as_array, launch, share_threads

_LEAST_KEYS = 128  # in a row of fixed shape, so that short rows do not change it at every step


def rounded_up(number: int) -> int:
    """To a power of two, or half as much again: few sizes, with little waste."""
    power = 1 << (number - 1).bit_length()
    return power * 3 // 4 if number <= power * 3 // 4 else power


def _store(slots: Tensor | None, new: list[Tensor], cached: list[Tensor]) -> None:
    if slots is not None:
        for states, store in zip(new, cached, strict=True):
            store.index_copy_(0, slots, states)


class SpanReader:
    def __init__(self, spans: Sequence[Span], causal: bool, written: Sequence[Ids], device: torch.device) -> None:
        self._layout = SpanLayout(spans, causal, device)
        self._written = torch.from_numpy(np.concatenate(written)).to(device) if written else None

    def attend(
        self, layer: nn.Module, query: Tensor, new: list[Tensor], cached: list[Tensor], scoring: Scoring
    ) -> Tensor:
        _store(self._written, new, cached)
        return self._layout.attend(layer, query, cached[0], cached[1], scoring)


class BlockReader:
    """A step on a CPU. Its kernel is given the plan when it runs, so one recording serves every step."""

    replayable = True

    def __init__(self, causal: bool, device: torch.device) -> None:
        self._causal = causal

    @staticmethod
    def shape(paths: Sequence[Ids]) -> tuple[int, ...]:
        return ()

    def load(self, paths: Sequence[Ids]) -> None:
        """Rows whose block ends in the same slot have all of that block in common."""
        slots, lengths = np.concatenate(paths), np.array([len(path) for path in paths])
        ends, self._longest = lengths.cumsum(), int(lengths.max())
        rows, numbers = np.nonzero(np.arange(0, self._longest, BLOCK) < lengths[:, None])
        last = slots[ends[rows] - np.maximum(lengths[rows] - (numbers + 1) * BLOCK, 0) - 1]
        order = np.argsort(last, kind="stable")
        edges = np.flatnonzero(np.diff(last[order], prepend=-1, append=-1))
        blocks = np.stack([edges[:-1], edges[1:], numbers[order[edges[:-1]]] * BLOCK], 1)
        # Threads take blocks in turn, so blocks of like work should be neighbours.
        work = np.diff(edges) * np.minimum(lengths[rows[order[edges[:-1]]]] - blocks[:, 2], BLOCK)
        self._plan = slots, ends, lengths, blocks[np.argsort(-work, kind="stable")], rows[order]

    def attend(
        self, layer: nn.Module, query: Tensor, new: list[Tensor], cached: list[Tensor], scoring: Scoring
    ) -> Tensor:
        out = torch.empty_like(query)
        arrays = map(as_array, (out, query, *(states if self._causal else states[:0] for states in new), *cached))
        window = scoring.window if self._causal else None
        rules = window or 2**62, float(scoring.scale), float(scoring.softcap or 0), share_threads()
        launch(self._run, tuple(arrays), scoring.bias, np.empty((query.shape[1], 0), np.float32), rules)
        return out

    def _run(self, arrays: Any, bias: Callable[[int], Tensor] | None, no_bias: np.ndarray, rules: Any) -> None:
        by_distance = as_array(bias(rounded_up(self._longest)).float()) if bias else no_bias
        attend_blocks(*arrays, by_distance, *self._plan, *rules)


class FixedReader:
    """A step on an accelerator. Steps of one shape use the same tensors, which a CUDA graph needs."""

    def __init__(self, causal: bool, device: torch.device) -> None:
        self._causal, self._device = causal, device
        self._flash: flash.FlashSpans | None = None
        self.replayable = True

    @staticmethod
    def shape(paths: Sequence[Ids]) -> tuple[int, ...]:
        total, longest = sum(map(len, paths)), max(map(len, paths))
        return rounded_up(max(total, _LEAST_KEYS * len(paths))), rounded_up(max(longest, _LEAST_KEYS))

    def load(self, paths: Sequence[Ids]) -> None:
        spans = [Span(row, row + 1, path) for row, path in enumerate(paths)]
        self._padded = SpanLayout(spans, self._causal, self._device)
        found = flash.FlashSpans.of(spans, self._causal, self._device)
        if self._flash is None:
            total, longest = self.shape(paths)
            edges = found.query_edges, found.key_edges
            self._flash = flash.FlashSpans(found.keys.new_zeros(total), *edges, (1, longest), self._causal)
            self._written = found.keys.new_zeros(len(paths))
        self._flash.keys[: len(found.keys)] = found.keys
        self._flash.key_edges.copy_(found.key_edges)
        self._written.copy_(found.keys[found.key_edges[1:] - 1])

    def attend(
        self, layer: nn.Module, query: Tensor, new: list[Tensor], cached: list[Tensor], scoring: Scoring
    ) -> Tensor:
        _store(self._written if self._causal else None, new, cached)
        if self._flash and flash.suits(cached[1], scoring):
            return self._flash.attend(query, cached[0], cached[1], scoring)
        self.replayable = False
        return self._padded.attend(layer, query, cached[0], cached[1], scoring)
