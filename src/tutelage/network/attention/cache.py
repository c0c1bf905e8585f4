"""Keys and values kept for decoding, in which each new token is a child of everything its row has seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tutelage.network.attention.interface import Layout, Scoring
from tutelage.network.attention.padded import attend
from tutelage.network.forest import Ids

_GROWTH = 32


class Cache:
    """One kind of attention's keys and values. Rows end in the same column, so a distance is the same in all."""

    def __init__(self, lengths: Sequence[int], causal: bool, device: torch.device) -> None:
        self._causal = causal
        self._width = max(lengths)
        self._starts = self._width - torch.tensor(lengths, device=device)
        self._keys: dict[nn.Module, Tensor] = {}  # each [rows, heads, columns, width]
        self._values: dict[nn.Module, Tensor] = {}

    def recording(self, layout: Layout, first_row: int, paths: Sequence[Ids]) -> Layout:
        """`layout`, with the keys and values along each path also copied to a row here."""
        rows = np.repeat(np.arange(first_row, first_row + len(paths)), [len(path) for path in paths])
        columns = np.concatenate([np.arange(self._width - len(path), self._width) for path in paths])
        indices = torch.from_numpy(np.stack([rows, columns, np.concatenate(paths)])).to(self._starts.device)
        return _Recording(self, layout, *indices)

    def write(self, layer: nn.Module, rows: Tensor | slice, columns: Tensor | int, key: Tensor, value: Tensor) -> None:
        for store, states in ((self._keys, key.to(value.dtype)), (self._values, value)):
            if layer not in store:
                store[layer] = states.new_zeros(len(self._starts), states.shape[1], self._width, states.shape[2])
            elif store[layer].shape[2] < self._width:
                store[layer] = functional.pad(store[layer], (0, 0, 0, max(_GROWTH, self._width // 8)))
            store[layer][rows, :, columns] = states

    def advance(self) -> Tensor:
        """Make room for one more token in each row, and return its position."""
        self._width += 1
        return self._width - 1 - self._starts

    def keep(self, rows: Tensor) -> None:
        """Only the rows that change place are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero().flatten()
        self._starts = self._starts[rows]
        unused = int(self._starts.min())
        self._starts, self._width = self._starts - unused, self._width - unused
        for store in (self._keys, self._values):
            for layer, states in store.items():
                states.index_copy_(0, moved, states.index_select(0, rows[moved]))
                store[layer] = states[: len(rows), :, unused:]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        first = 0
        if self._causal:
            self.write(layer, slice(None), self._width - 1, key, value)
            first = max(0, self._width - scoring.window) if scoring.window else 0
        keys, values = (store[layer][:, :, first : self._width] for store in (self._keys, self._values))
        visible = torch.arange(first, self._width, device=query.device) >= self._starts[:, None, None, None]
        bias = scoring.bias(self._width - 1)[:, None, self._width - 1 :].flip(2)[..., first:] if scoring.bias else None
        return attend(query[:, :, None].to(values.dtype), keys, values, visible, bias, scoring)[:, :, 0]


@dataclass
class _Recording:
    cache: Cache
    layout: Layout
    rows: Tensor
    columns: Tensor
    positions: Tensor

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.cache.write(layer, self.rows, self.columns, key[self.positions], value[self.positions])
        return self.layout.attend(layer, query, key, value, scoring)
