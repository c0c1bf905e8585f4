"""Attention over rectangular batches: the plain reference, and the kernel for accelerators and dropout."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tutelage.network.attention.interface import Scoring
from tutelage.network.forest import Span

_UNFUSED_DEVICES = ("cpu",)


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, bias: Tensor | None, scoring: Scoring) -> Tensor:
    """Tensors are [batch, heads, length, width]; `visible` and `bias` broadcast to [batch, heads, queries, keys]."""
    batch, heads, queries, width = query.shape
    groups, keys = key.shape[1:3]
    # With one query, and on a CPU, plain products with a group's heads stacked beat the fused kernel.
    if query.device.type not in _UNFUSED_DEVICES and queries > 1 and scoring.softcap is None:
        return attend_fused(query, key, value, visible, bias, scoring)
    scores = query.reshape(batch, groups, -1, width) @ key.transpose(-1, -2)
    scores = scores.view(batch, heads, queries, keys).float() * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if bias is not None:
        scores = scores + bias
    weights = functional.dropout(scores.masked_fill(~visible, -torch.inf).softmax(-1), scoring.dropout)
    return (weights.to(value.dtype).view(batch, groups, -1, keys) @ value).view(batch, heads, queries, -1)


def attend_fused(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, bias: Tensor | None, scoring: Scoring
) -> Tensor:
    # The fused kernels that take a mask do not take grouped keys.
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    mask = visible if bias is None else torch.where(visible, bias.to(query.dtype), -torch.inf).contiguous()
    return functional.scaled_dot_product_attention(query, key, value, mask, scoring.dropout, scale=scoring.scale)


class PaddedSpans:
    """Spans gathered into rectangles of like size. Only attention sees the padding."""

    def __init__(self, spans: Sequence[Span], causal: bool, device: torch.device) -> None:
        def size(span: Span) -> tuple[int, int]:
            return max(len(span), 64).bit_length(), max(len(span.keys), 64).bit_length()

        self._rectangles = [
            _Rectangle(list(alike), causal, device) for _, alike in groupby(sorted(spans, key=size), size)
        ]
        slots = np.concatenate([rectangle.slots for rectangle in self._rectangles])
        self._unpad = torch.from_numpy(np.argsort(slots)[np.count_nonzero(slots < 0) :]).to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        outputs = [rectangle.attend(query, key, value, scoring) for rectangle in self._rectangles]
        return torch.cat(outputs).index_select(0, self._unpad)


class _Rectangle:
    def __init__(self, spans: Sequence[Span], causal: bool, device: torch.device) -> None:
        def padded(rows: Sequence[np.ndarray]) -> Tensor:
            # Padding repeats a row's last entry, so that no query is left with nothing to see.
            width = max(map(len, rows))
            return torch.from_numpy(np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])).to(device)

        self.causal = causal
        self.queries = padded([np.arange(span.start, span.stop) for span in spans])
        self.keys = padded([span.keys for span in spans])
        self.positions = padded([np.arange(len(span.keys) - len(span), len(span.keys)) for span in spans])
        self.lengths = torch.tensor([len(span.keys) for span in spans], device=device)
        columns = np.arange(self.queries.shape[1])
        self.slots = np.concatenate([np.where(columns < len(span), span.start + columns, -1) for span in spans])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        def gathered(states: Tensor, index: Tensor) -> Tensor:
            return states.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)

        columns = torch.arange(self.keys.shape[1], device=query.device)
        distance = self.positions[:, None, :, None] - columns
        if self.causal:
            visible = (distance >= 0) & (distance < (scoring.window or len(columns)))
        else:
            visible = columns < self.lengths[:, None, None, None]
        reach = len(columns)
        bias = scoring.bias(reach)[:, distance[:, 0] + reach].transpose(0, 1) if scoring.bias else None
        query, key, value = gathered(query, self.queries), gathered(key, self.keys), gathered(value, self.keys)
        return attend(query, key, value, visible, bias, scoring).transpose(1, 2).flatten(0, 1)
