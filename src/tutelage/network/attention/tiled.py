"""Spans on a CPU: the compiled kernel as a differentiable function."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tutelage.network.attention.interface import Scoring
from tutelage.network.forest import Span
from tutelage.network.kernels import attention as kernel
from tutelage.network.kernels.launch import DTYPES, as_array, share_threads
from tutelage.network.kernels.simd import LANES


def in_lanes(*tensors: Tensor) -> list[Tensor]:
    """As the kernels take them: contiguous, and filled with zeros to one width that is a multiple of LANES."""
    width = math.ceil(max(states.shape[-1] for states in tensors) / LANES) * LANES

    def prepared(states: Tensor) -> Tensor:
        states = states if states.dtype in DTYPES else states.float()
        missing = width - states.shape[-1]
        return (functional.pad(states, (0, missing)) if missing else states).contiguous()

    return list(map(prepared, tensors))


class TiledSpans:
    def __init__(self, spans: Sequence[Span], causal: bool) -> None:
        ends = np.cumsum([len(span.keys) for span in spans])
        table = [(span.start, span.stop, end - len(span.keys), end) for span, end in zip(spans, ends, strict=True)]
        self._causal, self._longest = causal, max(len(span.keys) for span in spans)
        self._arrays = np.array(table), np.concatenate([span.keys for span in spans]), np.arange(spans[-1].stop)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        # A tile's unused lanes read a little past the longest distance.
        bias = (scoring.bias(self._longest + LANES) if scoring.bias else torch.empty(query.shape[1], 0)).float()
        output = _Attention.apply(*in_lanes(query, key, value), bias, self, scoring)
        return (output[..., : value.shape[-1]] if value.shape[-1] < output.shape[-1] else output).to(value.dtype)

    def launch(
        self, inputs: Sequence[Tensor], scoring: Scoring, grad: Tensor, sums: Sequence[Tensor], backward: bool
    ) -> Tensor:
        out = torch.empty_like(inputs[0])
        rules = (
            self._causal,
            scoring.window or 2 * (self._longest + LANES),
            float(scoring.scale),
            float(scoring.softcap or 0),
        )
        written = map(as_array, (out, grad, *sums))
        kernel.attend(*map(as_array, inputs), *self._arrays, self._longest, *rules, *written, len(sums[0]), backward)
        return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, spans: TiledSpans, scoring: Scoring
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        ctx.spans, ctx.scoring = spans, scoring
        threads = share_threads()
        # Enough tasks to keep every thread equally busy; each more gathers the keys again.
        parts = min(threads // math.gcd(threads, query.shape[1]), math.ceil(4 * threads / query.shape[1]))
        unused = bias.new_empty(parts, 0, 0, 0)
        return spans.launch(
            (query, key, value, bias), scoring, query, (unused, unused, bias.new_empty(parts, 0, 0)), False
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = query, key, _, bias = ctx.saved_tensors
        (tokens, groups, width), heads = key.shape, query.shape[1]
        parts = max(1, share_threads() // heads)
        d_key, d_value = torch.zeros(2, parts, tokens, heads, width)
        d_bias = torch.zeros(parts, heads, bias.shape[1] * ctx.needs_input_grad[3])
        d_query = ctx.spans.launch(inputs, ctx.scoring, grad.contiguous(), (d_key, d_value, d_bias), True)

        def total(sums: Tensor) -> Tensor:
            if parts == 1 and groups == heads:
                return sums[0]
            return sums.view(parts, tokens, groups, -1, width).sum((0, 3))

        return d_query, total(d_key), total(d_value), d_bias.sum(0) if d_bias.numel() else None, None, None
