"""The CPU's kernel: batched products over tiles of queries, which skip the keys that a tile cannot see."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tutelage.network.attention.interface import Scoring
from tutelage.network.forest import Ids, Span

_CAUSAL_TILE, _OPEN_TILE = 96, 384
# Weights over more keys than this are computed again in the backward pass, so memory stays linear in length.
KEPT_KEYS = 384


class _Tile(NamedTuple):
    queries: slice  # in the flat run
    positions: slice  # the same queries, counted along their span's keys
    keys: slice


class TiledSpans:
    def __init__(self, spans: Sequence[Span], causal: bool) -> None:
        self.spans, self.causal = spans, causal
        self.keys = [_index(span.keys) for span in spans]
        self._longest = max(len(span.keys) for span in spans)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        bias = scoring.bias(0, self._longest, self._longest) if scoring.bias else None
        keep = torch.is_grad_enabled() and scoring.softcap is None
        return _TiledAttention.apply(query, key, value, bias, self, scoring, keep)

    def tiles(self, span: Span, window: int | None) -> Iterator[_Tile]:
        count = -(-len(span) // (_CAUSAL_TILE if self.causal else _OPEN_TILE))
        shift = len(span.keys) - span.stop
        for index in range(count):
            start, stop = (span.start + len(span) * edge // count for edge in (index, index + 1))
            first, last = start + shift, stop + shift
            keys = slice(max(0, first - window + 1) if window else 0, last) if self.causal else slice(0, len(span.keys))
            yield _Tile(slice(start, stop), slice(first, last), keys)


def _index(keys: Ids) -> Tensor | slice:
    """A span without ancestors sees one stretch of the run, which needs no copy."""
    return slice(keys[0], keys[-1] + 1) if keys[-1] - keys[0] + 1 == len(keys) else torch.from_numpy(keys)


def _taken(states: Tensor, index: Tensor | slice) -> Tensor:
    return states[:, index] if isinstance(index, slice) else states.index_select(1, index)


@cache
def _future(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((_CAUSAL_TILE, _CAUSAL_TILE), -torch.inf, dtype=dtype).triu(1)[:, None]


def _stacked(states: Tensor, groups: int) -> Tensor:
    """[tokens, heads, width] as [groups, tokens, heads of a group, width], so one product serves a whole group."""
    return states.unflatten(1, (groups, -1)).transpose(0, 1).contiguous()


def _tile_bias(bias: Tensor, tile: _Tile, groups: int) -> Tensor:
    return bias[:, tile.positions, tile.keys].unflatten(0, (groups, -1)).transpose(1, 2)


def _weights(
    query: Tensor, key: Tensor, bias: Tensor | None, tile: _Tile, causal: bool, scoring: Scoring
) -> tuple[Tensor, Tensor | None]:
    """One tile's attention weights and, under a soft cap, the tanh that its derivative needs."""
    groups, count = query.shape[:2]
    scores = torch.baddbmm(query.new_empty(()), query.flatten(1, 2), key.mT, beta=0, alpha=scoring.scale)
    squashed = None
    if scoring.softcap is not None:
        squashed = scores.div_(scoring.softcap).tanh_()
        scores = squashed * scoring.softcap
    by_query = scores.view(groups, count, -1, scores.shape[-1])
    if bias is not None:
        by_query += _tile_bias(bias, tile, groups)
    if causal:
        by_query[..., -count:] += _future(scores.dtype)[:count, :, :count]
        if scoring.window and scores.shape[-1] > scoring.window:
            oldest = torch.arange(tile.positions.start, tile.positions.stop) - scoring.window + 1 - tile.keys.start
            by_query[..., :count].masked_fill_(torch.arange(count) < oldest[:, None, None], -torch.inf)
    return scores.softmax(-1), squashed


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        layout: TiledSpans,
        scoring: Scoring,
        keep: bool,
    ) -> Tensor:
        groups = key.shape[1]
        output = query.new_empty(*query.shape[:2], value.shape[2])
        by_group = output.unflatten(1, (groups, -1)).transpose(0, 1)
        query = _stacked(query, groups)
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        kept = []
        for span, index in zip(layout.spans, layout.keys, strict=True):
            keys, values = _taken(key, index), _taken(value, index)
            for tile in layout.tiles(span, scoring.window):
                weights, _ = _weights(query[:, tile.queries], keys[:, tile.keys], bias, tile, layout.causal, scoring)
                target = by_group[:, tile.queries]
                target.copy_(torch.bmm(weights, values[:, tile.keys]).view(target.shape))
                kept.append(weights if keep and weights.shape[-1] <= KEPT_KEYS else None)
        ctx.save_for_backward(query, key, value, bias, *kept)
        ctx.layout, ctx.scoring = layout, scoring
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, *saved = ctx.saved_tensors
        layout, scoring, kept = ctx.layout, ctx.scoring, iter(saved)
        groups = key.shape[0]
        d_query = grad.new_empty(*grad.shape[:2], query.shape[-1])
        by_group = d_query.unflatten(1, (groups, -1)).transpose(0, 1)
        # A shared prefix sums the gradients of all the spans under it, so the sums are kept in fp32.
        d_key, d_value = torch.zeros(key.shape), torch.zeros(value.shape)
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[3] else None
        grad, unused = _stacked(grad, groups), grad.new_empty(())
        for span, index in zip(layout.spans, layout.keys, strict=True):
            keys, values = _taken(key, index), _taken(value, index)
            d_keys, d_values = _taken(d_key, index), _taken(d_value, index)
            for tile in layout.tiles(span, scoring.window):
                queries, seen, d_output = (
                    query[:, tile.queries],
                    keys[:, tile.keys],
                    grad[:, tile.queries].flatten(1, 2),
                )
                weights, squashed = next(kept), None
                if weights is None:
                    weights, squashed = _weights(queries, seen, bias, tile, layout.causal, scoring)
                d_values[:, tile.keys] += torch.bmm(weights.mT, d_output)
                d_weights = torch.bmm(d_output, values[:, tile.keys].mT)
                d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, weights.dtype)
                if d_bias is not None:
                    _tile_bias(d_bias, tile, groups).add_(d_scores.view(*queries.shape[:3], -1))
                if squashed is not None:
                    d_scores = torch.ops.aten.tanh_backward(d_scores, squashed)
                d_queries = torch.baddbmm(unused, d_scores, seen, beta=0, alpha=scoring.scale)
                by_group[:, tile.queries] = d_queries.view(queries.shape)
                d_keys[:, tile.keys].add_(torch.bmm(d_scores.mT, queries.flatten(1, 2)), alpha=scoring.scale)
            if not isinstance(index, slice):
                d_key.index_copy_(1, index, d_keys)
                d_value.index_copy_(1, index, d_values)
        return d_query, d_key.transpose(0, 1), d_value.transpose(0, 1), d_bias, None, None, None
